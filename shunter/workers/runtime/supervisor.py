"""Running all the workers, embedded or as processes, for as long as a block of code runs."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Protocol

from shunter.config.loading import Config
from shunter.config.settings import Settings
from shunter.logs import log
from shunter.storage.database import Database
from shunter.workers.runtime.embedded import EmbeddedWorkers
from shunter.workers.runtime.processes import WorkerProcesses

PATIENCE_S = 30
"""How long stopping waits for calls in flight."""


class Workers(Protocol):
    def prepare(self) -> None: ...

    def keep_running(self) -> None:
        """Start whatever does not run. Call it often."""

    def stop(self, patience_s: float) -> bool: ...


@contextlib.contextmanager
def all_workers(settings: Settings, config: Config, database: Database, needed: Collection[str]) -> Iterator[Workers]:
    """`needed` names the models without which there is no point in starting."""
    workers: Workers = (
        WorkerProcesses(settings, config, needed)
        if settings.broker_url
        else EmbeddedWorkers(settings, config, database, needed)
    )
    try:
        workers.prepare()
        yield workers
    finally:
        if not workers.stop(PATIENCE_S):
            log.warning("stopped with calls in flight; they will be made again")
