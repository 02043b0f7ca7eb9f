"""The strategies of tasks that fan out. The next move is a pure function of the task, its material and its subtasks."""

from shunter.strategies import exploring, orchestrating
from shunter.strategies.moves import Brief, Move


def next_move(brief: Brief) -> Move:
    """Decide what the task does next. Call this once all of its subtasks so far have ended."""
    return exploring.next_move(brief) if brief.approach.strategy == "rlm" else orchestrating.next_move(brief)
