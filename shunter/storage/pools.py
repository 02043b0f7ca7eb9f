"""What the workers of a model share: its breaker and its rate limit. And which queues have a worker."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import sqlalchemy as sa

from shunter.storage.controls import COLUMNS, Control
from shunter.storage.database import insert_if_absent
from shunter.storage.sql import Now, Row
from shunter.storage.tables import controls, is_running, pools, tasks, throttles, workers
from shunter.tasks.states import model_queue
from shunter.tasks.text import Json


class Shared(NamedTuple):
    now: float
    breaker: Json
    throttle: Json
    throttle_key: str
    control: Control


_all = sa.select(pools.c.model, Now(), pools.c.breaker, throttles.c.state, throttles.c.key, *COLUMNS).select_from(
    pools.join(throttles).outerjoin(controls, controls.c.model == pools.c.model)
)
_lock = _all.where(pools.c.model == sa.bindparam("name")).with_for_update(of=(pools, throttles), key_share=True)
_save_breaker = pools.update().where(pools.c.model == sa.bindparam("name"))
_save_throttle = throttles.update().where(throttles.c.key == sa.bindparam("name"))
_in_flight = sa.select(sa.func.count()).where(is_running, tasks.c.queue.in_(sa.bindparam("queues", expanding=True)))


def join(connection: sa.Connection, model: str, throttle: str) -> None:
    """For a worker that starts. It may have a new key or address, so the breaker starts afresh."""
    insert_if_absent(connection, throttles, key=throttle, state={})
    insert_if_absent(connection, pools, model=model, throttle=throttle, breaker={})
    connection.execute(_save_breaker, {"name": model, "throttle": throttle, "breaker": {}})


def lock(connection: sa.Connection, model: str) -> Shared:
    """Workers of one model, or of two that share a limit, start their calls in turn."""
    return _shared(connection.execute(_lock, {"name": model}).one())


def lock_throttle(connection: sa.Connection, key: str) -> tuple[float, Json]:
    """The time and the state, for a caller that is no pool."""
    insert_if_absent(connection, throttles, key=key, state={})
    time, state = connection.execute(
        sa.select(Now(), throttles.c.state).where(throttles.c.key == key).with_for_update(key_share=True)
    ).one()
    return time, state


def save_breaker(connection: sa.Connection, model: str, state: Json) -> None:
    connection.execute(_save_breaker, {"name": model, "breaker": state})


def save_throttle(connection: sa.Connection, key: str, state: Json) -> None:
    connection.execute(_save_throttle, {"name": key, "state": state})


def by_model(connection: sa.Connection) -> dict[str, Shared]:
    return {row.model: _shared(row) for row in connection.execute(_all)}


def in_flight(connection: sa.Connection, models: Collection[str]) -> int:
    return int(connection.execute(_in_flight, {"queues": list(map(model_queue, models))}).scalar_one())


def report_present(connection: sa.Connection, process: str, queues: Mapping[str, int], seconds: float) -> None:
    """Say which queues a process serves, with how many slots, for so long. With no queues, it has left."""
    connection.execute(workers.delete().where(workers.c.process == process))
    if queues:
        present = [{"queue": queue, "slots": slots} for queue, slots in queues.items()]
        connection.execute(workers.insert().values(process=process, until=Now() + seconds), present)


def forget_absent(connection: sa.Connection, *, everyone: bool = False) -> None:
    connection.execute(workers.delete().where(sa.true() if everyone else workers.c.until < Now()))


def staffed(connection: sa.Connection) -> dict[str, int]:
    """The number of workers on each queue that has any."""
    present = sa.select(workers.c.queue, sa.func.count()).where(workers.c.until >= Now())
    return dict(connection.execute(present.group_by(workers.c.queue)).all())


def own_slots(connection: sa.Connection) -> dict[str, int]:
    """By queue, the sum of its workers' own `concurrency`."""
    present = sa.select(workers.c.queue, sa.func.sum(workers.c.slots)).where(workers.c.until >= Now())
    return dict(connection.execute(present.group_by(workers.c.queue)).all())


def _shared(row: Row) -> Shared:
    return Shared(row[1], row.breaker, row.state, row.key, Control(*row[5:]))
