"""Taking pruned tasks out of the indexes, beside a learner that may be running."""

from dataclasses import replace

from shunter.routing.learning.serialization import pack
from shunter.storage import pruning
from shunter.storage.database import Database
from shunter.storage.records import learning
from shunter.workers.snapshots import LatestSnapshot, LatestWorkloads


def forget_pruned(database: Database) -> None:
    """Each change is published as a new version, at which a learner drops the copy that it holds."""
    with database.read() as connection:
        keys = learning.workload_keys(connection)
    for key in keys:
        with database.write() as connection:
            learning.interrupt(connection)
            latest, packed = LatestSnapshot(), {}
            snapshot, version = latest.refresh(connection), latest.newest_version + 1
            if workload := LatestWorkloads().get(connection, key):
                index = workload.evidence.index
                remembered = len(index)
                index.keep(pruning.existing(connection, index.tasks.tolist()))
                packed = {key: (pack(workload), len(index))} if len(index) < remembered else {}
            learning.publish(connection, version, replace(snapshot, version=version).to_bytes(), ())
            learning.publish_workloads(connection, version, packed, (), {})
