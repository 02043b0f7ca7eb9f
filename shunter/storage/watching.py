"""Waiting for a batch to finish."""

import contextlib
import time
from collections.abc import Callable

from shunter.storage import reports
from shunter.storage.database import Database
from shunter.tasks.errors import UnavailableError
from shunter.tasks.result import Progress

_POLL_S = 0.05
_REPORT_EVERY_S = 0.25


def watch(
    database: Database,
    batch: int,
    on_progress: Callable[[Progress], None],
    meanwhile: Callable[[], None] = lambda: None,
) -> None:
    """Until the batch has ended or paused itself. It outlasts a database that goes away for a while."""
    next_report = 0.0
    while True:
        meanwhile()
        with contextlib.suppress(UnavailableError):
            started = time.monotonic()
            with database.read() as connection:
                stopped = reports.has_stopped(connection, batch)
                progress = reports.progress(connection, batch) if stopped or started >= next_report else None
            if progress:
                on_progress(progress)
                if stopped or progress.done == progress.total:
                    return
                # Counting a large batch takes a while, and must not take the database from the workers.
                next_report = started + max(_REPORT_EVERY_S, 20 * (time.monotonic() - started))
        time.sleep(_POLL_S)
