"""The long storm: one batch under every fault, embedded and on Redis with PostgreSQL.

    python -m benchmarks.storm [--tasks 10000] [--seed 1]

Each fault strikes once alone and once together with another. The exit status is 1 if a promise is broken.
"""

import argparse
import sys

from tests.support.project import scratch_project
from tests.support.storm import Storm

LEASE_S = 15


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=("embedded", "distributed"))
    arguments = parser.parse_args()
    status = 0
    for mode in [arguments.only] if arguments.only else ("embedded", "distributed"):
        with scratch_project(distributed=mode == "distributed") as (project, *servers):
            storm = Storm(project, arguments.seed, LEASE_S, *servers)
            figures, broken = storm.run(arguments.tasks, at_once=(1, 2))
        print(mode, figures, dict(storm.weather.mishaps))
        for fault, seconds in sorted(storm.recoveries.items()):
            print(f"  {fault:32} all work moved within {seconds:4.1f} s")
        for promise in broken:
            status = 1
            print(f"  BROKEN: {promise}")
    return status


if __name__ == "__main__":
    sys.exit(main())
