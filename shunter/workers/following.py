"""Following a plan: what a call's end does to its task. Each call is a checkpoint."""

import random
from dataclasses import replace

import sqlalchemy as sa

from shunter.config.loading import Config
from shunter.providers.base import Fault, Remedy
from shunter.storage import conversations, learning, lifecycle, scoring
from shunter.storage.ledger import Settlement
from shunter.storage.lifecycle import Task
from shunter.tasks.messages import say
from shunter.tasks.outcome import Ending, Failure, Outcome, Verdict
from shunter.tasks.plan import Plan, Step
from shunter.tasks.visits import Visit, Visits, missed, tries_of, visit
from shunter.workers.next_step import Again, Elsewhere, next_step


def follow(
    connection: sa.Connection,
    config: Config,
    task: Task,
    step: Step,
    end: Verdict | Fault,
    settlement: Settlement,
    rng: random.Random,
) -> bool:
    """False if the task is no longer ours."""
    plan, model = task.plan, step.model
    assert plan
    # The answer does not wait for a call that only measures.
    optional = step.action == "judge" or model in plan.shadows
    fate = None if isinstance(end, Verdict) and not end.failure else next_step(task, end, rng)
    if isinstance(fate, Again) and isinstance(end, Fault) and (not optional or end.remedy is Remedy.ADJUST):
        ours = lifecycle.postpone(connection, task.ticket, fate.wait_s, fate.attempts)
        if ours and end.remedy is Remedy.RETRY:
            learning.record(connection, Outcome(task.ticket.task, model, task.category, False))
        return ours
    if step.action == "judge":
        return _go_on(
            connection, config, task, plan, {**task.visits, model: _judged(task.visits[model], end, settlement)}, False
        )

    made = _visit(config, task, plan, model, end, settlement)
    visits = {**task.visits, model: made}
    hopeless = isinstance(end, Fault) and end.remedy is Remedy.ACCOUNT and not optional
    if made.failure and (hopeless or (model == plan.top and made.failure.code == Ending.REFUSED)):
        ours = _fail(connection, task, plan, visits, model)
    else:
        ours = _go_on(connection, config, task, plan, visits, may_move=model != plan.top or isinstance(fate, Elsewhere))
    if ours and isinstance(end, Verdict):
        answered, tokens = end.ending is Ending.ANSWERED, end.reply.usage.output
        learning.record(
            connection,
            Outcome(task.ticket.task, model, task.category, answered, settlement.latency_s, tokens, made.seen.score),
        )
    elif ours and isinstance(end, Fault) and end.remedy is not Remedy.WAIT:
        learning.record(connection, Outcome(task.ticket.task, model, task.category, False))
    return ours


def _visit(config: Config, task: Task, plan: Plan, model: str, end: Verdict | Fault, settlement: Settlement) -> Visit:
    if isinstance(end, Fault):
        return missed(model, Failure(end.code, f"{model}: {end.message}"))
    made = visit(model, end, settlement.cost, config.answer_field, is_top=model == plan.top)
    reply = end.reply if task.request.sampling.get("logprobs") else replace(end.reply, logprobs=None)
    failure = end.failure and Failure(end.failure.code, f"{model}: {end.failure.message}")
    return Visit(made.seen, Verdict(end.ending, reply, failure), failure).scored(task.expected, config.answer_field)


def _judged(candidate: Visit, end: Verdict | Fault, settlement: Settlement) -> Visit:
    finding = float(end.reply.text == "yes") if isinstance(end, Verdict) and not end.failure else -1
    return replace(candidate, seen=replace(candidate.seen, judged=finding, cost=candidate.seen.cost + settlement.cost))


def _go_on(
    connection: sa.Connection, config: Config, task: Task, plan: Plan, visits: dict[str, Visit], may_move: bool
) -> bool:
    if plan.judge not in config.models:
        plan = replace(plan, judge=None)
    while (step := plan.next(tries_of(visits))).action == "ask" and step.model not in config.models:
        visits[step.model] = missed(step.model, Failure("not_found", f"{step.model} has left the config."))
    if step.action != "serve":
        return lifecycle.forward(
            connection, task.ticket, plan.judge or "" if step.action == "judge" else step.model, visits
        )

    served, number = visits[step.model], task.ticket.task
    if served.failure or not served.verdict:
        assert served.failure
        if not may_move:
            return _fail(connection, task, plan, visits, step.model)
        failed = (*task.failed_models, *(model for model in visits if visits[model].verdict or model == plan.top))
        return lifecycle.reroute(connection, task.ticket, step.model, failed, served.failure, served.verdict)
    reference_cost = _reference_cost(config, task, plan, visits, served.verdict)
    if not lifecycle.succeed(connection, task.ticket, step.model, visits, reference_cost):
        return False
    if conversation := task.request.conversation:
        conversations.append(
            connection, conversation, number, (*task.request.messages, say("assistant", served.text or ""))
        )
    tries = tries_of(visits)
    scoring.tally(connection, number, plan, tries)
    learning.trace(connection, number, plan, tries)
    return True


def _fail(connection: sa.Connection, task: Task, plan: Plan, visits: Visits, model: str) -> bool:
    failure, verdict = visits[model].failure, visits[model].verdict
    assert failure
    if ours := lifecycle.fail(connection, task.ticket, failure, verdict, model=model):
        # The learner must count the task. A plan that was broken off is reported as one that found no top.
        learning.trace(
            connection, task.ticket.task, plan, {plan.top: missed(plan.top, failure).seen} | tries_of(visits)
        )
    return ours


def _reference_cost(config: Config, task: Task, plan: Plan, visits: Visits, served: Verdict) -> int:
    """What the reference did cost, or else the served call at its prices and its own usual length."""
    asked = visits.get(task.reference)
    usage = (asked.verdict if asked and asked.verdict else served).reply.usage
    if not asked and plan.top == task.reference and plan.top_tokens is not None:
        usage = replace(usage, output=round(plan.top_tokens))
    return config.models.get(task.reference, config.models[config.reference]).prices.cost(usage)
