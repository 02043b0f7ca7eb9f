"""The config as workers see it: read again when its files change, so that no edit needs a restart."""

import contextlib
import threading
import time

from shunter.config.loading import Config, load_config
from shunter.logs import log
from shunter.tasks.errors import ShunterError

_LOOK_EVERY_S = 1.0


class LiveConfig:
    def __init__(self, config: Config) -> None:
        self.first = self._config = config
        self._stamps = self._read_stamps()
        self._refusal: str | None = None
        self._next_look = 0.0
        self._looking = threading.Lock()

    @property
    def current(self) -> Config:
        self._look_if_due()
        return self._config

    @property
    def refusal(self) -> str | None:
        """Why the files are not what is in force, if they are not."""
        self._look_if_due()
        return self._refusal

    def _look_if_due(self) -> None:
        if time.monotonic() >= self._next_look and self._looking.acquire(blocking=False):
            try:
                self._look()
            finally:
                self._next_look = time.monotonic() + _LOOK_EVERY_S
                self._looking.release()

    def _look(self) -> None:
        if (stamps := self._read_stamps()) == self._stamps:
            return
        self._stamps = stamps
        try:
            self._config, self._refusal = load_config(self._config.files[0]), None
        except ShunterError as error:
            self._refusal = str(error)
            log.warning("the config's change is refused, and the last good one stays", cause=str(error))

    def _read_stamps(self) -> list[int]:
        with contextlib.suppress(OSError):
            return [path.stat().st_mtime_ns for path in self._config.files]
        return []
