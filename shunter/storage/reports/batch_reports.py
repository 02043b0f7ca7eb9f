"""Reading batches back: progress and receipts."""

from collections.abc import Sequence
from typing import Any

import sqlalchemy as sa

from shunter.files.layout import Layout
from shunter.storage.queue import provider_batches
from shunter.storage.sql import Now, Row, Select, total
from shunter.storage.tables import (
    batch_rows,
    batches,
    calls,
    is_active,
    is_child,
    is_finished,
    is_live,
    is_pending,
    is_running,
    quality_estimates,
    tasks,
)
from shunter.tasks.errors import NotFoundError
from shunter.tasks.ids import batch_id, task_id
from shunter.tasks.money import to_usd
from shunter.tasks.outcome import Ending
from shunter.tasks.plans.quality import QualityEstimate
from shunter.tasks.result import BatchState, Blocker, FailureGroup, Headline, Progress, Quality, Receipt
from shunter.tasks.states import UNFINISHED, State

_PACE_OF, _PACE_OVER_S = 2000, 600

_flags = is_active.label("active"), (batches.c.ends_at <= Now()).label("ended"), Now().label("now")
_find = sa.select(batches, *_flags).where(batches.c.id == sa.bindparam("batch"))
_first_replies = (
    sa.select(tasks.c.id, tasks.c.ending, tasks.c.error)
    .where(tasks.c.batch_id == sa.bindparam("batch"), is_finished, tasks.c.ending.is_not(None), ~is_child)
    .order_by(tasks.c.finished_at)
    .limit(sa.bindparam("count"))
)


def latest(connection: sa.Connection, count: int) -> Sequence[int]:
    return connection.scalars(sa.select(batches.c.id).order_by(batches.c.id.desc()).limit(count)).all()


def headlines(connection: sa.Connection, before: int | None, count: int, owner: int | None = None) -> list[Headline]:
    """Newest first. With no owner, everyone's."""
    query = sa.select(batches, *_flags).order_by(batches.c.id.desc()).limit(count)
    query = query if before is None else query.where(batches.c.id < before)
    return list(map(headline, connection.execute(query.where(batches.c.owner == owner) if owner else query)))


def headline(row: Row) -> Headline:
    state: BatchState = "running" if row.active else "stopping" if row.ended else "paused"
    finished_at = None if row.sample else row.finished_at
    if row.loaded < row.total:
        state = "loading"
    elif finished_at:
        state = row.ends_as if row.ends_at and row.ends_at <= finished_at else "finished"
    return Headline(batch_id(row.id), row.source, state, row.total, row.created_at, finished_at)


def pace(connection: sa.Connection, batch: int) -> float | None:
    """Tasks a second, over the latest ones."""
    latest = sa.select(tasks.c.finished_at).where(
        tasks.c.batch_id == batch, is_finished, tasks.c.finished_at > Now() - _PACE_OVER_S
    )
    recent = latest.where(~is_child).order_by(tasks.c.finished_at.desc()).limit(_PACE_OF).subquery()
    count, seconds = connection.execute(sa.select(sa.func.count(), Now() - sa.func.min(recent.c.finished_at))).one()
    return count / seconds if count > 2 and seconds > 0 else None


def has_stopped(connection: sa.Connection, batch: int) -> bool:
    """Whether it has finished, or has paused itself."""
    row = find(connection, batch)
    return row.finished_at is not None or row.pause is not None


def first_replies(connection: sa.Connection, batch: int, count: int) -> Sequence[Row]:
    """Return the `id`, `ending` and `error` of the batch's first tasks that ended with a reply."""
    return connection.execute(_first_replies, {"batch": batch, "count": count}).all()


def has_pending(connection: sa.Connection, batch: int) -> bool:
    return connection.scalar(sa.select(tasks.c.id).where(tasks.c.batch_id == batch, is_pending).limit(1)) is not None


def layout(connection: sa.Connection, batch: int) -> Layout:
    return Layout(**find(connection, batch).layout)


def queues(connection: sa.Connection, batch: int | None) -> Sequence[Row]:
    """Of a batch, or of all that may go on: each busy `queue`, its `tasks`, those `running`, and its best `tier`."""
    columns = sa.func.count().label("tasks"), sa.func.count().filter(is_running).label("running")
    live = sa.select(tasks.c.queue, *columns, sa.func.min(tasks.c.tier).label("tier")).where(is_live)
    wanted = tasks.c.batch_id.is_(None) | tasks.c.batch_id.in_(sa.select(batches.c.id).where(is_active))
    return connection.execute(live.where(tasks.c.batch_id == batch if batch else wanted).group_by(tasks.c.queue)).all()


