"""Matching users' regular expressions. Python's own `re` has no time limit, and cannot be interrupted."""

import regex

_TIME_LIMIT_S = 1


class SlowPatternError(Exception):
    def __init__(self) -> None:
        super().__init__(f"A pattern took over {_TIME_LIMIT_S} s on the reply. Avoid nested repeats, such as (a+)+.")


def search(pattern: str, text: str) -> bool:
    """Whether the pattern matches somewhere in the text. Raises `SlowPatternError` if it backtracks for too long."""
    try:
        # The limit is on the whole process's CPU time. While this holds the interpreter, that time is its own.
        return regex.search(pattern, text, timeout=_TIME_LIMIT_S, concurrent=False) is not None
    except TimeoutError:
        raise SlowPatternError from None
