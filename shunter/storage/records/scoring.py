"""What finished tasks say about quality: their tallies, later feedback, and the rows where models disagreed."""

from collections.abc import Iterator

import sqlalchemy as sa

from shunter.storage.database import Database
from shunter.storage.records import learning
from shunter.storage.reports import results
from shunter.storage.tables import batch_rows, requests, tallies, tasks
from shunter.storage.writes import Writes
from shunter.tasks.outcome import Outcome
from shunter.tasks.plans import attempts as visit_codec
from shunter.tasks.plans.attempts import Visits, tries_of
from shunter.tasks.plans.plan import Plan, Tries
from shunter.tasks.plans.quality import tally_of
from shunter.tasks.request import Request
from shunter.tasks.states import State
from shunter.tasks.text import Json


def tally(writes: Writes, task: int, plan: Plan, tries: Tries) -> None:
    about = {"task_id": task, "basis": plan.basis, "plan": plan.name, "top": plan.top, "target": plan.target}
    writes.insert(tallies, about | tally_of(plan, tries)._asdict())


def rescore(
    connection: sa.Connection,
    task: int,
    *,
    score: float | None = None,
    expected: Json = None,
    answer_field: str | None = None,
) -> bool:
    """Score a task's answer, or all of its replies against an expected one. False if it has no answer."""
    if expected is not None:
        connection.execute(requests.update().where(requests.c.task_id == task).values(expected=expected))
    answered = sa.select(tasks).where(tasks.c.id == task, tasks.c.state == State.SUCCEEDED)
    row = connection.execute(answered.with_for_update(key_share=True)).first()
    if row is None:
        return False
    plan, before = Plan.from_json(row.plan), visit_codec.from_json(row.visits)
    if expected is None:
        served = before[row.model].seen.answer
        after = {m: each.with_score(score) if each.seen.answer == served else each for m, each in before.items()}
    else:
        after = {model: each.scored(expected, answer_field) for model, each in before.items()}
    changes = {"score": after[row.model].seen.score, "visits": visit_codec.to_json(after)}
    connection.execute(tasks.update().where(tasks.c.id == task).values(changes))
    connection.execute(tallies.delete().where(tallies.c.task_id == task))
    with Writes(connection) as writes:
        tally(writes, task, plan, tries_of(after))
        learning.trace(writes, task, plan, tries_of(after), tries_of(before))
        for model, each in after.items():
            if each.seen.score != (previous := before[model].seen.score):
                outcome = Outcome(task, model, row.category, None, score=each.seen.score, previous_score=previous)
                learning.record(writes, outcome)
    return True


def disagreements(database: Database, batch: int) -> Iterator[tuple[int, str, Request, Json, Visits]]:
    """The task, the row's id, its request, its expected answer and its visits, where answers differ."""
    query = (
        sa.select(batch_rows.c.custom_id, *tasks.c["id", "visits"], *requests.c["request", "expected"])
        .select_from(batch_rows.join(tasks).join(requests))
        .where(~batch_rows.c.repeat, tasks.c.state == State.SUCCEEDED)
    )
    for row in results.in_input_order(database, batch, query):
        visits = visit_codec.from_json(row.visits)
        if len({each.seen.answer for each in visits.values()} - {None}) > 1:
            yield row.id, row.custom_id, Request.from_json(row.request), row.expected, visits
