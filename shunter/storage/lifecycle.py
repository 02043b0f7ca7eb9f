"""A task's life: every change of its state that a worker makes, in the order in which they happen.

Each is guarded by the epoch and raises it, so a stale message or a lapsed lease changes nothing.
The dispatcher's changes are in `dispatch.py`, and `queues.py` finds the tasks to work on.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from shunter.storage import bulk, grouping
from shunter.storage.queues import Task
from shunter.storage.sql import Now, among, now
from shunter.storage.tables import (
    HELD,
    SET_ASIDE,
    UNDER_WAY,
    decisions,
    is_live,
    is_pending,
    is_queued,
    requests,
    tasks,
)
from shunter.tasks import visits as visit_codec
from shunter.tasks.decision import Decision
from shunter.tasks.money import Nanos
from shunter.tasks.orders import Orders
from shunter.tasks.outcome import BAD_REPLIES, Failure, Verdict
from shunter.tasks.plan import Plan
from shunter.tasks.states import CLASSIFY, State, TaskRef, model_queue, tier
from shunter.tasks.text import Json
from shunter.tasks.visits import Visits

# Whoever queues a task publishes it straight after the commit. If it is still queued after this long, so does
# the dispatcher.
_GRACE_S = 1.0

FRESH = dict.fromkeys(("epoch", "sends", "attempts", "crashes", "steps"), 0) | {
    "queue": CLASSIFY,
    "since": Now(),
    "created_at": Now(),
}

_next_epoch = tasks.update().values(epoch=tasks.c.epoch + 1)
_guarded = _next_epoch.where(tasks.c.id == sa.bindparam("task"), tasks.c.epoch == sa.bindparam("held"))
_wait = _guarded.values(due_at=Now() + sa.bindparam("seconds", type_=sa.Double), since=Now(), sends=0)
_go_on = _wait.values(crashes=0)
_route = _go_on.values(
    avoided=sa.func.coalesce(sa.bindparam("down", type_=sa.Text), tasks.c.avoided),
    trace=sa.func.coalesce(tasks.c.trace, sa.bindparam("span", type_=sa.Text)),
    routed_at=Now(),
)
_step = _go_on.values(steps=tasks.c.steps + 1)
_NOW = Now()
_end = _guarded.values(due_at=None, finished_at=Now())
_hold = _guarded.values(state=State.PENDING, due_at=None, rank=HELD, since=Now())
_claim = _wait.where(is_queued).values(state=State.RUNNING)

_lock = (
    sa.select(tasks.c.id, tasks.c.epoch)
    .where(among(tasks.c.id, "ids"))
    .order_by(tasks.c.id)
    .with_for_update(key_share=True)
)


class NewTask(NamedTuple):
    request: Json
    expected: Json = None
    key: str | None = None
    subject: str | None = None


def create(
    connection: sa.Connection, new: Sequence[NewTask], batch: int | None = None, orders: Orders | None = None
) -> list[int]:
    """→ pending. The ids rise in the order given, which is the order of a conversation's turns.

    Of the `orders`, a batch's tasks take only the owner. The batch holds the rest.
    """
    if not new:
        return []
    orders = orders or Orders()
    ids = bulk.new_ids(connection, tasks, len(new))
    own: dict[str, Any] = {"batch_id": batch, "owner": orders.owner, "tier": 0}
    if batch is None:
        own = {"owner": orders.owner, "tier": tier(orders.priority or 0, interactive=True)}
        own |= {"webhook": orders.webhook, "trace": orders.trace}
    if batch is None and orders.deadline_s:
        own |= {"ends_at": now(connection) + orders.deadline_s, "ends_as": State.EXPIRED}
    # Files are often sorted. A rank from the key makes the early tasks a fair sample of the whole batch.
    # Those with labels go first, since the others depend on what they teach.
    rows = [
        {
            "id": number,
            "key": task.key,
            "rank": int((task.key or "0")[:7], 16) + (task.expected is None) * 16**7,
            "conversation": task.request.get("conversation"),
            **own,
        }
        for number, task in zip(ids, new, strict=True)
    ]
    bulk.insert(connection, tasks, rows, state=State.PENDING.value, **FRESH)
    asked = [
        {"task_id": number, "request": task.request, "expected": task.expected, "subject": task.subject}
        for number, task in zip(ids, new, strict=True)
    ]
    bulk.insert(connection, requests, asked)
    return list(ids)


def lock(connection: sa.Connection, refs: Iterable[TaskRef]) -> list[TaskRef]:
    """The tasks' present refs, which hold until the transaction ends."""
    return [TaskRef(*row) for row in connection.execute(_lock, {"ids": [ref.task for ref in refs]})]


