"""The config as workers see it: read again when its files change, so that a new model needs no restart."""

import contextlib
import threading
import time
from dataclasses import replace

from shunter.config.loading import Config, load_config
from shunter.logs import log
from shunter.tasks.errors import ShunterError

_LOOK_EVERY_S = 1.0


class LiveConfig:
    def __init__(self, config: Config) -> None:
        self.first = self._config = config
        self._stamps = self._read_stamps()
        self._next_look = 0.0
        self._looking = threading.Lock()

    @property
    def current(self) -> Config:
        if time.monotonic() >= self._next_look and self._looking.acquire(blocking=False):
            try:
                self._look()
            finally:
                self._next_look = time.monotonic() + _LOOK_EVERY_S
                self._looking.release()
        return self._config

    def _look(self) -> None:
        if (stamps := self._read_stamps()) == self._stamps:
            return
        self._stamps = stamps
        try:
            new = load_config(self._config.files[0])
            # A model's worker keeps the settings that it started with, so everyone else does too.
            models = {name: self._config.models.get(name, model) for name, model in new.models.items()}
            self._config = replace(new, policy=replace(new.policy, models=models))
        except ShunterError as error:
            log.warning("the config's change is refused, and the last good one stays", cause=str(error))

    def _read_stamps(self) -> list[int]:
        with contextlib.suppress(OSError):
            return [path.stat().st_mtime_ns for path in self._config.files]
        return []
