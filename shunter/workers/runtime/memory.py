"""The embedded broker: kombu's memory transport, woken by an event instead of polling once a second."""

import contextlib
import threading
from collections import defaultdict
from queue import Empty
from typing import Any

from kombu.transport import memory

_arrivals: defaultdict[str, threading.Event] = defaultdict(threading.Event)
_registry = threading.Lock()


def arrival(queue: str) -> threading.Event:
    """Set when the queue's one consumer has something to look at."""
    with _registry:
        return _arrivals[queue]


class Channel(memory.Channel):  # type: ignore[misc]
    def _put(self, queue: str, message: Any, **options: Any) -> None:
        with _registry:
            # The base class makes a missing queue without a lock, so two threads could each make one.
            super()._put(queue, message, **options)
        arrival(queue).set()


class Transport(memory.Transport):  # type: ignore[misc]
    Channel = Channel

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        event = arrival(next(iter(self._callbacks), ""))
        event.clear()
        with contextlib.suppress(Empty):
            self.cycle.get(self._deliver, timeout=timeout)
            return
        event.wait(timeout)
        raise TimeoutError
