"""Work that repeats on a thread of its own, without going through the broker."""

import threading
from collections.abc import Callable

from shunter.logs import describe, log

UNTIL_WOKEN_S = 60
_AFTER_ERROR_S = 1.0


class Ticker:
    """Calls `tick` in a loop, waiting the seconds that it returns or until woken. An error does not end the loop."""

    def __init__(self, name: str, tick: Callable[[], float]) -> None:
        self._name, self._tick = name, tick
        self._stopping, self._woken = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def __enter__(self) -> None:
        self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()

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
        last_cause = None
        while not self._stopping.is_set():
            self._woken.clear()
            try:
                pause, last_cause = self._tick(), None
            except Exception as error:
                if (cause := describe(error)) != last_cause:
                    log.warning(f"{self._name} is stuck, and keeps trying", cause=cause)
                last_cause = cause
                self._stopping.wait(_AFTER_ERROR_S)
            else:
                if not self._stopping.is_set():
                    self._woken.wait(pause)
