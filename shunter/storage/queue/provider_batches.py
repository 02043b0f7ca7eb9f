"""Parcels: the batches that we send to providers. A parcel's every step is recorded before it is taken.

A task that waits for one is `pending`, in the phase `HELD`. It is gathered until it has a `provider_batch_id`.
"""

import secrets
from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import Any

import sqlalchemy as sa

from shunter.storage.queue import schedules
from shunter.storage.sql import Now, Row, one_of, total
from shunter.storage.tables import batches, calls, is_active, is_held, is_live, pools, provider_batches, tasks
from shunter.tasks.outcome import Ending
from shunter.tasks.plans.schedule import Schedule
from shunter.tasks.states import CLASSIFY, Phase, model_queue


class Status(StrEnum):
    ASSEMBLING = "packing"
    UPLOADING = "uploading"
    READY = "ready"
    """The provider is known not to have it."""
    CREATING = "creating"
    """The provider may have it."""
    SENT = "sent"
    CLEARING = "clearing"
    """Its calls are settled, and its files are still to be deleted."""
    DONE = "done"


_open = ~one_of(provider_batches.c.status, Status.DONE)
_gathered = is_held & tasks.c.provider_batch_id.is_(None)
_release = tasks.update().values(provider_batch_id=None, phase=Phase.UNDER_WAY, epoch=tasks.c.epoch + 1)
_models_with_work = sa.select(pools.c.model).where(
    sa.exists().where(_open, provider_batches.c.model == pools.c.model, provider_batches.c.due_at <= Now())
    | sa.exists().where(
        _gathered,
        tasks.c.queue == model_queue("") + pools.c.model,
        tasks.c.batch_id.in_(sa.select(batches.c.id).where(is_active)),
    )
)
_unsettled = calls.c.settled_at.is_(None)


def begin(connection: sa.Connection, model: str, lease_s: float) -> Row:
    values = {
        "tag": f"shunter-{secrets.token_hex(10)}",
        "model": model,
        "status": Status.ASSEMBLING,
        "due_at": Now() + lease_s,
    }
    new = provider_batches.insert().values(
        epoch=0, rows=0, tokens=0, sure=True, cancelled=False, created_at=Now(), **values
    )
    return connection.execute(new.returning(provider_batches, Now().label("now"))).one()


def take(connection: sa.Connection, model: str, lease_s: float, only: Status | None = None) -> Row | None:
    """The parcel that is longest due, under a lease."""
    due = (
        sa.select(provider_batches.c.id)
        .where(_open, provider_batches.c.model == model, provider_batches.c.due_at <= Now())
        .order_by(provider_batches.c.due_at)
    )
    due = due.where(provider_batches.c.status == only) if only else due
    if (provider_batch := connection.scalar(due.limit(1).with_for_update(skip_locked=True))) is None:
        return None
    taken = (
        provider_batches.update()
        .where(provider_batches.c.id == provider_batch)
        .values(epoch=provider_batches.c.epoch + 1, due_at=Now() + lease_s)
    )
    return connection.execute(taken.returning(provider_batches, Now().label("now"))).one()


def change(connection: sa.Connection, provider_batch: Row, due_in_s: float, **changes: Any) -> Row | None:
    """None if the lease has gone to another worker."""
    ours = provider_batches.update().where(
        provider_batches.c.id == provider_batch.id, provider_batches.c.epoch == provider_batch.epoch
    )
    return connection.execute(
        ours.values(due_at=Now() + due_in_s, **changes).returning(provider_batches, Now().label("now"))
    ).first()


def models_with_work(connection: sa.Connection) -> Sequence[str]:
    """The models with a provider batch whose next step is due, or with gathered tasks that may go into one."""
    return connection.scalars(_models_with_work).all()


