"""Reading tasks back: results, and the story of one task."""

from collections.abc import Iterator

import sqlalchemy as sa

from shunter.storage import steps, trees
from shunter.storage.database import Database
from shunter.storage.sql import Row, Select, total
from shunter.storage.tables import batch_rows, calls, decisions, is_own_call, tasks
from shunter.tasks.decision import Decision
from shunter.tasks.errors import NotFoundError
from shunter.tasks.ids import batch_id, task_id
from shunter.tasks.money import Usage, to_usd
from shunter.tasks.outcome import Ending, Failure, Reply
from shunter.tasks.result import Call, Result, RowResult, Story
from shunter.tasks.states import State

_PAGE = 500

_results = sa.select(
    *tasks.c["id", "state", "model", "reason", "error_code", "error", "finished_at"],
    sa.func.coalesce(tasks.c.reply, tasks.c.earlier_reply).label("reply"),
    sa.select(total(calls.c.cost))
    .where(
        is_own_call | (calls.c.task_id == tasks.c.id), calls.c.task_id == sa.func.coalesce(tasks.c.root_id, tasks.c.id)
    )
    .scalar_subquery()
    .label("cost"),
)


def result(connection: sa.Connection, task: int) -> Result:
    row = connection.execute(_results.where(tasks.c.id == task)).first()
    if row is None:
        raise NotFoundError(f"There is no {task_id(task)}.")
    return _result(row)


def part_of(connection: sa.Connection, task: int) -> str | None:
    """The batch or the tree that the task belongs to."""
    result(connection, task)
    batch, root = connection.execute(sa.select(tasks.c.batch_id, tasks.c.root_id).where(tasks.c.id == task)).one()
    return batch_id(batch) if batch else task_id(root) if root else None


def rows(database: Database, batch: int) -> Iterator[RowResult]:
    query = _results.add_columns(*batch_rows.c["custom_id", "fields", "repeat"]).select_from(batch_rows.join(tasks))
    for row in in_input_order(database, batch, query):
        yield RowResult(row.custom_id, row.fields, _result(row, paid=not row.repeat))


def in_input_order(database: Database, batch: int, query: Select) -> Iterator[Row]:
    """Run a query over a batch's rows a page at a time, so that a slow reader holds no transaction open."""
    query = (
        query.add_columns(batch_rows.c.position)
        .where(batch_rows.c.batch_id == batch, batch_rows.c.position > sa.bindparam("after"))
        .order_by(batch_rows.c.position)
        .limit(_PAGE)
    )
    after = -1
    while True:
        with database.read() as connection:
            page = connection.execute(query, {"after": after}).all()
        if not page:
            return
        yield from page
        after = page[-1].position


def story(connection: sa.Connection, task: int) -> Story:
    made = sa.select(decisions.c.decision).where(decisions.c.task_id == task).order_by(decisions.c.id)
    found = result(connection, task)
    score, parent = connection.execute(sa.select(tasks.c.score, tasks.c.parent_id).where(tasks.c.id == task)).one()
    own = sa.select(calls).select_from(tasks.join(calls, is_own_call)).where(tasks.c.id == task).order_by(calls.c.id)
    return Story(
        result=found,
        score=score,
        decisions=tuple(map(Decision.from_json, connection.scalars(made))),
        calls=tuple(map(_call, connection.execute(own))),
        tools=steps.uses(connection, task),
        tree=trees.tree(connection, task),
        parent=parent and task_id(parent),
    )


def _result(row: Row, *, paid: bool = True) -> Result:
    state = State(row.state)
    return Result(
        task=task_id(row.id),
        state=state,
        model=row.model,
        cost_usd=to_usd(row.cost) if paid else 0.0,
        reason=row.reason,
        reply=row.reply and Reply.from_json(row.reply),
        error=Failure(row.error_code, row.error) if row.error_code and row.finished_at else None,
        finished_at=row.finished_at,
    )


def _call(row: Row) -> Call:
    return Call(
        model=row.model,
        purpose=row.purpose,
        ending=Ending(row.ending),
        cost_usd=to_usd(row.cost),
        reserved_usd=to_usd(row.reserved),
        usage=row.usage and Usage(**row.usage),
        latency_s=row.latency_s,
        adjustments=tuple(row.adjustments or ()),
        error=row.error and Failure(**row.error),
    )
