"""Connections and transactions."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.pool import ConnectionPoolEntry

from shunter.storage import migrations
from shunter.tasks.errors import ConfigError, UnavailableError

_EAGER_S, _BUSY_S = 2, 30
_PASSING = (sa.exc.OperationalError, sa.exc.InterfaceError, sa.exc.TimeoutError)
# A server that vanishes without a word is given up on in about 20 s, and not in the system's two hours.
_NETWORK = {"connect_timeout": "10", "keepalives_idle": "10", "keepalives_interval": "5", "tcp_user_timeout": "20000"}
# Without the timeout, a worker that freezes inside a transaction would keep its locks from all the others.
_BEGIN = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '10s'"
_PING_AFTER_IDLE_S = 1
_INHERITED: list[sa.Pool] = []


class Database:
    """Every failure that may pass, from a lost connection to a full disk, is an `UnavailableError`."""

    def __init__(self, url: sa.URL) -> None:
        self.is_sqlite = url.get_backend_name() == "sqlite"
        self.name = str(url.database) if self.is_sqlite else url.set(query={}).render_as_string()
        self._engine = _sqlite_engine(url, pool_size=8) if self.is_sqlite else _postgresql_engine(url)
        # A SQLite connection drops its cache whenever another has written, so one does all the writing.
        self._writing = _sqlite_engine(url, pool_size=1, cache_mb=16) if self.is_sqlite else self._engine
        # SQLite's own wait for its one writer is a loop of sleeps, so threads queue here instead.
        self._writer = threading.Lock() if self.is_sqlite else contextlib.nullcontext()

    @classmethod
    def open(cls, url: str | None, home: Path) -> "Database":
        """Connect, and bring the schema up to date."""
        database = cls(_parsed(url) if url else sa.URL.create("sqlite", database=str(make_home(home) / "shunter.db")))
        try:
            with database.read() as connection:
                current = migrations.is_current(connection)
            if not current:
                with database.write() as connection:
                    migrations.upgrade(connection, database.name)
        except sa.exc.DatabaseError as error:
            database.close()
            raise ConfigError(f"Cannot use the database {database.name}: {_first_line(error)}") from None
        except BaseException:
            database.close()
            raise
        return database

    @contextlib.contextmanager
    def read(self) -> Iterator[sa.Connection]:
        """In no transaction: each statement sees what has been committed by its start."""
        with self._translating(), self._engine.connect() as connection:
            yield connection

    @contextlib.contextmanager
    def write(self) -> Iterator[sa.Connection]:
        with self._translating(), self._writer, self._writing.begin() as connection:
            if self.is_sqlite:
                _begin_immediate(connection)
            else:
                connection.exec_driver_sql(_BEGIN)
            yield connection

    def write_patiently(self, change: Callable[[sa.Connection], object]) -> None:
        """Commit a change that must not be lost, however long the database is away."""
        while True:
            try:
                with self.write() as connection:
                    change(connection)
                return
            except UnavailableError:
                time.sleep(1)

    def compact(self) -> None:
        """Give a SQLite file's free pages, with the deleted text on them, back to the disk."""
        if self.is_sqlite:
            with self._writer, self.read() as connection:
                connection.exec_driver_sql("VACUUM")
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")

    def abandon(self) -> None:
        """In a forked child. Closing the connections would close them for the parent too."""
        _INHERITED.extend((self._engine.pool, self._writing.pool))

    def close(self) -> None:
        self._engine.dispose()
        self._writing.dispose()

    @contextlib.contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (sa.exc.DBAPIError, sa.exc.TimeoutError) as error:
            if not (isinstance(error, _PASSING) or getattr(error, "connection_invalidated", False)):
                raise
            raise UnavailableError(f"Cannot use the database {self.name}: {_first_line(error)}") from None


def insert_if_absent(connection: sa.Connection, table: sa.Table, **values: Any) -> None:
    insert = sqlite.insert(table) if connection.dialect.name == "sqlite" else postgresql.insert(table)
    connection.execute(insert.values(**values).on_conflict_do_nothing())


