"""Setting a batch going again, with those of its ended rows that deserve another try."""

from typing import Any

import sqlalchemy as sa

from shunter.storage.sql import Now, one_of
from shunter.storage.tables import (
    batch_rows,
    batches,
    is_turn,
    is_unfinished,
    quality_estimates,
    requests,
    tasks,
)
from shunter.tasks.options.run_options import RunOptions
from shunter.tasks.outcome import BAD_REPLIES, Ending
from shunter.tasks.states import CLASSIFY, Phase, State

_CHUNK = 500

_failed = tasks.c.state == State.FAILED
_stopped = one_of(tasks.c.state, State.CANCELLED, State.EXPIRED)
# A turn that succeeded is part of its conversation, and later turns have built on it.
_cut_off = (tasks.c.ending == Ending.CUT_OFF) & (_failed | ((tasks.c.state == State.SUCCEEDED) & ~is_turn))
_unanswered = _stopped | (_failed & tasks.c.error_code.not_in(BAD_REPLIES))
_child = tasks.alias("child")
_lacks_a_child = sa.exists().where(_child.c.parent_id == tasks.c.id, _child.c.state != State.SUCCEEDED)
_incomplete = (tasks.c.state == State.SUCCEEDED) & tasks.c.material.is_not(None) & ~is_turn & _lacks_a_child
_disappointing = _stopped | _failed | _cut_off | _incomplete


def resume(connection: sa.Connection, batch: int, run_options: RunOptions, *, all_new: bool) -> None:
    """Rows that ended with no reply run again, since the key or the server may have been mended."""
    if all_new:
        _apply_run_options(connection, batch, run_options)
        # It may have ended once, and been half pruned.
        connection.execute(batches.update().where(batches.c.id == batch).values(finished_at=None))
    else:
        _reopen_batch(connection, batch, run_options, _unanswered)


def retry(connection: sa.Connection, batch: int, run_options: RunOptions, max_tokens: int | None) -> None:
    """Rows with a bad or cut-off reply run again too."""
    connection.execute(batches.update().where(batches.c.id == batch).values(sample=None))
    if max_tokens:
        _lengthen(connection, tasks.c.id.in_(_tasks_of(batch)), max_tokens)
    _reopen_batch(connection, batch, run_options, _disappointing)


def retry_task(connection: sa.Connection, task: int, max_tokens: int | None) -> bool:
    """For a task outside any batch."""
    if max_tokens:
        _lengthen(connection, tasks.c.id == task, max_tokens)
    return bool(_reopen_trees(connection, tasks.c.id == task, _disappointing, {}))


def _apply_run_options(connection: sa.Connection, batch: int, run_options: RunOptions) -> None:
    """Store the options that were given, and lift the batch's pause and any deadline that has passed."""
    this = batches.update().where(batches.c.id == batch)
    connection.execute(this.where(batches.c.ends_at <= Now()).values(ends_at=None, ends_as=None))
    given = {
        "budget": run_options.budget,
        "priority": run_options.priority,
        "passed_early_check": run_options.keep_going or None,
        "webhook": run_options.webhook,
    }
    changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    if run_options.deadline_s:
        changes |= {
            "ends_at": Now() + run_options.deadline_s,
            "ends_as": State.EXPIRED,
            "timed_at": Now(),
            "gone_live": False,
        }
    connection.execute(this.values(pause=None, notified=None, **changes))


def _reopen_batch(
    connection: sa.Connection, batch: int, run_options: RunOptions, which: sa.ColumnElement[bool]
) -> None:
    this = batches.update().where(batches.c.id == batch)
    _apply_run_options(connection, batch, run_options)
    # Another file may have had the same request answered since, or have it under way.
    twin = tasks.alias("twin")
    usable = (twin.c.state == State.SUCCEEDED) & (twin.c.ending == Ending.ANSWERED) | twin.c.finished_at.is_(None)
    better = (
        sa.select(sa.func.max(twin.c.id))
        .select_from(tasks.join(twin, twin.c.key == tasks.c.key))
        .where(tasks.c.id == batch_rows.c.task_id, which, usable)
        .scalar_subquery()
    )
    connection.execute(
        batch_rows.update().where(batch_rows.c.batch_id == batch, better.is_not(None)).values(task_id=better)
    )

    own = tasks.c.id.in_(_tasks_of(batch))
    again = connection.execute(sa.select(sa.func.count()).where(own, which, ~_stopped)).scalar_one()
    _reopen_trees(connection, own, which, {"batch_id": batch})
    waiting = connection.scalar(sa.select(tasks.c.id).where(own, is_unfinished).limit(1)) is not None
    connection.execute(
        this.values(
            learned=sa.case((batches.c.learned > again, batches.c.learned - again), else_=0),
            finished_at=None if waiting else sa.func.coalesce(batches.c.finished_at, Now()),
        )
    )


