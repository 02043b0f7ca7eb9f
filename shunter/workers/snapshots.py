"""A process's copy of the newest snapshot that it could read."""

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
        """Higher than the snapshot's own when a newer one was unreadable."""

    def refresh(self, connection: sa.Connection) -> Snapshot:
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
    """A process's own copies of the kinds of work that it has met lately."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[int, Workload | None]] = {}

    def get(self, connection: sa.Connection, key: str) -> Workload | None:
        version, workload = self._held.pop(key, (0, None))
        if newer := learning.workload_after(connection, key, version):
            version = newer[0]
            try:
                workload = unpack(newer[1])
            except ValueError:
                log.error(
                    "what was learned of a kind of work cannot be read, so the copy before it is kept", workload=key
                )
        elif workload is None and "/" in key:
            workload = LatestWorkloads().get(
                connection, key.partition("/")[0]
            )  # An API key starts from what is shared.
        self.put(key, version, workload)
        return workload

    def held(self, key: str) -> Workload | None:
        """Without a look for a newer one."""
        return self._held.get(key, (0, None))[1]

    def put(self, key: str, version: int, workload: Workload | None) -> None:
        self._held[key] = version, workload
        for oldest in list(self._held)[:-_WORKLOADS_CACHED]:
            del self._held[oldest]

    def clear(self) -> None:
        self._held.clear()


def sensitivity_shift_for(connection: sa.Connection, tenant: int | None = None) -> float:
    """What feedback on the router's choices of strategy adds to the sensitivity."""
    verdicts = trees.verdicts(connection, tenant)
    return sensitivity_shift(Record(*verdicts[True]), Record(*verdicts[False]))
