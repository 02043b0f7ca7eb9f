"""Matching users' regular expressions. Python's own `re` has no time limit, and cannot be interrupted."""

import regex

_TIME_LIMIT_S = 1


class SlowPatternError(Exception):
    pass


def search(pattern: str, text: str) -> bool:
    """Whether the pattern matches somewhere in the text. Raises `SlowPatternError` if it backtracks for too long."""
    try:
        # `concurrent` releases the GIL. The limit counts the whole process's CPU time, so several slow matches time out
        # together.
        return regex.search(pattern, text, timeout=_TIME_LIMIT_S, concurrent=True) is not None
    except TimeoutError:
        raise SlowPatternError from None