def expect_crash(connection: sa.Connection, ref: TaskRef) -> None:
    """Count a crash beforehand, for a step that takes no lease. Finishing the step clears the count."""
    _apply(connection, _guarded.values(epoch=tasks.c.epoch, crashes=tasks.c.crashes + 1), ref, {})


def route(
    connection: sa.Connection,
    verdicts: dict[TaskRef, Decision | Failure],
    spans: Mapping[TaskRef, str | None] | None = None,
) -> list[tuple[str, TaskRef]]:
    """queued on `classify` → queued for a model or a conductor, or failed. Returns what must be published."""
    routed: dict[TaskRef, Decision] = {}
    for ref in lock(connection, verdicts):
        match verdicts.get(ref):
            case Decision() as decision:
                routed[ref] = decision
            case Failure() as failure:
                fail(connection, ref, failure)
    if not routed:
        return []
    changes = [
        _guard(ref)
        | {
            "seconds": _GRACE_S,
            "queue": decision.queue,
            "model": decision.model,
            "reason": decision.reason,
            "reference": decision.reference,
            "category": decision.features.category,
            "work": decision.work,
            "terms": decision.terms,
            "tokens": decision.features.tokens,
            "plan": decision.plan.to_json(),
            "visits": None,
            "options": decision.options if len(decision.options) > 1 else None,
            "approach": decision.approach and decision.approach.to_json(),
            "explored": decision.approach.explores if decision.approach and decision.approach.chosen else None,
            "span": (spans or {}).get(ref),
            "down": next(iter(decision.avoided), None),
        }
        for ref, decision in routed.items()
    ]
    bulk.update(connection, _route, changes)
    records = [
        {
            "task_id": ref.task,
            "decision": decision.to_json(),
            "model": decision.model,
            "category": decision.features.category,
            "confidence": decision.confidence,
        }
        for ref, decision in routed.items()
    ]
    bulk.insert(connection, decisions, records, created_at=_NOW)
    return [(decision.queue, TaskRef(task, epoch + 1)) for (task, epoch), decision in routed.items()]


def claim(connection: sa.Connection, ref: TaskRef, lease_s: float) -> TaskRef | None:
    """queued → running, under a lease. The ref that is returned holds the new epoch."""
    claimed = _apply(connection, _claim, ref, {"seconds": lease_s})
    return TaskRef(ref.task, ref.epoch + 1) if claimed else None


def renew(connection: sa.Connection, refs: Sequence[TaskRef], lease_s: float) -> None:
    """The heartbeat. It changes no state, and so keeps the epoch."""
    ids = [ref.task for ref in refs]
    rows = connection.execute(_lock.with_for_update(key_share=True, skip_locked=True), {"ids": ids})
    held = [ref.task for ref in set(refs) & {TaskRef(*row) for row in rows}]
    connection.execute(tasks.update().where(tasks.c.id.in_(held)).values(due_at=Now() + lease_s))


def succeed(connection: sa.Connection, ref: TaskRef, model: str, visits: Visits, reference_cost: Nanos) -> bool:
    """running → succeeded, with the reply of the given model."""
    changes = {"state": State.SUCCEEDED, "model": model, "score": visits[model].seen.score}
    changes |= {"visits": visit_codec.to_json(visits), "reference_cost": reference_cost}
    return _apply(connection, _end, ref, changes | _what_happened(None, visits[model].verdict))


def forward(connection: sa.Connection, ref: TaskRef, model: str, visits: Visits) -> bool:
    """running → queued for the plan's next model."""
    changes = {"state": State.QUEUED, "queue": model_queue(model), "seconds": 0, "attempts": 0}
    return _apply(connection, _go_on, ref, changes | {"visits": visit_codec.to_json(visits)})


def hold(connection: sa.Connection, refs: Sequence[TaskRef]) -> None:
    """queued for a model → pending, to be gathered for its batch API."""
    grouping.flush(connection)
    bulk.update(connection, _hold, list(map(_guard, refs)))


def unhold(connection: sa.Connection, ref: TaskRef) -> bool:
    """pending → running, when its parcel has brought its reply. A change of state must follow."""
    running = _guarded.values(epoch=tasks.c.epoch, state=State.RUNNING, due_at=Now(), parcel_id=None, rank=UNDER_WAY)
    return _apply(connection, running, ref, {})


