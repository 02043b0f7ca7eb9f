"""How often the router picks the strategy that a prompt is labelled with.

The prompts and labels in `wordings.jsonl` are a model's. Write no phrases for its misses, or it measures nothing.
"""

import collections
import json
from pathlib import Path

from shunter.routing.profiles import Snapshot
from shunter.routing.shortlist import shortlist
from shunter.routing.situation import Policy, Situation
from tests.support.values import MODELS, request


def main():
    right, labelled = collections.Counter(), collections.Counter()
    for row in map(json.loads, Path(__file__).with_suffix(".jsonl").read_text().splitlines()):
        situation = Situation(request(row["prompt"], strategy="auto"))
        labelled[row["strategy"]] += 1
        right[row["strategy"]] += (
            shortlist(Policy(MODELS, "large"), situation, Snapshot()).approach.strategy == row["strategy"]
        )
    print(
        f"{right.total()} of {labelled.total()}:",
        ", ".join(f"{name} {right[name]} of {n}" for name, n in labelled.items()),
    )


if __name__ == "__main__":
    main()
