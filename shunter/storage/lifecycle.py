"""A task's life: every change of its state that a worker makes, in the order in which they happen.

Each is guarded by the epoch and raises it, so a stale message or a lapsed lease changes nothing.
The dispatcher's changes are in `dispatch.py`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from shunter.storage.sql import Now, Row, total
from shunter.storage.tables import batches, calls, decisions, is_pending, requests, tasks
from shunter.tasks import visits as visit_codec
from shunter.tasks.decision import Decision, Kind
from shunter.tasks.money import Nanos
from shunter.tasks.outcome import BAD_REPLIES, Failure, Verdict
from shunter.tasks.plan import Plan
from shunter.tasks.request import Request
from shunter.tasks.states import CLASSIFY, State, Ticket, model_queue
from shunter.tasks.text import Json
from shunter.tasks.visits import Visits

# Whoever queues a task publishes it straight after the commit. The dispatcher steps in after this long.
_GRACE_S = 1.0

_next_epoch = tasks.update().values(epoch=tasks.c.epoch + 1)
_guarded = _next_epoch.where(tasks.c.id == sa.bindparam("task"), tasks.c.epoch == sa.bindparam("held"))
_wait = _guarded.values(due_at=Now() + sa.bindparam("seconds", type_=sa.Double), sends=0)
_end = _guarded.values(due_at=None, finished_at=Now())
_claim = _wait.where(tasks.c.state == State.QUEUED, tasks.c.queue == sa.bindparam("own")).values(state=State.RUNNING)

_load = (
    sa.select(
        *tasks.c["id", "epoch", "attempts", "failed_models", "reference", "category", "plan", "visits", "batch_id"],
        *tasks.c["error_code", "error"],
        *requests.c["request", "expected", "subject"],
        *batches.c["quality", "kind", "made", "labelled", "sample"],
        sa.select(total(calls.c.cost)).where(calls.c.task_id == tasks.c.id).scalar_subquery().label("spent"),
    )
    .select_from(tasks.join(requests).outerjoin(batches))
    .where(tasks.c.id.in_(sa.bindparam("ids", expanding=True)))
)
_load_unrouted = _load.where(tasks.c.state == State.QUEUED, tasks.c.queue == CLASSIFY)
_lock = (
    sa.select(tasks.c.id, tasks.c.epoch)
    .where(tasks.c.id.in_(sa.bindparam("ids", expanding=True)))
    .order_by(tasks.c.id)
    .with_for_update(key_share=True)
)


@dataclass(frozen=True, slots=True)
class NewTask:
    request: Json
    expected: Json = None
    key: str | None = None
    subject: str | None = None


@dataclass(frozen=True, slots=True)
class Task:
    """A task as a worker needs it."""

    ticket: Ticket
    request: Request
    expected: Json
    quality: float | None
    spent: Nanos
    attempts: int
    failed_models: tuple[str, ...]
    last_failure: Failure | None
    reference: str
    category: str
    subject: str | None
    kind: Kind | None
    plan: Plan | None
    visits: Visits


def create(connection: sa.Connection, new: Sequence[NewTask], batch: int | None = None) -> list[int]:
    """→ pending. The ids rise in the order given, which is the order of a conversation's turns."""
    if not new:
        return []
    insert = tasks.insert().values(
        batch_id=batch, state=State.PENDING, epoch=0, queue=CLASSIFY, sends=0, attempts=0, created_at=Now()
    )
    # Files are often sorted. A rank from the key makes the early tasks a fair sample of the whole batch.
    # Those with labels go first, since the others depend on what they teach.
    rows = [
        {
            "key": task.key,
            "rank": int((task.key or "0")[:7], 16) + (task.expected is None) * 16**7,
            "conversation": task.request.get("conversation"),
        }
        for task in new
    ]
    ids = list(connection.scalars(insert.returning(tasks.c.id, sort_by_parameter_order=True), rows))
    connection.execute(
        requests.insert(),
        [
            {"task_id": n, "request": task.request, "expected": task.expected, "subject": task.subject}
            for n, task in zip(ids, new, strict=True)
        ],
    )
    return ids


def unrouted(connection: sa.Connection, tickets: Sequence[Ticket]) -> list[Task]:
    """Routing is quick and costs nothing, so it takes no lease: `route` settles any race."""
    rows = connection.execute(_load_unrouted, {"ids": [ticket.task for ticket in tickets]})
    return [_task(row) for row in rows if (row.id, row.epoch) in tickets]


def route(connection: sa.Connection, verdicts: dict[Ticket, Decision | Failure]) -> list[tuple[str, Ticket]]:
    """queued on `classify` → queued on a model's queue, or failed. Returns what must be published."""
    held = [Ticket(*row) for row in connection.execute(_lock, {"ids": [ticket.task for ticket in verdicts]})]
    routed: dict[Ticket, Decision] = {}
    for ticket in held:
        match verdicts.get(ticket):
            case Decision() as decision:
                routed[ticket] = decision
            case Failure() as failure:
                fail(connection, ticket, failure)
    if not routed:
        return []
    changes = [
        _guard(ticket)
        | {
            "seconds": _GRACE_S,
            "queue": model_queue(decision.plan.first),
            "model": decision.model,
            "reason": decision.reason,
            "reference": decision.reference,
            "category": decision.features.category,
            "work": decision.work,
            "terms": decision.terms,
            "tokens": decision.features.tokens,
            "plan": decision.plan.to_json(),
            "visits": None,
        }
        for ticket, decision in routed.items()
    ]
    connection.execute(_wait, changes)
    records = [{"task_id": ticket.task, "decision": decision.to_json()} for ticket, decision in routed.items()]
    connection.execute(decisions.insert().values(created_at=Now()), records)
    return [(model_queue(decision.plan.first), Ticket(task, epoch + 1)) for (task, epoch), decision in routed.items()]


