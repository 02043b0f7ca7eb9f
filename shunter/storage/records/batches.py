"""Storing a checked file as a batch. A row whose request is already stored shares that task."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import sqlalchemy as sa

from shunter.intake.batch import CheckedFile, CheckedRow
from shunter.storage import bulk
from shunter.storage.database import Database, insert_if_absent
from shunter.storage.queue import dispatch, lifecycle, reopening
from shunter.storage.records import idempotency, scoring
from shunter.storage.sql import Now, Row, among
from shunter.storage.tables import batch_rows, batches, is_active, requests, tasks
from shunter.tasks.options.run_options import RunOptions
from shunter.tasks.outcome import BAD_REPLIES, Ending
from shunter.tasks.result import Blocker
from shunter.tasks.states import UNFINISHED, State
from shunter.tasks.text import digest

_CHUNK = 1000
_stored = (
    sa.select(
        *tasks.c["id", "key", "state", "ending", "error_code"], requests.c.expected, *batches.c["source", "inputs"]
    )
    .select_from(tasks.join(requests).join(batches))
    .where(among(tasks.c.key, "keys"))
    .order_by(tasks.c.ending.is_not_distinct_from(Ending.ANSWERED), tasks.c.id)
    .with_for_update(of=tasks, read=True, key_share=True)  # Against `prune`.
)


def store(
    database: Database,
    file: CheckedFile,
    run_options: RunOptions,
    quality: float | None,
    answer_field: str | None,
    sample: int | None = None,
) -> int:
    """Returns the batch's id. It does not start until `release` or `take_over`.

    The rows go in by short transactions. After a crash, or from two processes at once, the same file
    still makes one batch.
    """
    this = batches.c.fingerprint == file.fingerprint
    with database.write() as connection:
        key = run_options.idempotency_key
        earlier = idempotency.claim(connection, "batch", key, file.fingerprint) if key else None
        handed_over = batches.c.submitted | (batches.c.ends_as == State.CANCELLED)
        if earlier and connection.scalar(
            sa.select(batches.c.id).where(this, batches.c.loaded == file.total, handed_over)
        ):
            return earlier  # A client that repeats its request must not undo a cancel, or run anything again.
        if connection.scalar(sa.select(batches.c.id).where(this)) is None:
            insert_if_absent(
                connection,
                batches,
                fingerprint=file.fingerprint,
                owner=run_options.owner,
                source=file.source,
                inputs=[],
                layout=asdict(file.layout),
                total=file.total,
                loaded=0,
                workload_name=file.workload_name,
                routed=file.routed,
                models=[],
                made=0,
                labelled=0,
                learned=0,
                skipped=file.skipped,
                submitted=False,
                foreground_until=0,
                priority=0,
                passed_early_check=False,
                created_at=Now(),
            )
        batch, inputs = connection.execute(sa.select(batches.c.id, batches.c.inputs).where(this)).one()
        changes = {"quality": quality, "skipped": file.skipped, "inputs": sorted({*inputs, *file.inputs})}
        connection.execute(
            batches.update().where(this).values(changes | {"sample": sample, "models": sorted(file.models)})
        )
        if key:
            idempotency.bind(connection, "batch", key, batch)
    made = 0
    while True:
        with database.write() as connection:
            position = sa.select(*batches.c["id", "loaded", "ends_at"]).where(this).with_for_update(key_share=True)
            batch, loaded, ends_at = connection.execute(position).one()
            if loaded == file.total:
                reopening.resume(connection, batch, run_options, all_new=made == file.total and ends_at is None)
                return int(batch)
            rows = file.rows(loaded, _CHUNK)
            made += _store_rows(connection, batch, file.source, rows, run_options, answer_field)
            connection.execute(batches.update().where(this).values(loaded=loaded + len(rows)))


def store_task(connection: sa.Connection, task: lifecycle.NewTask, run_options: RunOptions) -> int:
    """A task outside any batch."""
    key = run_options.idempotency_key
    if key and (earlier := idempotency.claim(connection, "task", key, digest(task.request, task.expected))):
        return earlier
    (made,) = lifecycle.create(connection, [task], run_options=run_options)
    if key:
        idempotency.bind(connection, "task", key, made)
    return made


def release(connection: sa.Connection, batch: int) -> None:
    """Let any workers run the batch, with nobody watching."""
    connection.execute(batches.update().where(batches.c.id == batch).values(submitted=True))
    dispatch.adopt(connection, batch)


def renew_foreground(connection: sa.Connection, batch: int, seconds: float) -> None:
    """Let the batch go on for this long. It is a lease, held by the `run` that waits for the batch."""
    connection.execute(batches.update().where(batches.c.id == batch).values(foreground_until=Now() + seconds))


def any_in_foreground(connection: sa.Connection) -> bool:
    """Whether a `run` waits for some batch."""
    return bool(connection.scalar(sa.select(sa.exists().where(is_active, batches.c.foreground_until > Now()))))


def take_over(connection: sa.Connection, batch: int, seconds: float) -> None:
    """Attend the batch in place of earlier versions of its file, whose changed rows must not be paid for."""
    source = connection.scalar(sa.select(batches.c.source).where(batches.c.id == batch))
    connection.execute(batches.update().where(batches.c.source == source).values(foreground_until=0))
    renew_foreground(connection, batch, seconds)
    dispatch.park(connection)
    dispatch.adopt(connection, batch)


def pause(connection: sa.Connection, batch: int, cause: Blocker) -> None:
    """Stop the batch until it is run, submitted or retried again."""
    connection.execute(batches.update().where(batches.c.id == batch).values(pause=asdict(cause)))


def pass_early_check(connection: sa.Connection, batch: int) -> None:
    connection.execute(batches.update().where(batches.c.id == batch).values(passed_early_check=True))


def abandon_all(connection: sa.Connection) -> None:
    """A `run` that is still alive renews its lease within moments."""
    connection.execute(batches.update().where(batches.c.foreground_until > 0).values(foreground_until=0))


def _store_rows(
    connection: sa.Connection,
    batch: int,
    source: str,
    rows: Sequence[CheckedRow],
    run_options: RunOptions,
    answer_field: str | None,
) -> int:
    """Returns the number of new tasks."""
    shared = _serving(connection, source, rows)
    for row in rows:
        if (task := shared.get(row.key)) and row.expected not in (None, task.expected) and not row.repeat:
            scoring.rescore(connection, task.id, expected=row.expected, answer_field=answer_field)

    fresh = [
        lifecycle.NewTask(r.request, r.expected, r.key, r.subject) for r in rows if r.key not in shared and not r.repeat
    ]
    ids = {key: task.id for key, task in shared.items()}
    ids |= dict(
        zip((task.key or "" for task in fresh), lifecycle.create(connection, fresh, batch, run_options), strict=True)
    )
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
    bulk.insert(connection, batch_rows, links, batch_id=batch)
    return len(fresh)


def unpaid(database: Database, file: CheckedFile) -> Iterator[CheckedRow]:
    """The rows that running the file would pay for."""
    start = 0
    while rows := file.rows(start, _CHUNK):
        start += len(rows)
        with database.read() as connection:
            done = {
                key for key, task in _serving(connection, file.source, rows).items() if task.state not in UNFINISHED
            }
        yield from (row for row in rows if row.key not in done and not row.repeat)


def _serving(connection: sa.Connection, source: str, rows: Sequence[CheckedRow]) -> dict[str, Row]:
    stored = connection.execute(_stored, {"keys": [row.key for row in rows]})
    return {task.key: task for task in stored if _can_serve(task, source)}


def _can_serve(task: Row, source: str) -> bool:
    """A bad reply is never handed to another file. Its own file keeps it, so an edit pays only for edits."""
    if task.state in UNFINISHED or (task.state, task.ending) == (State.SUCCEEDED, Ending.ANSWERED):
        return True
    paid_for = task.state == State.SUCCEEDED or task.error_code in BAD_REPLIES
    return paid_for and source in (task.source, *task.inputs)
