"""Providers that misbehave at random. What a call meets depends on the seed, and not on the order of calls."""

import collections
import json
import random
import threading
import time

from tests.fake_provider.rate_limits import too_many
from tests.fake_provider.server import HangUp, Raw, Say

_MISHAPS = {
    "429": (0.01, lambda: too_many(0.1)),
    "500": (0.01, lambda: Raw(500, {"error": {"message": "Oops."}})),
    "garbage": (0.005, lambda: Raw(200, b"<html>Welcome!")),
    "hang-up": (0.005, HangUp),
    "endless drip": (0.002, lambda: Raw(200, b" " * 100_000, drip_s=0.2)),
}


class RandomFaults:
    def __init__(self, seed):
        self._seed, self._lock = seed, threading.Lock()
        self.requests, self.replies = collections.Counter(), collections.Counter()
        """Both by prompt and model."""
        self.prompts, self.mishaps = set(), collections.Counter()
        self.outages = {}
        """By model, what makes its every answer."""
        self.slow_after = 0
        """Past this many prompts, replies take a second, so that the batch lasts as long as the storm."""

    def __call__(self, seen):
        key = seen.prompt, seen.model.removesuffix("-1")
        with self._lock:
            self.requests[key] += 1
            self.prompts.add(seen.prompt)
            rng = random.Random(f"{self._seed} {key} {self.requests[key]}")
            if outage := self.outages.get(key[1]):
                return outage()
            # A task that had bad luck for ever would rightly fail.
            for name, (chance, answer) in _MISHAPS.items() if self.requests[key] <= 2 else ():
                if rng.random() < chance:
                    self.mishaps[name] += 1
                    return answer()
            self.replies[key] += 1
        time.sleep(1 if len(self.prompts) > self.slow_after else rng.uniform(0.01, 0.05))
        slip = key[1] != "large" and rng.random() < 0.15
        return Say(json.dumps({"answer": key[1] if slip else "right", "for": seen.prompt, "by": key[1]}))
