"""The dispatcher's changes of state. Any number of dispatchers may make them at once.

Rows that another transaction holds are skipped, never waited for, so none of this can deadlock.
"""

import math
from collections.abc import Collection, Sequence

import sqlalchemy as sa

from shunter.storage import ledger, schedules, vetting
from shunter.storage.sql import Now, Select, among, chosen_by, one_of
from shunter.storage.tables import (
    HELD,
    UNDER_WAY,
    batch_rows,
    batches,
    is_active,
    is_child,
    is_finished,
    is_held,
    is_live,
    is_pending,
    is_queued,
    is_running,
    is_turn,
    is_unfinished,
    requests,
    tasks,
    traces,
)
from shunter.tasks.states import CLASSIFY, CONDUCT, LIVE, UNFINISHED, State, TaskRef, model_queue, tier

_AT_ONCE = 1000
_FIRST_WINDOW = 32
_MOST_BOUND = 10_000
_LONGEST_BACKOFF = 16

_active_batches = sa.select(batches.c.id).where(is_active)
_is_orphan = tasks.c.batch_id.is_not(None) & tasks.c.batch_id.not_in(_active_batches)
_is_due = is_live & (tasks.c.due_at <= Now())

_other = tasks.alias("other")
_same_conversation = (_other.c.conversation == tasks.c.conversation) & _other.c.conversation.is_not(None)
_is_next_turn = ~sa.exists().where(_same_conversation, one_of(_other.c.state, *LIVE)) & ~sa.exists().where(
    _same_conversation,
    one_of(_other.c.state, State.PENDING),
    _other.c.id < tasks.c.id,
    # A turn in a run that was abandoned must not block its conversation for ever.
    _other.c.batch_id.is_(None) | _other.c.batch_id.in_(_active_batches),
)


_is_waiting = tasks.c.material.is_not(None) & sa.exists().where(
    _other.c.parent_id == tasks.c.id, one_of(_other.c.state, *UNFINISHED)
)


def _select(*conditions: sa.ColumnElement[bool]) -> Select:
    return sa.select(tasks.c.id).where(*conditions).with_for_update(of=tasks, key_share=True, skip_locked=True)


def _update(which: Select) -> sa.Update:
    return tasks.update().where(chosen_by(tasks.c.id, which.correlate(None)))


_MOVED = {"epoch": tasks.c.epoch + 1, "sends": 0}
_QUEUED = _MOVED | {"state": State.QUEUED, "due_at": Now(), "since": Now()}
_move = tasks.update().where(among(tasks.c.id, "ids")).values(_MOVED)
_enqueue = _move.values(_QUEUED)
_admissible = _select(is_pending, ~is_turn | _is_next_turn, ~_is_waiting).limit(sa.bindparam("room"))
_admit_alone = _update(_admissible.where(tasks.c.batch_id.is_(None)).order_by(tasks.c.tier, tasks.c.id)).values(_QUEUED)
_admissible_of_batch = _admissible.where(tasks.c.batch_id == sa.bindparam("batch"), tasks.c.rank < HELD).order_by(
    tasks.c.rank
)
_windows = _active_batches.add_columns(
    *batches.c["routed", "learned", "sample", "priority", "vetted", "models"], *schedules.COLUMNS
).with_for_update(key_share=True, skip_locked=True)
_live_counts = sa.select(tasks.c.batch_id, sa.func.count()).where(is_live).group_by(tasks.c.batch_id)
_bound_counts = _live_counts.where(tasks.c.options.is_(None), tasks.c.queue.in_(sa.bindparam("queues", expanding=True)))
_wake = _update(_select(_is_due, tasks.c.state == State.SCHEDULED).limit(_AT_ONCE)).values(_QUEUED)
_any_live = sa.select(tasks.c.id).where(is_live).order_by(tasks.c.due_at).limit(1)
_backoff = sa.case({0: 1, 1: 2, 2: 4, 3: 8}, value=tasks.c.sends, else_=_LONGEST_BACKOFF)
_stamp = (
    _update(_select(_is_due, tasks.c.state == State.QUEUED).order_by(tasks.c.due_at).limit(_AT_ONCE))
    .values(sends=tasks.c.sends + 1, due_at=Now() + _backoff * sa.bindparam("seconds", type_=sa.Double))
    .returning(*tasks.c["queue", "id", "epoch"])
)


