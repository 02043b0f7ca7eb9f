"""Work that repeats on a thread of its own, off the broker."""

import threading
import time
from collections.abc import Callable

from shunter.logs import describe, log

UNTIL_WOKEN_S = 60
_AFTER_ERROR_S = 1.0
_BUSY_LOOK_S, _IDLE_LOOK_S, _IDLE_AFTER_S = 0.25, 2, 5


class Lookout:
    """The pauses of a worker that looks in SQL unasked, which makes up for a lost message. It idles after a while."""

    def __init__(self) -> None:
        self._idle_from = time.monotonic() + _IDLE_AFTER_S

    def saw_work(self) -> None:
        self._idle_from = time.monotonic() + _IDLE_AFTER_S

    @property
    def pause_s(self) -> float:
        return _BUSY_LOOK_S if time.monotonic() < self._idle_from else _IDLE_LOOK_S


class Ticker:
    """Calls `tick`, waits the seconds that it returns or until woken, and calls it again, whatever it raised."""

    def __init__(self, name: str, tick: Callable[[], float]) -> None:
        self._name, self._tick = name, tick
        self._stopping, self._woken = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopping.set()
        self._woken.set()
        if self._thread.is_alive():
            self._thread.join(5)

    def _run(self) -> None:
        trouble = None
        while not self._stopping.is_set():
            self._woken.clear()
            try:
                pause, trouble = self._tick(), None
            except Exception as error:
                cause = describe(error)
                if cause != trouble:
                    log.warning(f"{self._name} is stuck, and keeps trying", cause=cause)
                trouble = cause
                self._stopping.wait(_AFTER_ERROR_S)
            else:
                if not self._stopping.is_set():
                    self._woken.wait(pause)
