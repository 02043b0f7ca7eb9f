"""A task that was in hand at two crashes in a row runs alone in its process, so that it is the only suspect."""

import threading
import time

from shunter.tasks.outcome import Failure

SUSPECT, GUILTY = 2, 4
"""In crashes."""
CRASHED = Failure("worker_crashed", "Its worker died or hung each time that it took this task, also when alone.")

_TURN_KEPT_S = 1.0


class Quarantine:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._taken = False
        self._wanted_until = 0.0

    def enter(self, *, alone: bool) -> bool:
        """A suspect that is turned away holds others off for as long as it keeps asking."""
        with self._lock:
            if alone and self._inside:
                self._wanted_until = time.monotonic() + _TURN_KEPT_S
                return False
            if not alone and (self._taken or time.monotonic() < self._wanted_until):
                return False
            self._inside, self._taken, self._wanted_until = self._inside + 1, alone, 0
            return True

    def leave(self) -> None:
        with self._lock:
            self._inside, self._taken = self._inside - 1, False
