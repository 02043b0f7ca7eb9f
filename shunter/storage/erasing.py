"""Erasing an interactive task's text. Its calls stay in the ledger, so budgets and receipts still count them."""

import sqlalchemy as sa

from shunter.storage import pruning, tables
from shunter.storage.database import Database, insert_if_absent
from shunter.storage.queue import stopping
from shunter.storage.sql import Now
from shunter.storage.tables import calls, decisions, erasures, idempotency, is_unfinished, requests, tasks
from shunter.tasks.messages import say
from shunter.tasks.outcome import Reply
from shunter.tasks.text import Json

ERASED = "(erased)"
MEASURING_S = 30
"""How long an erasure that is due waits for the task's audit, which needs its text. The audit is then cancelled."""

_AT_ONCE = 100
_TEXT_TABLES = (tables.messages, tables.steps, tables.origins, tables.responses, tables.feedback)
_KEPT_LABELS = ("user", "safety_identifier", "metadata")
"""The receipt for interactive tasks groups their cost by these."""

_due = sa.select(erasures.c.task_id, (erasures.c.due_at + MEASURING_S <= Now()).label("is_late"))
_due = _due.where(erasures.c.due_at <= Now()).order_by(erasures.c.due_at.desc()).limit(_AT_ONCE)


def schedule(connection: sa.Connection, task: int, in_s: float) -> None:
    """Have a task erased once it has ended, and no sooner than in that many seconds."""
    insert_if_absent(connection, erasures, task_id=task, due_at=Now() + in_s)
    sooner = erasures.update().where(erasures.c.task_id == task, erasures.c.due_at > Now() + in_s)
    connection.execute(sooner.values(due_at=Now() + in_s))


def is_scheduled(connection: sa.Connection, task: int) -> bool:
    """Whether the task has been erased, or will be."""
    return bool(connection.scalar(sa.select(sa.exists().where(erasures.c.task_id == task))))


def erase_due(database: Database) -> None:
    """Erase the tasks that are due, unless they still have a call to make or in flight."""
    with database.read() as connection:
        due = connection.execute(_due).all()
    erased = []
    for task, is_late in due:
        family = (tasks.c.id == task) | (tasks.c.root_id == task)
        with database.write() as connection:
            if is_late:
                stopping.cancel_where(connection, family)
                stopping.sweep(connection)
            if not connection.scalar(sa.select(sa.exists().where(family, is_unfinished))):
                _erase(connection, task)
                erased.append(task)
    # Until SQLite's log is emptied, it still has the text. If a reader is in the way, the next round tries again.
    if erased and database.empty_log():
        with database.write() as connection:
            connection.execute(erasures.update().where(erasures.c.task_id.in_(erased)).values(due_at=None))


def _erase(connection: sa.Connection, task: int) -> None:
    own = sa.select(tasks, requests.c.request).join(requests).where(tasks.c.id == task)
    if not (row := connection.execute(own.with_for_update(of=tasks)).first()):
        return  # It has just been pruned.
    pruning.remove_children(connection, [task])
    for table in _TEXT_TABLES:
        connection.execute(table.delete().where(table.c.task_id == task))
    connection.execute(tables.chunks.delete().where(tables.chunks.c.task == task))
    connection.execute(idempotency.delete().where(idempotency.c.kind == "task", idempotency.c.target == task))

    labels = {name: value for name, value in row.request.get("sampling", {}).items() if name in _KEPT_LABELS}
    request = {name: value for name, value in row.request.items() if name == "model"}
    request |= {"messages": [say("user", ERASED).to_json()], "sampling": labels}
    blank = {"request": request, "expected": None, "subject": None}
    connection.execute(requests.update().where(requests.c.task_id == task).values(blank))
    attempts = [
        each
        | {"seen": each["seen"] | {"fields": None}, "reply": _blank(each["reply"]), "failure": _cause(each["failure"])}
        for each in row.attempt_log or ()
    ]
    changes = {"reply": _blank(row.reply), "attempt_log": attempts or None, "earlier_reply": None, "correction": None}
    changes |= {"reason": row.reason and ERASED, "error": row.error and ERASED}
    connection.execute(tasks.update().where(tasks.c.id == task).values(changes))

    for number, decision in connection.execute(
        sa.select(*decisions.c["id", "decision"]).where(decisions.c.task_id == task)
    ).all():
        connection.execute(
            decisions.update().where(decisions.c.id == number).values(decision=decision | {"reason": ERASED})
        )
    for call in connection.execute(sa.select(*calls.c["id", "purpose", "error"]).where(calls.c.task_id == task)).all():
        if call.error:
            connection.execute(calls.update().where(calls.c.id == call.id).values(error=_cause(call.error)))
        if call.purpose == "classifier":  # Its reasons can quote a prompt, and are only a cache.
            connection.execute(tables.classifications.delete())


def _blank(stored: Json) -> Json:
    """Return a stored reply with nothing but its usage."""
    reply = stored and Reply.from_json(stored)
    return reply and Reply(ERASED, "stop", reply.usage, reply.upstream, tier=reply.tier).to_json()


def _cause(failure: Json) -> Json:
    """Return a stored failure with only its code, since its message may quote the prompt or the reply."""
    return failure and failure | {"message": ERASED}
