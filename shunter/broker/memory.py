"""The embedded broker: kombu's memory transport, changed to wake on an event instead of polling.

Each app has queues of its own.
"""

import contextlib
import threading
import weakref
from queue import Empty, Queue
from typing import Any

from kombu.transport import memory


class _Broker:
    def __init__(self) -> None:
        self.queues: dict[str, Queue[Any]] = {}
        self.arrival = threading.Event()


_brokers = weakref.WeakValueDictionary[str, _Broker]()


class Channel(memory.Channel):  # type: ignore[misc]
    def __init__(self, connection: "Transport", **options: Any) -> None:
        super().__init__(connection, **options)
        self._broker, self.queues = connection.broker, connection.broker.queues

    def _queue_for(self, queue: str) -> Queue[Any]:
        # `setdefault` keeps two threads from each creating the queue.
        return self._broker.queues.get(queue) or self._broker.queues.setdefault(queue, Queue())

    def _new_queue(self, queue: str, **_: Any) -> None:
        self._queue_for(queue)

    def _put(self, queue: str, message: Any, **_: Any) -> None:
        self._queue_for(queue).put(message)
        self._broker.arrival.set()


class Transport(memory.Transport):  # type: ignore[misc]
    Channel = Channel

    def __init__(self, client: Any, **options: Any) -> None:
        super().__init__(client, **options)
        self.broker = _brokers.setdefault(client.virtual_host, _Broker())

    def drain_events(self, connection: Any, timeout: float | None = None) -> None:
        """Deliver a message to the app's one worker, or else wait until there may be one."""
        self.broker.arrival.clear()
        with contextlib.suppress(Empty):
            self.cycle.get(self._deliver, timeout=timeout)
            return
        self.broker.arrival.wait(timeout)
        raise TimeoutError
