"""The work for one task must not grow with the tables. SQLite plans without statistics, so small ones show it."""

import re

import pytest
import sqlalchemy as sa

from shunter.storage.records import traffic
from tests.support.project import rows

pytestmark = pytest.mark.slow

LARGE = "tasks|requests|batch_rows|calls|decisions|tallies|messages|steps|origins|other"
# These hold only the tasks in the window, or with a feature that the statement is about.
BOUNDED = "tasks_live|tasks_queued|tasks_running|tasks_ending|tasks_untold|tasks_one_live_turn|tasks_by_parcel"
ONCE_AT_THE_START = "tasks.queue NOT IN"


def test_no_statement_of_a_run_reads_a_whole_table(project, client):
    project.configure(routing={})
    statements = {}

    def note(_connection, _cursor, statement, parameters, _context, many):
        statements[statement] = parameters[0] if many else parameters

    client.submit("Open the database.")
    sa.event.listen(sa.Engine, "before_cursor_execute", note)
    try:
        assert client.run(rows(120) + rows(1, id="turn", conversation="c"), budget=10).succeeded == 121
    finally:
        sa.event.remove(sa.Engine, "before_cursor_execute", note)

    with client._deployment.database.read() as connection:
        scans = {
            (step.detail, statement[:200])
            for statement, parameters in statements.items()
            if re.match("SELECT|UPDATE|DELETE", statement) and ONCE_AT_THE_START not in statement
            for step in connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}", parameters)
            if re.match(rf"SCAN ({LARGE})\b", step.detail) and not re.search(BOUNDED, step.detail)
        }
    assert len(statements) > 50
    assert not scans


@pytest.mark.parametrize("query", [traffic._lock_uncounted, traffic._any_uncounted])
def test_uncounted_tasks_are_found_without_reading_the_counted_ones(client, query):
    with client._deployment.database.read() as connection:
        statement = query.compile(connection, compile_kwargs={"literal_binds": True})
        plan = " ".join(step.detail for step in connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {statement}"))
    assert ("tasks_uncounted" in plan, "TEMP B-TREE" in plan) == (True, False), plan