def self_paused(connection: sa.Connection) -> Sequence[int]:
    """Of the batches that were submitted, and so have nobody waiting to be told."""
    paused = sa.select(batches.c.id).where(batches.c.pause.is_not(None), batches.c.submitted)
    return connection.scalars(paused.order_by(batches.c.id)).all()


def parts(connection: sa.Connection, batch: int) -> dict[str, tuple[int, int]]:
    """By kind of work: how many of the batch's own tasks have finished, and what they cost."""
    query = (
        sa.select(tasks.c.workload, sa.func.count(tasks.c.id.distinct()), total(calls.c.cost))
        .select_from(tasks.outerjoin(calls))
        .where(tasks.c.batch_id == batch, is_finished, tasks.c.workload.is_not(None), ~is_child)
    )
    return {workload: (count, cost) for workload, count, cost in connection.execute(query.group_by(tasks.c.workload))}


def inputs(connection: sa.Connection, batch: int) -> list[str]:
    return [name for name in find(connection, batch).inputs if name != "-"]


def models_called(connection: sa.Connection, batch: int) -> set[tuple[str, str]]:
    """Each configured name, with the provider's name that it stood for at the time."""
    own = batch_rows.join(calls, calls.c.task_id == batch_rows.c.task_id)
    query = sa.select(calls.c.model, calls.c.upstream).select_from(own).where(batch_rows.c.batch_id == batch)
    return {
        (name, upstream)
        for name, upstream in connection.execute(
            query.where(calls.c.ending == Ending.ANSWERED, calls.c.purpose == "answer").distinct()
        )
    }


def models_asked(connection: sa.Connection, batch: int) -> Sequence[str]:
    asked = _paid(batch, calls.c.model).where(calls.c.purpose.not_in(("judge", "classifier", "probe")))
    return connection.scalars(asked.distinct().order_by(calls.c.model)).all()


def submitted_before(connection: sa.Connection, batch: int) -> Sequence[int]:
    """The other batches that any worker will spend money on."""
    return connection.scalars(
        sa.select(batches.c.id).where(is_active, batches.c.submitted, batches.c.id != batch)
    ).all()


def progress(connection: sa.Connection, batch: int) -> Progress:
    row = find(connection, batch)
    counts: dict[str, int] = dict(
        connection.execute(_over(batch, tasks.c.state, sa.func.count()).group_by(tasks.c.state)).all()
    )
    done, running = sum(n for state, n in counts.items() if state not in UNFINISHED), counts.get(State.RUNNING, 0)
    state: BatchState = "running" if row.active else "stopping" if row.ended else "paused"
    if done == row.total:
        state = row.ends_as if counts.get(row.ends_as) else "finished"
    elif row.loaded < row.total:
        state = "loading"
    return Progress(
        batch=batch_id(batch),
        source=row.source,
        state=state,
        total=row.total,
        succeeded=counts.get(State.SUCCEEDED, 0),
        failed=counts.get(State.FAILED, 0),
        cancelled=counts.get(State.CANCELLED, 0),
        expired=counts.get(State.EXPIRED, 0),
        running=running,
        waiting=row.total - done - running,
        at_providers=sum(model.tasks for model in provider_batches.at_providers(connection, batch)),
        cost_usd=to_usd(_cost(connection, batch)),
        why=(Blocker(**row.pause),) if row.pause and state == "paused" else (),
    )


