"""API keys. Only a digest of each secret is stored. Secrets are random, so a slow hash would add nothing."""

import hashlib
import secrets
from collections.abc import Sequence

import sqlalchemy as sa

from shunter.storage.billing import budgets
from shunter.storage.sql import Now, Row
from shunter.storage.tables import batches, keys
from shunter.tasks.errors import NotFoundError
from shunter.tasks.money import Nanos
from shunter.tasks.options.permissions import ApiKey

_valid = keys.c.revoked_at.is_(None)
_find = sa.select(keys).where(keys.c.digest == sa.bindparam("given"), _valid)
_any = sa.select(keys.c.id).limit(1)


def exists(connection: sa.Connection, name: str) -> bool:
    return connection.scalar(sa.select(keys.c.id).where(keys.c.name == name)) is not None


def create(connection: sa.Connection, key: ApiKey) -> str:
    """Store a new key, and return its secret."""
    secret, grants = _new_secret(), {"tools": key.tools, "workspaces": key.workspaces}
    values = {"name": key.name, "operator": key.operator, "budget": key.budget, "grants": grants}
    connection.execute(keys.insert().values(digest=_digest(secret), created_at=Now(), pruned=0, **values))
    return secret


def find(connection: sa.Connection, secret: str) -> ApiKey | None:
    row = connection.execute(_find, {"given": _digest(secret)}).first()
    return _key(row) if row else None


def any_exist(connection: sa.Connection) -> bool:
    """Whether any key was ever created. Revoked keys count, or revoking the last would turn authentication off."""
    return connection.scalar(_any) is not None


def listed(connection: sa.Connection) -> Sequence[tuple[ApiKey, bool]]:
    """Return every key, with whether it is revoked."""
    return [(_key(row), row.revoked_at is not None) for row in connection.execute(sa.select(keys).order_by(keys.c.id))]


def rotate(connection: sa.Connection, name: str) -> str:
    """Give a key a new secret, and return it. A revoked key becomes valid again."""
    secret = _new_secret()
    _change(connection, name, digest=_digest(secret), revoked_at=None)
    return secret


def revoke(connection: sa.Connection, name: str) -> None:
    _change(connection, name, revoked_at=Now())


def set_budget(connection: sa.Connection, name: str, budget: Nanos | None) -> None:
    """Set a key's budget, and resume the batches that the old budget paused."""
    owner = _change(connection, name, budget=budget)
    paused = sa.select(batches.c.id, batches.c.pause).where(batches.c.owner == owner, batches.c.pause.is_not(None))
    unblocked = [batch for batch, pause in connection.execute(paused) if pause["code"] == "key_budget"]
    budgets.recount_key(connection, owner)
    connection.execute(batches.update().where(batches.c.id.in_(unblocked)).values(pause=None))


def _change(connection: sa.Connection, name: str, **changes: object) -> int:
    owner: int | None = connection.scalar(keys.update().where(keys.c.name == name).values(changes).returning(keys.c.id))
    if owner is None:
        raise NotFoundError.of_key(name)
    return owner


def _new_secret() -> str:
    return f"shk_{secrets.token_urlsafe(32)}"


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _key(row: Row) -> ApiKey:
    tools, workspaces = tuple(row.grants["tools"]), tuple(row.grants["workspaces"])
    return ApiKey(row.id, row.name, row.operator, row.budget, tools, workspaces)


def is_operator(connection: sa.Connection, key: int) -> bool:
    return bool(connection.scalar(sa.select(keys.c.operator).where(keys.c.id == key)))
