"""What a model's workers share: its breaker, its rate limit and its count of tokens. And which queues have a worker."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from shunter.storage.database import insert_if_absent
from shunter.storage.queue.controls import COLUMNS, Control, owed_while_draining
from shunter.storage.sql import Now, Row, total
from shunter.storage.tables import controls, is_queued, is_running, pools, tasks, throttles, workers
from shunter.tasks.model import MOST_CONCURRENCY
from shunter.tasks.states import MAX_PRIORITY, model_queue
from shunter.tasks.text import Json


class Slots(NamedTuple):
    """The calls at once that one worker, or all of a model's, will make."""

    usual: int = 0
    most: int = 0
    """However large the pool is scaled."""


class Pool(NamedTuple):
    model: str
    now: float
    breaker: Json
    throttle: Json
    throttle_key: str
    tokens: int
    wasted_tokens: int
    slots: Slots
    control: Control


class CallCounts(NamedTuple):
    """A number of calls, and how many of those are for interactive tasks."""

    any: int = 0
    interactive: int = 0


class Demand(NamedTuple):
    running: CallCounts = CallCounts()
    waiting: CallCounts = CallCounts()


_is_interactive = tasks.c.tier < -MAX_PRIORITY
_present = workers.c.until >= Now()
_slots = (
    sa.select(total(column)).where(_present, workers.c.queue == model_queue("") + pools.c.model).scalar_subquery()
    for column in workers.c["slots", "most_slots"]
)
_all = sa.select(
    pools.c.model,
    Now(),
    pools.c.breaker,
    *throttles.c["state", "key"],
    *pools.c["tokens", "wasted_tokens"],
    *_slots,
    *COLUMNS,
).select_from(pools.join(throttles).outerjoin(controls, controls.c.model == pools.c.model))
_one = _all.where(pools.c.model == sa.bindparam("name"))
_lock_with_limit = _one.with_for_update(of=(pools, throttles), key_share=True)
_lock_alone = _one.with_for_update(of=pools, key_share=True)
SAVE = pools.update().where(pools.c.model == sa.bindparam("name"))
SAVE_THROTTLE = throttles.update().where(throttles.c.key == sa.bindparam("name"))
_in_flight = sa.select(sa.func.count()).where(is_running, tasks.c.queue.in_(sa.bindparam("queues", expanding=True)))


def _demand(*conditions: sa.ColumnElement[bool]) -> sa.CompoundSelect[int, int]:
    tiers = sa.select(tasks.c.tier).where(tasks.c.queue == sa.bindparam("queue"))
    waiting = tiers.where(is_queued, *conditions).order_by(tasks.c.tier).limit(2 * MOST_CONCURRENCY)
    return sa.union_all(
        *(
            sa.select(sa.func.count(), sa.func.count().filter(some.c.tier < -MAX_PRIORITY))
            for some in (tiers.where(is_running).subquery(), waiting.subquery())
        )
    )


_live_by_queue = sa.union_all(
    *(
        sa.select(
            sa.literal_column(str(place)), tasks.c.queue, sa.func.count(), sa.func.count().filter(_is_interactive)
        )
        .where(state)
        .group_by(tasks.c.queue)
        for place, state in enumerate((is_running, is_queued))
    )
)
_usual_demand = _demand()
_draining_demand = _demand(owed_while_draining(sa.bindparam("since", type_=sa.Double)))


def add(connection: sa.Connection, model: str, throttle_key: str = "") -> None:
    """Give the model its row, unless it has one. Only its own workers know the key of its rate limit."""
    insert_if_absent(connection, throttles, key=throttle_key, state={})
    insert_if_absent(connection, pools, model=model, throttle=throttle_key, breaker={})


def lock(connection: sa.Connection, model: str, *, with_limit: bool) -> Pool:
    """Lock the model's row, and `with_limit` also that of its rate limit, which other models may share."""
    statement = _lock_with_limit if with_limit else _lock_alone
    if (row := connection.execute(statement, {"name": model}).first()) is None:
        add(connection, model)
        row = connection.execute(statement, {"name": model}).one()
    return _pool(row)


def save(connection: sa.Connection, model: str, **columns: object) -> None:
    connection.execute(SAVE, {"name": model, **columns})


def lock_throttle(connection: sa.Connection, key: str) -> tuple[float, Json]:
    """Lock a rate limit for a caller that is no pool. Returns the time and the limit's state."""
    insert_if_absent(connection, throttles, key=key, state={})
    time, state = connection.execute(
        sa.select(Now(), throttles.c.state).where(throttles.c.key == key).with_for_update(key_share=True)
    ).one()
    return time, state


def save_throttle(connection: sa.Connection, key: str, state: Json) -> None:
    connection.execute(SAVE_THROTTLE, {"name": key, "state": state})


def reset_breakers(connection: sa.Connection) -> None:
    connection.execute(pools.update().values(breaker={}))


def by_model(connection: sa.Connection) -> dict[str, Pool]:
    return {row.model: _pool(row) for row in connection.execute(_all)}


def settings(connection: sa.Connection, model: str) -> Json:
    return connection.scalar(sa.select(pools.c.settings).where(pools.c.model == model))


def in_flight(connection: sa.Connection, models: Collection[str]) -> int:
    return int(connection.execute(_in_flight, {"queues": list(map(model_queue, models))}).scalar_one())


def demand(connection: sa.Connection, pool: Pool) -> Demand:
    """Count the model's running calls, and those that wait for a slot."""
    statement = _draining_demand if pool.control.mode == "draining" else _usual_demand
    running, waiting = connection.execute(
        statement, {"queue": model_queue(pool.model), "since": pool.control.mode_since}
    )
    return Demand(CallCounts(*running), CallCounts(*waiting))


def rough_demands(connection: sa.Connection) -> dict[str, Demand]:
    """Count every queue's calls with one statement. It takes no notice of draining."""
    counts = {(place, queue): CallCounts(*calls) for place, queue, *calls in connection.execute(_live_by_queue)}
    return {
        queue: Demand(counts.get((0, queue), CallCounts()), counts.get((1, queue), CallCounts())) for _, queue in counts
    }


def report_present(
    connection: sa.Connection,
    process: str,
    queues: Mapping[str, Slots],
    seconds: float,
    *,
    broker_is_away: bool = False,
) -> None:
    """Say which queues a process serves for so many seconds more. With no queues, it has left."""
    connection.execute(workers.delete().where(workers.c.process == process))
    if queues:
        present = [{"queue": queue, "slots": usual, "most_slots": most} for queue, (usual, most) in queues.items()]
        insert = workers.insert().values(process=process, until=Now() + seconds, broker_is_away=broker_is_away)
        connection.execute(insert, present)


def forget_absent(connection: sa.Connection, *, everyone: bool = False) -> None:
    connection.execute(workers.delete().where(sa.true() if everyone else ~_present))


def staffed(connection: sa.Connection) -> dict[str, int]:
    """The number of workers on each queue that has any."""
    present = sa.select(workers.c.queue, sa.func.count()).where(_present)
    return dict(connection.execute(present.group_by(workers.c.queue)).all())


def broker_is_away(connection: sa.Connection) -> bool:
    """Whether some worker says that it cannot reach the broker."""
    return bool(connection.scalar(sa.select(sa.exists().where(_present, workers.c.broker_is_away))))


def _pool(row: Row) -> Pool:
    return Pool._make((*row[:7], Slots(*row[7:9]), Control(*row[9:])))
