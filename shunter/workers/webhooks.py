"""Sending webhooks, signed as Standard Webhooks has it. Each is sent at least once."""

import base64
import hmac
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from shunter.config.loading import Config
from shunter.logs import describe, log
from shunter.providers.base import Fault
from shunter.providers.http import Connections
from shunter.storage import deliveries
from shunter.storage.database import Database
from shunter.storage.sql import Row
from shunter.tasks.errors import ShunterError
from shunter.tasks.webhooks import checked_webhook
from shunter.workers.live_config import LiveConfig

_EVERY_S = 0.25
_AT_ONCE = 16
_TIMEOUT_S = 10
# The waits double from a second up to an hour, so these attempts span about a day.
_ATTEMPTS, _LONGEST_WAIT_S = 36, 3600


class WebhookSender:
    def __init__(self, database: Database, config: LiveConfig) -> None:
        self._database, self._config = database, config
        self._threads = ThreadPoolExecutor(_AT_ONCE, thread_name_prefix="webhook")
        self._lock, self._sending = threading.Lock(), 0

    def tick(self) -> float:
        config = self._config.current
        if not config.webhooks.hosts:
            return 1
        with self._database.read() as connection:
            if not deliveries.anything_to_do(connection):
                return _EVERY_S
        with self._database.write() as connection:
            deliveries.notice(connection)
            due = deliveries.take(connection, _AT_ONCE - self._sending, 3 * _TIMEOUT_S)
        for delivery in due:
            with self._lock:
                self._sending += 1
            self._threads.submit(self._deliver, config, delivery)
        return 0.01 if due else _EVERY_S

    def finish(self) -> None:
        """One try for what has just ended, since `run` stops its workers with its batch."""
        self.tick()
        self._threads.shutdown()

    def _deliver(self, config: Config, delivery: Row) -> None:
        try:
            problem, about = _send(config, delivery), delivery.event["data"]["id"]
            with self._database.write() as connection:
                if problem and delivery.attempts + 1 < _ATTEMPTS:
                    deliveries.postpone(connection, delivery.id, min(_LONGEST_WAIT_S, 2**delivery.attempts))
                    log.warning("a webhook failed, and will be sent again", about=about, cause=problem)
                else:
                    deliveries.remove(connection, delivery.id)
                    if problem:
                        log.error("a webhook is given up", about=about, cause=problem)
        except Exception as error:
            log.warning("a webhook will be sent again", cause=describe(error))
        finally:
            with self._lock:
                self._sending -= 1


def _send(config: Config, delivery: Row) -> str | None:
    """What went wrong, if anything."""
    try:
        url, secret = checked_webhook(delivery.url, config.webhooks.hosts), config.webhooks.secret()
    except ShunterError as error:
        return str(error)
    name, moment, body = delivery.event["id"], str(int(time.time())), json.dumps(delivery.event)
    signature = base64.b64encode(hmac.digest(secret, f"{name}.{moment}.{body}".encode(), "sha256")).decode()
    headers = {"webhook-id": name, "webhook-timestamp": moment, "webhook-signature": f"v1,{signature}"}
    headers |= {"content-type": "application/json", "user-agent": "shunter"}
    with Connections(url) as connections:
        response = connections.request("POST", url, headers, body.encode(), _TIMEOUT_S)
    if isinstance(response, Fault):
        return response.message
    return None if 200 <= response.status < 300 else f"HTTP {response.status}"
