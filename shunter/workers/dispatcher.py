"""Moves tasks from SQL onto the queues, and repairs whatever a crash left behind."""

import time
from collections.abc import Sequence

from sqlalchemy.exc import IntegrityError

from shunter.logs import log
from shunter.storage import dispatch
from shunter.storage.database import Database
from shunter.tasks.ids import task_id
from shunter.tasks.states import Ticket
from shunter.workers.broker import Publisher

_BUSY_S, _IDLE_S = 0.02, 0.1
_REPAIR_EVERY_S = 1.0


class Dispatcher:
    def __init__(self, database: Database, publisher: Publisher, window: int, lease_s: float) -> None:
        self._database, self._publisher = database, publisher
        self._window, self._resend_s = window, lease_s
        self._next_repair = 0.0

    def tick(self) -> float:
        if time.monotonic() >= self._next_repair:
            self._repair()
            self._next_repair = time.monotonic() + _REPAIR_EVERY_S
        try:
            with self._database.write() as connection:
                dispatch.wake(connection)
                active_batches = dispatch.admit(connection, self._window)
                unsent = dispatch.unsent(connection)
        except IntegrityError:
            return _BUSY_S  # Another dispatcher started a turn of the same conversation.
        self.send(unsent)
        return _BUSY_S if active_batches or unsent else _IDLE_S

    def send(self, addressed: Sequence[tuple[str, Ticket]]) -> None:
        """Publish tasks whose state is committed, then stamp them. A crash in between only sends twice."""
        if addressed:
            self._publisher.send(addressed)
            with self._database.write() as connection:
                dispatch.stamp(connection, [ticket for _, ticket in addressed], self._resend_s)

    def _repair(self) -> None:
        with self._database.write() as connection:
            lapsed = dispatch.take_back(connection)
            dispatch.park(connection)
        for task in lapsed:
            log.warning("its worker went silent, so the task is queued again", task=task_id(task))
