"""Storing the rows of a batch of embeddings. Rows that are not known yet are packed, many to a task."""

import collections
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from shunter.intake.batch import CheckedRow
from shunter.storage import bulk
from shunter.storage.queue import lifecycle
from shunter.storage.records import embeddings
from shunter.storage.records.embeddings import Place
from shunter.storage.sql import among
from shunter.storage.tables import batch_rows, batches
from shunter.tasks.messages import Message
from shunter.tasks.model import Model
from shunter.tasks.options.run_options import RunOptions
from shunter.tasks.prompts.tokens import text_tokens
from shunter.tasks.text import digest
from shunter.tasks.vectors import into_calls

_linked = sa.select(batch_rows.c.task_id).where(
    batch_rows.c.batch_id == sa.bindparam("batch"), among(batch_rows.c.task_id, "ids")
)


def store(
    connection: sa.Connection,
    batch: int,
    rows: Sequence[CheckedRow],
    models: Mapping[str, Model],
    run_options: RunOptions,
) -> int:
    """Store some of a file's rows, and return how many of them had to get a new task."""
    places = embeddings.find(connection, [row.key for row in rows])
    unknown = list({row.key: row for row in rows if row.key not in places}.values())
    calls = _calls(unknown, models)
    created = lifecycle.create(connection, list(map(_task, calls)), batch, run_options)
    new = {key: place for task, call in zip(created, calls, strict=True) for key, place in _places(task, call).items()}
    embeddings.add(connection, new)
    places |= new
    connection.execute(
        batches.update().where(batches.c.id == batch).values(task_count=batches.c.task_count + len(calls))
    )

    # A task's cost counts once, with the first of its rows that is no repeat.
    counted = set(connection.scalars(_linked, {"batch": batch, "ids": list({place.task for place in places.values()})}))
    links = []
    for row in rows:
        task, position, share = places[row.key]
        link = {"position": row.position, "task_id": task, "repeat": task in counted, "custom_id": row.id}
        span = [position, len(_texts(row)), 0 if row.repeat else share]
        links.append(link | {"fields": row.fields, "formats": row.formats or None, "span": span})
        counted.add(task)
    bulk.insert(connection, batch_rows, links, batch_id=batch)
    return len(unknown)


def _calls(rows: Sequence[CheckedRow], models: Mapping[str, Model]) -> list[list[CheckedRow]]:
    """Group the rows whose settings are the same, and pack each group."""
    alike = collections.defaultdict[str, list[CheckedRow]](list)
    for row in rows:
        alike[digest(row.request | {"messages": None})].append(row)
    return [
        [group[index] for index in call]
        for group in alike.values()
        for call in into_calls(list(map(_texts, group)), models[group[0].request["model"]])
    ]


def _task(call: Sequence[CheckedRow]) -> lifecycle.NewTask:
    message = Message("user", tuple(text for row in call for text in _texts(row)))
    return lifecycle.NewTask(call[0].request | {"messages": [message.to_json()]}, key=digest([row.key for row in call]))


def _places(task: int, call: Sequence[CheckedRow]) -> dict[str, Place]:
    sizes = [sum(map(text_tokens, _texts(row))) for row in call]
    places, position = {}, 0
    for row, size in zip(call, sizes, strict=True):
        places[row.key] = Place(task, position, size / sum(sizes))
        position += len(_texts(row))
    return places


def _texts(row: CheckedRow) -> list[str]:
    content = row.request["messages"][0]["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content]
