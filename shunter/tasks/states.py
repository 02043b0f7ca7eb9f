"""The states of a task, and the queues on which it waits."""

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


LIVE = (State.QUEUED, State.RUNNING, State.SCHEDULED)
UNFINISHED = (State.PENDING, *LIVE)

CLASSIFY = "classify"
CONDUCT = "conduct"
LEARN = "learn"

MAX_PRIORITY = 100


def tier(priority: int, *, interactive: bool) -> int:
    """A queue's tasks start by tier, lowest first. Interactive tasks have tiers under `-MAX_PRIORITY`."""
    return -priority - 10 * MAX_PRIORITY if interactive else -priority


def model_queue(name: str) -> str:
    return f"model.{name}"


class TaskRef(NamedTuple):
    """All that a message says of a task. Any change of state raises the epoch, and so voids it."""

    task: int
    epoch: int
