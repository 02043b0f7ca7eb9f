"""One Celery worker on one queue, in a thread. Embedded and distributed workers are both this."""

import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import redis
from celery.concurrency.thread import TaskPool
from celery.exceptions import WorkerShutdown
from celery.result import task_join_will_block

from shunter.logs import describe, log
from shunter.tasks.ids import task_id
from shunter.tasks.states import TaskRef
from shunter.workers.broker import make_app, task_name
from shunter.workers.runtime import memory

_DEAF_AFTER_S = 5


class _Threads(TaskPool):  # type: ignore[misc]
    """Celery's threads pool. It finds tasks through the current app, and a process here has several."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.executor = ThreadPoolExecutor(self.limit, initializer=self.app.set_current)
        # Celery copies this to a global, which would forbid the user's own `result.get()` in this process.
        self.task_join_will_block = task_join_will_block()


class Consumer:
    def __init__(self, broker_url: str | None, queue: str, handle: Callable[[Sequence[TaskRef]], None]) -> None:
        self.queue = queue
        self._handle = handle
        self._stopping = False
        self._busy = 0
        self._redis = (
            redis.Redis.from_url(broker_url, socket_timeout=2, socket_connect_timeout=2, retry=None)
            if broker_url
            else None
        )
        self._active_at = time.monotonic()
        self._idle = threading.Condition()
        app = make_app(broker_url)

        def receive(pairs: list[list[int]]) -> None:
            self._receive([TaskRef(*pair) for pair in pairs])

        app.task(receive, name=task_name(queue), shared=False, typing=False)
        self._worker = app.WorkController(
            hostname=f"{queue.replace('@', '-')}-{os.getpid()}@{socket.gethostname()}",
            queues=[queue],
            pool=_Threads,
            concurrency=1,
            without_gossip=True,
            without_heartbeat=True,
            without_mingle=True,
        )
        self._thread = threading.Thread(target=self._worker.start, name=queue, daemon=True)

    @property
    def alive(self) -> bool:
        return self._thread.is_alive()

    @property
    def busy(self) -> int:
        return self._busy

    def start(self) -> None:
        self._thread.start()

    def watch(self) -> None:
        """Reconnect if messages wait while we do nothing. Celery can go deaf when Redis drops during an ack."""
        if self._redis is None:
            return
        try:
            ignoring = not self._busy and self._redis.llen(self.queue)
        except redis.RedisError:
            ignoring = False
        if not ignoring:
            self._active_at = time.monotonic()
        elif time.monotonic() > self._active_at + _DEAF_AFTER_S:
            log.warning("the worker takes nothing from its queue, so it connects again", queue=self.queue)
            self._active_at = time.monotonic()
            self._worker.consumer.call_soon(_reconnect)

    def stop_taking(self) -> None:
        """A message that still arrives is dropped. Its task stays queued in SQL, where others find it."""
        with self._idle:
            self._stopping = True

    def drain(self, timeout_s: float) -> bool:
        with self._idle:
            return self._idle.wait_for(lambda: not self._busy, timeout_s)

    def close(self) -> None:
        # Celery's own flag for this is global, and would stop every worker in the process.
        self._worker.consumer.call_soon(_shut_down)
        memory.arrival(self.queue).set()
        if self.alive:
            self._thread.join(3)

    def _receive(self, refs: Sequence[TaskRef]) -> None:
        with self._idle:
            if self._stopping:
                return
            self._busy += 1
            self._active_at = time.monotonic()
        try:
            self._handle(refs)
        except Exception as error:
            for ref in refs:
                log.error("step failed; it will be tried again", task=task_id(ref.task), cause=describe(error))
        finally:
            with self._idle:
                self._busy -= 1
                self._idle.notify_all()


def _shut_down() -> None:
    raise WorkerShutdown(0)


def _reconnect() -> None:
    raise redis.ConnectionError("no messages arrive")
