"""A task's call as it goes into a parcel. It comes out the same each time, so nothing of it is stored."""

from typing import NamedTuple

import sqlalchemy as sa

from shunter.config.loading import Config
from shunter.storage.queue.queues import Task
from shunter.tasks.model import Model
from shunter.tasks.outcome import Failure
from shunter.tasks.plans.attempts import summaries_of
from shunter.tasks.plans.plan import Step
from shunter.tasks.prompts.prompt import Prompt, fit
from shunter.tasks.request import Request
from shunter.workers.hydration import hydrate
from shunter.workers.model.prepare import for_step, purpose_of

CHUNK = 250
"""Tasks in one transaction."""


class BatchedCall(NamedTuple):
    task: Task
    step: Step
    request: Request
    prompt: Prompt
    purpose: str


def batched_call(
    connection: sa.Connection, config: Config, model: Model, task: Task, *, budgeted: bool
) -> BatchedCall | None:
    """None for a task that cannot be prepared. The live pool then finds out why, and says so."""
    assert task.plan
    try:
        if isinstance(hydrated := hydrate(connection, config, task), Failure):
            return None
        step = task.plan.next(summaries_of(task.attempts))
        request = for_step(model, hydrated, task, task.plan, step).request
        prompt = fit(request, (), model, 0)
    except (LookupError, TypeError, ValueError, AttributeError):
        return None
    return BatchedCall(
        task, step, request, prompt.with_worst_case(model) if budgeted else prompt, purpose_of(task, step)
    )


def key_of(tag: str, call: int) -> str:
    return f"{tag}-{call}"