def receipt(connection: sa.Connection, batch: int) -> Receipt:
    now, row = progress(connection, batch), find(connection, batch)
    succeeded = tasks.c.state == State.SUCCEEDED
    reference_cost, cut_off, scored, mean_score = connection.execute(
        _over(
            batch,
            total(tasks.c.reference_cost),
            sa.func.count().filter(tasks.c.ending == Ending.CUT_OFF),
            sa.func.count(tasks.c.score),
            sa.func.avg(tasks.c.score),
        ).where(succeeded)
    ).one()
    most_first = sa.func.count().desc()
    models = _over(batch, tasks.c.model, sa.func.count()).where(succeeded).group_by(tasks.c.model)
    failures = (
        _over(batch, tasks.c.error_code, sa.func.count(), sa.func.min(tasks.c.error), sa.func.min(tasks.c.id))
        .where(tasks.c.state == State.FAILED)
        .group_by(tasks.c.error_code)
    )
    plans = _estimated(batch, quality_estimates.c.plan, sa.func.count()).group_by(quality_estimates.c.plan)
    outages = _over(batch, tasks.c.avoided, sa.func.count()).where(succeeded, tasks.c.avoided.is_not(None))
    spend = _paid(batch, calls.c.purpose, total(calls.c.cost))
    discount = connection.execute(_paid(batch, total(calls.c.discount))).scalar_one() if row.timed_at else 0
    return Receipt(
        batch=now.batch,
        state=now.state,
        total=now.total,
        succeeded=now.succeeded,
        failed=now.failed,
        cancelled=now.cancelled,
        expired=now.expired,
        cut_off=cut_off,
        skipped=row.skipped,
        cost_usd=now.cost_usd,
        unconfirmed_cost_usd=to_usd(_cost(connection, batch, calls.c.ending == Ending.UNKNOWN)),
        budget_usd=None if row.budget is None else to_usd(row.budget),
        reference_cost_usd=to_usd(reference_cost),
        routing_saving_usd=round(to_usd(reference_cost - discount) - now.cost_usd, 9),
        discount_usd=to_usd(discount),
        at_providers=now.at_providers,
        quality=_quality(connection, batch, row.quality),
        scored=scored,
        mean_score=mean_score,
        models=dict(connection.execute(models.order_by(most_first, tasks.c.model)).all()),
        plans=dict(connection.execute(plans.order_by(most_first, quality_estimates.c.plan)).all()),
        spend_usd={purpose: to_usd(cost) for purpose, cost in connection.execute(spend.group_by(calls.c.purpose))},
        failures=tuple(
            FailureGroup(code, rows, example, task_id(task))
            for code, rows, example, task in connection.execute(failures.order_by(most_first))
        ),
        outages=dict(connection.execute(outages.group_by(tasks.c.avoided)).all()),
        why=now.why,
    )


def find(connection: sa.Connection, batch: int) -> Row:
    row = connection.execute(_find, {"batch": batch}).first()
    if row is None:
        raise NotFoundError.of_batch(batch)
    return row


def _over(batch: int, *columns: sa.ColumnElement[Any]) -> Select:
    return sa.select(*columns).select_from(batch_rows.join(tasks)).where(batch_rows.c.batch_id == batch)


def _quality(connection: sa.Connection, batch: int, asked: float | None) -> Quality:
    """Where rows were measured in two ways, as reused ones may have been, the commoner way counts."""
    copies = (
        sa.select(batch_rows.c.task_id, sa.func.count().label("rows"))
        .where(batch_rows.c.batch_id == batch)
        .group_by(batch_rows.c.task_id)
        .subquery()
    )
    # Identical rows share one reply, and so are right or wrong together.
    times = sa.cast(copies.c.rows, sa.Double)
    weights = {"variance": times * times, "seen_variance": times * times, "compared": sa.literal(1.0)}
    sums = sa.select(
        quality_estimates.c.basis,
        *(sa.func.sum(quality_estimates.c[name] * weights.get(name, times)) for name in QualityEstimate._fields),
    )
    sums = sums.select_from(copies.join(quality_estimates, quality_estimates.c.task_id == copies.c.task_id))
    found = connection.execute(
        sums.where(quality_estimates.c.basis != "unmeasured").group_by(quality_estimates.c.basis)
    )
    by_basis = {basis: QualityEstimate(*values) for basis, *values in found if values[0]}
    if not by_basis:
        return Quality()
    basis, quality_estimate = max(by_basis.items(), key=lambda item: item[1].tasks)
    if not quality_estimate.is_evidence:
        return Quality()
    # A pilot's rows, and reused ones, may have been planned for another target than the one asked for now.
    planned = _estimated(batch, sa.func.min(quality_estimates.c.target)).where(quality_estimates.c.basis == basis)
    target = connection.scalar(planned) if asked is None else asked
    estimate, low, high = (min(value, 1) if basis == "agreement" else value for value in quality_estimate.quality())
    references = connection.scalars(
        _estimated(batch, quality_estimates.c.reference).where(quality_estimates.c.basis == basis).distinct()
    )
    return Quality(
        estimate,
        low,
        high,
        basis,
        target,
        round(quality_estimate.tasks),
        round(quality_estimate.compared),
        tuple(sorted(references)),
    )


def _estimated(batch: int, *columns: sa.ColumnElement[Any]) -> Select:
    own = batch_rows.join(quality_estimates, quality_estimates.c.task_id == batch_rows.c.task_id)
    return sa.select(*columns).select_from(own).where(batch_rows.c.batch_id == batch, ~batch_rows.c.repeat)


def _paid(batch: int, *columns: sa.ColumnElement[Any]) -> Select:
    own = batch_rows.join(calls, calls.c.task_id == batch_rows.c.task_id)
    return sa.select(*columns).select_from(own).where(batch_rows.c.batch_id == batch, ~batch_rows.c.repeat)


def _cost(connection: sa.Connection, batch: int, *conditions: sa.ColumnElement[bool]) -> int:
    return int(connection.execute(_paid(batch, total(calls.c.cost)).where(*conditions)).scalar_one())
