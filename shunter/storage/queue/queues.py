"""Reading the tasks on a queue, each with all that a worker needs to know of it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from shunter.storage.queue import schedules
from shunter.storage.queue.controls import owed_while_draining
from shunter.storage.sql import Now, Packed, Row, among, total
from shunter.storage.tables import (
    batches,
    calls,
    is_active,
    is_pending,
    is_queued,
    is_turn,
    keys,
    requests,
    tasks,
    tenant,
)
from shunter.tasks.money import Nanos
from shunter.tasks.outcome import Failure
from shunter.tasks.plans import attempts as attempt_codec
from shunter.tasks.plans.approach import Approach, Subtask
from shunter.tasks.plans.attempts import Attempts
from shunter.tasks.plans.decision import BatchInfo
from shunter.tasks.plans.plan import Plan
from shunter.tasks.plans.schedule import Schedule
from shunter.tasks.request import Request
from shunter.tasks.states import MAX_PRIORITY, Phase, State, TaskRef
from shunter.tasks.text import Json

_facts = Packed(
    *tasks.c["id", "epoch", "retries", "failed_models", "reference", "category", "plan", "attempt_log", "batch_id"],
    *tasks.c["error_code", "error", "crashes", "options", "phase", "root_id", "subtask", "approach", "steps"],
    *tasks.c["owner", "trace", "refusals"],
    tenant,
    *schedules.COLUMNS,
    sa.select(keys.c.budget).where(keys.c.id == tasks.c.owner).scalar_subquery().label("owner_budget"),
    (batches.c.foreground_until > Now()).label("in_foreground"),
    *requests.c["expected", "subject"],
    *batches.c["quality", "workload_name", "made", "labelled", "sample", "budget"],
    sa.func.coalesce(tasks.c.ends_at, batches.c.ends_at).label("deadline"),
    sa.select(total(calls.c.cost))
    .where(calls.c.task_id == sa.func.coalesce(tasks.c.root_id, tasks.c.id))
    .scalar_subquery()
    .label("spent"),
)
_tasks = sa.select(_facts.column, requests.c.request).select_from(tasks.join(requests).outerjoin(batches))
_may_start = _tasks.where(
    tasks.c.queue == sa.bindparam("queue"),
    tasks.c.batch_id.is_(None) | is_active,
    tasks.c.ends_at.is_(None) | (tasks.c.ends_at > Now()),
)
_queued = _may_start.where(is_queued)
# A new interactive task need not wait to be admitted, unless it is a turn of a conversation.
_is_new = is_pending & (tasks.c.epoch == 0) & tasks.c.batch_id.is_(None) & ~is_turn
_named = (
    _may_start.where(among(tasks.c.id, "ids"), (tasks.c.state == State.QUEUED) | _is_new)
    .order_by(tasks.c.id)
    .with_for_update(of=tasks, key_share=True)
)
_in_order = _queued.order_by(tasks.c.tier, tasks.c.since, tasks.c.id).limit(sa.bindparam("count"))
_next = _in_order.where(
    tasks.c.tier < sa.bindparam("under"),
    sa.func.coalesce(tasks.c.batch_id, 0).not_in(sa.bindparam("skipped", expanding=True)),
).with_for_update(of=tasks, key_share=True, skip_locked=True)


@dataclass(frozen=True, slots=True)
class Task:
    """A task as a worker needs it."""

    ref: TaskRef
    request: Request
    expected: Json
    quality: float | None
    spent: Nanos
    """By its whole tree."""
    retries: int
    refusals: int
    """How many times in a row its call has met a rate limit."""
    failed_models: tuple[str, ...]
    last_failure: Failure | None
    reference: str
    category: str
    subject: str | None
    batch_info: BatchInfo | None
    plan: Plan | None
    attempts: Attempts
    options: tuple[str, ...]
    """The models that it may use, if there is more than one."""
    crashes: int
    budget: Nanos | None
    """Its batch's."""
    deadline: float | None
    in_foreground: bool
    """Whether a command waits for its batch."""
    set_aside: bool
    root: int | None
    """For a child, the task at the top of its tree."""
    subtask: Subtask | None
    approach: Approach | None
    steps: int
    owner: int | None
    owner_budget: Nanos | None
    tenant: int | None
    """Its owner, unless that is an operator's key."""
    trace: str | None
    schedule: Schedule | None

    @property
    def paying_task(self) -> int:
        """The task that pays for its calls."""
        return self.root or self.ref.task

    @property
    def can_wait(self) -> bool:
        """For a batch API, where its model has one."""
        return (
            self.schedule is not None and self.schedule.uses_batch_api and self.root is None and self.request.can_wait
        )

    @property
    def interactive(self) -> bool:
        return self.batch_info is None and self.root is None

    @property
    def fans_out(self) -> bool:
        return self.approach is not None and self.approach.fans_out

    @property
    def batch(self) -> int | None:
        return self.batch_info.batch if self.batch_info else None

    @property
    def batch_size(self) -> int:
        return self.batch_info.tasks if self.batch_info else 0


