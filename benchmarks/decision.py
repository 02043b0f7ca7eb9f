"""Times routing decisions with a full index.

    python -m benchmarks.decision TABLE.jsonl.gz

The table gives the prompts and the models. Its rows are learned, and copied in the index until it is full.
"""

import gzip
import itertools
import json
import random
import sys
import time

import numpy as np
from shunter.routing.learning.evidence import Observation
from shunter.routing.learning.index import CAPACITY
from shunter.routing.learning.pacing import Goal

from shunter.routing.decide import decide
from shunter.routing.learning.serialization import pack
from shunter.routing.learning.workload import Workload
from shunter.routing.profiles import Snapshot
from shunter.routing.replay.tables import read_table
from shunter.routing.shortlist import shortlist
from shunter.routing.situation import Policy, Situation
from shunter.tasks.messages import say
from shunter.tasks.plans.decision import BatchInfo
from shunter.tasks.plans.plan import AttemptSummary, Plan
from shunter.tasks.request import Request


def main(path):
    table, _ = read_table(path, f"{path.partition('.jsonl')[0]}.prices.json", None)
    workload, rng = Workload(table.reference, "labels"), random.Random(0)
    workload.use(table.models)
    everything = Plan(
        table.reference, shadows=tuple(set(table.models) - {table.reference}), basis="labels", measurable=True
    )
    traces = [
        Observation(
            n,
            sketch,
            everything,
            {m: AttemptSummary(m, r.answer, r.output_tokens, r.cost, score=r.score) for m, r in results.items()},
        )
        for n, (sketch, results) in enumerate(zip(table.sketches, table.results, strict=True))
    ]
    for start in range(0, len(traces), 256):
        workload.learn(1, traces[start : start + 256])
    index = workload.evidence.index
    while len(index) < CAPACITY:
        index.add(index.tasks.tolist(), index.signatures ^ np.uint8(rng.randrange(4)), index.losses)
    workload.repace(1, Goal(0.95, 2 * CAPACITY))
    print(f"{len(index):,} tasks remembered, in {len(pack(workload)) / 1e6:.1f} MB")

    policy, kind = Policy(table.models, table.reference, 0.95), BatchInfo(1, "", 2 * CAPACITY, 2 * CAPACITY)
    with gzip.open(path, "rt") as lines:
        prompts = [json.loads(line)["prompt"] for line in itertools.islice(lines, 2500)]
    for together in (1, 50):
        times = []
        for start in range(0, len(prompts) - together + 1, together):
            began = time.perf_counter()
            asked = (Request((say("user", prompt),)) for prompt in prompts[start : start + together])
            tasks = [shortlist(policy, Situation(each, kind, will_be_scored=True), Snapshot()) for each in asked]
            decide(policy, tasks, lambda _: workload, rng)
            times.append((time.perf_counter() - began) * 1000 / together)
        print(f"{together:2} at once: median {np.median(times):.2f} ms a task, p99 {np.percentile(times, 99):.2f} ms")


if __name__ == "__main__":
    main(sys.argv[1])
