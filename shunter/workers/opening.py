"""From a waiting task to a call: its prompt is hydrated and paid for, it is claimed, and the ledger has its row."""

import math
from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from shunter.logs import describe
from shunter.storage import conversations, ledger, lifecycle
from shunter.storage.lifecycle import Task
from shunter.storage.purses import Purse
from shunter.tasks.messages import say
from shunter.tasks.model import Model
from shunter.tasks.outcome import Failure
from shunter.tasks.plan import Plan, Step
from shunter.tasks.prompt import USUAL_OUTPUT_TOKENS, fit
from shunter.tasks.request import Request
from shunter.tasks.visits import judging, tries_of
from shunter.workers.calls import Call, Report
from shunter.workers.funding import Funded, Funding, SetAside
from shunter.workers.quarantine import CRASHED, GUILTY
from shunter.workers.standing import Standing

_PING = Request((say("user", "Say OK."),), max_tokens=16)
_OVER_BUDGET = Failure("over_budget", "Its earlier calls have left too little of max_cost_usd for another.")


class Opener:
    def __init__(self, model: Model, lease_s: float) -> None:
        self._model, self._lease_s, self._funding = model, lease_s, Funding(model)
        self._usual_output: float | None = None
        self._hidden_input = 0
        """Tokens that the provider has billed beyond our bound, as for a gateway's own system prompt."""

    def learn(self, report: Report) -> None:
        if not report.fault and not report.call.ping:
            output, usual = report.usage.output, self._usual_output
            self._usual_output = output if usual is None else usual + (output - usual) / 20
            bound = report.call.prompt.most_input_tokens - report.call.hidden_input
            self._hidden_input = max(self._hidden_input, report.usage.input - bound)

    def open(
        self, connection: sa.Connection, task: Task, standing: Standing, paying: Sequence[Purse], history_length: int
    ) -> Call | Failure | SetAside | Purse:
        """The call, why the task cannot have one, or the purse that it must wait for. The task's row is locked."""
        if task.crashes >= GUILTY:
            return CRASHED
        assert task.plan
        model, tries = self._model, tries_of(task.visits)
        step, ping = task.plan.next(tries), standing.down and standing.breaker.wants_ping
        request = _PING if ping else self._request(task, task.plan, step)
        history = conversations.history(connection, request.conversation, history_length)
        try:
            prompt = fit(request, history, model, task.spent, self._hidden_input)
        except Exception as error:
            # Left to escape, it would block the queue behind this task for good.
            return Failure("internal_error", f"The call could not be prepared: {describe(error)}")
        if (most := task.request.constraints.max_cost) is not None and task.spent + prompt.worst_cost(model) > most:
            return _OVER_BUDGET
        left_s = math.inf if task.deadline is None else max(0, task.deadline - standing.now) + 1
        prompt = replace(prompt, timeout_s=min(prompt.timeout_s, left_s))
        funded = self._funding.fund(connection, task, paying, prompt, self._usual_output)
        if not isinstance(funded, Funded):
            return funded

        prompt, ticket = funded.prompt, lifecycle.claim(connection, task.ticket, self._lease_s)
        assert ticket
        purpose = "probe" if ping else "judge" if step.action == "judge" else task.plan.purpose(step.model, tries)
        usual = USUAL_OUTPUT_TOKENS if self._usual_output is None else self._usual_output
        return Call(
            task=replace(task, ticket=ticket),
            step=step,
            request=request,
            prompt=prompt,
            row=ledger.open_call(connection, ticket.task, model, prompt.worst_cost(model), purpose, paying),
            started=standing.now,
            expected_output=min(usual, prompt.max_tokens or usual),
            hidden_input=self._hidden_input,
            probe=standing.down,
            ping=ping,
            squeezed=funded.squeezed,
        )

    def _request(self, task: Task, plan: Plan, step: Step) -> Request:
        if step.action == "judge":
            return judging(task.request, task.visits[plan.top].text or "", task.visits[step.model].text or "")
        if self._model.logprobs and step.model != plan.top:
            return replace(task.request, sampling={**task.request.sampling, "logprobs": True})
        return task.request
