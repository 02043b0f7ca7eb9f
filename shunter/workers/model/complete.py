"""Following a plan: what a call's end does to its task. Each call is a checkpoint."""

import random
import re
from dataclasses import replace

import sqlalchemy as sa

from shunter.config.loading import Config
from shunter.providers.base import Fault, Remedy
from shunter.storage import learning, lifecycle
from shunter.storage.ledger import Settlement
from shunter.storage.queues import Task
from shunter.tasks.money import Nanos
from shunter.tasks.outcome import Ending, Failure, Outcome, Verdict
from shunter.tasks.plan import Plan, Step
from shunter.tasks.visits import Visit, Visits, missed, tries_of, visit
from shunter.workers.model.calls import Call
from shunter.workers.model.finishing import accept
from shunter.workers.model.retry import Again, Elsewhere, next_step


def follow(
    connection: sa.Connection,
    config: Config,
    call: Call,
    end: Verdict | Fault,
    settlement: Settlement,
    rng: random.Random,
) -> bool:
    """False if the task is no longer ours."""
    task, plan, model = call.task, call.task.plan, call.step.model
    assert plan
    judging, fate = call.step.action == "judge", next_step(call, end, rng)
    # The answer does not wait for a call that only measures, unless the wait is the whole model's.
    optional = (judging or model in plan.shadows) and isinstance(end, Fault) and end.remedy is Remedy.RETRY
    if isinstance(fate, Again) and (call.probe or not optional):
        ours, made = lifecycle.postpone(connection, task.ref, fate.wait_s, fate.attempts), None
    elif judging:
        return _judged(connection, config, task, model, _finding(end), settlement.cost)
    else:
        made = _visit(config, task, plan, model, end, settlement)
        visits = {**task.visits, model: made}
        if model == plan.top and made.failure and made.failure.code == Ending.REFUSED:
            ours = _fail(connection, task, plan, visits, model)
        else:
            ours = go_on(
                connection, config, task, plan, visits, may_move=model != plan.top or isinstance(fate, Elsewhere)
            )

    number = task.ref.task
    if ours and made and isinstance(end, Verdict):
        answered, tokens = end.ending is Ending.ANSWERED, end.reply.usage.output
        outcome = Outcome(number, model, task.category, answered, settlement.latency_s, tokens, made.seen.score)
        learning.record(connection, outcome)
    elif (
        ours
        and isinstance(end, Fault)
        and not call.probe
        and (end.remedy is Remedy.MOVE or (end.remedy is Remedy.RETRY and task.attempts))
    ):
        # A first failure may be the start of an outage, which says nothing about the model.
        learning.record(connection, Outcome(number, model, task.category, False))
    return ours


def pass_over(connection: sa.Connection, config: Config, task: Task, step: Step) -> bool:
    """Go on without the call that the plan asks for, since its model is down."""
    assert task.plan
    if step.action == "judge":
        return _judged(connection, config, task, step.model, -1, 0)
    visits = {**task.visits, step.model: missed(step.model, Failure("model_down", f"{step.model} was down."))}
    return go_on(connection, config, task, task.plan, visits, may_move=True)


def _visit(config: Config, task: Task, plan: Plan, model: str, end: Verdict | Fault, settlement: Settlement) -> Visit:
    if isinstance(end, Fault):
        return missed(model, Failure(end.code, f"{model}: {end.message}"))
    keep_logprobs = bool(task.request.sampling.get("logprobs"))
    made = visit(
        model, end, settlement.cost, config.answer_field, is_top=model == plan.top, keep_logprobs=keep_logprobs
    )
    # A step of a loop is not yet an answer.
    return made if end.reply.tool_calls and task.request.granted else made.scored(task.expected, config.answer_field)


def _finding(end: Verdict | Fault) -> float:
    """A reply that is not a yes counts as a no, so that a judge who rambles passes nothing."""
    return float(bool(re.match(r"\W*yes\b", end.reply.text or "", re.IGNORECASE))) if isinstance(end, Verdict) else -1


def _judged(connection: sa.Connection, config: Config, task: Task, model: str, finding: float, cost: Nanos) -> bool:
    assert task.plan
    candidate = task.visits[model]
    candidate = replace(candidate, seen=replace(candidate.seen, judged=finding, cost=candidate.seen.cost + cost))
    return go_on(connection, config, task, task.plan, {**task.visits, model: candidate}, may_move=False)


def go_on(
    connection: sa.Connection, config: Config, task: Task, plan: Plan, visits: dict[str, Visit], *, may_move: bool
) -> bool:
    """To the plan's next model, to another plan, or to the task's end."""
    if plan.judge not in config.models:
        plan = replace(plan, judge=None)
    while (step := plan.next(tries_of(visits))).action == "ask" and step.model not in config.models:
        visits[step.model] = missed(step.model, Failure("not_found", f"{step.model} has left the config."))
    if step.action != "serve":
        model = plan.judge or "" if step.action == "judge" else step.model
        if (
            (ours := lifecycle.forward(connection, task.ref, model, visits))
            and task.can_wait
            and config.models[model].batch_api
        ):
            lifecycle.hold(connection, [task.ref._replace(epoch=task.ref.epoch + 1)])
        return ours
    served = visits[step.model]
    if served.failure or not served.verdict:
        assert served.failure
        if not may_move:
            return _fail(connection, task, plan, visits, step.model)
        failed = (*task.failed_models, *(model for model in visits if visits[model].verdict or model == plan.top))
        return lifecycle.reroute(connection, task.ref, step.model, failed, served.failure, served.verdict)
    return accept(connection, config, task, plan, visits, step.model)


def _fail(connection: sa.Connection, task: Task, plan: Plan, visits: Visits, model: str) -> bool:
    failure, verdict = visits[model].failure, visits[model].verdict
    assert failure
    if (ours := lifecycle.fail(connection, task.ref, failure, verdict, model=model)) and not task.root:
        # The learner must count the task. A plan that was broken off is reported as one that found no top.
        learning.trace(connection, task.ref.task, plan, {plan.top: missed(plan.top, failure).seen} | tries_of(visits))
    return ours
