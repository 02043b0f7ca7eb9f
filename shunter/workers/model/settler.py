"""Storing what came of a model's calls. One transaction takes all that have ended since the last."""

import contextlib
import math
import random
import threading
import time
from collections.abc import Callable, Sequence

from shunter.logs import describe, log
from shunter.providers.base import Remedy
from shunter.storage import grouping, ledger, lifecycle
from shunter.storage.bells import WORK
from shunter.storage.database import Database
from shunter.tasks.errors import UnavailableError
from shunter.tasks.ids import task_id
from shunter.tasks.money import to_usd
from shunter.tasks.outcome import Failure, Verdict
from shunter.tasks.states import TaskRef
from shunter.workers.live_config import LiveConfig
from shunter.workers.model.calls import Report
from shunter.workers.model.complete import follow
from shunter.workers.model.stream import Streamer
from shunter.workers.runtime.ticker import UNTIL_WOKEN_S, Ticker

_AT_ONCE = 250
# A batch's reply waits for company for a hundredth of its call's time, within these bounds.
_SHORTEST_WAIT_S, _LONGEST_WAIT_S = 0.02, 0.05
_WARN_EVERY_S = 60
_STORE_AGAIN_S = 1


class Settler:
    """`done` is told of the tasks whose calls need nothing more."""

    def __init__(
        self,
        database: Database,
        config: LiveConfig,
        model: str,
        streamer: Streamer,
        done: Callable[[Sequence[TaskRef]], None],
    ) -> None:
        self._database, self._config, self._model, self._streamer, self._done = database, config, model, streamer, done
        self._lock, self._rng = threading.Lock(), random.Random()
        self._waiting: list[Report] = []
        self._due_at, self._closed = math.inf, False
        self._quiet_until: dict[str, float] = {}
        self.ticker = Ticker(f"the storing of {model}'s replies", self._tick)

    def add(self, report: Report, slots_in_use: int) -> None:
        """Half of the slots in use are not kept waiting, nor is someone who waits for an interactive task."""
        wait_s = min(_LONGEST_WAIT_S, max(_SHORTEST_WAIT_S, (report.settlement.latency_s or 0) / 100))
        with self._lock:
            self._waiting.append(report)
            at_once = report.call.task.interactive or 2 * len(self._waiting) >= slots_in_use
            due_at = 0 if at_once else time.monotonic() + wait_s
            if due_at < self._due_at:
                self._due_at = due_at
                self.ticker.wake()
        if self._closed:
            self.close()

    def close(self) -> None:
        """After its thread has stopped. A call that was given up on may still end, and then stores its own reply."""
        with self._lock:
            self._closed, reports, self._waiting = True, self._waiting, []
        for report in reports:
            with contextlib.suppress(UnavailableError):
                self._announce([report], [self._store_alone(report)])

    def _tick(self) -> float:
        with self._lock:
            if not self._waiting:
                return UNTIL_WOKEN_S
            if (left_s := self._due_at - time.monotonic()) > 0:
                return left_s
            reports, self._waiting = self._waiting[:_AT_ONCE], self._waiting[_AT_ONCE:]
            self._due_at = 0 if self._waiting else math.inf
        try:
            ours = self._store(reports)
        except Exception:
            return self._one_by_one(reports)
        self._announce(reports, ours)
        return 0

    def _one_by_one(self, reports: list[Report]) -> float:
        """So that a reply which cannot be stored takes no other with it."""
        for place, report in enumerate(reports):
            name = task_id(report.call.task.ref.task)
            try:
                self._announce([report], [self._store_alone(report)])
            except UnavailableError as error:
                # The replies are paid for, and no other work can be done without the database anyway.
                self._warn("holding replies until the database is back", task=name, cause=str(error))
                with self._lock:
                    self._waiting += [*reports[place + 1 :], report]
                    self._due_at = 0
                time.sleep(_STORE_AGAIN_S)
                break
            except Exception as error:
                log.error("step failed; it will be tried again", task=name, cause=describe(error))
                self._done([report.call.task.ref])
        return 0

    def _store(self, reports: Sequence[Report]) -> list[bool]:
        """For each, whether its task was still ours."""
        config = self._config.current
        with self._database.write() as connection:
            with grouping.together(connection, lifecycle.lock(connection, [r.call.task.ref for r in reports])):
                ours = [follow(connection, config, r.call, r.end, r.settlement, self._rng) for r in reports]
            ledger.settle(connection, {report.call.row: report.settlement for report in reports})
        return ours

    def _store_alone(self, report: Report) -> bool:
        try:
            return self._store([report])[0]
        except UnavailableError:
            raise
        except Exception as error:
            # Left to its lease, the task would be called, and paid for, again and again.
            failure = Failure("internal_error", f"The call's result could not be stored: {describe(error)}")
        ref, verdict = report.call.task.ref, report.end if isinstance(report.end, Verdict) else None
        log.error("failed", task=task_id(ref.task), cause=failure.message)
        with self._database.write() as connection:
            ours = lifecycle.fail(connection, ref, failure, verdict, model=self._model)
            ledger.settle(connection, {report.call.row: report.settlement})
        return ours

    def _announce(self, reports: Sequence[Report], ours: Sequence[bool]) -> None:
        tasks = [report.call.task for report in reports]
        try:
            # The dispatcher sees a batch's rows often enough. These may have left it something that is waited for.
            if any(task.interactive or task.root or task.request.conversation for task in tasks):
                self._database.bells.ring(*(task_id(task.ref.task) for task in tasks if task.interactive), WORK)
            for report, still_ours in zip(reports, ours, strict=True):
                self._tell_of(report, still_ours)
        finally:
            self._done([task.ref for task in tasks])

    def _tell_of(self, report: Report, still_ours: bool) -> None:
        call, end, settlement = report.call, report.end, report.settlement
        name, from_top = task_id(call.task.ref.task), call.task.plan and call.task.plan.top == call.step.model
        if call.streams and still_ours and from_top and isinstance(end, Verdict) and not end.failure:
            self._streamer.settle(call, end.reply)
        log.info(
            "called" if still_ours else "called, but the lease had passed",
            task=name,
            model=self._model,
            ending=settlement.failure.code if settlement.failure else settlement.ending.value,
            cost_usd=to_usd(settlement.cost),
            seconds=round(settlement.latency_s or 0, 3),
        )
        if report.fault and report.fault.remedy is Remedy.WAIT:
            self._warn("the provider is limiting the rate, so tasks wait", task=name)
        if settlement.failure:
            log.debug("cause", task=name, message=settlement.failure.message)

    def _warn(self, event: str, **fields: str) -> None:
        if time.monotonic() > self._quiet_until.get(event, 0):
            self._quiet_until[event] = time.monotonic() + _WARN_EVERY_S
            log.warning(event, model=self._model, **fields)
