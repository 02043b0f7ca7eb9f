"""What a task that fans out does next. It is a pure function of the task, its material and its children so far."""

from shunter.strategies import exploring, orchestrating
from shunter.strategies.moves import Brief, Move


def next_move(brief: Brief) -> Move:
    """Called when all of the children so far have ended."""
    return exploring.next_move(brief) if brief.approach.strategy == "rlm" else orchestrating.next_move(brief)
