"""Starting a model's next calls: as many as its slots, its breaker, its rate limit and the budgets allow.

One transaction does it for all of them, and first passes on what the calls that have ended showed.
"""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sa

from shunter.config.loading import Config
from shunter.logs import log
from shunter.storage import budgets, grouping, ledger, lifecycle, pools, queues
from shunter.storage.budgets import Budget
from shunter.storage.database import Database
from shunter.storage.queues import Task
from shunter.tasks.ids import task_id
from shunter.tasks.model import Model
from shunter.tasks.outcome import Failure
from shunter.tasks.states import model_queue
from shunter.workers.live_config import LiveConfig
from shunter.workers.model.calls import Call, Report, ToolRun
from shunter.workers.model.failover import evacuate
from shunter.workers.model.limits import ModelLimits
from shunter.workers.model.prepare import Opener
from shunter.workers.quarantine import SUSPECT, Quarantine

_SOON_S = 0.1
_SHORTEST_WAIT_S = 0.01
_AT_ONCE = 200


class Slots(NamedTuple):
    """A number of calls: all of them, and those of interactive tasks."""

    any: int
    interactive: int


@dataclass(slots=True)
class _Round:
    calls: list[Call | ToolRun] = field(default_factory=list)
    entered: int = 0
    """Places that are held in the quarantine."""
    unfunded: set[int] = field(default_factory=set)


class Starter:
    def __init__(
        self, database: Database, config: LiveConfig, model: Model, quarantine: Quarantine, lease_s: float
    ) -> None:
        self._database, self._config, self._model, self._quarantine = database, config, model, quarantine
        self._opener, self._lease_s = Opener(model, lease_s), lease_s
        self._reports: collections.deque[Report] = collections.deque()
        self._kin = [model]
        self._last_config: Config | None = None
        self._unfunded: set[int] = set()
        with database.write() as connection:
            pools.join(connection, model.name, model.limit_key)

    def use(self, model: Model) -> None:
        if model.connection != self._model.connection:
            with self._database.write() as connection:
                pools.join(connection, model.name, model.limit_key)
            self._opener = Opener(model, self._lease_s)
        self._opener.use(model)
        self._model, self._last_config = model, None

    def report(self, report: Report) -> None:
        self._opener.learn(report)
        self._reports.append(report)

    def start(self, busy: Slots | None) -> tuple[list[Call | ToolRun], float]:
        """The calls, and how soon it is worth asking again if nothing happens. With no `busy`, none is started."""
        config, turn = self._config.current, _Round()
        reports = [self._reports.popleft() for _ in range(len(self._reports))]
        if changed := config is not self._last_config:
            self._kin = [m for m in config.models.values() if m.limit_key == self._model.limit_key] or [self._model]
        try:
            with self._database.write() as connection:
                standing = ModelLimits(connection, self._model, self._kin, reports)
                if changed and config.daily_budget is None:
                    budgets.recount_day(connection, standing.now)
                room = self._room(connection, standing, busy) if busy else Slots(0, 0)
                tasks = self._next_up(connection, standing, room)
                with grouping.together(connection, [task.ref for task in tasks]):
                    wait_s = self._fill(connection, config, standing, tasks, room, turn)
                if evacuate(connection, config, self._model.name, standing.breaker, standing.now):
                    wait_s = 0
                standing.save()
        except BaseException:
            self._reports.extendleft(reversed(reports))
            for _ in range(turn.entered):
                self._quarantine.leave()
            raise
        standing.announce()
        self._last_config = config
        # A batch that is short of money is passed over once, at once, so that it holds up no other.
        self._unfunded = self._unfunded | turn.unfunded if turn.unfunded else set()
        return turn.calls, 0 if turn.unfunded else wait_s

    def _room(self, connection: sa.Connection, standing: ModelLimits, busy: Slots) -> Slots:
        size, taken = standing.control.slots, busy.any
        if size is None:
            size = self._model.concurrency
        else:
            taken = max(taken, pools.in_flight(connection, [self._model.name]))
        # One slot is kept beside the pool, so that an interactive task never waits for a batch's call to end.
        return Slots(max(0, size - taken), min(size + 1 - taken, size - busy.interactive))

    def _next_up(self, connection: sa.Connection, standing: ModelLimits, room: Slots) -> list[Task]:
        queue, count = model_queue(self._model.name), int(min(_AT_ONCE, max(room), standing.most_calls))
        since = standing.control.mode_since if standing.control.mode == "draining" else None
        if count <= 0:
            return []
        if standing.down:
            return queues.next_up(connection, queue, 1, self._unfunded, probe=True, draining_since=since)
        return queues.next_up(connection, queue, count, self._unfunded, interactive=not room.any, draining_since=since)

    def _fill(
        self,
        connection: sa.Connection,
        config: Config,
        standing: ModelLimits,
        tasks: Sequence[Task],
        room: Slots,
        turn: _Round,
    ) -> float:
        rows = ledger.new_rows(connection, len(tasks))
        held = budgets.lock(connection, standing.now, queues.budgets_of(tasks), config.daily_budget) if tasks else {}

        of_keys = budgets.lock_keys(connection, queues.key_budgets_of(tasks))
        trees = budgets.lock_trees(
            connection, {t.root for t in tasks if t.root and t.request.constraints.max_cost is not None}
        )
        wait_s = 0 if len(tasks) == _AT_ONCE else _SOON_S if self._unfunded else math.inf
        for task in tasks:
            if standing.wait_s or (
                not task.interactive and (len(turn.calls) >= room.any or task.batch in turn.unfunded)
            ):
                continue
            if not self._quarantine.enter(alone=task.crashes >= SUSPECT):
                return _SOON_S
            turn.entered += 1
            paying = [budget for batch, budget in held.items() if batch in (task.batch, None)]
            paying += [budget for owner, budget in of_keys.items() if owner == task.owner]
            end = self._opener.open(connection, config, task, standing, paying, trees.get(task.account), next(rows))
            if isinstance(end, Call):
                standing.count(end)
            if isinstance(end, Call | ToolRun):
                turn.calls.append(end)
                continue
            turn.entered -= 1
            self._quarantine.leave()
            if isinstance(end, Failure):
                lifecycle.fail(connection, task.ref, end)
                log.warning("failed", task=task_id(task.ref.task), code=end.code)
            if not isinstance(end, Budget):
                wait_s = 0
            elif task.batch and (end.batch or end.owner):
                turn.unfunded.add(task.batch)
            else:
                return math.inf
        return max(_SHORTEST_WAIT_S, standing.wait_s) if standing.wait_s else wait_s