def take_step(connection: sa.Connection, ref: TaskRef, model: str, *, pinned: bool) -> bool:
    """running → queued, for the tools that the model called. A pinned task does not leave it in an outage."""
    changes = {"state": State.QUEUED, "queue": model_queue(model), "seconds": 0, "attempts": 0, "visits": None}
    changes |= {"model": model, "plan": Plan(model).to_json()} | ({"options": None} if pinned else {})
    return _apply(connection, _step, ref, changes)


def resume_loop(connection: sa.Connection, ref: TaskRef, queue: str) -> bool:
    """running → queued, when the tools have their results."""
    return _apply(connection, _go_on, ref, {"state": State.QUEUED, "queue": queue, "seconds": 0})


def await_children(connection: sa.Connection, ref: TaskRef, material: int) -> bool:
    """queued on `conduct` → pending."""
    wait = _guarded.values(material=sa.func.coalesce(tasks.c.material, sa.cast(material, sa.BigInteger)))
    return _apply(connection, wait, ref, {"state": State.PENDING, "due_at": None, "rank": UNDER_WAY})


def remark(connection: sa.Connection, ref: TaskRef, words: str) -> None:
    """Add to the task's reason."""
    reason = connection.scalar(sa.select(tasks.c.reason).where(tasks.c.id == ref.task))
    _apply(connection, _guarded.values(epoch=tasks.c.epoch), ref, {"reason": f"{reason} {words}"})


def postpone(connection: sa.Connection, ref: TaskRef, seconds: float, attempts: int) -> bool:
    """running → scheduled, to try the same model again."""
    return _apply(connection, _go_on, ref, {"state": State.SCHEDULED, "seconds": seconds, "attempts": attempts})


def reroute(
    connection: sa.Connection,
    ref: TaskRef,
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
    return _apply(connection, _go_on, ref, changes | _what_happened(failure, verdict))


def set_aside(connection: sa.Connection, task: Task) -> bool:
    """queued → pending, behind the rest of its batch. Unless it has paid for a reply, it is planned afresh then."""
    changes = {"state": State.PENDING, "due_at": None, "rank": SET_ASIDE}
    return _apply(connection, _guarded, task.ref, changes if task.visits else changes | {"queue": CLASSIFY})


def others_under_way(connection: sa.Connection, batch: int) -> bool:
    """Besides the tasks that were set aside."""
    grouping.flush(connection)
    others = sa.select(tasks.c.id).where(is_live, tasks.c.batch_id == batch, tasks.c.rank != SET_ASIDE)
    return connection.scalar(others.limit(1)) is not None


def divert(connection: sa.Connection, ref: TaskRef, down: str) -> bool:
    """queued for a model that is down → queued on `classify`. It is for a task that has paid for no reply yet."""
    return _apply(connection, _go_on, ref, {"queue": CLASSIFY, "seconds": 0, "attempts": 0, "avoided": down})


def replan(connection: sa.Connection, ref: TaskRef, down: str, plan: Plan, reason: str) -> bool:
    """Note how a task with paid replies does without a model that is down. A change of state must follow."""
    changes = {"avoided": down, "plan": plan.to_json(), "reason": reason}
    return _apply(connection, _guarded.values(epoch=tasks.c.epoch), ref, changes)


def fail(
    connection: sa.Connection,
    ref: TaskRef,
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
    if not _apply(connection, _end, ref, {"state": State.FAILED} | changes):
        return False
    grouping.flush(connection)
    batch, conversation = connection.execute(
        sa.select(tasks.c.batch_id, tasks.c.conversation).where(tasks.c.id == ref.task)
    ).one()
    if batch and conversation and failure.code not in BAD_REPLIES:
        later = _next_epoch.where(is_pending, tasks.c.batch_id == batch, tasks.c.conversation == conversation)
        cause = Failure("earlier_turn_failed", "An earlier turn of the conversation got no reply.")
        connection.execute(later.values(state=State.FAILED, finished_at=Now(), **_what_happened(cause, None)))
    return True


def _apply(connection: sa.Connection, statement: sa.Update, ref: TaskRef, changes: dict[str, Any]) -> bool:
    return grouping.write_guarded(connection, statement, ref, _guard(ref) | changes)


def _guard(ref: TaskRef) -> dict[str, Any]:
    return {"task": ref.task, "held": ref.epoch}


def _what_happened(failure: Failure | None, verdict: Verdict | None) -> dict[str, Any]:
    changes = {"error_code": failure and failure.code, "error": failure and failure.message}
    return changes | {"ending": verdict and verdict.ending, "reply": verdict and verdict.reply.to_json()}
