"""Keys that make a repeated submission return the first one's task or batch."""

from typing import Literal

import sqlalchemy as sa

from shunter.storage.database import insert_if_absent
from shunter.storage.tables import idempotency
from shunter.tasks.errors import InputError


def claim(connection: sa.Connection, kind: Literal["task", "batch"], key: str, content: str) -> int | None:
    """What the key stands for. If it is new, `bind` must follow in the same transaction."""
    insert_if_absent(connection, idempotency, kind=kind, key=key, content=content)
    row = connection.execute(sa.select(idempotency).where(idempotency.c.kind == kind, idempotency.c.key == key)).one()
    if row.content != content:
        raise InputError.of_reused_key(f"{kind}_{row.target}")
    target: int | None = row.target
    return target


def bind(connection: sa.Connection, kind: Literal["task", "batch"], key: str, target: int) -> None:
    connection.execute(
        idempotency.update().where(idempotency.c.kind == kind, idempotency.c.key == key).values(target=target)
    )
