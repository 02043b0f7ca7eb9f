"""The states of a task, and the queues on which it waits."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple


class State(StrEnum):
    PENDING = "pending"
    QUEUED = "queued"
    RUNNING = "running"
    SCHEDULED = "scheduled"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"
    EXPIRED = "expired"


class Phase(StrEnum):
    """Where a pending task stands in its batch's order of admission."""

    UNDER_WAY = "under_way"
    """It has begun, as have a child and a parent that waits for its children. These are admitted first."""
    FRESH = "fresh"
    SET_ASIDE = "set_aside"
    """A budget could not pay for it, so it is admitted after all other rows."""
    HELD = "held"
    """It waits for a provider's batch API, and is not admitted at all."""


ADMISSION_ORDER = (Phase.UNDER_WAY, Phase.FRESH, Phase.SET_ASIDE)

LIVE = (State.QUEUED, State.RUNNING, State.SCHEDULED)
UNFINISHED = (State.PENDING, *LIVE)

CLASSIFY = "classify"
ORCHESTRATE = "conduct"
LEARN = "learn"

MAX_PRIORITY = 100


def tier(priority: int, *, interactive: bool) -> int:
    """A queue's tasks start by tier, lowest first. Interactive tasks have tiers under `-MAX_PRIORITY`."""
    return -priority - 10 * MAX_PRIORITY if interactive else -priority


def model_queue(name: str) -> str:
    return f"model.{name}"


def models_of(queues: Iterable[str]) -> list[str]:
    """The models whose queues are among the given ones."""
    return [queue.removeprefix("model.") for queue in queues if queue.startswith("model.")]


class TaskRef(NamedTuple):
    """All that a message says of a task. Any change of state raises the epoch, and so voids it."""

    task: int
    epoch: int

    @property
    def next(self) -> "TaskRef":
        """The reference after one change of state."""
        return TaskRef(self.task, self.epoch + 1)
