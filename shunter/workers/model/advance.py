"""What a call's end does to its task: try again, go on through the plan, or end. Each call is a checkpoint.

The task must be locked, and its reference current.
"""

import random
import re
from dataclasses import replace

import sqlalchemy as sa

from shunter.config.loading import Config
from shunter.providers.base import Fault, Remedy
from shunter.storage.billing import ledger
from shunter.storage.billing.ledger import Settlement
from shunter.storage.queue import lifecycle, steps
from shunter.storage.queue.queues import Task
from shunter.storage.queue.steps import StepPosition
from shunter.storage.records import conversations, learning, scoring
from shunter.storage.writes import Writes
from shunter.tasks.messages import Message
from shunter.tasks.money import Nanos
from shunter.tasks.outcome import SLOW_PATTERN, Ending, Failure, Outcome, Reply, Verdict
from shunter.tasks.plans.attempts import Attempt, Attempts, make_attempt, no_reply, summaries_of
from shunter.tasks.plans.plan import Plan, Step
from shunter.tasks.plans.quality import loss_of
from shunter.tasks.tools import Origin
from shunter.workers.model.calls import Call
from shunter.workers.model.retry import Again, Elsewhere, next_step


def advance(
    writes: Writes, config: Config, call: Call, end: Verdict | Fault, settlement: Settlement, rng: random.Random
) -> None:
    task, plan, model = call.task, call.task.plan, call.step.model
    assert plan
    judging, fate = call.step.action == "judge", next_step(call, end, rng)
    # The answer does not wait for a call that only measures, unless the wait is the whole model's.
    optional = (judging or model in plan.shadows) and isinstance(end, Fault) and end.remedy is Remedy.RETRY
    if isinstance(fate, Again) and (call.probe or not optional):
        lifecycle.postpone(writes, task.ref, fate.wait_s, fate.retries, fate.refusals)
    elif judging:
        _judged(writes, config, task, model, _finding(end), settlement.cost)
        return
    else:
        made = _attempt(config, task, plan, model, end, settlement)
        attempts = {**task.attempts, model: made}
        refused = model == plan.reference and made.failure and made.failure.code == Ending.REFUSED
        if refused or (isinstance(end, Verdict) and end.failure == SLOW_PATTERN):
            _fail(writes, task, plan, attempts, model)
        else:
            go_on(writes, config, task, plan, attempts, may_move=model != plan.reference or isinstance(fate, Elsewhere))
        if isinstance(end, Verdict):
            answered, tokens = end.ending is Ending.ANSWERED, end.reply.usage.output
            outcome = Outcome(
                task.ref.task, model, task.category, answered, settlement.latency_s, tokens, made.summary.score
            )
            learning.record(writes, outcome)
    # A first failure may be the start of an outage, which says nothing about the model.
    counts = (Remedy.MOVE, Remedy.RETRY) if task.retries else (Remedy.MOVE,)
    if isinstance(end, Fault) and not call.probe and end.remedy in counts:
        learning.record(writes, Outcome(task.ref.task, model, task.category, False))


def pass_over(writes: Writes, config: Config, task: Task, step: Step) -> None:
    """Go on without the call that the plan asks for, since its model is down."""
    assert task.plan
    if step.action == "judge":
        _judged(writes, config, task, step.model, -1, 0)
    else:
        attempts = {**task.attempts, step.model: no_reply(step.model, Failure("model_down", f"{step.model} was down."))}
        go_on(writes, config, task, task.plan, attempts, may_move=True)


def go_on(
    writes: Writes, config: Config, task: Task, plan: Plan, attempts: dict[str, Attempt], *, may_move: bool
) -> None:
    """Send the task to the plan's next model, to the router for another plan, or to its end."""
    if plan.judge not in config.models:
        plan = replace(plan, judge=None)
    while (step := plan.next(summaries_of(attempts))).action == "ask" and step.model not in config.models:
        attempts[step.model] = no_reply(step.model, Failure("not_found", f"{step.model} has left the config."))
    if step.action != "serve":
        model = plan.judge or "" if step.action == "judge" else step.model
        lifecycle.forward(writes, task.ref, model, attempts)
        if task.can_wait and config.models[model].batch_api:
            lifecycle.hold(writes, task.ref)
    elif not (failure := attempts[step.model].failure):
        accept(writes, config, task, plan, attempts, step.model)
    elif may_move:
        failed = (
            *task.failed_models,
            *(model for model in attempts if attempts[model].verdict or model == plan.reference),
        )
        lifecycle.reroute(writes, task.ref, step.model, failed, failure, attempts[step.model].verdict)
    else:
        _fail(writes, task, plan, attempts, step.model)


