"""The config as workers see it: read again when its files change, so that no edit needs a restart."""

import contextlib
import threading
import time

from shunter.config.loading import Config, load_config
from shunter.logs import log
from shunter.tasks.errors import ShunterError

_CHECK_INTERVAL_S = 1.0


class LiveConfig:
    def __init__(self, config: Config) -> None:
        self.first = self._config = config
        self._mtimes = self._read_mtimes()
        self._refusal: str | None = None
        self._next_check = 0.0
        self._checking = threading.Lock()

    @property
    def current(self) -> Config:
        self._reload_if_due()
        return self._config

    def reload(self) -> Config:
        """Return the config after checking its files at once, for a decision that cannot be taken back."""
        with self._checking:
            self._reload_if_changed()
        return self._config

    @property
    def refusal(self) -> str | None:
        """Why the latest change to the files was refused, if it was."""
        self._reload_if_due()
        return self._refusal

    def _reload_if_due(self) -> None:
        if time.monotonic() >= self._next_check and self._checking.acquire(blocking=False):
            try:
                self._reload_if_changed()
            finally:
                self._next_check = time.monotonic() + _CHECK_INTERVAL_S
                self._checking.release()

    def _reload_if_changed(self) -> None:
        if (mtimes := self._read_mtimes()) == self._mtimes:
            return
        self._mtimes = mtimes
        try:
            self._config, self._refusal = load_config(self._config.files[0]), None
        except ShunterError as error:
            self._refusal = str(error)
            log.warning("the config's change is refused, and the last good one stays", cause=str(error))

    def _read_mtimes(self) -> list[int]:
        with contextlib.suppress(OSError):
            return [path.stat().st_mtime_ns for path in self._config.files]
        return []
