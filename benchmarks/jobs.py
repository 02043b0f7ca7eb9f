"""Runs tagging, reasoning, extraction and summaries through the queues, on two nights each, against the fake provider.

python -m benchmarks.jobs [NAME ...] [--rows 2000] [--orders 3]
"""

import argparse
import statistics

from tests.fake_provider.jobs import JOBS, items
from tests.support.project import scratch_project


def two_nights(job, rows, seed):
    """Yield each night's cost relative to the reference, and its true quality."""
    with scratch_project(distributed=False) as (project, *_):
        job.prepare(project)
        for night in range(2):
            options = (*job.options, "--template", "Read this. {text}", "--quality", "0.9")
            receipt = project.run(items(rows, (2 * seed + night) * rows), *options).json
            yield receipt["cost_usd"] / receipt["reference_cost_usd"], job.quality(project.lines())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(JOBS))
    parser.add_argument("--rows", type=int, default=2000)
    parser.add_argument("--orders", type=int, default=3)
    arguments = parser.parse_args()
    for name in arguments.names:
        runs = [list(two_nights(JOBS[name], arguments.rows, seed)) for seed in range(arguments.orders)]
        for night, results in enumerate(zip(*runs, strict=True), 1):
            costs, qualities = zip(*results, strict=True)
            print(
                f"{name:11} night {night}: cost {statistics.mean(costs):.3f} ({min(costs):.3f} to {max(costs):.3f}), "
                f"lowest quality {min(qualities):.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