def accept(writes: Writes, config: Config, task: Task, plan: Plan, attempts: Attempts, model: str) -> None:
    """Take the model's reply as the next step of a tool loop, or as the task's answer."""
    connection, verdict, number, request = writes.connection, attempts[model].verdict, task.ref.task, task.request
    assert verdict
    reply, said = verdict.reply, _as_message(config, model, verdict.reply)
    if request.granted and not {call.name for call in reply.tool_calls} <= {tool.name for tool in request.tools}:
        lifecycle.take_step(writes, task, model, pinned=reply.sealed is not None)
        steps.keep(connection, number, StepPosition(task.steps + 1, 0), said)
        return
    lifecycle.succeed(
        writes, task.ref, model, attempts, _reference_cost(connection, config, task, plan, attempts, reply)
    )
    if request.conversation:
        loop = steps.loop(connection, number).messages if task.steps else ()
        conversations.append(
            connection,
            request.conversation,
            number,
            (*(request.messages if task.fans_out else request.turn), *loop, said),
        )
    elif said.origin:
        conversations.keep_origin(connection, number, task.owner, said)
    if not task.root:
        scoring.quality_estimate(writes, number, plan, summaries_of(attempts))
        learning.observe(writes, number, plan, summaries_of(attempts))
    for other in attempts.keys() - {plan.reference} if plan.basis == "agreement" else ():
        if (loss := loss_of(plan, summaries_of(attempts), other)) is not None:
            learning.record(writes, Outcome(number, other, task.category, None, agreed=1 - loss))


def _attempt(
    config: Config, task: Task, plan: Plan, model: str, end: Verdict | Fault, settlement: Settlement
) -> Attempt:
    if isinstance(end, Fault):
        return no_reply(model, Failure(end.code, f"{model}: {end.message}"))
    keep_logprobs = bool(task.request.sampling.get("logprobs"))
    made = make_attempt(
        model,
        end,
        settlement.cost,
        config.answer_field,
        is_reference=model == plan.reference,
        keep_logprobs=keep_logprobs,
    )
    # A step of a loop is not yet an answer.
    return made if end.reply.tool_calls and task.request.granted else made.scored(task.expected, config.answer_field)


def _finding(end: Verdict | Fault) -> float:
    """A reply that is not a yes counts as a no, so that a judge who rambles passes nothing."""
    return float(bool(re.match(r"\W*yes\b", end.reply.text or "", re.IGNORECASE))) if isinstance(end, Verdict) else -1


def _judged(writes: Writes, config: Config, task: Task, model: str, finding: float, cost: Nanos) -> None:
    assert task.plan
    candidate = task.attempts[model]
    candidate = replace(
        candidate, summary=replace(candidate.summary, judged=finding, cost=candidate.summary.cost + cost)
    )
    go_on(writes, config, task, task.plan, {**task.attempts, model: candidate}, may_move=False)


def _fail(writes: Writes, task: Task, plan: Plan, attempts: Attempts, model: str) -> None:
    failure = attempts[model].failure
    assert failure
    lifecycle.fail(writes, task, failure, attempts[model].verdict, model=model)
    if not task.root:
        # The learner must count the task. A plan that was broken off is reported as one that found no top.
        learning.observe(
            writes,
            task.ref.task,
            plan,
            {plan.reference: no_reply(plan.reference, failure).summary} | summaries_of(attempts),
        )


def _as_message(config: Config, model: str, reply: Reply) -> Message:
    known = reply.tool_calls and model in config.models
    origin = Origin(model, config.models[model].identity, reply.sealed) if known else None
    return Message("assistant", (reply.text or "",), tool_calls=reply.tool_calls, origin=origin)


def _reference_cost(
    connection: sa.Connection, config: Config, task: Task, plan: Plan, attempts: Attempts, served: Reply
) -> Nanos:
    """What the reference did cost, or else the served calls at its prices and its own usual length."""
    prices = config.models.get(task.reference, config.models[config.reference]).prices
    if task.root:
        return 0
    earlier = sum(map(prices.cost, ledger.answered(connection, task.paying_task))) if task.steps or task.fans_out else 0
    if task.fans_out:
        return earlier
    asked = attempts.get(task.reference)
    usage = asked.verdict.reply.usage if asked and asked.verdict else served.usage
    if not asked and plan.reference == task.reference and plan.reference_tokens is not None:
        usage = replace(usage, output=round(plan.reference_tokens))
    return earlier + prices.cost(usage)
