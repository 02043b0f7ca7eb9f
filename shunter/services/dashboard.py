"""What the dashboard reads. Nothing here takes longer as a batch grows, but for the receipts, which are kept."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from shunter.services.deployment import Deployment
from shunter.storage.queue import trees
from shunter.storage.reports import batch_reports, results
from shunter.tasks.ids import number_of
from shunter.tasks.request import Request
from shunter.tasks.result import Headline, Receipt, Result, RowResult

_PATIENCE_S = 0.1
_QUICK_ROWS = 10_000
_KEPT = 500
# How many times as long as its counting took a receipt is good for, while its batch runs and when it has ended.
_GOOD_WHILE_RUNNING, _GOOD_WHEN_ENDED = 5, 100


@dataclass(frozen=True, slots=True)
class Counted:
    receipt: Receipt
    at: float
    took_s: float
    of: Headline

    @property
    def age_s(self) -> float:
        return time.monotonic() - self.at

    def stands_for(self, batch: Headline) -> bool:
        return batch == self.of and self.age_s < self.took_s * (
            _GOOD_WHEN_ENDED if batch.finished_at else _GOOD_WHILE_RUNNING
        )


class Overview:
    def __init__(self, deployment: Deployment) -> None:
        self._deployment = deployment
        self._counter, self._lock = ThreadPoolExecutor(1, "receipts", _stand_back), threading.Lock()
        self._counted: dict[str, Counted] = {}
        self._counting: dict[str, Future[None]] = {}

    def batches(self, before: str | None, count: int) -> list[Headline]:
        with self._deployment.database.read() as connection:
            return batch_reports.headlines(connection, number_of("batch", before) if before else None, count)

    def batch(self, name: str) -> Headline:
        with self._deployment.database.read() as connection:
            return batch_reports.headline(batch_reports.find(connection, number_of("batch", name)))

    def receipts(self, batches: Sequence[Headline]) -> dict[str, Counted]:
        """Those that can be had in a moment, or else the last ones. The rest are counted meanwhile."""
        with self._lock:
            self._counting = {name: job for name, job in self._counting.items() if not job.done()}
            for batch in batches:
                known = self._counted.get(batch.batch)
                if batch.batch not in self._counting and not (known and known.stands_for(batch)):
                    self._counting[batch.batch] = self._counter.submit(self._count, batch)
            quick = (batch.batch for batch in batches if batch.total <= _QUICK_ROWS)
            jobs = [self._counting[name] for name in quick if name in self._counting]
        wait(jobs, _PATIENCE_S)
        return {batch.batch: known for batch in batches if (known := self._counted.get(batch.batch))}

    def forget(self, batch: str) -> None:
        self._counted.pop(batch, None)

    def seconds_left(self, batch: Headline, counted: Counted | None) -> float | None:
        with self._deployment.database.read() as connection:
            pace = batch_reports.pace(connection, number_of("batch", batch.batch))
        return counted.receipt.unfinished / pace if counted and pace and batch.state == "running" else None

    def rows(self, batch: Headline, start: int, count: int) -> list[RowResult]:
        with self._deployment.database.read() as connection:
            return results.some_rows(connection, number_of("batch", batch.batch), start, count)

    def interactive_tasks(self, count: int) -> list[Result]:
        with self._deployment.database.read() as connection:
            return results.latest_interactive(connection, count)

    def request(self, task: str) -> tuple[Request, str | None]:
        """With the batch or tree that it is part of."""
        with self._deployment.database.read() as connection:
            number = number_of("task", task)
            return trees.request_of(connection, number), results.part_of(connection, number)

    def close(self) -> None:
        self._counter.shutdown(wait=False, cancel_futures=True)

    def _count(self, batch: Headline) -> None:
        started = time.monotonic()
        with self._deployment.database.read() as connection:
            receipt = batch_reports.receipt(connection, number_of("batch", batch.batch))
        with self._lock:
            self._counted[batch.batch] = Counted(receipt, time.monotonic(), time.monotonic() - started, batch)
            for oldest in list(self._counted)[:-_KEPT]:
                self.forget(oldest)


def _stand_back() -> None:
    """SQLite counts in the calling thread, and pages come first. Only Linux gives a thread a priority of its own."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.nice(10)
