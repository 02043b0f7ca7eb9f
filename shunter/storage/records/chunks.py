"""A reply on its way from the worker to whoever streams it. The task's result does not depend on these."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from shunter.storage.sql import Now
from shunter.storage.tables import chunks
from shunter.tasks.outcome import Reply

_KEPT_S = 60
_AT_ONCE = 100


class Chunk(NamedTuple):
    task: int
    call: int
    start: int
    """Its place in the reply's text, by which a reader notices a gap."""
    text: str
    reply: Reply | None = None
    """Set on the last one, if the task will end with this reply once other models have been measured."""


def append(connection: sa.Connection, some: Sequence[Chunk]) -> None:
    rows = [
        {"task": c.task, "call": c.call, "start": c.start, "text": c.text, "reply": c.reply and c.reply.to_json()}
        for c in some
    ]
    connection.execute(chunks.insert().values(created_at=Now()), rows)


def after(connection: sa.Connection, cursors: Mapping[int, int]) -> list[tuple[int, Chunk]]:
    """`cursors` has, by task, the number of the last chunk that was read."""
    found, pairs = [], iter(cursors.items())
    while page := list(itertools.islice(pairs, _AT_ONCE)):
        new = sa.or_(*((chunks.c.task == task) & (chunks.c.id > cursor) for task, cursor in page))
        for row in connection.execute(sa.select(chunks).where(new).order_by(chunks.c.id)):
            found.append(
                (row.id, Chunk(row.task, row.call, row.start, row.text, row.reply and Reply.from_json(row.reply)))
            )
    return found


def discard(connection: sa.Connection, older_than_s: float = _KEPT_S) -> None:
    connection.execute(chunks.delete().where(chunks.c.created_at <= Now() - older_than_s))
