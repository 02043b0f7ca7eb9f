"""What an operator, or the autoscaler, has set for a model's pool. It outlasts the workers."""

from typing import Literal, NamedTuple, TypeAlias

import sqlalchemy as sa

from shunter.storage.database import insert_if_absent
from shunter.storage.sql import Now
from shunter.storage.tables import batches, controls, is_active, is_held, is_live, is_pending, is_running, tasks
from shunter.tasks.states import Phase, model_queue

Mode: TypeAlias = Literal["paused", "draining"]

COLUMNS = (
    controls.c.size,
    sa.case((controls.c.wanted_until > Now(), controls.c.wanted)),
    controls.c.mode,
    controls.c.mode_since,
)


class Control(NamedTuple):
    """Sizes are calls at once, over all of the model's workers."""

    size: int | None = None
    wanted: int | None = None
    """The autoscaler's, for as long as it keeps saying so."""
    mode: Mode | None = None
    mode_since: float | None = None

    @property
    def slots(self) -> int | None:
        """None where each worker goes by its own `concurrency`."""
        return 0 if self.mode == "paused" else self.wanted if self.size is None else self.size


class Load(NamedTuple):
    running: int = 0
    waiting: int = 0
    oldest_s: float = 0
    """How long the first of those that wait has done so."""


def by_model(connection: sa.Connection) -> dict[str, Control]:
    return {model: Control(*values) for model, *values in connection.execute(sa.select(controls.c.model, *COLUMNS))}


def scale(connection: sa.Connection, model: str, size: int | None) -> None:
    _set(connection, model, size=size)


def set_mode(connection: sa.Connection, model: str, mode: Mode | None) -> None:
    _set(connection, model, mode=mode, mode_since=Now())


def want(connection: sa.Connection, model: str, size: int, seconds: float) -> None:
    _set(connection, model, wanted=size, wanted_until=Now() + seconds)


def note_refusal(connection: sa.Connection, model: str, cause: str | None) -> None:
    _set(connection, model, refusal=cause)


def refusals(connection: sa.Connection) -> dict[str, str]:
    return dict(
        connection.execute(sa.select(controls.c.model, controls.c.refusal).where(controls.c.refusal.is_not(None))).all()
    )


def loads(connection: sa.Connection) -> dict[str, Load]:
    """By queue."""
    columns = sa.func.count().filter(is_running), sa.func.count().filter(~is_running)
    oldest = Now() - sa.func.min(tasks.c.since).filter(~is_running)
    rows = connection.execute(sa.select(tasks.c.queue, *columns, oldest).where(is_live).group_by(tasks.c.queue))
    return {queue: Load(running, waiting, max(0, age or 0)) for queue, running, waiting, age in rows}


def pending(connection: sa.Connection) -> int:
    """The tasks that will enter the queues when there is room."""
    count, active = (
        sa.select(sa.func.count()).where(is_pending, tasks.c.phase != Phase.HELD),
        sa.select(batches.c.id).where(is_active),
    )
    kinds = (tasks.c.batch_id.is_(None), tasks.c.batch_id.in_(active))
    return sum(connection.execute(count.where(kind)).scalar_one() for kind in kinds)


def left_to_drain(connection: sa.Connection, model: str) -> int:
    since = sa.select(controls.c.mode_since).where(controls.c.model == model).scalar_subquery()
    owed = is_running | owed_while_draining(since)
    own = sa.select(sa.func.count()).where(tasks.c.queue == model_queue(model))
    return sum(connection.execute(own.where(which)).scalar_one() for which in (is_live & owed, is_held))


def owed_while_draining(since: float | sa.ColumnElement[float]) -> sa.ColumnElement[bool]:
    """Tasks that were planned before, or by a router that had not yet heard. Later ones can go nowhere else."""
    return (tasks.c.routed_at <= since) | tasks.c.options.is_not(None)


def _set(connection: sa.Connection, model: str, **changes: object) -> None:
    insert_if_absent(connection, controls, model=model)
    connection.execute(controls.update().where(controls.c.model == model).values(changes))
