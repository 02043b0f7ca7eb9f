"""A clock in place of SQLite's own, so that a test need not wait for a lease, a backoff or a deadline."""

import time

import sqlalchemy as sa

_DAY_S, _JULIAN_DAY_OF_1970 = 86_400, 2440587.5


class Clock:
    """It holds for the connections that this process opens inside its `with` block."""

    def __init__(self):
        self._state = time.time(), time.time(), 1

    def __enter__(self):
        sa.event.listen(sa.Engine, "connect", self._inject)
        return self

    def __exit__(self, *_):
        sa.event.remove(sa.Engine, "connect", self._inject)

    def now(self):
        shown, real, speed = self._state
        return shown + (time.time() - real) * speed

    def advance(self, seconds):
        self._state = self.now() + seconds, time.time(), self._state[2]

    def run_at(self, speed):
        self._state = self.now(), time.time(), speed

    def _inject(self, connection, _record):
        if hasattr(connection, "create_function"):
            # Being deterministic, it is read once for a statement, as SQLite's own is.
            connection.create_function("julianday", 1, self._julian_day, deterministic=True)

    def _julian_day(self, _now):
        return self.now() / _DAY_S + _JULIAN_DAY_OF_1970
