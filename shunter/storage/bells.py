"""Waking the processes that wait for something in the database. A ring may be lost, so each also polls.

PostgreSQL has NOTIFY for this. Beside a SQLite file, each listening process has a named pipe.
"""

import contextlib
import errno
import os
import threading
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Protocol

import sqlalchemy as sa

WORK = "work"
"""For the dispatcher. The other topics are models' queues, and the ids of tasks that may have ended."""

# So many topics fit in one write to a pipe, which the system then keeps whole.
_AT_ONCE = 16
_LOOK_UP_S, _AGAIN_S = 0.25, 5
_NOTIFY = sa.select(sa.func.pg_notify("shunter", sa.bindparam("words", type_=sa.Text)))


class _Wire(Protocol):
    def send(self, words: str) -> None: ...

    def receive(self, closed: threading.Event) -> Iterator[str]: ...

    def close(self) -> None: ...


class Bells:
    def __init__(self, engine: sa.Engine) -> None:
        self._wire: _Wire = _Pipes(engine) if engine.dialect.name == "sqlite" else _Channel(engine)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._listeners: dict[str, tuple[Callable[[], None], ...]] = {}
        self._thread: threading.Thread | None = None
        self._pid = os.getpid()

    def ring(self, *topics: str) -> None:
        """After the commit. It raises nothing."""
        with contextlib.suppress(OSError, sa.exc.SQLAlchemyError):
            for start in range(0, len(topics), _AT_ONCE):
                self._wire.send(" ".join(topics[start : start + _AT_ONCE]))

    @contextlib.contextmanager
    def listening(self, topic: str, wake: Callable[[], None]) -> Iterator[None]:
        with self._lock:
            self._listeners[topic] = (*self._listeners.get(topic, ()), wake)
            if self._thread is None:
                self._thread = threading.Thread(target=self._listen, name="the bells", daemon=True)
                self._thread.start()
        try:
            yield
        finally:
            with self._lock:
                if others := tuple(other for other in self._listeners.pop(topic) if other is not wake):
                    self._listeners[topic] = others

    def close(self) -> None:
        if os.getpid() == self._pid:  # After a fork, the listener is the parent's.
            self._closed.set()
            self._wire.close()

    def _listen(self) -> None:
        while not self._closed.is_set():
            # Where nothing can be heard, as behind some connection poolers, the waiters still have their polls.
            with contextlib.suppress(Exception):
                for words in self._wire.receive(self._closed):
                    for wake in [wake for topic in words.split() for wake in self._listeners.get(topic, ())]:
                        wake()
            self._closed.wait(_AGAIN_S)


class _Channel:
    def __init__(self, engine: sa.Engine) -> None:
        self._engine = engine

    def send(self, words: str) -> None:
        with self._engine.connect() as connection:
            connection.execute(_NOTIFY, {"words": words})

    def receive(self, closed: threading.Event) -> Iterator[str]:
        import psycopg

        with psycopg.connect(self._engine.url.set(drivername="postgresql").render_as_string(False)) as connection:
            connection.execute("LISTEN shunter")
            connection.commit()
            while not closed.is_set():
                yield from (notice.payload for notice in connection.notifies(timeout=_LOOK_UP_S))

    def close(self) -> None:
        """The listener notices by itself."""


class _Pipes:
    def __init__(self, engine: sa.Engine) -> None:
        self._folder = Path(f"{engine.url.database}-bells").absolute()
        self._own = self._folder / f"{uuid.uuid4().hex}.pipe"

    def send(self, words: str) -> None:
        for path in self._folder.glob("*.pipe"):
            try:
                pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
            except OSError as error:
                if error.errno == errno.ENXIO:  # Its listener has died.
                    path.unlink(missing_ok=True)
                continue
            with contextlib.suppress(OSError):
                os.write(pipe, f"{words} ".encode())
            os.close(pipe)

    def receive(self, closed: threading.Event) -> Iterator[str]:
        self._folder.mkdir(exist_ok=True)
        # It gets its name only once it is open, or a ring in between would take it for dead.
        os.mkfifo(unopened := self._own.with_suffix(".new"), 0o600)
        with unopened.open("r+b", buffering=0) as pipe:
            unopened.rename(self._own)
            try:
                while not closed.is_set():
                    yield pipe.read(1 << 16).decode(errors="replace")
            finally:
                self._own.unlink(missing_ok=True)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            pipe = os.open(self._own, os.O_WRONLY | os.O_NONBLOCK)
            self._own.unlink(missing_ok=True)
            with os.fdopen(pipe, "wb", buffering=0) as file:
                file.write(b" ")  # So that the listener looks up.
