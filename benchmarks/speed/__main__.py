"""Prints the figures of docs/capacity.md. It needs Linux and an idle machine, and takes about 25 minutes."""

import argparse

from benchmarks.speed import measures

NAMES = ("throughput", "in_flight", "latency", "submit", "start", "scale", "footprint", "work")

parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
parser.add_argument("--only", nargs="+", choices=NAMES, default=NAMES)
parser.add_argument("--rounds", type=int, default=3, help="how often the short measures are repeated")
arguments = parser.parse_args()
for name in arguments.only:
    for line in getattr(measures, name)(arguments.rounds):
        print(f"{name:11}{line}", flush=True)
