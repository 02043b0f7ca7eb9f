"""A task's life: every change of its state that a worker makes, in the order in which they happen.

Each is guarded by the epoch and raises it, so a stale message or a lapsed lease changes nothing.
The dispatcher's changes are in `dispatch.py`.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from shunter.storage import bulk, grouping, schedules
from shunter.storage.controls import owed_while_draining
from shunter.storage.sql import Now, Packed, Row, among, now, total
from shunter.storage.tables import (
    HELD,
    UNDER_WAY,
    batches,
    calls,
    decisions,
    is_active,
    is_live,
    is_pending,
    is_queued,
    keys,
    requests,
    tasks,
)
from shunter.tasks import visits as visit_codec
from shunter.tasks.approach import Approach, Errand
from shunter.tasks.decision import Decision, Kind
from shunter.tasks.money import Nanos
from shunter.tasks.orders import Orders
from shunter.tasks.outcome import BAD_REPLIES, Failure, Verdict
from shunter.tasks.plan import Plan
from shunter.tasks.request import Request
from shunter.tasks.schedule import Schedule
from shunter.tasks.states import CLASSIFY, MAX_PRIORITY, State, Ticket, model_queue, tier
from shunter.tasks.text import Json
from shunter.tasks.visits import Visits

# Whoever queues a task publishes it straight after the commit. The dispatcher steps in after this long.
_GRACE_S = 1.0
_LAST_RANK = 2 * 16**7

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
_NOW = Now()
_end = _guarded.values(due_at=None, finished_at=Now())
_hold = _guarded.values(state=State.PENDING, due_at=None, rank=HELD, since=Now())
_claim = _wait.where(is_queued).values(state=State.RUNNING)

_facts = Packed(
    *tasks.c["id", "epoch", "attempts", "failed_models", "reference", "category", "plan", "visits", "batch_id"],
    *tasks.c["error_code", "error", "crashes", "options", "rank", "root_id", "errand", "approach", "steps"],
    *tasks.c["owner", "trace"],
    *schedules.COLUMNS,
    sa.select(keys.c.budget).where(keys.c.id == tasks.c.owner).scalar_subquery().label("owner_budget"),
    (batches.c.attended_until > Now()).label("attended"),
    *requests.c["expected", "subject"],
    *batches.c["quality", "kind", "made", "labelled", "sample", "budget"],
    sa.func.coalesce(tasks.c.ends_at, batches.c.ends_at).label("deadline"),
    sa.select(total(calls.c.cost))
    .where(calls.c.task_id == sa.func.coalesce(tasks.c.root_id, tasks.c.id))
    .scalar_subquery()
    .label("spent"),
)
_tasks = sa.select(_facts.column, requests.c.request).select_from(tasks.join(requests).outerjoin(batches))
_queued = _tasks.where(is_queued, tasks.c.queue == sa.bindparam("queue")).where(
    tasks.c.batch_id.is_(None) | is_active, tasks.c.ends_at.is_(None) | (tasks.c.ends_at > Now())
)
_named = _queued.where(among(tasks.c.id, "ids"))
_in_order = _queued.order_by(tasks.c.tier, tasks.c.since, tasks.c.id).limit(sa.bindparam("count"))
_overlooked = _in_order.where(tasks.c.since < Now() - sa.bindparam("seconds", type_=sa.Double))
_next = _in_order.where(
    tasks.c.tier < sa.bindparam("under"),
    sa.func.coalesce(tasks.c.batch_id, 0).not_in(sa.bindparam("skipped", expanding=True)),
).with_for_update(of=tasks, key_share=True, skip_locked=True)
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


@dataclass(frozen=True, slots=True)
class Task:
    """A task as a worker needs it."""

    ticket: Ticket
    request: Request
    expected: Json
    quality: float | None
    spent: Nanos
    """By its whole tree."""
    attempts: int
    failed_models: tuple[str, ...]
    last_failure: Failure | None
    reference: str
    category: str
    subject: str | None
    kind: Kind | None
    plan: Plan | None
    visits: Visits
    options: tuple[str, ...]
    """The models that it may use, if there is more than one."""
    crashes: int
    budget: Nanos | None
    """Its batch's."""
    deadline: float | None
    attended: bool
    """Whether a command waits for its batch."""
    set_aside: bool
    root: int | None
    """For a child, the task at the top of its tree."""
    errand: Errand | None
    approach: Approach | None
    steps: int
    owner: int | None
    owner_budget: Nanos | None
    trace: str | None
    schedule: Schedule | None

    @property
    def account(self) -> int:
        """The task that pays for its calls."""
        return self.root or self.ticket.task

    @property
    def can_wait(self) -> bool:
        """For a batch API, where its model has one."""
        return self.schedule is not None and self.schedule.ships and self.root is None and self.request.can_wait

    @property
    def lone(self) -> bool:
        return self.kind is None and self.root is None

    @property
    def fans_out(self) -> bool:
        return self.approach is not None and self.approach.fans_out

    @property
    def batch(self) -> int | None:
        return self.kind.batch if self.kind else None

    @property
    def batch_size(self) -> int:
        return self.kind.tasks if self.kind else 0


