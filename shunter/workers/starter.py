"""Starting a model's next calls: as many as its slots, its breaker, its rate limit and the budgets allow.

One transaction does it for all of them, and first passes on what the calls that have ended showed.
"""

import collections
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import NamedTuple

import sqlalchemy as sa

from shunter.logs import describe, log
from shunter.providers.base import Remedy
from shunter.storage import conversations, ledger, lifecycle, pools, purses
from shunter.storage.database import Database
from shunter.storage.lifecycle import Task
from shunter.storage.purses import Purse
from shunter.tasks.ids import task_id
from shunter.tasks.model import Model
from shunter.tasks.outcome import Failure
from shunter.tasks.plan import Step
from shunter.tasks.prompt import USUAL_OUTPUT_TOKENS, Prompt, fit
from shunter.tasks.request import Request
from shunter.tasks.states import model_queue
from shunter.tasks.visits import judging, tries_of
from shunter.workers.breaker import Breaker
from shunter.workers.calls import Call, Report
from shunter.workers.evacuation import evacuate
from shunter.workers.funding import fund
from shunter.workers.live_config import LiveConfig
from shunter.workers.quarantine import CRASHED, GUILTY, SUSPECT, Quarantine
from shunter.workers.throttle import Throttle, amounts

_SOON_S = 0.1
_SHORTEST_WAIT_S = 0.01
_AT_ONCE = 200
_OVER_BUDGET = Failure("over_budget", "Its earlier calls have left too little of max_cost_usd for another.")


class Room(NamedTuple):
    """How many calls may start."""

    any: int
    lone: int


@dataclass(slots=True)
class _Round:
    now: float
    breaker: Breaker
    throttle: Throttle
    wait_s: float = math.inf
    calls: list[Call] = field(default_factory=list)
    entered: int = 0
    unfunded: set[int] = field(default_factory=set)


class Starter:
    def __init__(
        self, database: Database, config: LiveConfig, model: Model, quarantine: Quarantine, lease_s: float
    ) -> None:
        self._database, self._config, self._model = database, config, model
        self._quarantine, self._lease_s, self._key = quarantine, lease_s, model.limit_key
        self._reports: collections.deque[Report] = collections.deque()
        self._unfunded: set[int] = set()
        self._usual_output: float | None = None
        self._hidden_input = 0
        """Tokens that the provider has billed beyond our bound, as for a gateway's own system prompt."""
        with database.write() as connection:
            pools.join(connection, model.name, self._key)

    def report(self, report: Report) -> None:
        self._reports.append(report)
        if not report.fault:
            output, usual = report.usage.output, self._usual_output
            self._usual_output = output if usual is None else usual + (output - usual) / 20
            self._hidden_input += max(0, report.usage.input - report.call.prompt.most_input_tokens)

    def start(self, room: Room) -> tuple[list[Call], float]:
        """The calls, and how soon it is worth asking again if nothing happens."""
        reports = [self._reports.popleft() for _ in range(len(self._reports))]
        kin = [m for m in self._config.current.models.values() if m.limit_key == self._key] or [self._model]
        turn = None
        try:
            with self._database.write() as connection:
                shared = pools.lock(connection, self._model.name)
                turn = _Round(shared.now, Breaker(**shared.breaker), Throttle(**shared.throttle))
                turn.throttle.configured = _configured_limits(kin)
                turn.throttle.clocks = dict(turn.throttle.clocks)
                crowded = turn.throttle.width or any(r.fault and r.fault.remedy is Remedy.WAIT for r in reports)
                in_flight = pools.in_flight(connection, [model.name for model in kin]) if crowded else 0
                for report in reports:
                    _take_in(turn, report, in_flight + len(reports), self._model)
                self._start(connection, turn, _narrowed(turn, room, in_flight))
                if turn.breaker.confirmed and turn.now < turn.breaker.probe_at:
                    moved = evacuate(connection, self._config.current, self._model.name, turn.breaker, turn.now)
                    turn.wait_s = min(turn.wait_s, _SHORTEST_WAIT_S if moved else math.inf)
                if (state := asdict(turn.breaker)) != shared.breaker:
                    pools.save_breaker(connection, self._model.name, state)
                if (state := asdict(turn.throttle)) != shared.throttle:
                    pools.save_throttle(connection, self._key, state)
        except BaseException:
            self._reports.extendleft(reversed(reports))
            for _ in range(turn.entered if turn else 0):
                self._quarantine.leave()
            raise
        # A batch that is short of money is passed over once, at once, so that it holds up no other.
        self._unfunded = self._unfunded | turn.unfunded if turn.unfunded else set()
        _announce(self._model.name, Breaker(**shared.breaker), turn.breaker)
        return turn.calls, 0 if turn.unfunded else turn.wait_s

    def _start(self, connection: sa.Connection, turn: _Round, room: Room) -> None:
        if max(room) <= 0:
            return
        queue, count = model_queue(self._model.name), min(_AT_ONCE, max(room))
        tasks = lifecycle.next_up(connection, queue, count, self._unfunded, lone=not room.any)
        budgets = {task.batch: task.budget for task in tasks if task.batch and task.budget is not None}
        held = purses.lock(connection, turn.now, budgets, self._config.current.daily_budget) if tasks else {}
        if len(tasks) == _AT_ONCE or self._unfunded:
            turn.wait_s = _SOON_S if self._unfunded else 0
        for task in tasks:
            if len(turn.calls) >= (room.any if task.batch else max(room)) or task.batch in turn.unfunded:
                continue
            if wait_s := turn.throttle.wait_s(turn.now):
                turn.wait_s = max(_SHORTEST_WAIT_S, wait_s)
                return
            if not self._quarantine.enter(alone=task.crashes >= SUSPECT):
                turn.wait_s = _SOON_S
                return
            turn.entered += 1
            end = self._open(connection, turn, task, [p for key, p in held.items() if key in (task.batch, None)])
            if isinstance(end, Call):
                turn.calls.append(end)
                continue
            turn.entered -= 1
            self._quarantine.leave()
            if isinstance(end, Failure):
                lifecycle.fail(connection, task.ticket, end)
                log.warning("failed", task=task_id(task.ticket.task), code=end.code)
                turn.wait_s = 0
            elif end.batch:
                turn.unfunded.add(end.batch)
            else:
                return

    def _open(
        self, connection: sa.Connection, turn: _Round, task: Task, paying: Sequence[Purse]
    ) -> Call | Failure | Purse:
        """The call, why the task cannot have one, or the purse that it must wait for."""
        if task.crashes >= GUILTY:
            return CRASHED
        assert task.plan
        model, tries = self._model, tries_of(task.visits)
        step = task.plan.next(tries)
        history = conversations.history(connection, task.request.conversation, self._config.current.history)
        try:
            request = self._request(task, step)
            prompt = fit(request, history if step.action == "ask" else (), model, task.spent, self._hidden_input)
        except Exception as error:
            # Left to escape, it would block the queue behind this task for good.
            return Failure("internal_error", f"The call could not be prepared: {describe(error)}")
        if (most := request.constraints.max_cost) is not None and task.spent + prompt.worst_cost(model) > most:
            return _OVER_BUDGET
        funded = fund(connection, paying, model, _by_deadline(prompt, task, turn.now), self._usual_output)
        if isinstance(funded, Purse):
            return funded

        prompt, ticket = funded.prompt, lifecycle.claim(connection, task.ticket, self._lease_s)
        assert ticket, "the row is locked"
        purpose = "judge" if step.action == "judge" else task.plan.purpose(step.model, tries)
        row = ledger.open_call(connection, ticket.task, model, prompt.worst_cost(model), purpose, paying)
        usual = USUAL_OUTPUT_TOKENS if self._usual_output is None else self._usual_output
        output = min(usual, prompt.max_tokens or usual)
        turn.throttle.spend(turn.now, amounts(1, prompt.input_tokens, output))
        if probe := turn.breaker.down_since is not None:
            turn.breaker.probing(turn.now)
        return Call(replace(task, ticket=ticket), step, request, prompt, row, turn.now, output, probe, funded.squeezed)

    def _request(self, task: Task, step: Step) -> Request:
        assert task.plan
        if step.action == "judge":
            return judging(task.request, task.visits[task.plan.top].text or "", task.visits[step.model].text or "")
        if self._model.logprobs and step.model != task.plan.top:
            return replace(task.request, sampling={**task.request.sampling, "logprobs": True})
        return task.request


