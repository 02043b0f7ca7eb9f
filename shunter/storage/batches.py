"""Storing a checked file as a batch. A row whose request is already stored shares that task."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import sqlalchemy as sa

from shunter.storage import dispatch, lifecycle, scoring
from shunter.storage.database import Database, insert_if_absent
from shunter.storage.sql import Now, Row
from shunter.storage.tables import batch_rows, batches, requests, tasks
from shunter.tasks.files.intake import CheckedFile, CheckedRow
from shunter.tasks.outcome import BAD_REPLIES, Ending
from shunter.tasks.states import CLASSIFY, UNFINISHED, State

_CHUNK = 500


def store(
    database: Database, file: CheckedFile, quality: float | None, answer_field: str | None, sample: int | None = None
) -> int:
    """Returns the batch's id. It does not start until `release` or `take_over`.

    The rows go in by short transactions. After a crash, or from two processes at once, the same file
    still makes one batch.
    """
    this = batches.c.fingerprint == file.fingerprint
    with database.write() as connection:
        if connection.scalar(sa.select(batches.c.id).where(this)) is None:
            insert_if_absent(
                connection,
                batches,
                fingerprint=file.fingerprint,
                source=file.source,
                inputs=[],
                layout=asdict(file.layout),
                total=file.total,
                loaded=0,
                kind=file.kind,
                routed=file.routed,
                made=0,
                labelled=0,
                learned=0,
                skipped=file.skipped,
                submitted=False,
                attended_until=0,
                created_at=Now(),
            )
        inputs = sorted({*connection.execute(sa.select(batches.c.inputs).where(this)).scalar_one(), *file.inputs})
        connection.execute(
            batches.update().where(this).values(quality=quality, skipped=file.skipped, inputs=inputs, sample=sample)
        )
    while True:
        with database.write() as connection:
            position = sa.select(batches.c.id, batches.c.loaded).where(this).with_for_update(key_share=True)
            batch, loaded = connection.execute(position).one()
            if loaded == file.total:
                _reopen_unanswered(connection, batch)
                return int(batch)
            rows = file.rows(loaded, _CHUNK)
            _store_rows(connection, batch, file.source, rows, answer_field)
            connection.execute(batches.update().where(this).values(loaded=loaded + len(rows)))


def release(connection: sa.Connection, batch: int) -> None:
    """Let any workers run the batch, with nobody watching."""
    connection.execute(batches.update().where(batches.c.id == batch).values(submitted=True))
    dispatch.adopt(connection, batch)


def attend(connection: sa.Connection, batch: int, seconds: float) -> None:
    """Let the batch go on for this long. It is a lease, held by the `run` that waits for the batch."""
    connection.execute(batches.update().where(batches.c.id == batch).values(attended_until=Now() + seconds))


def take_over(connection: sa.Connection, batch: int, seconds: float) -> None:
    """Attend the batch in place of earlier versions of its file, whose changed rows must not be paid for."""
    source = connection.scalar(sa.select(batches.c.source).where(batches.c.id == batch))
    connection.execute(batches.update().where(batches.c.source == source).values(attended_until=0))
    attend(connection, batch, seconds)
    dispatch.park(connection)
    dispatch.adopt(connection, batch)


def abandon_all(connection: sa.Connection) -> None:
    """A `run` that is still alive renews its lease within moments."""
    connection.execute(batches.update().where(batches.c.attended_until > 0).values(attended_until=0))


def _store_rows(
    connection: sa.Connection, batch: int, source: str, rows: Sequence[CheckedRow], answer_field: str | None
) -> None:
    shared = _serving(connection, source, rows)
    for row in rows:
        if (task := shared.get(row.key)) and row.expected not in (None, task.expected) and not row.repeat:
            scoring.rescore(connection, task.id, expected=row.expected, answer_field=answer_field)

    fresh = [
        lifecycle.NewTask(r.request, r.expected, r.key, r.subject) for r in rows if r.key not in shared and not r.repeat
    ]
    ids = {key: task.id for key, task in shared.items()}
    ids |= dict(zip((task.key or "" for task in fresh), lifecycle.create(connection, fresh, batch), strict=True))
    labelled = sum(task.expected is not None for task in fresh)
    counts = {"made": batches.c.made + len(fresh), "labelled": batches.c.labelled + labelled}
    connection.execute(batches.update().where(batches.c.id == batch).values(counts))
    if lost := [row.key for row in rows if row.key not in ids]:
        # Repeats of a row whose task has failed since it was stored.
        ids |= dict(connection.execute(sa.select(tasks.c.key, tasks.c.id).where(tasks.c.key.in_(lost))).all())
    links = [
        {
            "position": row.position,
            "task_id": ids[row.key],
            "repeat": row.repeat,
            "custom_id": row.id,
            "fields": row.fields,
        }
        for row in rows
    ]
    connection.execute(batch_rows.insert().values(batch_id=batch), links)


def unpaid(database: Database, file: CheckedFile) -> Iterator[CheckedRow]:
    """The rows that running the file would pay for."""
    for start in range(0, file.total, _CHUNK):
        rows = file.rows(start, _CHUNK)
        with database.read() as connection:
            done = {
                key for key, task in _serving(connection, file.source, rows).items() if task.state not in UNFINISHED
            }
        yield from (row for row in rows if row.key not in done and not row.repeat)


def _serving(connection: sa.Connection, source: str, rows: Sequence[CheckedRow]) -> dict[str, Row]:
    stored = connection.execute(
        sa.select(
            *tasks.c["id", "key", "state", "ending", "error_code"], requests.c.expected, *batches.c["source", "inputs"]
        )
        .select_from(tasks.join(requests).join(batches))
        .where(tasks.c.key.in_([row.key for row in rows]))
        .order_by(tasks.c.ending.is_not_distinct_from(Ending.ANSWERED), tasks.c.id)
    )
    return {task.key: task for task in stored if _can_serve(task, source)}


def _can_serve(task: Row, source: str) -> bool:
    """A bad reply is never handed to another file. Its own file keeps it, so an edit pays only for edits."""
    if task.state in UNFINISHED or (task.state, task.ending) == (State.SUCCEEDED, Ending.ANSWERED):
        return True
    paid_for = task.state == State.SUCCEEDED or task.error_code in BAD_REPLIES
    return paid_for and source in (task.source, *task.inputs)


def _reopen_unanswered(connection: sa.Connection, batch: int) -> None:
    """failed → pending, for rows whose failure was no reply's fault: the key or the server may be mended."""
    unanswered = (tasks.c.state == State.FAILED) & tasks.c.error_code.not_in(BAD_REPLIES)
    twin = tasks.alias("twin")
    # Another file may have had the same request answered since.
    answered_twin = (
        sa.select(sa.func.max(twin.c.id))
        .select_from(tasks.join(twin, twin.c.key == tasks.c.key))
        .where(
            tasks.c.id == batch_rows.c.task_id,
            unanswered,
            twin.c.ending == Ending.ANSWERED,
            twin.c.state == State.SUCCEEDED,
        )
        .scalar_subquery()
    )
    connection.execute(
        batch_rows.update()
        .where(batch_rows.c.batch_id == batch, answered_twin.is_not(None))
        .values(task_id=answered_twin)
    )
    own = sa.select(batch_rows.c.task_id).where(batch_rows.c.batch_id == batch)
    reopened = connection.execute(
        tasks.update()
        .where(tasks.c.id.in_(own), unanswered)
        .values(state=State.PENDING, epoch=tasks.c.epoch + 1, batch_id=batch, queue=CLASSIFY, attempts=0)
        .values(failed_models=None, error_code=None, error=None, finished_at=None)
    )
    unlearned = sa.case((batches.c.learned > reopened.rowcount, batches.c.learned - reopened.rowcount), else_=0)
    connection.execute(batches.update().where(batches.c.id == batch).values(learned=unlearned))
    waiting = sa.select(tasks.c.id).where(tasks.c.id.in_(own), tasks.c.state.in_(UNFINISHED)).limit(1)
    if connection.scalar(waiting) is not None:
        connection.execute(batches.update().where(batches.c.id == batch).values(finished_at=None))
    else:
        finished_at = sa.func.coalesce(batches.c.finished_at, Now())
        connection.execute(batches.update().where(batches.c.id == batch).values(finished_at=finished_at))
