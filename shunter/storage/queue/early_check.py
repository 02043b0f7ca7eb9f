"""A batch whose early replies are mostly bad pauses, before a wrong template spends its budget."""

import collections

import sqlalchemy as sa

from shunter.storage.tables import batches, is_child, is_finished, is_pending, tasks
from shunter.tasks.ids import task_id
from shunter.tasks.outcome import BAD_REPLIES, Ending

_ENOUGH, _EARLY = 20, 200
_ADVICE = {
    Ending.CUT_OFF: "were cut off at the token limit. Raise --max-tokens, or ask for shorter replies",
    Ending.EMPTY: "were empty. Check the template, and give a reasoning model a larger --max-tokens",
    Ending.REFUSED: "were refusals. Reword the template or the system prompt",
    Ending.INVALID: "failed their check. Say in the template what form a reply must have, or change the check",
}
_early = (
    sa.select(tasks.c.id, tasks.c.ending, tasks.c.error)
    .where(tasks.c.batch_id == sa.bindparam("batch"), is_finished, tasks.c.ending.is_not(None), ~is_child)
    .order_by(tasks.c.finished_at)
    .limit(_EARLY)
)


def may_go_on(connection: sa.Connection, batch: int) -> bool:
    """For a batch that is not vetted yet, and whose row is locked."""
    replied = connection.execute(_early, {"batch": batch}).all()
    bad = [task for task in replied if task.ending in BAD_REPLIES]
    this = batches.update().where(batches.c.id == batch)
    if len(replied) < _ENOUGH or 2 * len(bad) <= len(replied):
        if len(replied) == _EARLY:
            connection.execute(this.values(passed_early_check=True))
        return True
    if connection.scalar(sa.select(tasks.c.id).where(tasks.c.batch_id == batch, is_pending).limit(1)) is None:
        return True  # All of it is under way, so a pause would save little.
    ((ending, count),) = collections.Counter(task.ending for task in bad).most_common(1)
    example = next(task for task in bad if task.ending == ending)
    said = f" ({example.error.rstrip('.')})" if example.error and ending != Ending.CUT_OFF else ""
    message = (
        f"{count} of the first {len(replied)} replies {_ADVICE[ending]}. "
        f"'shunter explain {task_id(example.id)}' shows one{said}. To run the batch as it is, give --keep-going."
    )
    connection.execute(this.values(pause={"code": "bad_replies", "message": message}))
    return False
