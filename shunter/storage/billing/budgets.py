"""A budget counts what has been spent, and the worst case of each call that is in flight.

A call takes its worst case from its budgets in the transaction that opens it, under their locks. Settling
gives back what it did not cost.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import sqlalchemy as sa

from shunter.storage.database import insert_if_absent
from shunter.storage.queue.queues import Task
from shunter.storage.sql import Now, total
from shunter.storage.tables import batch_rows, budgets, calls, is_own_call, is_running, keys, tasks
from shunter.tasks.money import Nanos
from shunter.tasks.outcome import Ending
from shunter.tasks.result import Blocker

_DAY_S = 86_400
_UNCOUNTED = -1
_named = budgets.c.key == sa.bindparam("name")
_lock = sa.select(budgets.c.ceiling, budgets.c.committed).where(_named).with_for_update()
CHARGE = budgets.update().where(_named).values(committed=budgets.c.committed + sa.bindparam("amount"))
_committed = total(sa.case((calls.c.ending == Ending.OPEN, calls.c.reserved), else_=calls.c.cost))


@dataclass(slots=True)
class Budget:
    key: str
    batch: int | None
    ceiling: Nanos
    committed: Nanos
    owner: int | None = None
    """Set for a key's. The day's has neither this nor a batch."""

    @property
    def left(self) -> Nanos:
        return max(0, self.ceiling - self.committed)


@dataclass(frozen=True, slots=True)
class Locked:
    """The budgets of some tasks, locked for one transaction."""

    of_batches: Mapping[int | None, Budget]
    of_keys: Mapping[int, Budget]
    of_trees: Mapping[int, Budget]

    def paying_for(self, task: Task) -> list[Budget]:
        """Those that must have room for the task's call."""
        shared = [budget for batch, budget in self.of_batches.items() if batch in (task.batch, None)]
        return shared + [budget for owner, budget in self.of_keys.items() if owner == task.owner]


def lock_for(connection: sa.Connection, some: Sequence[Task], now: float, daily: Nanos | None) -> Locked:
    """Lock all the budgets that the tasks' calls count against, in the one order that every transaction uses."""
    of_batches = {task.batch: task.budget for task in some if task.batch and task.budget is not None}
    of_keys = {task.owner: task.owner_budget for task in some if task.owner and task.owner_budget is not None}
    roots = {task.root for task in some if task.root and task.request.constraints.max_cost is not None}
    return Locked(
        lock(connection, now, of_batches, daily), _lock_keys(connection, of_keys), _lock_trees(connection, roots)
    )


