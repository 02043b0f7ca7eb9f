"""One row for every request to a provider, committed before the request is sent."""

import collections
from collections.abc import Sequence
from dataclasses import asdict, dataclass

import sqlalchemy as sa

from shunter.storage import counting, purses
from shunter.storage.purses import Purse
from shunter.storage.sql import Now
from shunter.storage.tables import calls, is_own_call, tasks
from shunter.tasks.model import Model
from shunter.tasks.money import Nanos, Usage
from shunter.tasks.outcome import Ending, Failure

_open = calls.insert().values(started_at=Now()).returning(calls.c.id)
_settle = (
    calls.update()
    .where(calls.c.id == sa.bindparam("call"), calls.c.settled_at.is_(None))
    .values(settled_at=Now())
    .returning(calls.c.reserved, calls.c.purses)
)


@dataclass(frozen=True, slots=True)
class Settlement:
    ending: Ending
    cost: Nanos
    latency_s: float | None
    """None for a call through a batch API."""
    adjustments: tuple[str, ...]
    usage: Usage | None = None
    failure: Failure | None = None
    discount: Nanos | None = None


def open_call(
    connection: sa.Connection,
    task: int,
    model: Model,
    reserved: Nanos,
    purpose: str,
    paying: Sequence[Purse] = (),
    *,
    root: int | None = None,
    parcel: int | None = None,
    leased: bool = True,
) -> int:
    """`paying` are locked. Nobody would write off a call that is made under no lease, so that starts as unknown."""
    keys = [purse.key for purse in paying]
    purses.charge(connection, keys, reserved)
    for purse in paying:
        purse.committed += reserved
    values = {
        "task_id": root or task,
        "child_id": root and task,
        "parcel_id": parcel,
        "model": model.name,
        "upstream": model.upstream,
        "purpose": purpose,
        "reserved": reserved,
        "purses": keys or None,
    }
    state = {"ending": Ending.OPEN, "cost": 0} if leased else {"ending": Ending.UNKNOWN, "cost": reserved}
    return int(connection.execute(_open, values | state).scalar_one())


def settle(connection: sa.Connection, call: int, settlement: Settlement) -> bool:
    """Needs no lease: a worker that lost its task still knows what the call cost. False if already done."""
    values = {
        "call": call,
        "ending": settlement.ending,
        "cost": settlement.cost,
        "discount": settlement.discount,
        "latency_s": settlement.latency_s,
        "adjustments": settlement.adjustments or None,
        "usage": settlement.usage and asdict(settlement.usage),
        "input_tokens": settlement.usage and settlement.usage.input,
        "output_tokens": settlement.usage and settlement.usage.output,
        "error": settlement.failure and asdict(settlement.failure),
    }
    if row := connection.execute(_settle, values).first():
        purses.charge(connection, row.purses or (), settlement.cost - row.reserved)
    return row is not None


def write_off(connection: sa.Connection, task_ids: Sequence[int]) -> None:
    """Count the open calls of tasks whose worker is gone at their reserved cost."""
    own = sa.select(calls.c.id).select_from(tasks.join(calls, is_own_call)).where(tasks.c.id.in_(task_ids))
    lost = calls.c.id.in_(connection.scalars(own.where(calls.c.ending == Ending.OPEN)).all()) & (
        calls.c.ending == Ending.OPEN
    )
    unknown = calls.update().where(lost).values(ending=Ending.UNKNOWN, cost=calls.c.reserved)
    written_off = collections.defaultdict[tuple[str, ...], float](float)
    for model, cost in connection.execute(unknown.returning(calls.c.model, calls.c.cost)).all():
        written_off["written_off", model] += cost
    counting.add(connection, written_off)


def answered(connection: sa.Connection, task: int) -> list[Usage]:
    """Of the settled calls, by the task and its children, whose replies were used."""
    used = calls.c.ending.in_((Ending.ANSWERED, Ending.CUT_OFF)) & (calls.c.purpose == "answer")
    return [
        Usage(**usage) for usage in connection.scalars(sa.select(calls.c.usage).where(calls.c.task_id == task, used))
    ]