def budgets_of(some: Iterable[Task]) -> dict[int, Nanos]:
    """By batch, for those that have one."""
    return {task.batch: task.budget for task in some if task.batch and task.budget is not None}


def key_budgets_of(some: Iterable[Task]) -> dict[int, Nanos]:
    return {task.owner: task.owner_budget for task in some if task.owner and task.owner_budget is not None}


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
        own = {"owner": orders.owner, "tier": tier(orders.priority or 0, lone=True)}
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


def named(connection: sa.Connection, queue: str, tickets: Sequence[Ticket]) -> list[Task]:
    """For routing and conducting, which cost nothing and so take no lease: the epoch settles any race."""
    rows = connection.execute(_named, {"queue": queue, "ids": [ticket.task for ticket in tickets]})
    wanted = set(tickets)
    return [task for task in map(_task, rows) if task.ticket in wanted]


def by_id(connection: sa.Connection, ids: Collection[int]) -> list[Task]:
    return list(map(_task, connection.execute(_tasks.where(tasks.c.id.in_(list(ids))).order_by(tasks.c.id))))


def overlooked(connection: sa.Connection, queue: str, count: int, seconds: float) -> list[Task]:
    """Those that have waited so long that their message may be lost."""
    return list(map(_task, connection.execute(_overlooked, {"queue": queue, "count": count, "seconds": seconds})))


def lock(connection: sa.Connection, tickets: Iterable[Ticket]) -> list[Ticket]:
    """The tasks' present tickets, which hold until the transaction ends."""
    return [Ticket(*row) for row in connection.execute(_lock, {"ids": [ticket.task for ticket in tickets]})]


def expect_crash(connection: sa.Connection, ticket: Ticket) -> None:
    """Count a crash beforehand, for a step that takes no lease. Finishing the step clears the count."""
    _apply(connection, _guarded.values(epoch=tasks.c.epoch, crashes=tasks.c.crashes + 1), ticket, {})


def route(
    connection: sa.Connection,
    verdicts: dict[Ticket, Decision | Failure],
    spans: Mapping[Ticket, str | None] | None = None,
) -> list[tuple[str, Ticket]]:
    """queued on `classify` → queued for a model or a conductor, or failed. Returns what must be published."""
    routed: dict[Ticket, Decision] = {}
    for ticket in lock(connection, verdicts):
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
            "span": (spans or {}).get(ticket),
            "down": next(iter(decision.avoided), None),
        }
        for ticket, decision in routed.items()
    ]
    bulk.update(connection, _route, changes)
    records = [
        {
            "task_id": ticket.task,
            "decision": decision.to_json(),
            "model": decision.model,
            "category": decision.features.category,
            "confidence": decision.confidence,
        }
        for ticket, decision in routed.items()
    ]
    bulk.insert(connection, decisions, records, created_at=_NOW)
    return [(decision.queue, Ticket(task, epoch + 1)) for (task, epoch), decision in routed.items()]


def next_up(
    connection: sa.Connection,
    queue: str,
    count: int,
    skipped: Collection[int] = (),
    *,
    lone: bool = False,
    free_to_move: bool = False,
    probe: bool = False,
    draining_since: float | None = None,
) -> list[Task]:
    """The first tasks of a queue, but for some batches, or only lone ones. They stay locked, to be claimed.

    For a `probe`, those come first that are least likely to be the cause of their model's failures.
    """
    under = -MAX_PRIORITY if lone else MAX_PRIORITY + 1
    query = _next.where(tasks.c.options.is_not(None)) if free_to_move else _next
    query = query if draining_since is None else query.where(owed_while_draining(draining_since))
    query = query.order_by(None).order_by(tasks.c.attempts, tasks.c.since) if probe else query
    rows = connection.execute(query, {"queue": queue, "count": count, "under": under, "skipped": list(skipped)})
    return list(map(_task, rows))


def claim(connection: sa.Connection, ticket: Ticket, lease_s: float) -> Ticket | None:
    """queued → running, under a lease. The ticket that is returned holds the new epoch."""
    claimed = _apply(connection, _claim, ticket, {"seconds": lease_s})
    return Ticket(ticket.task, ticket.epoch + 1) if claimed else None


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
    return _apply(connection, _go_on, ticket, changes | {"visits": visit_codec.to_json(visits)})


def hold(connection: sa.Connection, tickets: Sequence[Ticket]) -> None:
    """queued for a model → pending, to be gathered for its batch API."""
    grouping.flush(connection)
    bulk.update(connection, _hold, list(map(_guard, tickets)))


def unhold(connection: sa.Connection, ticket: Ticket) -> bool:
    """pending → running, when its parcel has brought its reply. A change of state must follow."""
    running = _guarded.values(epoch=tasks.c.epoch, state=State.RUNNING, due_at=Now(), parcel_id=None, rank=UNDER_WAY)
    return _apply(connection, running, ticket, {})


