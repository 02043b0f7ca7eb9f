"""The messages of conversations. Workers keep none between turns."""

from collections.abc import Sequence

import sqlalchemy as sa

from shunter.storage.tables import messages
from shunter.tasks.messages import Message, parse_message


def history(connection: sa.Connection, conversation: str | None, limit: int) -> tuple[Message, ...]:
    """The last messages, oldest first."""
    if conversation is None:
        return ()
    newest = sa.select(messages.c.message).where(messages.c.conversation == conversation)
    found = connection.scalars(newest.order_by(messages.c.id.desc()).limit(limit)).all()
    return tuple(map(parse_message, reversed(found)))


def append(connection: sa.Connection, conversation: str, task: int, turn: Sequence[Message]) -> None:
    rows = [{"conversation": conversation, "task_id": task, "message": message.to_json()} for message in turn]
    connection.execute(messages.insert(), rows)