def waiting_batches(connection: sa.Connection, model: str) -> list[tuple[int, Schedule | None]]:
    """The active ones with tasks that are held for the model."""
    held = sa.exists().where(is_held, tasks.c.queue == model_queue(model), tasks.c.batch_id == batches.c.id)
    rows = connection.execute(
        sa.select(batches.c.id, *schedules.COLUMNS).where(is_active, held).order_by(batches.c.priority.desc())
    )
    return [(row.id, schedules.of(row)) for row in rows]


def go_live(connection: sa.Connection, batch: int) -> None:
    connection.execute(batches.update().where(batches.c.id == batch).values(gone_live=True))
    look_now(connection, batch)


def look_now(connection: sa.Connection, batch: int) -> None:
    sent = sa.select(tasks.c.provider_batch_id).where(is_held, tasks.c.batch_id == batch)
    # It may cut a lease short, which in this stage does no harm.
    connection.execute(
        provider_batches.update()
        .where(provider_batches.c.id.in_(sent), one_of(provider_batches.c.status, Status.SENT))
        .values(due_at=Now())
    )


def gathering(connection: sa.Connection, model: str, batch: int) -> tuple[int, float, float, bool]:
    """How many tasks are gathered, the ages of the newest and the oldest, and whether more are being routed."""
    ages = Now() - sa.func.max(tasks.c.since), Now() - sa.func.min(tasks.c.since)
    count, newest_s, oldest_s = connection.execute(sa.select(sa.func.count(), *ages).where(_of(model, batch))).one()
    routing = sa.select(tasks.c.id).where(is_live, tasks.c.batch_id == batch, tasks.c.queue == CLASSIFY)
    return count, newest_s or 0, oldest_s or 0, connection.scalar(routing.limit(1)) is not None


def usual_tokens(connection: sa.Connection, model: str, batch: int) -> float:
    some = (
        sa.select(tasks.c.tokens)
        .where(is_held, tasks.c.queue == model_queue(model), tasks.c.batch_id == batch)
        .limit(200)
        .subquery()
    )
    return float(connection.scalar(sa.select(sa.func.avg(some.c.tokens))) or 0)


def gathered(connection: sa.Connection, model: str, batch: int, count: int) -> Sequence[int]:
    """They stay locked."""
    return connection.scalars(
        sa.select(tasks.c.id).where(_of(model, batch)).limit(count).with_for_update(key_share=True, skip_locked=True)
    ).all()


def add_tasks(connection: sa.Connection, provider_batch: int, ids: Collection[int]) -> None:
    connection.execute(
        tasks.update().where(tasks.c.id.in_(ids)).values(provider_batch_id=provider_batch, epoch=tasks.c.epoch + 1)
    )


def release_gathered(connection: sa.Connection, model: str, batch: int) -> None:
    """To the model's live pool, through the batch's window."""
    connection.execute(_release.where(_of(model, batch)))


def release(connection: sa.Connection, ids: Collection[int]) -> None:
    connection.execute(_release.where(tasks.c.id.in_(ids), is_held))


def gather_again(connection: sa.Connection, ids: Collection[int], *, counts: bool) -> None:
    changes = {
        "provider_batch_id": None,
        "since": Now(),
        "epoch": tasks.c.epoch + 1,
        "retries": tasks.c.retries + int(counts),
    }
    connection.execute(tasks.update().where(tasks.c.id.in_(ids), is_held).values(changes))


def abandon(connection: sa.Connection, provider_batch: int) -> bool:
    """Its tasks go on without it. Its calls count at their worst, until its results say what they cost."""
    had_tasks = connection.execute(_release.where(tasks.c.provider_batch_id == provider_batch)).rowcount > 0
    lost = calls.update().where(calls.c.provider_batch_id == provider_batch, calls.c.ending == Ending.OPEN)
    connection.execute(lost.values(ending=Ending.UNKNOWN, cost=calls.c.reserved))
    return had_tasks


