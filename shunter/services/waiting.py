"""Waiting for a batch or a task to finish."""

import contextlib
import math
import time
from collections.abc import Callable

from shunter.storage.database import Database
from shunter.storage.reports import batch_reports, results
from shunter.tasks.errors import UnavailableError
from shunter.tasks.result import Progress, Result

_POLL_S = 0.05
_REPORT_EVERY_S = 0.25


def watch(
    database: Database,
    batch: int,
    on_progress: Callable[[Progress], None],
    meanwhile: Callable[[], None] = lambda: None,
    unattended_s: float = math.inf,
) -> None:
    """Until the batch has ended or paused itself, or has been unattended for so long. It outlasts an outage."""
    next_report, seen_going = 0.0, time.monotonic()
    while True:
        meanwhile()
        try:
            started = time.monotonic()
            with database.read() as connection:
                stopped = batch_reports.has_stopped(connection, batch)
                progress = batch_reports.progress(connection, batch) if stopped or started >= next_report else None
            if progress:
                on_progress(progress)
                seen_going = seen_going if progress.state == "paused" else started
                if stopped or progress.done == progress.total or started > seen_going + unattended_s:
                    return
                # Counting a large batch takes a while, and must not take the database from the workers.
                next_report = started + max(_REPORT_EVERY_S, 20 * (time.monotonic() - started))
        except UnavailableError:
            seen_going = time.monotonic()
        time.sleep(_POLL_S)


def next_look_s(waited_s: float) -> float:
    """The pause before looking for a task's result again. It adds a few percent to the wait, and at most 0.1 s."""
    return min(0.1, 0.002 + waited_s / 15)


def watch_task(database: Database, task: int, timeout_s: float | None) -> Result:
    """Return the task's result once it has ended or the time is up. The wait outlasts an outage."""
    started = time.monotonic()
    deadline = math.inf if timeout_s is None else started + timeout_s
    while time.monotonic() < deadline:
        with contextlib.suppress(UnavailableError), database.read() as connection:
            if results.has_ended(connection, task):
                return results.result(connection, task)
        time.sleep(next_look_s(time.monotonic() - started))
    with database.read() as connection:
        return results.result(connection, task)
