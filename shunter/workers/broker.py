"""The Celery app, and the sending of refs to queues. Nothing that is sent here is precious."""

import threading
import time
from collections.abc import Iterable, Sequence
from urllib.parse import urlsplit

import celery
import kombu.exceptions
import redis
from celery.loaders.base import BaseLoader

from shunter.logs import log
from shunter.tasks.errors import ConfigError, UnavailableError
from shunter.tasks.states import CLASSIFY, CONDUCT, LEARN, TaskRef

TASKS_A_MESSAGE = 100
_REST_S = 3


class _Loader(BaseLoader):  # type: ignore[misc]
    def read_configuration(self, env: str = "") -> None:
        """CELERY_CONFIG_MODULE belongs to the user's own Celery app."""


def make_app(broker_url: str | None) -> celery.Celery:
    """An app that takes nothing from, and leaves nothing in, a Celery app of the user's."""
    app = celery.Celery("shunter", loader=_Loader, set_as_current=False, fixups=[])
    app.backend_cls = "disabled"  # CELERY_RESULT_BACKEND would win over a setting.
    url = broker_url or "memory://localhost/"
    app.conf.update(
        broker_read_url=url,
        broker_write_url=url,
        broker_transport=None if broker_url else "shunter.workers.runtime.memory:Transport",
        broker_transport_options={"socket_timeout": 10, "socket_connect_timeout": 5, "max_retries": 0},
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        accept_content=["json"],
        task_ignore_result=True,
        task_publish_retry=False,
        # Leases in SQL give the safety. Late acknowledgement kills a threads worker when Redis restarts.
        task_acks_late=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
        worker_enable_prefetch_count_reduction=False,
        worker_enable_remote_control=False,
        worker_disable_rate_limits=True,
        # A worker on Redis takes only what it can start, which leaves the rest to its peers.
        worker_prefetch_multiplier=1 if broker_url else 0,
    )
    return app


def task_name(queue: str) -> str:
    return f"shunter.{queue}" if queue in (CLASSIFY, LEARN) else "shunter.call"


def check_broker(url: str) -> None:
    try:
        with redis.Redis.from_url(url, socket_connect_timeout=5, socket_timeout=5, retry=None) as client:
            client.ping()
    except ValueError:
        raise ConfigError("SHUNTER_BROKER_URL must look like redis://host:6379/0.") from None
    except redis.RedisError as error:
        raise _unavailable(url, error) from None


class Publisher:
    def __init__(self, broker_url: str | None) -> None:
        self._url = broker_url or ""
        self._app = make_app(broker_url)
        self._connection = self._app.connection_for_write()
        self._lock, self._rests_until = threading.Lock(), 0.0

    def send(self, addressed: Iterable[tuple[str, TaskRef]]) -> None:
        """For tasks whose state is committed. If the broker is away, the workers come across them in SQL."""
        by_queue: dict[str, list[TaskRef]] = {}
        for queue, ref in addressed:
            # The conductor lives in the router's process, where Redis allows only one Celery worker.
            by_queue.setdefault(CLASSIFY if queue == CONDUCT else queue, []).append(ref)
        if not by_queue or time.monotonic() < self._rests_until:
            return
        try:
            for queue, refs in by_queue.items():
                for start in range(0, len(refs), TASKS_A_MESSAGE):
                    self._send(queue, refs[start : start + TASKS_A_MESSAGE])
        except UnavailableError as error:
            if not self._rests_until:
                log.warning("the broker is away, so workers find their tasks more slowly", cause=str(error))
            self._rests_until = time.monotonic() + _REST_S
        else:
            self._rests_until = 0

    def close(self) -> None:
        with self._lock:
            self._connection.collect()

    def _send(self, queue: str, refs: Sequence[TaskRef]) -> None:
        with self._lock:
            try:
                self._app.send_task(
                    task_name(queue),
                    [refs],
                    queue=queue,
                    connection=self._connection,
                    ignore_result=True,
                    argsrepr="",
                )
            except (kombu.exceptions.OperationalError, redis.RedisError, OSError) as error:
                self._connection.collect()
                self._connection = self._app.connection_for_write()
                raise _unavailable(self._url, error) from None


def _unavailable(url: str, error: Exception) -> UnavailableError:
    address = urlsplit(url).netloc.rpartition("@")[2]
    return UnavailableError(f"Cannot use Redis at {address} (SHUNTER_BROKER_URL): {str(error).rstrip('.')}.")