def admit(connection: sa.Connection, window: int, down: Collection[str] = (), batch_apis: Collection[str] = ()) -> int:
    """pending → queued: every task outside a batch, and a batch's tasks up to its window.

    Tasks that are bound to a model which is `down` make way for the rows of other models.

    Returns the number of active batches. Raises `IntegrityError` if another dispatcher started a turn of
    the same conversation at the same moment; the next round then sees that turn.
    """
    connection.execute(_admit_alone, {"room": _AT_ONCE})
    active = connection.execute(_windows).all()
    live = dict(connection.execute(_live_counts).all()) if active else {}
    bound = dict(connection.execute(_bound_counts, {"queues": list(map(model_queue, down))}).all()) if down else {}
    for row in active:
        batch, routed, learned, sample, priority, vetted, models = row[:7]
        if not vetted and not vetting.may_go_on(connection, batch):
            continue
        # A routed batch starts slowly, or its first hundreds of tasks would all be planned with nothing learned.
        room = min(window, _FIRST_WINDOW + learned // 4 if routed and not sample else window) - live.get(batch, 0)
        if not set(models) <= set(down):
            room += min(_MOST_BOUND, bound.get(batch, 0))
        if sample:
            room = min(room, _left_of_pilot(connection, batch, sample, busy=batch in live))
        if (schedule := schedules.of(row)) and schedule.ships and not set(models).isdisjoint(batch_apis):
            room = _left_of_wave(connection, batch, schedule.wave - live.get(batch, 0), window - live.get(batch, 0))
        if room > 0:
            admitted = connection.scalars(_admissible_of_batch, {"batch": batch, "room": min(room, _AT_ONCE)}).all()
            _change(connection, _enqueue, admitted, tier=tier(priority, interactive=False))
            if not admitted and batch not in live and not finish_if_done(connection, batch):
                adopt(connection, batch)
    return len(active)


def _left_of_wave(connection: sa.Connection, batch: int, wave: float, room: int) -> int:
    """Rows that have begun come first in rank, and go on whatever the wave. A row is in it until it is learned from."""
    if wave >= math.inf or room <= 0:
        return room
    pending = sa.select(sa.func.count()).where(is_pending, tasks.c.batch_id == batch)
    held, resuming = (
        connection.execute(pending.where(tasks.c.rank == rank)).scalar_one() for rank in (HELD, UNDER_WAY)
    )
    unlearned = sa.select(sa.func.count()).select_from(traces.join(tasks)).where(tasks.c.batch_id == batch)
    return min(room, max(resuming, int(wave - held - connection.execute(unlearned).scalar_one())))


def finish_if_done(connection: sa.Connection, batch: int) -> bool:
    waiting = sa.select(batch_rows.c.task_id).join(tasks).where(batch_rows.c.batch_id == batch, is_unfinished)
    if done := connection.scalar(waiting.limit(1)) is None:
        unmarked = batches.update().where(batches.c.id == batch, batches.c.finished_at.is_(None))
        connection.execute(unmarked.values(finished_at=Now()))
    return done


def wake(connection: sa.Connection) -> None:
    """scheduled → queued, when its time has come."""
    connection.execute(_wake)


def take_back(connection: sa.Connection, *, everything: bool = False, only_stopped: bool = False) -> Sequence[int]:
    """running → queued, when the lease has passed, or at once when every worker is known to be gone."""
    lapsed = _select(is_running, is_live if everything else _is_due)
    stopped = (tasks.c.ends_at <= Now()) | tasks.c.batch_id.in_(
        sa.select(batches.c.id).where(batches.c.ends_at <= Now())
    )
    ids = connection.scalars(lapsed.where(stopped) if only_stopped else lapsed).all()
    # They keep their place at the head of the queue.
    _change(connection, _move.values(state=State.QUEUED, due_at=Now(), crashes=tasks.c.crashes + 1), ids)
    if ids:
        ledger.write_off(connection, ids)
    return ids


def park(connection: sa.Connection) -> None:
    """queued or scheduled → pending, when nobody wants the batch to go on for now. The plan keeps its place."""
    ids = connection.scalars(_select(is_live, tasks.c.state != State.RUNNING, _is_orphan)).all()
    _change(connection, _move.values(state=State.PENDING, due_at=None), ids)


def adopt(connection: sa.Connection, batch: int) -> None:
    """Give the batch the waiting tasks that it shares with batches that are not going on."""
    shared = sa.select(batch_rows.c.task_id).where(batch_rows.c.batch_id == batch)
    orphans = _select(is_pending, _is_orphan, sa.func.coalesce(tasks.c.root_id, tasks.c.id).in_(shared)).correlate(None)
    moved = connection.scalars(
        tasks.update().where(tasks.c.id.in_(orphans)).values(batch_id=batch).returning(tasks.c.id)
    ).all()
    if moved:
        own = (
            sa.select(sa.func.count())
            .select_from(tasks.join(requests))
            .where(tasks.c.batch_id == batch, tasks.c.id.in_(shared))
        )
        made, labelled = (connection.scalar(query) for query in (own, own.where(requests.c.expected.is_not(None))))
        connection.execute(batches.update().where(batches.c.id == batch).values(made=made, labelled=labelled))


def reclassify_strays(connection: sa.Connection, models: Collection[str], *, parked: bool = True) -> None:
    """Route again the tasks that wait for a model which the config no longer has."""
    known = [CLASSIFY, CONDUCT, *map(model_queue, models)]
    ids = connection.scalars(_select(is_live, tasks.c.state != State.RUNNING, tasks.c.queue.not_in(known))).all()
    _change(connection, _enqueue.values(queue=CLASSIFY, attempts=0), ids)
    ids = (
        connection.scalars(_select(is_pending, tasks.c.queue.not_in(known), tasks.c.parcel_id.is_(None))).all()
        if parked
        else ()
    )
    rank = sa.case((is_held, UNDER_WAY), else_=tasks.c.rank)
    _change(connection, _move.values(queue=CLASSIFY, attempts=0, rank=rank), ids)


def suspect_unrouted(connection: sa.Connection, crashes: int) -> None:
    """For a router that starts: the one before it may have died of one of the tasks that it left."""
    ids = connection.scalars(_select(is_queued, tasks.c.queue == CLASSIFY, tasks.c.crashes < crashes)).all()
    _change(connection, _move.values(crashes=crashes, due_at=Now()), ids)


def unsent(connection: sa.Connection, resend_s: float) -> list[tuple[str, TaskRef]]:
    """The outbox: queued tasks that were never published, or whose message seems lost.

    They are stamped as sent. Each is due again if it stays queued, at doubling intervals.
    """
    stamped = connection.execute(_stamp, {"seconds": resend_s}).all()
    return [(queue, TaskRef(task, epoch)) for queue, task, epoch in stamped]


def anything_live(connection: sa.Connection) -> bool:
    return connection.scalar(_any_live) is not None


def _left_of_pilot(connection: sa.Connection, batch: int, sample: int, *, busy: bool) -> int:
    """How many more rows may begin. Those that have begun go on regardless."""
    rows, under_way = sa.select(sa.func.count()).where(tasks.c.batch_id == batch, ~is_child), tasks.c.rank == UNDER_WAY
    counts = (rows.where(state).scalar_subquery() for state in (is_finished, is_live, is_pending & under_way))
    left: int = sample - sum(connection.execute(sa.select(*counts)).one())
    resumed = connection.scalars(_admissible_of_batch.where(under_way), {"batch": batch, "room": _AT_ONCE}).all()
    _change(connection, _enqueue, resumed)
    if left <= 0 and not busy and not resumed:
        connection.execute(batches.update().where(batches.c.id == batch).values(finished_at=Now()))
    return left


def _change(connection: sa.Connection, statement: sa.Update, ids: Sequence[int], **values: int) -> None:
    for start in range(0, len(ids), _AT_ONCE):
        connection.execute(statement, {"ids": ids[start : start + _AT_ONCE], **values})