def _configured_limits(kin: Sequence[Model]) -> dict[str, int]:
    given = {"requests": [model.rpm for model in kin if model.rpm], "tokens": [model.tpm for model in kin if model.tpm]}
    return {meter: min(limits) for meter, limits in given.items() if limits}


def _take_in(turn: _Round, report: Report, in_flight: int, model: Model) -> None:
    now, call, fault, throttle = turn.now, report.call, report.fault, turn.throttle
    throttle.announced = {**throttle.announced, **report.allowance.limits}
    if report.allowance.wait_s and not (fault and fault.wait_s):
        throttle.close(now, report.allowance.wait_s)
    if not (fault and fault.maybe_billed):
        surplus = report.usage.input - call.prompt.input_tokens, report.usage.output - call.expected_output
        throttle.spend(now, amounts(0, *surplus))

    if fault is None:
        throttle.accepted()
    elif fault.remedy is Remedy.WAIT:
        throttle.refused(now, call.started, fault.wait_s, in_flight)
    if fault is None or fault.remedy not in (Remedy.RETRY, Remedy.ACCOUNT):
        turn.breaker.responded(now, call.started, answered=fault is None)
    elif fault.code != "timeout" or call.prompt.timeout_s >= model.timeout_s:
        # A prompt that breaks the server counts once, however often it is tried. A refused connection always counts.
        strikes = 2 if fault.code == "unreachable" else int(not call.task.attempts)
        turn.breaker.failed(now, call.started, fault, strikes)
        if call.probe and fault.wait_s:
            turn.breaker.hold_off(now, fault.wait_s)


def _narrowed(turn: _Round, room: Room, in_flight: int) -> Room:
    most = max(room)
    if wait_s := turn.throttle.wait_s(turn.now):
        turn.wait_s, most = max(_SHORTEST_WAIT_S, wait_s), 0
    if (slots := turn.throttle.slots(turn.now)) is not None:
        most = min(most, max(0, slots - in_flight))
    if rpm := turn.throttle.limits.get("requests"):
        most = min(most, 2 + rpm // 300)  # More than the limit lets through at once, without loading all that waits.
    if turn.breaker.down_since is not None:
        most = min(most, int(turn.now >= turn.breaker.probe_at))
    return Room(min(most, room.any), min(most, room.lone))


def _by_deadline(prompt: Prompt, task: Task, now: float) -> Prompt:
    left_s = math.inf if task.deadline is None else task.deadline - now + 1
    return replace(prompt, timeout_s=min(prompt.timeout_s, left_s))


def _announce(model: str, before: Breaker, after: Breaker) -> None:
    if after.confirmed and not before.confirmed:
        event = "the account is paused" if after.account else "the model is down"
        log.warning(f"{event}; its tasks wait or move, and it is probed", model=model, code=after.code)
    elif before.confirmed and not after.confirmed:
        log.warning("the model is back", model=model)
