"""A provider with a limit on requests, which it enforces both over the minute and over each second."""

import collections
import threading
import time

from tests.fake_provider.dialects import ALL
from tests.fake_provider.server import Raw, echo


def too_many(wait_s=None):
    body = ALL["openai"].error(429, "Rate limit reached.", type="requests", code="rate_limit_exceeded")
    return Raw(429, body, {} if wait_s is None else {"retry-after-ms": round(wait_s * 1000)})


def out_of_money():
    return Raw(429, ALL["openai"].error(429, "You exceeded your current quota.", type="insufficient_quota"))


class RateLimited:
    def __init__(self, rpm, latency_s=0, announce=False):
        self._rpm, self._latency_s, self._announce = rpm, latency_s, announce
        self._lock = threading.Lock()
        self._bucket, self._filled = rpm / 60, time.monotonic()
        self._minute = collections.deque()
        self.accepted, self.refused = [], []

    def __call__(self, seen):
        with self._lock:
            now = time.monotonic()
            self._bucket, self._filled = min(self._rpm / 60, self._bucket + (now - self._filled) * self._rpm / 60), now
            while self._minute and self._minute[0] <= now - 60:
                self._minute.popleft()
            allowed = self._bucket >= 1 and len(self._minute) < self._rpm
            (self.accepted if allowed else self.refused).append(now)
            if allowed:
                self._bucket -= 1
                self._minute.append(now)
        time.sleep(self._latency_s * allowed)
        answer = echo(seen) if allowed else too_many(1)
        if self._announce:
            answer.headers["x-ratelimit-limit-requests"] = self._rpm
        return answer
