"""What becomes of a task after a call that gave no answer."""

import random
from dataclasses import dataclass

from shunter.providers.base import Fault, Remedy
from shunter.storage.lifecycle import Task
from shunter.tasks.outcome import Ending, Verdict

ATTEMPTS_A_MODEL = 4
MODELS_A_TASK = 3

_LONGEST_WAIT_S = 3600


@dataclass(frozen=True, slots=True)
class Again:
    """The same model, after a wait."""

    wait_s: float
    attempts: int


class Elsewhere:
    """Back to the router, for another model."""


class GiveUp:
    """The task fails."""


def next_step(task: Task, end: Verdict | Fault, rng: random.Random) -> Again | Elsewhere | GiveUp:
    if isinstance(end, Fault):
        asked = min(end.wait_s or 0, _LONGEST_WAIT_S)
        if end.remedy is Remedy.ADJUST:
            return Again(0, task.attempts)
        if end.remedy is Remedy.WAIT:
            return Again(asked + rng.uniform(0, 0.5) if asked else rng.uniform(1, 5), task.attempts)
        # A call that may have been billed counts against a maximum cost, which only the router checks.
        capped = end.maybe_billed and task.request.constraints.max_cost is not None
        if end.remedy is Remedy.RETRY and task.attempts + 1 < ATTEMPTS_A_MODEL and not capped:
            return Again(max(asked, 2**task.attempts * rng.uniform(0.5, 1)), task.attempts + 1)
        if end.remedy is Remedy.ACCOUNT:
            # Moving on would quietly send a whole batch to a dearer model because of one wrong key.
            return GiveUp()
    elif end.ending is Ending.REFUSED:
        return GiveUp()
    if (task.plan and task.request.model == task.plan.top) or len(task.failed_models) + 1 >= MODELS_A_TASK:
        return GiveUp()
    return Elsewhere()
