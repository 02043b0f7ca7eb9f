"""Outcomes on their way to the learner, and snapshots on their way back to the routers."""

from collections.abc import Sequence

import sqlalchemy as sa

from shunter.storage.database import insert_if_absent
from shunter.storage.sql import Now
from shunter.storage.tables import leases, outcomes, snapshots, tasks
from shunter.tasks.outcome import Outcome
from shunter.tasks.states import State

_LEARNER = leases.c.name == "learner"
_SNAPSHOTS_KEPT = 3
_FIELDS = tuple(name for name in Outcome.__slots__ if name != "task")

_record = outcomes.insert()


def record(connection: sa.Connection, outcome: Outcome) -> None:
    connection.execute(_record, {"task_id": outcome.task} | {name: getattr(outcome, name) for name in _FIELDS})


def rescore(connection: sa.Connection, task: int, score: float) -> bool:
    """Give a task's answer a score in place of any earlier one. False if it has no answer."""
    answered = sa.select(tasks).where(tasks.c.id == task, tasks.c.state == State.SUCCEEDED)
    row = connection.execute(answered.with_for_update(key_share=True)).first()
    if row is None:
        return False
    connection.execute(tasks.update().where(tasks.c.id == task).values(score=score))
    record(
        connection,
        Outcome(task, row.model, row.category, row.signature, None, score=score, previous_score=row.score),
    )
    return True


def hold_lease(connection: sa.Connection, holder: str, seconds: float) -> bool:
    """Take or renew the lease that makes one learner the only one."""
    insert_if_absent(connection, leases, name="learner", holder=holder, until=0)
    free = (leases.c.holder == holder) | (leases.c.until <= Now())
    taken = connection.execute(leases.update().where(_LEARNER, free).values(holder=holder, until=Now() + seconds))
    return bool(taken.rowcount)


def drop_lease(connection: sa.Connection, holder: str | None) -> None:
    """With no holder, it is dropped whoever has it."""
    connection.execute(leases.delete().where(_LEARNER, leases.c.holder == holder if holder else sa.true()))


def unconsumed(connection: sa.Connection, limit: int) -> dict[int, Outcome]:
    """By a mark and not by a cursor on ids, which would skip a transaction that commits late."""
    rows = connection.execute(
        sa.select(outcomes).where(outcomes.c.consumed_by.is_(None)).order_by(outcomes.c.id).limit(limit)
    )
    return {row.id: Outcome(row.task_id, *(getattr(row, name) for name in _FIELDS)) for row in rows}


def publish(connection: sa.Connection, version: int, data: bytes, consumed: Sequence[int]) -> None:
    connection.execute(snapshots.insert().values(version=version, data=data, created_at=Now()))
    connection.execute(outcomes.update().where(outcomes.c.id.in_(consumed)).values(consumed_by=version))
    connection.execute(snapshots.delete().where(snapshots.c.version <= version - _SNAPSHOTS_KEPT))


def versions(connection: sa.Connection) -> Sequence[int]:
    """Newest first."""
    return connection.scalars(sa.select(snapshots.c.version).order_by(snapshots.c.version.desc())).all()


def snapshot_data(connection: sa.Connection, version: int) -> bytes | None:
    data: bytes | None = connection.scalar(sa.select(snapshots.c.data).where(snapshots.c.version == version))
    return data
