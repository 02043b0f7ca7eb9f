"""Waiting for a batch or a task to finish."""

import contextlib
import math
import threading
import time
from collections.abc import Callable

from shunter.storage import reports, results
from shunter.storage.database import Database
from shunter.tasks.errors import UnavailableError
from shunter.tasks.ids import task_id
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
                stopped = reports.has_stopped(connection, batch)
                progress = reports.progress(connection, batch) if stopped or started >= next_report else None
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


def watch_task(database: Database, task: int, timeout_s: float | None) -> Result:
    """Until the task has ended or the time is up. It outlasts an outage."""
    rung, started = threading.Event(), time.monotonic()
    with contextlib.nullcontext() if timeout_s == 0 else database.bells.listening(task_id(task), rung.set):
        while True:
            rung.clear()
            waited_s = time.monotonic() - started
            left_s = math.inf if timeout_s is None else timeout_s - waited_s
            with contextlib.suppress(*[UnavailableError] * (left_s > 0)), database.read() as connection:
                if (result := results.result(connection, task)).finished or left_s <= 0:
                    return result
            rung.wait(min(left_s, _REPORT_EVERY_S, _POLL_S + waited_s / 20))
