"""The classifying model's answers, kept so that the same question is paid for once."""

import sqlalchemy as sa

from shunter.storage.database import insert_if_absent
from shunter.storage.tables import classifications
from shunter.tasks.text import Json


def cached(connection: sa.Connection, key: str) -> Json:
    return connection.scalar(sa.select(classifications.c.answer).where(classifications.c.key == key))


def keep(connection: sa.Connection, key: str, answer: Json) -> None:
    insert_if_absent(connection, classifications, key=key, answer=answer)