def abandon_orphans(connection: sa.Connection, staffed: Collection[str]) -> None:
    """Of batches that have been stopped, where no worker is left to collect them."""
    stopped = sa.select(batches.c.id).where(batches.c.ends_at <= Now(), batches.c.finished_at.is_(None))
    orphans = sa.select(tasks.c.provider_batch_id).where(
        is_held, tasks.c.batch_id.in_(stopped), tasks.c.queue.not_in(list(staffed))
    )
    for provider_batch in connection.scalars(orphans.where(tasks.c.provider_batch_id.is_not(None)).distinct()).all():
        abandon(connection, provider_batch)


def open_calls(connection: sa.Connection, provider_batch: int) -> Sequence[Row]:
    """Each with its `id`, its `task_id`, its `budget_keys` and what it has `reserved`."""
    columns = calls.c["id", "task_id", "budget_keys", "reserved"]
    return connection.execute(
        sa.select(*columns).where(calls.c.provider_batch_id == provider_batch, _unsettled).order_by(calls.c.id)
    ).all()


def still_in(
    connection: sa.Connection, provider_batch: int, ids: Collection[int], *, lock: bool = True
) -> Sequence[int]:
    own = (
        sa.select(tasks.c.id)
        .where(tasks.c.id.in_(list(ids)), tasks.c.provider_batch_id == provider_batch)
        .order_by(tasks.c.id)
    )
    return connection.scalars(own.with_for_update(key_share=True) if lock else own).all()


def schedules_of(connection: sa.Connection, provider_batch: int) -> list[Schedule | None]:
    """Of the batches whose tasks are in it, which need not be the batch that packed it.

    One is left out if another version of its file runs in its place.
    """
    others = batches.alias()
    running = sa.select(others.c.source).where(others.c.foreground_until > Now(), others.c.source.is_not(None))
    replaced = sa.func.coalesce((batches.c.foreground_until == 0) & batches.c.source.in_(running), sa.false())
    owners = sa.select(tasks.c.batch_id).where(tasks.c.provider_batch_id == provider_batch)
    query = sa.select(*schedules.COLUMNS).where(batches.c.id.in_(owners), ~replaced)
    return list(map(schedules.of, connection.execute(query)))


def queued_tokens(connection: sa.Connection, model: str) -> int:
    waiting = _open & ~one_of(provider_batches.c.status, Status.CLEARING) & (provider_batches.c.model == model)
    return connection.execute(sa.select(total(provider_batches.c.tokens)).where(waiting)).scalar_one()


def known_remote_ids(connection: sa.Connection, remote_ids: Collection[str]) -> set[str]:
    return set(
        connection.scalars(
            sa.select(provider_batches.c.remote_id).where(
                provider_batches.c.remote_id.in_(remote_ids), provider_batches.c.sure
            )
        )
    )


def at_providers(connection: sa.Connection, batch: int | None) -> Sequence[Row]:
    """By `model`: its `tasks`, its `provider_batches`, the `oldest`'s time, and whether any is `unsure`."""
    columns = sa.func.count().label("tasks"), sa.func.count(provider_batches.c.id.distinct()).label("provider_batches")
    more = (
        sa.func.min(provider_batches.c.created_at).label("oldest"),
        sa.func.count().filter(~provider_batches.c.sure).label("unsure"),
    )
    query = (
        sa.select(provider_batches.c.model, *columns, *more)
        .select_from(provider_batches.join(tasks, tasks.c.provider_batch_id == provider_batches.c.id))
        .where(_open)
    )
    return connection.execute(
        (query.where(tasks.c.batch_id == batch) if batch else query).group_by(provider_batches.c.model)
    ).all()


def prune(connection: sa.Connection, cutoff: float) -> None:
    connection.execute(provider_batches.delete().where(~_open, provider_batches.c.created_at <= cutoff))


def _of(model: str, batch: int) -> sa.ColumnElement[bool]:
    return _gathered & (tasks.c.queue == model_queue(model)) & (tasks.c.batch_id == batch)