def make_home(home: Path) -> Path:
    """The folder holds prompts and replies, so it is private and keeps itself out of git."""
    try:
        if not home.is_dir():
            home.mkdir(mode=0o700, parents=True, exist_ok=True)
            (home / ".gitignore").write_text("*\n")
    except OSError as error:
        raise ConfigError(f"Cannot make the folder {home} (SHUNTER_HOME): {error.strerror}.") from None
    return home


def _parsed(text: str) -> sa.URL:
    try:
        url = sa.make_url(text)
    except (sa.exc.ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    if url.get_backend_name() in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if url.get_backend_name() == "sqlite" and url.database not in (None, "", ":memory:"):
        return url.set(drivername="sqlite")
    raise ConfigError("SHUNTER_DATABASE_URL must look like postgresql://user:password@host:5432/database.")


def _postgresql_engine(url: sa.URL) -> sa.Engine:
    # A few connections serve hundreds of threads, since none is held during a call.
    # A read that ended in a rollback would cost two more round trips.
    engine = sa.create_engine(
        url.set(query={**_NETWORK, **url.query}),
        pool_size=4,
        max_overflow=2,
        pool_use_lifo=True,
        hide_parameters=True,
        isolation_level="AUTOCOMMIT",
        # A pooler in transaction mode would lose prepared statements, and their plans go stale as a batch grows.
        connect_args={"prepare_threshold": None},
    )

    @sa.event.listens_for(engine, "checkout")
    def replace_if_dead(connection: Any, record: ConnectionPoolEntry, _proxy: object) -> None:
        """The server may have restarted since. A ping for every transaction would cost too much."""
        now = time.monotonic()
        last_used, record.info["used"] = record.info.get("used", now), now
        if now > last_used + _PING_AFTER_IDLE_S:
            try:
                engine.dialect.do_ping(connection)
            except engine.dialect.loaded_dbapi.Error:
                raise sa.exc.InvalidatePoolError from None

    return engine


def _sqlite_engine(url: sa.URL, pool_size: int, cache_mb: int = 2) -> sa.Engine:
    engine = sa.create_engine(
        url,
        connect_args={"timeout": _BUSY_S, "isolation_level": None},
        pool_size=pool_size,
        pool_use_lifo=True,
        hide_parameters=True,
    )
    sa.event.listen(engine, "connect", lambda connection, _record: _prepare_sqlite(connection, cache_mb))
    return engine


def _begin_immediate(connection: sa.Connection) -> None:
    """A transaction that starts as a reader fails at once if it must wait to become a writer.

    SQLite's own wait tries ten times a second, and can miss the gaps between a busy process's writes for
    seconds. So it comes only after a spell of quicker tries.
    """
    driver = connection.connection.driver_connection
    assert driver
    deadline = time.monotonic() + _EAGER_S
    driver.execute("PRAGMA busy_timeout = 0")
    try:
        while time.monotonic() < deadline:
            try:
                driver.execute("BEGIN IMMEDIATE")
                return
            except sqlite3.Error as error:
                if getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_BUSY:
                    break
                time.sleep(0.001)
    finally:
        driver.execute(f"PRAGMA busy_timeout = {_BUSY_S * 1000}")
    connection.exec_driver_sql("BEGIN IMMEDIATE")


def _prepare_sqlite(connection: sqlite3.Connection, cache_mb: int) -> None:
    deadline = time.monotonic() + _BUSY_S
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            break
        except sqlite3.OperationalError as error:
            # The switch to WAL ignores the busy timeout when two processes make a new file at once.
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.02)
    connection.execute("PRAGMA synchronous = FULL")
    connection.execute("PRAGMA foreign_keys = ON")
    connection.execute(f"PRAGMA cache_size = -{cache_mb * 1000}")
    # A batch writes the same index pages over and over, which a longer log copies to the file less often.
    connection.execute("PRAGMA wal_autocheckpoint = 4000")


def _first_line(error: Exception) -> str:
    """Later lines of a database's error can quote a row."""
    return f"{str(getattr(error, 'orig', None) or error).partition(chr(10))[0].rstrip('.')}."
