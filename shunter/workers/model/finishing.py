"""What becomes of a reply that is accepted: it is the next step of a tool loop, or the task's answer."""

from dataclasses import replace

import sqlalchemy as sa

from shunter.config.loading import Config
from shunter.storage import conversations, learning, ledger, lifecycle, scoring, steps
from shunter.storage.queues import Task
from shunter.storage.steps import Slot
from shunter.tasks.messages import Message
from shunter.tasks.money import Nanos
from shunter.tasks.outcome import Outcome, Reply
from shunter.tasks.plan import Plan
from shunter.tasks.tally import loss_of
from shunter.tasks.tools import Origin
from shunter.tasks.visits import Visits, tries_of


def accept(connection: sa.Connection, config: Config, task: Task, plan: Plan, visits: Visits, model: str) -> bool:
    """False if the task is no longer ours."""
    verdict, number, request = visits[model].verdict, task.ref.task, task.request
    assert verdict
    reply, said = verdict.reply, _as_message(config, model, verdict.reply)
    if request.granted and not {call.name for call in reply.tool_calls} <= {tool.name for tool in request.tools}:
        if ours := lifecycle.take_step(connection, task.ref, model, pinned=reply.sealed is not None):
            steps.keep(connection, number, Slot(task.steps + 1, 0), said)
        return ours
    if not lifecycle.succeed(
        connection, task.ref, model, visits, _reference_cost(connection, config, task, plan, visits, reply)
    ):
        return False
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
        scoring.tally(connection, number, plan, tries_of(visits))
        learning.trace(connection, number, plan, tries_of(visits))
    for other in visits.keys() - {plan.top} if plan.basis == "agreement" else ():
        if (loss := loss_of(plan, tries_of(visits), other)) is not None:
            learning.record(connection, Outcome(number, other, task.category, None, agreed=1 - loss))
    return True


def _as_message(config: Config, model: str, reply: Reply) -> Message:
    known = reply.tool_calls and model in config.models
    origin = Origin(model, config.models[model].identity, reply.sealed) if known else None
    return Message("assistant", (reply.text or "",), tool_calls=reply.tool_calls, origin=origin)


def _reference_cost(
    connection: sa.Connection, config: Config, task: Task, plan: Plan, visits: Visits, served: Reply
) -> Nanos:
    """What the reference did cost, or else the served calls at its prices and its own usual length."""
    prices = config.models.get(task.reference, config.models[config.reference]).prices
    if task.root:
        return 0
    earlier = sum(map(prices.cost, ledger.answered(connection, task.account))) if task.steps or task.fans_out else 0
    if task.fans_out:
        return earlier
    asked = visits.get(task.reference)
    usage = asked.verdict.reply.usage if asked and asked.verdict else served.usage
    if not asked and plan.top == task.reference and plan.top_tokens is not None:
        usage = replace(usage, output=round(plan.top_tokens))
    return earlier + prices.cost(usage)