def named(connection: sa.Connection, queue: str, refs: Sequence[TaskRef]) -> list[Task]:
    """Lock and return the tasks that a message names, but for those that have moved on since it was sent."""
    rows = connection.execute(_named, {"queue": queue, "ids": [ref.task for ref in refs]})
    wanted = set(refs)
    return [task for task in map(_task, rows) if task.ref in wanted]


def by_id(connection: sa.Connection, ids: Collection[int]) -> list[Task]:
    return list(map(_task, connection.execute(_tasks.where(tasks.c.id.in_(list(ids))).order_by(tasks.c.id))))


def next_up(
    connection: sa.Connection,
    queue: str,
    count: int,
    skipped: Collection[int] = (),
    *,
    interactive: bool = False,
    free_to_move: bool = False,
    probe: bool = False,
    draining_since: float | None = None,
) -> list[Task]:
    """The first tasks of a queue, but for some batches, or only interactive ones. They stay locked, to be claimed.

    For a `probe`, those come first that are least likely to be the cause of their model's failures.
    """
    under = -MAX_PRIORITY if interactive else MAX_PRIORITY + 1
    query = _next.where(tasks.c.options.is_not(None)) if free_to_move else _next
    query = query if draining_since is None else query.where(owed_while_draining(draining_since))
    query = query.order_by(None).order_by(tasks.c.retries, tasks.c.since) if probe else query
    rows = connection.execute(query, {"queue": queue, "count": count, "under": under, "skipped": list(skipped)})
    return list(map(_task, rows))


def _task(stored: Row) -> Task:
    row = _facts.read(stored[0])
    return Task(
        ref=TaskRef(row.id, row.epoch),
        request=Request.from_json(stored[1]),
        expected=row.expected,
        quality=row.quality,
        spent=row.spent,
        retries=row.retries,
        refusals=row.refusals,
        failed_models=tuple(row.failed_models or ()),
        last_failure=Failure(row.error_code, row.error) if row.error_code else None,
        reference=row.reference or "",
        category=row.category or "",
        subject=row.subject,
        batch_info=row.batch_id
        and BatchInfo(row.batch_id, row.workload_name, row.made, row.labelled, row.sample is not None),
        plan=row.plan and Plan.from_json(row.plan),
        attempts=attempt_codec.from_json(row.attempt_log),
        options=tuple(row.options or ()),
        crashes=row.crashes,
        budget=row.budget,
        deadline=row.deadline,
        in_foreground=bool(row.in_foreground),
        set_aside=row.phase == Phase.SET_ASIDE,
        root=row.root_id,
        subtask=row.subtask and Subtask.from_json(row.subtask),
        approach=row.approach and Approach(**row.approach),
        steps=row.steps,
        owner=row.owner,
        owner_budget=row.owner_budget,
        tenant=row.tenant,
        trace=row.trace,
        schedule=schedules.of(row),
    )