def lock(
    connection: sa.Connection, now: float, ceilings: Mapping[int, Nanos], daily: Nanos | None
) -> dict[int | None, Budget]:
    """Lock the batches' budgets and the day's. Returns them by batch, with the day's under None."""
    found: dict[int | None, Budget] = {}
    for batch, ceiling in sorted(ceilings.items()):
        own = sa.select(batch_rows.c.task_id).where(batch_rows.c.batch_id == batch)
        found[batch] = _locked(connection, _of_batch(batch), batch, ceiling, _ledger(calls.c.task_id.in_(own)))
    if daily is not None:
        found[None] = _locked(connection, _day(now), None, daily, _ledger(calls.c.started_at >= now // _DAY_S * _DAY_S))
    return found


def _lock_keys(connection: sa.Connection, ceilings: Mapping[int, Nanos]) -> dict[int, Budget]:
    return {
        owner: replace(_locked(connection, _of_key(owner), None, ceiling, _by_owner(owner)), owner=owner)
        for owner, ceiling in sorted(ceilings.items())
    }


def spent_by_key(connection: sa.Connection, owner: int) -> Nanos:
    """With the worst case of its calls in flight."""
    return connection.execute(_by_owner(owner)).scalar_one()


def keep_spend(connection: sa.Connection, ids: Collection[int]) -> None:
    """For tasks that are about to be removed."""
    owned = (
        sa.select(tasks.c.owner, _committed)
        .select_from(tasks.join(calls))
        .where(tasks.c.id.in_(ids), tasks.c.owner.is_not(None))
    )
    for owner, amount in connection.execute(owned.group_by(tasks.c.owner).order_by(tasks.c.owner)).all():
        connection.execute(keys.update().where(keys.c.id == owner).values(pruned=keys.c.pruned + amount))


def recount_key(connection: sa.Connection, owner: int) -> None:
    connection.execute(budgets.update().where(budgets.c.key == _of_key(owner)).values(ceiling=_UNCOUNTED))


def _lock_trees(connection: sa.Connection, roots: Collection[int]) -> dict[int, Budget]:
    """These only count: each child has a limit of its own on what its tree has committed."""
    return {
        root: _locked(connection, _of_tree(root), None, 0, _ledger(calls.c.task_id == root)) for root in sorted(roots)
    }


def in_lock_order(amounts: Mapping[str, Nanos]) -> list[dict[str, object]]:
    """The rows for `CHARGE`, from amounts by key. Sorting by kind and number gives the order of the locks."""
    in_order = sorted(amounts, key=lambda name: (name.split()[0], int(name.split()[1])))
    return [{"name": name, "amount": amounts[name]} for name in in_order if amounts[name]]


def in_flight(connection: sa.Connection, budget: Budget) -> Nanos:
    """What the budget's open calls have reserved. Most of it will come back."""
    reserved = (
        sa.select(total(calls.c.reserved))
        .select_from(tasks.join(calls, is_own_call))
        .where(calls.c.ending == Ending.OPEN)
    )
    reserved = reserved.where(tasks.c.owner == budget.owner) if budget.owner else reserved
    reserved = reserved.where(tasks.c.batch_id == budget.batch) if budget.batch else reserved
    return sum(
        connection.execute(reserved.where(how)).scalar_one()
        for how in (is_running, tasks.c.provider_batch_id.is_not(None))
    )


def note_refusal(connection: sa.Connection, budget: Budget, cause: Blocker) -> None:
    connection.execute(
        budgets.update().where(budgets.c.key == budget.key).values(refused_at=Now(), refusal=asdict(cause))
    )


def refusal_of_the_day(connection: sa.Connection, now: float, since: float) -> Blocker | None:
    found = connection.scalar(
        sa.select(budgets.c.refusal).where(budgets.c.key == _day(now), budgets.c.refused_at >= since)
    )
    return None if found is None else Blocker(**found)


def recount_day(connection: sa.Connection, now: float) -> None:
    """For a worker with no daily budget, whose calls the budget will miss."""
    connection.execute(budgets.update().where(budgets.c.key == _day(now)).values(ceiling=_UNCOUNTED))


def drop(connection: sa.Connection, batch: int) -> None:
    connection.execute(budgets.delete().where(budgets.c.key == _of_batch(batch)))


def drop_trees(connection: sa.Connection, roots: Collection[int]) -> None:
    connection.execute(budgets.delete().where(budgets.c.key.in_(list(map(_of_tree, roots)))))


def _ledger(covered: sa.ColumnElement[bool]) -> sa.Select[int]:
    return sa.select(_committed).where(covered)


def _by_owner(owner: int) -> sa.Select[int]:
    own = _ledger(calls.c.task_id.in_(sa.select(tasks.c.id).where(tasks.c.owner == owner)))
    return sa.select(keys.c.pruned + own.scalar_subquery()).where(keys.c.id == owner)


def _of_key(owner: int) -> str:
    return f"key {owner}"


def _of_tree(root: int) -> str:
    return f"task {root}"


def _of_batch(batch: int) -> str:
    return f"batch {batch}"


def _day(now: float) -> str:
    return f"day {now // _DAY_S:.0f}"


def _locked(connection: sa.Connection, key: str, batch: int | None, ceiling: Nanos, spent: sa.Select[int]) -> Budget:
    if (row := connection.execute(_lock, {"name": key}).first()) is None:
        insert_if_absent(connection, budgets, key=key, ceiling=_UNCOUNTED, committed=0)
        row = connection.execute(_lock, {"name": key}).one()
    committed = row.committed
    if row.ceiling != ceiling:
        # Calls that were made with no budget count too. The ledger alone would miss those that were pruned.
        committed = max(committed, connection.execute(spent).scalar_one())
        changes = {"ceiling": ceiling, "committed": committed, "refused_at": None}
        connection.execute(budgets.update().where(budgets.c.key == key).values(changes))
    return Budget(key, batch, ceiling, committed)
