"""The checkpoints of a worker's tool loop: each reply that calls tools, and each tool's result."""

from typing import NamedTuple

import sqlalchemy as sa

from shunter.storage.database import insert_if_absent
from shunter.storage.tables import steps
from shunter.tasks.messages import Message
from shunter.tasks.result import ToolUse
from shunter.tasks.tools import ToolCall


class StepPosition(NamedTuple):
    """A reply has place 0 in its step, and its calls' results follow."""

    step: int
    place: int


class Loop(NamedTuple):
    messages: tuple[Message, ...]
    waiting: dict[StepPosition, ToolCall]
    """The calls that have no result yet."""


def keep(
    connection: sa.Connection, task: int, slot: StepPosition, message: Message, seconds: float | None = None
) -> None:
    """A result needs no lease: the tool has run, whoever has the task now. The first one stays."""
    insert_if_absent(connection, steps, task_id=task, message=message.to_stored(), seconds=seconds, **slot._asdict())


def loop(connection: sa.Connection, task: int) -> Loop:
    stored = {slot: message for slot, (message, _) in _stored(connection, task).items()}
    calls = {slot: call for step, message in stored.items() for slot, call in _slots(step, message).items()}
    return Loop(tuple(stored.values()), {slot: call for slot, call in calls.items() if slot not in stored})


def uses(connection: sa.Connection, task: int) -> tuple[ToolUse, ...]:
    stored, found = _stored(connection, task), []
    for step, (message, _) in stored.items():
        for slot, call in _slots(step, message).items():
            result, seconds = stored.get(slot, (None, None))
            text, failed = (result.text, result.failed) if result else (None, False)
            found.append(ToolUse(slot.step, call.name, call.arguments, text, failed, seconds))
    return tuple(found)


def _stored(connection: sa.Connection, task: int) -> dict[StepPosition, tuple[Message, float | None]]:
    rows = connection.execute(sa.select(steps).where(steps.c.task_id == task).order_by(steps.c.step, steps.c.place))
    return {StepPosition(row.step, row.place): (Message.from_stored(row.message), row.seconds) for row in rows}


def _slots(slot: StepPosition, message: Message) -> dict[StepPosition, ToolCall]:
    return {StepPosition(slot.step, place): call for place, call in enumerate(message.tool_calls, 1)}