def claim(connection: sa.Connection, ticket: Ticket, queue: str, lease_s: float) -> Task | None:
    """queued → running, under a lease. The task that is returned holds the new epoch."""
    if not connection.execute(_claim, _guard(ticket) | {"own": queue, "seconds": lease_s}).rowcount:
        return None
    return _task(connection.execute(_load, {"ids": [ticket.task]}).one())


def renew(connection: sa.Connection, tickets: Sequence[Ticket], lease_s: float) -> None:
    """The heartbeat. It changes no state, and so keeps the epoch."""
    ids = [ticket.task for ticket in tickets]
    rows = connection.execute(_lock.with_for_update(key_share=True, skip_locked=True), {"ids": ids})
    held = [ticket.task for ticket in set(tickets) & {Ticket(*row) for row in rows}]
    connection.execute(tasks.update().where(tasks.c.id.in_(held)).values(due_at=Now() + lease_s))


def succeed(connection: sa.Connection, ticket: Ticket, model: str, visits: Visits, reference_cost: Nanos) -> bool:
    """running → succeeded, with the reply of the given model."""
    changes = {"state": State.SUCCEEDED, "model": model, "score": visits[model].seen.score}
    changes |= {"visits": visit_codec.to_json(visits), "reference_cost": reference_cost}
    return _apply(connection, _end, ticket, changes | _what_happened(None, visits[model].verdict))


def forward(connection: sa.Connection, ticket: Ticket, model: str, visits: Visits) -> bool:
    """running → queued for the plan's next model."""
    changes = {"state": State.QUEUED, "queue": model_queue(model), "seconds": 0, "attempts": 0}
    return _apply(connection, _wait, ticket, changes | {"visits": visit_codec.to_json(visits)})


def postpone(connection: sa.Connection, ticket: Ticket, seconds: float, attempts: int) -> bool:
    """running → scheduled, to try the same model again."""
    return _apply(connection, _wait, ticket, {"state": State.SCHEDULED, "seconds": seconds, "attempts": attempts})


def reroute(
    connection: sa.Connection,
    ticket: Ticket,
    model: str,
    failed_models: Sequence[str],
    failure: Failure,
    verdict: Verdict | None,
) -> bool:
    """running → queued on `classify`, for another model."""
    changes = {
        "state": State.QUEUED,
        "queue": CLASSIFY,
        "seconds": 0,
        "attempts": 0,
        "failed_models": failed_models,
        "model": model,
    }
    return _apply(connection, _wait, ticket, changes | _what_happened(failure, verdict))


def fail(
    connection: sa.Connection,
    ticket: Ticket,
    failure: Failure,
    verdict: Verdict | None = None,
    *,
    model: str | None = None,
) -> bool:
    """queued or running → failed. If it will run again later, its batch's next turns wait with it."""
    changes = (
        _what_happened(failure, verdict) | {"model": model}
        if model
        else {"error_code": failure.code, "error": failure.message}
    )
    if not _apply(connection, _end, ticket, {"state": State.FAILED} | changes):
        return False
    batch, conversation = connection.execute(
        sa.select(tasks.c.batch_id, tasks.c.conversation).where(tasks.c.id == ticket.task)
    ).one()
    if batch and conversation and failure.code not in BAD_REPLIES:
        later = _next_epoch.where(is_pending, tasks.c.batch_id == batch, tasks.c.conversation == conversation)
        cause = Failure("earlier_turn_failed", "An earlier turn of the conversation got no reply.")
        connection.execute(later.values(state=State.FAILED, finished_at=Now(), **_what_happened(cause, None)))
    return True


def _apply(connection: sa.Connection, statement: sa.Update, ticket: Ticket, changes: dict[str, Any]) -> bool:
    return bool(connection.execute(statement, _guard(ticket) | changes).rowcount)


def _guard(ticket: Ticket) -> dict[str, Any]:
    return {"task": ticket.task, "held": ticket.epoch}


def _what_happened(failure: Failure | None, verdict: Verdict | None) -> dict[str, Any]:
    changes = {"error_code": failure and failure.code, "error": failure and failure.message}
    return changes | {"ending": verdict and verdict.ending, "reply": verdict and verdict.reply.to_json()}


def _task(row: Row) -> Task:
    return Task(
        ticket=Ticket(row.id, row.epoch),
        request=Request.from_json(row.request),
        expected=row.expected,
        quality=row.quality,
        spent=row.spent,
        attempts=row.attempts,
        failed_models=tuple(row.failed_models or ()),
        last_failure=Failure(row.error_code, row.error) if row.error_code else None,
        reference=row.reference or "",
        category=row.category or "",
        subject=row.subject,
        kind=row.batch_id and Kind(row.batch_id, row.kind, row.made, row.labelled, row.sample is not None),
        plan=row.plan and Plan.from_json(row.plan),
        visits=visit_codec.from_json(row.visits),
    )
