"""Replays tables in many orders, and prints the figures of docs/routing.md.

    python -m benchmarks.routing TABLE.jsonl.gz:SIGNAL:QUALITY[:LABELLED] ... [--orders 20]

Each table's prices are in the file beside it that ends in .prices.json.
"""

import argparse
import functools
import multiprocessing
import os
import statistics

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

from shunter.routing.baselines import Baselines
from shunter.routing.replay import replay
from shunter.routing.tables import read_table


@functools.cache
def table(path):
    return read_table(path, f"{path.partition('.jsonl')[0]}.prices.json", None)[0]


def one_order(path, basis, quality, labelled, seed):
    run = replay(table(path), basis, quality, seed, labelled=labelled)
    _, low, high = run.interval
    early = run.cost(slice(100, 200)) < run.cost(slice(100))
    return run.cost(), run.quality(), run.quality() >= quality, low <= run.quality() <= high, early


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--orders", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=1000)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.orders)
    with multiprocessing.Pool() as pool:
        for case in arguments.cases:
            path, basis, quality, *labelled = case.split(":")
            order = functools.partial(one_order, path, basis, float(quality), int(labelled[0]) if labelled else None)
            costs, qualities, held, covered, early = zip(*pool.map(order, seeds), strict=True)
            mix = Baselines(table(path), basis).at(float(quality))["best random mix"].cost
            print(
                f"{case.rpartition('/')[2]:38} cost {statistics.mean(costs):.3f} (random mix {mix:.2f})  "
                f"quality {statistics.mean(qualities):.4f}  held {sum(held)}  in the interval {sum(covered)}  "
                f"second hundred cheaper {sum(early)}  of {len(seeds)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
