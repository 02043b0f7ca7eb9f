"""Group commit: the writes for many tasks, sent as one statement of each kind.

The code that decides a task's fate is written for one task. Inside `together`, its writes are put by until the
block ends. Their guards can be answered beforehand, since the tasks' rows are locked.
"""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import sqlalchemy as sa

from shunter.storage import bulk
from shunter.storage.bulk import Values
from shunter.tasks.states import TaskRef

# PostgreSQL takes a transaction that is silent for long for a frozen worker's.
_LONGEST_SILENCE_S = 1
_Send: TypeAlias = Callable[[sa.Connection, Sequence[Values]], object]


@dataclass(slots=True)
class _Group:
    unchanged: set[TaskRef]
    writes: dict[tuple[_Send, tuple[str, ...]], list[Values]] = field(default_factory=dict)
    flushed_at: float = field(default_factory=time.monotonic)


@contextlib.contextmanager
def together(connection: sa.Connection, locked: Iterable[TaskRef]) -> Iterator[None]:
    """`locked` have their tasks' present epochs. Whoever reads back a write of the block must `flush` first."""
    info = connection.info
    info["group"] = _Group(set(locked))
    try:
        yield
        flush(connection)
    finally:
        info.pop("group", None)


def write(connection: sa.Connection, send: _Send, values: Values) -> None:
    """`send` writes a list of such rows."""
    if group := connection.info.get("group"):
        group.writes.setdefault((send, tuple(values)), []).append(values)
        if time.monotonic() > group.flushed_at + _LONGEST_SILENCE_S:
            flush(connection)
    else:
        send(connection, [values])


def write_guarded(connection: sa.Connection, statement: sa.Update, ref: TaskRef, values: Values) -> bool:
    """For a statement that is guarded by the ref. False if the ref is stale."""
    if (group := connection.info.get("group")) and ref in group.unchanged:
        group.unchanged.remove(ref)
        write(connection, _Updating(statement), values)
        return True
    # A task's second change must come after its first.
    flush(connection)
    return bool(connection.execute(statement, values).rowcount)


def flush(connection: sa.Connection) -> None:
    if group := connection.info.get("group"):
        writes, group.writes, group.flushed_at = group.writes, {}, time.monotonic()
        for (send, _), rows in writes.items():
            send(connection, rows)


def inserting(table: sa.Table, **shared: object) -> _Send:
    return lambda connection, rows: bulk.insert(connection, table, rows, **shared)


@dataclass(frozen=True, slots=True)
class _Updating:
    statement: sa.Update

    def __call__(self, connection: sa.Connection, rows: Sequence[Values]) -> None:
        bulk.update(connection, self.statement, rows)
