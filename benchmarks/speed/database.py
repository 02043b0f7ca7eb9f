"""What the database does for a task."""

import collections
import statistics
import time

import psycopg
import sqlalchemy as sa

from benchmarks.speed.bench import bench, cpu_s
from shunter import Client
from shunter.storage.records import batches

_SUMS = """
SELECT xact_commit, tup_inserted, tup_updated, tup_deleted, pg_current_wal_lsn() - '0/0', pg_database_size(datid)
FROM pg_stat_database WHERE datname = current_database()
"""


def work(count):
    with bench(distributed=True) as setup, setup.client() as client:

        def reading():
            time.sleep(12)  # PostgreSQL's counters lag.
            with psycopg.connect(setup.project.environment["SHUNTER_DATABASE_URL"]) as connection:
                sums = connection.execute(_SUMS).fetchone()
            roles = {line.partition(" worker ")[2]: cpu_s([pid]) for pid, line in workers.survivors().items()}
            used = [sum(s for role, s in roles.items() if role.startswith(r)) for r in ("router", "model", "learner")]
            return [*map(float, sums), *used, cpu_s(setup.postgresql.pids()), setup.calls()]

        workers = setup.up()
        before = reading()
        assert len(list(client.results(client.submit_batch(setup.write(count))))) == count
        each = [(after - then) / count for after, then in zip(reading(), before, strict=True)]
    yield "a task: {:.2f} transactions; rows: {:.1f} inserted, {:.1f} updated, {:.1f} deleted".format(*each)
    yield f"a task: {each[4] / 1000:.1f} kB of log, {each[5] / 1000:.1f} kB of tables and indexes, {each[10]:.2f} calls"
    ms = [1000 * seconds for seconds in each[6:10]]
    yield "a task, ms of CPU: router {:.2f}, models {:.2f}, learner {:.2f}, PostgreSQL {:.2f}".format(*ms)


def hot_statements(setup):
    """The workers go on with the bench's batch in this process, where each statement can be timed."""
    times, began = collections.defaultdict(list), {}

    def start(connection, *_):
        began[id(connection)] = time.perf_counter()

    def end(connection, _cursor, statement, *_):
        times[" ".join(statement.split())].append((time.perf_counter() - began[id(connection)]) * 1000)

    folder, url = setup.project.folder, setup.project.environment.get("SHUNTER_DATABASE_URL")
    with Client(home=folder / ".shunter", config=folder / "shunter.yaml", database_url=url) as client:
        with client._deployment.database.write() as connection:
            batches.release(connection, 1)
        sa.event.listen(sa.Engine, "before_cursor_execute", start)
        sa.event.listen(sa.Engine, "after_cursor_execute", end)
        with client.workers():
            time.sleep(20)
        sa.event.remove(sa.Engine, "before_cursor_execute", start)
        sa.event.remove(sa.Engine, "after_cursor_execute", end)
    # The quickest tenth shows a statement's own time. The others also waited for a turn at the interpreter.
    hot = {text: statistics.quantiles(some, n=10)[0] for text, some in times.items() if len(some) >= 10}
    text = max(hot, key=hot.get)
    return f"of {len(hot)} repeated statements, the slowest takes {hot[text]:.1f} ms: {text[:70]}"
