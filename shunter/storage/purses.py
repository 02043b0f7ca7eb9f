"""Budgets. A purse counts what has been spent, and the worst case of each call that is in flight.

A call takes its worst case from its purses in the transaction that opens it, under their locks. Settling
gives back what it did not cost.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from shunter.storage.database import insert_if_absent
from shunter.storage.sql import Now, total
from shunter.storage.tables import batch_rows, calls, is_running, purses, tasks
from shunter.tasks.money import Nanos
from shunter.tasks.outcome import Ending

_DAY_S = 86_400
_named = purses.c.key == sa.bindparam("name")
_lock = sa.select(purses.c.ceiling, purses.c.committed).where(_named).with_for_update()
_charge = purses.update().where(_named).values(committed=purses.c.committed + sa.bindparam("amount"))
_committed = total(sa.case((calls.c.ending == Ending.OPEN, calls.c.reserved), else_=calls.c.cost))


@dataclass(slots=True)
class Purse:
    key: str
    batch: int | None
    """None for the day's."""
    ceiling: Nanos
    committed: Nanos

    @property
    def left(self) -> Nanos:
        return max(0, self.ceiling - self.committed)


def lock(
    connection: sa.Connection, now: float, budgets: Mapping[int, Nanos], daily: Nanos | None
) -> dict[int | None, Purse]:
    """By batch, with the day's under None. Every transaction takes its purses in this order."""
    found: dict[int | None, Purse] = {}
    for batch, ceiling in sorted(budgets.items()):
        own = sa.select(batch_rows.c.task_id).where(batch_rows.c.batch_id == batch)
        found[batch] = _locked(connection, f"batch {batch}", batch, ceiling, calls.c.task_id.in_(own))
    if daily is not None:
        found[None] = _locked(connection, _day(now), None, daily, calls.c.started_at >= now // _DAY_S * _DAY_S)
    return found


def charge(connection: sa.Connection, keys: Collection[str], amount: Nanos) -> None:
    if keys and amount:
        connection.execute(_charge, [{"name": key, "amount": amount} for key in keys])


def awaits_refunds(connection: sa.Connection, purse: Purse) -> bool:
    running = sa.select(tasks.c.id).where(is_running).limit(1)
    return connection.scalar(running.where(tasks.c.batch_id == purse.batch) if purse.batch else running) is not None


def note_refusal(connection: sa.Connection, purse: Purse) -> None:
    connection.execute(purses.update().where(purses.c.key == purse.key).values(refused_at=Now()))


def day_refusing(connection: sa.Connection, now: float, since: float) -> Purse | None:
    """The day's purse, if it has turned a call away since the given time."""
    row = connection.execute(sa.select(purses).where(purses.c.key == _day(now), purses.c.refused_at >= since)).first()
    return None if row is None else Purse(row.key, None, row.ceiling, row.committed)


def _day(now: float) -> str:
    return f"day {now // _DAY_S:.0f}"


def _locked(
    connection: sa.Connection, key: str, batch: int | None, ceiling: Nanos, covered: sa.ColumnElement[bool]
) -> Purse:
    if (row := connection.execute(_lock, {"name": key}).first()) is None:
        insert_if_absent(connection, purses, key=key, ceiling=-1, committed=0)
        row = connection.execute(_lock, {"name": key}).one()
    committed = row.committed
    if row.ceiling != ceiling:
        # Calls that were made with no budget count too. The ledger alone would miss those that were pruned.
        committed = max(committed, connection.execute(sa.select(_committed).where(covered)).scalar_one())
        changes = {"ceiling": ceiling, "committed": committed, "refused_at": None}
        connection.execute(purses.update().where(purses.c.key == key).values(changes))
    return Purse(key, batch, ceiling, committed)
