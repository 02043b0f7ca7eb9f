"""The images and PDFs that tasks name by their content. They are in SQL, so that workers need no shared disk."""

import contextlib
from collections.abc import Callable, Collection, Mapping

import sqlalchemy as sa

from shunter.storage import bulk
from shunter.storage.database import insert_if_absent
from shunter.storage.sql import among
from shunter.storage.tables import attachments, task_attachments

_stored = sa.select(attachments.c.digest).where(among(attachments.c.digest, "digests"))
_content = sa.select(attachments.c.content).where(attachments.c.digest == sa.bindparam("digest"))


def attach(connection: sa.Connection, digests: Mapping[int, Collection[str]], read: Callable[[str], bytes]) -> None:
    """Record the files of each new task, and store those that are not stored yet."""
    links = [{"task_id": task, "digest": digest} for task, own in digests.items() for digest in own]
    if wanted := {digest for own in digests.values() for digest in own}:
        locked = _stored.with_for_update(read=True, key_share=True)  # Keeps `prune` from deleting them.
        for digest in sorted(wanted.difference(connection.scalars(locked, {"digests": list(wanted)}))):
            insert_if_absent(connection, attachments, digest=digest, content=read(digest))
    bulk.insert(connection, task_attachments, links)


def content(connection: sa.Connection, digest: str) -> bytes:
    return bytes(connection.execute(_content, {"digest": digest}).scalar_one())


def prune(connection: sa.Connection) -> None:
    """Remove the files that no task names. If a new batch has just taken one up, they stay until the next time."""
    named = sa.exists().where(task_attachments.c.digest == attachments.c.digest)
    with contextlib.suppress(sa.exc.IntegrityError), connection.begin_nested():
        connection.execute(attachments.delete().where(~named))
