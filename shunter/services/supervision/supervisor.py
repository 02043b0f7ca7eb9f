"""Running all the workers, embedded or as processes, for as long as a block of code runs."""

import contextlib
import math
from collections.abc import Collection, Iterator
from typing import Protocol

from shunter.config.loading import Config
from shunter.config.settings import Settings
from shunter.logs import log
from shunter.services.supervision.embedded import EmbeddedWorkers
from shunter.services.supervision.processes import WorkerProcesses
from shunter.storage.database import Database
from shunter.storage.records import batches
from shunter.tasks.errors import UnavailableError

PATIENCE_S = 30
"""How long a stop by a signal or an error waits for calls in flight."""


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
    interrupted = True
    try:
        workers.prepare()
        yield workers
        interrupted = False
    finally:
        # A call that is given up is paid for twice. That is done only when asked, and not to another `run`.
        if not workers.stop(PATIENCE_S if interrupted and not _another_run_waits(database) else math.inf):
            log.warning("stopped with calls in flight; they will be made again")


def _another_run_waits(database: Database) -> bool:
    with contextlib.suppress(UnavailableError), database.read() as connection:
        return batches.any_in_foreground(connection)
    return False
