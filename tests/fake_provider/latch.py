import threading

from tests.fake_provider.server import echo
from tests.support.servers import until


class Latch:
    """Answers some calls, then holds the rest in flight until it is opened."""

    def __init__(self, fake_provider, after, respond=echo):
        self._left, self._respond = after, respond
        self._lock, self._open = threading.Lock(), threading.Event()
        self.held = []
        fake_provider.respond = self

    def __call__(self, seen):
        with self._lock:
            self._left -= 1
            hold = self._left < 0 and not self._open.is_set()
            if hold:
                self.held.append(seen)
        if hold:
            self._open.wait(300)
        return self._respond(seen)

    def wait_until_holding(self, calls):
        until(lambda: len(self.held) >= calls, f"{calls} calls in flight")

    def open(self):
        self._open.set()