def take_step(connection: sa.Connection, ticket: Ticket, model: str, *, pinned: bool) -> bool:
    """running → queued, for the tools that the model called. A pinned task does not leave it in an outage."""
    changes = {"state": State.QUEUED, "queue": model_queue(model), "seconds": 0, "attempts": 0, "visits": None}
    changes |= {"model": model, "plan": Plan(model).to_json()} | ({"options": None} if pinned else {})
    return _apply(connection, _go_on.values(steps=tasks.c.steps + 1), ticket, changes)


def resume_loop(connection: sa.Connection, ticket: Ticket, queue: str) -> bool:
    """running → queued, when the tools have their results."""
    return _apply(connection, _go_on, ticket, {"state": State.QUEUED, "queue": queue, "seconds": 0})


def await_children(connection: sa.Connection, ticket: Ticket, material: int) -> bool:
    """queued on `conduct` → pending."""
    wait = _guarded.values(material=sa.func.coalesce(tasks.c.material, sa.cast(material, sa.BigInteger)))
    return _apply(connection, wait, ticket, {"state": State.PENDING, "due_at": None, "rank": UNDER_WAY})


def remark(connection: sa.Connection, ticket: Ticket, words: str) -> None:
    """Add to the task's reason."""
    reason = connection.scalar(sa.select(tasks.c.reason).where(tasks.c.id == ticket.task))
    _apply(connection, _guarded.values(epoch=tasks.c.epoch), ticket, {"reason": f"{reason} {words}"})


def postpone(connection: sa.Connection, ticket: Ticket, seconds: float, attempts: int) -> bool:
    """running → scheduled, to try the same model again."""
    return _apply(connection, _go_on, ticket, {"state": State.SCHEDULED, "seconds": seconds, "attempts": attempts})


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
    return _apply(connection, _go_on, ticket, changes | _what_happened(failure, verdict))


def set_aside(connection: sa.Connection, task: Task) -> bool:
    """queued → pending, behind the rest of its batch. Unless it has paid for a reply, it is planned afresh then."""
    changes = {"state": State.PENDING, "due_at": None, "rank": _LAST_RANK}
    return _apply(connection, _guarded, task.ticket, changes if task.visits else changes | {"queue": CLASSIFY})


def others_under_way(connection: sa.Connection, batch: int) -> bool:
    """Besides the tasks that were set aside."""
    others = sa.select(tasks.c.id).where(is_live, tasks.c.batch_id == batch, tasks.c.rank != _LAST_RANK)
    return connection.scalar(others.limit(1)) is not None


def divert(connection: sa.Connection, ticket: Ticket, down: str) -> bool:
    """queued for a model that is down → queued on `classify`. It is for a task that has paid for no reply yet."""
    return _apply(connection, _go_on, ticket, {"queue": CLASSIFY, "seconds": 0, "attempts": 0, "avoided": down})


def replan(connection: sa.Connection, ticket: Ticket, down: str, plan: Plan, reason: str) -> bool:
    """Note how a task with paid replies does without a model that is down. A change of state must follow."""
    changes = {"avoided": down, "plan": plan.to_json(), "reason": reason}
    return _apply(connection, _guarded.values(epoch=tasks.c.epoch), ticket, changes)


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
    grouping.flush(connection)
    batch, conversation = connection.execute(
        sa.select(tasks.c.batch_id, tasks.c.conversation).where(tasks.c.id == ticket.task)
    ).one()
    if batch and conversation and failure.code not in BAD_REPLIES:
        later = _next_epoch.where(is_pending, tasks.c.batch_id == batch, tasks.c.conversation == conversation)
        cause = Failure("earlier_turn_failed", "An earlier turn of the conversation got no reply.")
        connection.execute(later.values(state=State.FAILED, finished_at=Now(), **_what_happened(cause, None)))
    return True


def _apply(connection: sa.Connection, statement: sa.Update, ticket: Ticket, changes: dict[str, Any]) -> bool:
    return grouping.write_guarded(connection, statement, ticket, _guard(ticket) | changes)


def _guard(ticket: Ticket) -> dict[str, Any]:
    return {"task": ticket.task, "held": ticket.epoch}


def _what_happened(failure: Failure | None, verdict: Verdict | None) -> dict[str, Any]:
    changes = {"error_code": failure and failure.code, "error": failure and failure.message}
    return changes | {"ending": verdict and verdict.ending, "reply": verdict and verdict.reply.to_json()}


def _task(stored: Row) -> Task:
    row = _facts.read(stored[0])
    return Task(
        ticket=Ticket(row.id, row.epoch),
        request=Request.from_json(stored[1]),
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
        options=tuple(row.options or ()),
        crashes=row.crashes,
        budget=row.budget,
        deadline=row.deadline,
        attended=bool(row.attended),
        set_aside=row.rank == _LAST_RANK,
        root=row.root_id,
        errand=row.errand and Errand.from_json(row.errand),
        approach=row.approach and Approach(**row.approach),
        steps=row.steps,
        owner=row.owner,
        owner_budget=row.owner_budget,
        trace=row.trace,
        schedule=schedules.of(row),
    )