def _reopen_trees(
    connection: sa.Connection, among: sa.ColumnElement[bool], which: sa.ColumnElement[bool], changes: dict[str, Any]
) -> int:
    """A parent goes on from its last round. Children with no answer run again, whatever their round."""
    sibling, parents = tasks.alias("sibling"), tasks.c.material.is_not(None)
    last_round = (
        sa.select(sa.func.max(sibling.c.round)).where(sibling.c.parent_id == tasks.c.parent_id).scalar_subquery()
    )
    roots = connection.scalars(sa.select(tasks.c.id).where(among, which, parents)).all()
    # The parents go first, while what is wrong with their children still shows.
    reopened, waiting = _reopen(connection, among & which, changes), list(roots)
    while waiting:
        children = tasks.c.parent_id.in_(waiting[-_CHUNK:])
        again = _stopped | _failed | (which & (tasks.c.round == last_round))
        del waiting[-_CHUNK:]
        waiting += connection.scalars(sa.select(tasks.c.id).where(children, parents, again | is_unfinished))
        connection.execute(tasks.update().where(children, is_unfinished).values(ends_at=None, ends_as=None, **changes))
        _reopen(connection, children & again, changes)
    return reopened


def _reopen(connection: sa.Connection, which: sa.ColumnElement[bool], changes: dict[str, Any]) -> int:
    """ended → pending. A task that was only stopped keeps its plan, and the replies that it has paid for."""
    connection.execute(
        quality_estimates.delete().where(quality_estimates.c.task_id.in_(sa.select(tasks.c.id).where(which)))
    )
    cleared = dict.fromkeys(("error_code", "error", "ending", "reply", "score", "ends_at", "ends_as", "finished_at"))
    reopen = tasks.update().values(state=State.PENDING, epoch=tasks.c.epoch + 1, retries=0, refusals=0, crashes=0)
    reopen = reopen.values(phase=sa.case((tasks.c.phase == Phase.HELD, Phase.UNDER_WAY), else_=tasks.c.phase))
    reopen = reopen.values(cleared | changes | {"failed_models": None, "notified": None})
    reopen = reopen.values(earlier_reply=sa.func.coalesce(tasks.c.reply, tasks.c.earlier_reply))
    afresh = reopen.where(which).values(queue=CLASSIFY, avoided=None)
    return connection.execute(reopen.where(which, _stopped)).rowcount + connection.execute(afresh).rowcount


def _lengthen(connection: sa.Connection, among: sa.ColumnElement[bool], max_tokens: int) -> None:
    """Rows that were cut off get the new limit, as do those still to come. They keep their keys."""
    among |= tasks.c.root_id.in_(sa.select(tasks.c.id).where(among).correlate(None)) & _cut_off
    page = (
        sa.select(requests.c.task_id, requests.c.request)
        .select_from(tasks.join(requests))
        .where(among, _disappointing | is_unfinished, tasks.c.id > sa.bindparam("after"))
        .order_by(tasks.c.id)
        .limit(_CHUNK)
    )
    change, after = requests.update().where(requests.c.task_id == sa.bindparam("task")), 0
    while rows := connection.execute(page, {"after": after}).all():
        connection.execute(
            change, [{"task": n, "request": request | {"max_tokens": max_tokens}} for n, request in rows]
        )
        after = rows[-1].task_id


def _tasks_of(batch: int) -> sa.Select[int]:
    return sa.select(batch_rows.c.task_id).where(batch_rows.c.batch_id == batch)
