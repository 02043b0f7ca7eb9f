"""Keeping PostgreSQL's plans in step with tables that grow a thousandfold between two visits of autovacuum."""

import sqlalchemy as sa

from shunter.storage.tables import metadata

_GROWN = sa.text(
    "SELECT relname FROM pg_class WHERE oid = ANY(CAST(:names AS regclass[])) "
    "AND pg_relation_size(oid) > current_setting('block_size')::bigint * (3 * relpages + 8)"
)


def refresh(connection: sa.Connection, *also: sa.Table) -> None:
    """Of the tables that have tripled. A small sample takes milliseconds, and makes every process plan anew."""
    if connection.dialect.name != "postgresql":
        return
    grown = connection.scalars(_GROWN, {"names": list(metadata.tables)})
    if names := {*grown, *(table.name for table in also)}:
        connection.exec_driver_sql("SET LOCAL default_statistics_target = 5")
        connection.exec_driver_sql(f"ANALYZE (SKIP_LOCKED) {', '.join(sorted(names))}")
