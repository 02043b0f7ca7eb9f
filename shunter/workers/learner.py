"""The worker on `learn`: folds outcomes into the profiles and the index, and publishes the snapshot."""

import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import replace

from shunter.logs import log
from shunter.storage import learning
from shunter.storage.database import Database
from shunter.tasks.ids import task_id
from shunter.tasks.states import Ticket
from shunter.workers.snapshots import LatestSnapshot

_OUTCOMES_AT_ONCE = 5000
# Each snapshot holds the whole index, so the larger that is, the rarer they come: 20 s apart when full.
_ENTRIES_A_SECOND = 5000


class Learner:
    def __init__(self, database: Database, lease_s: float) -> None:
        self._database, self._lease_s = database, lease_s
        self._name = uuid.uuid4().hex
        self._latest = LatestSnapshot()
        self._lock = threading.Lock()
        self._rest_until = 0.0

    def handle(self, tickets: Sequence[Ticket]) -> None:
        """The message only wakes the learner. What there is to learn is in SQL."""
        self.tick()

    def tick(self) -> float:
        if time.monotonic() >= self._rest_until:
            self.learn()
        return 1.0

    def learn(self) -> None:
        with self._lock:
            while self._learn_some() == _OUTCOMES_AT_ONCE:
                pass

    def finish(self) -> None:
        self.learn()
        with self._database.write() as connection:
            learning.drop_lease(connection, self._name)

    def _learn_some(self) -> int:
        with self._database.read() as connection:
            # The snapshot is read first: if another learner publishes after it, the version shows that.
            before = self._latest.refresh(connection)
            outcomes = learning.unconsumed(connection, _OUTCOMES_AT_ONCE)
        if not outcomes:
            return 0
        version = self._latest.newest_version + 1
        snapshot = replace(before.learn(list(outcomes.values())), version=version)
        data = snapshot.to_bytes()
        with self._database.write() as connection:
            if not learning.hold_lease(connection, self._name, self._lease_s):
                self._rest_until = time.monotonic() + 1
                return 0
            if max(learning.versions(connection), default=0) != version - 1:
                return 0
            learning.publish(connection, version, data, list(outcomes))
        self._latest.snapshot, self._latest.newest_version = snapshot, version
        self._rest_until = time.monotonic() + len(snapshot.index) / _ENTRIES_A_SECOND
        for outcome in outcomes.values():
            log.debug("learned", task=task_id(outcome.task), snapshot=version)
        return len(outcomes)
