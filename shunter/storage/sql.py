"""Column types and functions that behave alike on SQLite and PostgreSQL."""

import json
from typing import Any, TypeAlias

import sqlalchemy as sa
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement

from shunter.tasks.text import Json

Row: TypeAlias = sa.Row[*tuple[Any, ...]]
Select: TypeAlias = sa.Select[*tuple[Any, ...]]

Id = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


class JsonText(sa.TypeDecorator[Json]):
    """Any JSON value, stored in ASCII. All text from users and models is kept this way.

    PostgreSQL's text and jsonb refuse NUL, and neither database takes a lone surrogate.
    """

    impl = sa.Text
    cache_ok = True

    def process_bind_param(self, value: Json, dialect: sa.Dialect) -> str | None:
        return None if value is None else json.dumps(value, separators=(",", ":"))

    def process_result_value(self, value: str | None, dialect: sa.Dialect) -> Json:
        return None if value is None else json.loads(value)


class Now(FunctionElement[float]):
    """Seconds since 1970 on the database's clock, the only one that all workers share."""

    type = sa.Double()
    inherit_cache = True


@compiles(Now, "postgresql")
def _postgresql_now(element: Now, compiler: Any, **options: Any) -> str:
    return "date_part('epoch', statement_timestamp())"


@compiles(Now, "sqlite")
def _sqlite_now(element: Now, compiler: Any, **options: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400.0)"


def now(connection: sa.Connection) -> float:
    return connection.execute(sa.select(Now())).scalar_one()


def one_of(column: sa.ColumnElement[str], *values: str) -> sa.ColumnElement[bool]:
    """A test against our own constants, written out: a partial index is not used for bound values."""
    return column.in_([sa.literal_column(f"'{value}'") for value in values])


def total(amounts: sa.ColumnElement[int]) -> sa.ColumnElement[int]:
    return sa.cast(sa.func.coalesce(sa.func.sum(amounts), 0), sa.BigInteger)
