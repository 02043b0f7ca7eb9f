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
"""A queue's tasks start by tier, lowest first. Lone tasks have tiers under `-MAX_PRIORITY`, ahead of all batches."""


def tier(priority: int, *, lone: bool) -> int:
    return -priority - lone * 10 * MAX_PRIORITY


def model_queue(name: str) -> str:
    return f"model.{name}"


class Ticket(NamedTuple):
    """All that a message says of a task. Any change of state raises the epoch, and so voids it."""

    task: int
    epoch: int
