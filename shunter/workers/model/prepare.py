"""From a waiting task to a call: its prompt is hydrated and paid for, it is claimed, and the ledger has its row."""

import math
from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from shunter.config.loading import Config
from shunter.logs import describe
from shunter.storage import ledger, lifecycle
from shunter.storage.budgets import Budget
from shunter.storage.queues import Task
from shunter.tasks.messages import say
from shunter.tasks.model import Model
from shunter.tasks.outcome import Failure
from shunter.tasks.plan import Plan, Step
from shunter.tasks.prompt import USUAL_OUTPUT_TOKENS, fit
from shunter.tasks.request import Request
from shunter.tasks.visits import judging, tries_of
from shunter.tools.functions import DEFAULT_TIMEOUT_S
from shunter.workers.hydration import Hydrated, hydrate
from shunter.workers.model.budget import Funded, Funding, SetAside
from shunter.workers.model.caching import Marker
from shunter.workers.model.calls import Call, Report, ToolRun
from shunter.workers.model.limits import ModelLimits
from shunter.workers.quarantine import CRASHED, GUILTY

_SIBLINGS_SETTLE_S = 0.3
_PING = Request((say("user", "Say OK."),), max_tokens=16)
_OVER_BUDGET = Failure("over_budget", "Its earlier calls have left too little of max_cost_usd for another.")


class Opener:
    def __init__(self, model: Model, lease_s: float) -> None:
        self._model, self._lease_s, self._funding = model, lease_s, Funding(model)
        self._marker = Marker() if model.provider == "anthropic" else None
        self._usual_output: float | None = None
        self._hidden_input = 0
        """Tokens that the provider has billed beyond our bound, as for a gateway's own system prompt."""

    def use(self, model: Model) -> None:
        """New prices or limits for the same model, so what was learned of it stays."""
        self._model = self._funding.model = model

    def learn(self, report: Report) -> None:
        if not report.fault and not report.call.ping:
            output, usual = report.usage.output, self._usual_output
            self._usual_output = output if usual is None else usual + (output - usual) / 20
            bound = report.call.prompt.most_input_tokens - report.call.hidden_input
            self._hidden_input = max(self._hidden_input, report.usage.input - bound)

    def open(
        self,
        connection: sa.Connection,
        config: Config,
        task: Task,
        standing: ModelLimits,
        paying: Sequence[Budget],
        tree: Budget | None,
        row: int,
    ) -> Call | ToolRun | Failure | SetAside | Budget:
        """The work, why the task cannot have any, or the budget that it must wait for. The task's row is locked."""
        if task.crashes >= GUILTY:
            return CRASHED
        assert task.plan
        model, plan = self._model, task.plan
        step, ping = plan.next(tries_of(task.visits)), standing.down and standing.breaker.wants_ping
        if isinstance(hydrated := hydrate(connection, config, task), Failure):
            return hydrated
        if hydrated.waiting:
            limits = (config.tools[name].timeout_s for name in task.request.granted if name in config.tools)
            return ToolRun(self._claimed(connection, task), hydrated.waiting, max([DEFAULT_TIMEOUT_S, *limits]))
        hydrated = Hydrated(_PING) if ping else for_step(model, hydrated, task, plan, step)
        try:
            prompt = fit(hydrated.request, hydrated.history, model, task.spent, self._hidden_input)
        except Exception as error:
            # Left to escape, it would block the queue behind this task for good.
            return Failure("internal_error", f"The call could not be prepared: {describe(error)}")
        if (most := task.request.constraints.max_cost) is not None:
            if task.spent + prompt.worst_cost(model) > most:
                return _OVER_BUDGET
            if tree and tree.committed + prompt.worst_cost(model) > most:
                lifecycle.postpone(connection, task.ref, _SIBLINGS_SETTLE_S, task.attempts)
                return SetAside()
        prompt = self._marker.mark(prompt, hydrated) if self._marker else prompt
        left_s = math.inf if task.deadline is None else max(0, task.deadline - standing.now) + 1
        prompt = replace(prompt, timeout_s=min(prompt.timeout_s, left_s))
        funded = self._funding.fund(connection, task, paying, prompt, self._usual_output)
        if not isinstance(funded, Funded):
            return funded

        prompt, task, paying = funded.prompt, self._claimed(connection, task), [*paying, *([tree] if tree else [])]
        purpose = "probe" if ping else purpose_of(task, step)
        ledger.open_call(
            connection, row, task.ref.task, model, prompt.worst_cost(model), purpose, paying, root=task.root
        )
        usual = USUAL_OUTPUT_TOKENS if self._usual_output is None else self._usual_output
        return Call(
            task=task,
            step=step,
            request=hydrated.request,
            prompt=prompt,
            row=row,
            started=standing.now,
            expected_output=min(usual, prompt.max_tokens or usual),
            hidden_input=self._hidden_input,
            probe=standing.down,
            ping=ping,
            squeezed=funded.squeezed,
        )

    def _claimed(self, connection: sa.Connection, task: Task) -> Task:
        ref = lifecycle.claim(connection, task.ref, self._lease_s)
        assert ref
        return replace(task, ref=ref)


def purpose_of(task: Task, step: Step) -> str:
    assert task.plan
    return "judge" if step.action == "judge" else task.plan.purpose(step.model, tries_of(task.visits))


def for_step(model: Model, hydrated: Hydrated, task: Task, plan: Plan, step: Step) -> Hydrated:
    request = hydrated.request
    if step.action == "judge":
        replies = task.visits[plan.top].text or "", task.visits[step.model].text or ""
        return Hydrated(judging(replace(request, messages=(*hydrated.history[-2:], *request.messages)), *replies))
    if model.logprobs and step.model != plan.top:
        return replace(hydrated, request=replace(request, sampling={**request.sampling, "logprobs": True}))
    return hydrated
