"""Runs a table of recorded results through `shunter run`, embedded and on Redis with PostgreSQL.

    python -m benchmarks.whole_batch TABLE.jsonl.gz PRICES.json

Each mode runs once undisturbed, and once with `kill -9` half way and a second start. The exit status is 1
unless every row comes back once with its own answer and the money adds up.
"""

import argparse
import json
import sys
import time

from tests.fake_provider.recorded import Recorded
from tests.support import servers
from tests.support.project import answer, scratch_project

CONCURRENCY = 16
RUN = ("run", "tasks.jsonl", "-o", "out.jsonl", "--json")


def measure(table, distributed, kill):
    with scratch_project(distributed=distributed) as (project, *_):
        fake_provider = project.fake_provider
        fake_provider.respond = table.respond
        table.configure(project, CONCURRENCY, reference=table.best)
        project.write("tasks.jsonl", table.tasks())

        started, in_flight = time.monotonic(), 0
        if kill:
            first = project.start(*RUN)
            servers.until(
                lambda: len({seen.prompt for seen in list(fake_provider.seen)}) >= len(table.rows) // 2,
                "half of the rows",
                900,
            )
            first.signal_all()
            servers.until(lambda: not first.survivors())
            in_flight = project.shunter("status", "batch_1", "--json").json["running"]
        receipt = project.start(*RUN).finish(timeout_s=1800).json
        seconds = time.monotonic() - started
        learned, lines = project.shunter("models", "--json").json, project.lines()

        bill, confirmed = float(table.bill(fake_provider.seen)), receipt["cost_usd"] - receipt["unconfirmed_cost_usd"]
    last_calls = {(seen.prompt, seen.model): seen for seen in fake_provider.seen}
    kept, repeated = last_calls.values(), len(fake_provider.seen) - len(last_calls)
    scores = [row["outcomes"][line["shunter"]["model"]]["score"] for row, line in zip(table.rows, lines, strict=True)]
    quality = sum(scores) / max(sum(row["outcomes"][name]["score"] for row in table.rows) for name in table.prices)
    checks = {
        "each row once, in order": [line["custom_id"] for line in lines] == [row["id"] for row in table.rows],
        "each row has its own answer": all(
            json.loads(answer(line))["answer"] == row["outcomes"][line["shunter"]["model"]].get("answer")
            for row, line in zip(table.rows, lines, strict=True)
        ),
        "confirmed cost is that of the replies kept": abs(confirmed - float(table.bill(kept))) < 1e-6,
        "the bill lies within the receipt": confirmed - 1e-6 <= bill <= receipt["cost_usd"] + 1e-6,
        "only calls in flight were repeated": 0 <= repeated <= in_flight,
        "every reply was learned": learned["index_size"] == len(table.rows),
        "every request was well formed": not fake_provider.malformed,
    }
    print(
        f"  {'killed' if kill else 'whole '}  {seconds:5.1f} s  rows {len(lines)}  in flight {in_flight}  "
        f"repeated {repeated}  receipt ${receipt['cost_usd']:.6f} "
        f"(unconfirmed ${receipt['unconfirmed_cost_usd']:.6f})  "
        f"fake provider ${bill:.6f}  index {learned['index_size']}  "
        f"profiled calls {sum(model['calls'] for model in learned['models'])}"
    )
    print(f"          quality {quality:.4f}  cost {receipt['cost_usd'] / table.best_cost():.3f}  {receipt['quality']}")
    return [name for name, held in checks.items() if not held]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table")
    parser.add_argument("prices")
    arguments = parser.parse_args()
    table = Recorded.read(arguments.table, arguments.prices)

    broken = []
    for distributed in (False, True):
        print("Redis with PostgreSQL" if distributed else "embedded")
        broken += [name for kill in (False, True) for name in measure(table, distributed, kill)]
    for name in broken:
        print(f"FAILED: {name}")
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
