"""A process's cached copies of what the learner has published: the snapshot and the workloads."""

import sqlalchemy as sa

from shunter.logs import log
from shunter.routing.learning.serialization import unpack
from shunter.routing.learning.workload import Workload
from shunter.routing.profiles import Snapshot
from shunter.routing.strategy import Record, sensitivity_shift
from shunter.storage.queue import trees
from shunter.storage.records import learning

_WORKLOADS_CACHED = 16


class LatestSnapshot:
    def __init__(self) -> None:
        self.snapshot = Snapshot()
        self.newest_version = 0
        """The newest version seen. It is higher than the snapshot's own if a newer snapshot was unreadable."""

    def refresh(self, connection: sa.Connection) -> Snapshot:
        """Load and return the newest snapshot that can be read."""
        newer = [version for version in learning.versions(connection) if version > self.newest_version]
        for version in newer:
            try:
                if data := learning.snapshot_data(connection, version):
                    self.snapshot = Snapshot.from_bytes(version, data)
                    break
            except ValueError:
                log.error("a snapshot cannot be read, so the one before it is kept", version=version)
        self.newest_version = max([self.newest_version, *newer])
        return self.snapshot


class LatestWorkloads:
    """A process's own copies of the workloads that it has used most recently."""

    def __init__(self) -> None:
        self._cache: dict[str, tuple[int, Workload | None]] = {}

    def get(self, connection: sa.Connection, key: str) -> Workload | None:
        """Return a workload, reloading it if a newer version has been published."""
        version, workload = self._cache.pop(key, (0, None))
        if newer := learning.workload_after(connection, key, version):
            version = newer[0]
            try:
                workload = unpack(newer[1])
            except ValueError:
                log.error("what was learned of a workload cannot be read, so the copy before it is kept", workload=key)
        elif workload is None and "/" in key:
            # A tenant's workload starts as a copy of the shared one.
            workload = LatestWorkloads().get(connection, key.partition("/")[0])
        self.put(key, version, workload)
        return workload

    def cached(self, key: str) -> Workload | None:
        """Return the cached workload, without checking for a newer version."""
        return self._cache.get(key, (0, None))[1]

    def put(self, key: str, version: int, workload: Workload | None) -> None:
        self._cache[key] = version, workload
        for oldest in list(self._cache)[:-_WORKLOADS_CACHED]:
            del self._cache[oldest]

    def clear(self) -> None:
        self._cache.clear()


def sensitivity_shift_for(connection: sa.Connection, tenant: int | None = None) -> float:
    """Return how much feedback on the router's choices of strategy adds to the sensitivity."""
    verdicts = trees.strategy_scores(connection, tenant)
    return sensitivity_shift(Record(*verdicts[True]), Record(*verdicts[False]))
