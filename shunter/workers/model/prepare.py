"""Preparing a call: hydrate the task's prompt, reserve its worst-case cost, and add its row to the ledger."""

from dataclasses import replace

from shunter.config.loading import Config
from shunter.logs import describe
from shunter.storage.billing import ledger
from shunter.storage.billing.budgets import Budget, LockedBudgets
from shunter.storage.queue import lifecycle
from shunter.storage.queue.queues import Task
from shunter.storage.writes import Writes
from shunter.tasks.messages import say
from shunter.tasks.model import Model
from shunter.tasks.outcome import Failure
from shunter.tasks.plans.attempts import judge_request, summaries_of
from shunter.tasks.plans.plan import Plan, Step
from shunter.tasks.prompts.prompt import USUAL_OUTPUT_TOKENS, fit
from shunter.tasks.request import Request
from shunter.tools.functions import DEFAULT_TIMEOUT_S
from shunter.workers.hydration import Hydrated, hydrate
from shunter.workers.model.budget import Affordable, BudgetCheck, SetAside
from shunter.workers.model.caching import CacheMarker
from shunter.workers.model.calls import Call, Report, ToolRun
from shunter.workers.model.limits import ModelLimits
from shunter.workers.model.retry import REFUSALS_BEFORE_A_PING

_SIBLINGS_SETTLE_S = 0.3
_PING = Request((say("user", "Say OK."),), max_tokens=16)
_OVER_BUDGET = Failure("over_budget", "Its earlier calls have left too little of max_cost_usd for another.")


class Preparer:
    """Prepares one model's calls, and remembers the token counts that its replies have shown."""

    def __init__(self) -> None:
        self._budget_check, self._cache_marker = BudgetCheck(), CacheMarker()
        self._usual_output: float | None = None
        self._hidden_input = 0
        """The most by which billed input has exceeded our worst case, as when a gateway adds a system prompt."""

    def learn(self, report: Report) -> None:
        """Update the usual output length and the hidden input from a call that has ended."""
        if not report.fault and not report.call.ping:
            output, usual = report.usage.output, self._usual_output
            self._usual_output = output if usual is None else usual + (output - usual) / 20
            bound = report.call.prompt.most_input_tokens - report.call.hidden_input
            self._hidden_input = max(self._hidden_input, report.usage.input - bound)

    def prepare(
        self,
        writes: Writes,
        config: Config,
        model: Model,
        task: Task,
        limits: ModelLimits,
        locked: LockedBudgets,
        call_id: int,
    ) -> Call | ToolRun | Failure | SetAside | Budget:
        """Return a locked task's next call or tool run, or why it has none, or the budget that it must wait for."""
        assert task.plan
        plan, step = task.plan, task.plan.next(summaries_of(task.attempts))
        ping = limits.breaker.wants_ping if limits.down else task.refusals >= REFUSALS_BEFORE_A_PING
        if isinstance(hydrated := hydrate(writes.connection, config, task), Failure):
            return hydrated
        if hydrated.waiting:
            timeouts = (config.tools[name].timeout_s for name in task.request.granted if name in config.tools)
            return ToolRun(task, hydrated.waiting, max([DEFAULT_TIMEOUT_S, *timeouts]))
        hydrated = Hydrated(_PING) if ping else for_step(model, hydrated, task, plan, step)
        try:
            prompt = fit(hydrated.request, hydrated.history, model, task.spent, self._hidden_input)
        except Exception as error:
            # If this error escaped, the task would block its queue for good.
            return Failure("internal_error", f"The call could not be prepared: {describe(error)}")
        paying, tree = locked.paying_for(task), locked.of_trees.get(task.paying_task)
        if (max_cost := task.request.constraints.max_cost) is not None:
            if task.spent + prompt.worst_cost(model) > max_cost:
                return _OVER_BUDGET
            if tree and tree.committed + prompt.worst_cost(model) > max_cost:
                lifecycle.postpone(writes, task.ref, _SIBLINGS_SETTLE_S, task.retries)
                return SetAside()
        prompt = self._cache_marker.mark(prompt, hydrated) if model.provider == "anthropic" else prompt
        if task.deadline is not None:
            prompt = replace(prompt, timeout_s=min(prompt.timeout_s, max(0, task.deadline - limits.now) + 1))
        fitted = self._budget_check.fit(writes, model, task, paying, prompt, self._usual_output)
        if not isinstance(fitted, Affordable):
            return fitted

        prompt, purpose = fitted.prompt, "probe" if ping else purpose_of(task, step)
        if tree:
            paying.append(tree)
        worst = prompt.worst_cost(model)
        ledger.open_call(writes, call_id, task.ref.task, model, worst, purpose, paying, root=task.root)
        usual = USUAL_OUTPUT_TOKENS if self._usual_output is None else self._usual_output
        return Call(
            task=task,
            step=step,
            request=hydrated.request,
            prompt=prompt,
            row=call_id,
            started=limits.now,
            expected_output=min(usual, prompt.max_tokens or usual),
            hidden_input=self._hidden_input,
            probe=limits.down,
            ping=ping,
            capped_by_budget=fitted.capped_by_budget,
        )


def purpose_of(task: Task, step: Step) -> str:
    """Return the purpose that the ledger records for a step's call."""
    assert task.plan
    return "judge" if step.action == "judge" else task.plan.purpose(step.model, summaries_of(task.attempts))


def for_step(model: Model, hydrated: Hydrated, task: Task, plan: Plan, step: Step) -> Hydrated:
    """Adapt a request to the plan's step: a judge gets the judging prompt, and a cheap model is asked for logprobs."""
    request = hydrated.request
    if step.action == "judge":
        replies = task.attempts[plan.reference].text or "", task.attempts[step.model].text or ""
        return Hydrated(judge_request(replace(request, messages=(*hydrated.history[-2:], *request.messages)), *replies))
    if model.logprobs and step.model != plan.reference:
        return replace(hydrated, request=replace(request, sampling={**request.sampling, "logprobs": True}))
    return hydrated
