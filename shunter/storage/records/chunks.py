"""The chunks of a streamed reply, passed from the worker to its readers. The task's result does not depend on them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from shunter.storage.sql import Now
from shunter.storage.tables import chunks

_KEPT_S = 60
_TASKS_PER_QUERY = 100


class Chunk(NamedTuple):
    task: int
    call: int
    start: int
    """Its offset in the reply's text, which lets a reader notice a gap."""
    text: str


def append(connection: sa.Connection, new: Sequence[Chunk]) -> None:
    connection.execute(chunks.insert().values(created_at=Now()), [chunk._asdict() for chunk in new])


def after(connection: sa.Connection, cursors: Mapping[int, int]) -> list[tuple[int, Chunk]]:
    """Return new chunks with their ids. `cursors` maps each task to the id of the last chunk that was read."""
    found, pairs = [], iter(cursors.items())
    while page := list(itertools.islice(pairs, _TASKS_PER_QUERY)):
        new = sa.or_(*((chunks.c.task == task) & (chunks.c.id > cursor) for task, cursor in page))
        for row in connection.execute(sa.select(chunks).where(new).order_by(chunks.c.id)):
            found.append((row.id, Chunk(row.task, row.call, row.start, row.text)))
    return found


def discard(connection: sa.Connection, older_than_s: float = _KEPT_S) -> None:
    connection.execute(chunks.delete().where(chunks.c.created_at <= Now() - older_than_s))
