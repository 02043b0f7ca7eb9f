"""Seeing one batch through: start the workers, keep the batch alive, and stop them when it is done."""

import contextlib
from collections.abc import Callable, Collection

from shunter.config.loading import Config
from shunter.config.settings import Settings
from shunter.providers.http import check_reachable
from shunter.storage import batches
from shunter.storage.database import Database
from shunter.storage.watching import watch
from shunter.tasks.errors import UnavailableError
from shunter.tasks.result import Progress
from shunter.workers.supervisor import all_workers
from shunter.workers.ticker import Ticker


def see_through(
    settings: Settings,
    config: Config,
    database: Database,
    batch: int,
    needed: Collection[str],
    on_progress: Callable[[Progress], None],
) -> None:
    """However this ends, the batch stops with it, and nothing more is spent until it is run again."""

    def attend(seconds: float = settings.lease_s) -> float:
        with database.write() as connection:
            batches.attend(connection, batch, seconds)
        return settings.lease_s / 5

    lease = Ticker("the batch's lease", attend)
    with all_workers(settings, config, database, needed) as workers:
        for model in {m.base_url: m for m in config.models.values() if m.name in needed and m.base_url}.values():
            check_reachable(model)
        with database.write() as connection:
            batches.take_over(connection, batch, settings.lease_s)
        try:
            lease.start()
            watch(database, batch, on_progress, workers.keep_running)
        finally:
            lease.stop()
            with contextlib.suppress(UnavailableError):
                attend(0)
