"""A process's copy of the newest snapshot that it could read."""

import sqlalchemy as sa

from shunter.logs import log
from shunter.routing.snapshot import Snapshot
from shunter.storage import learning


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
