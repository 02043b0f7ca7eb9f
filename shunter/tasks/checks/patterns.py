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


def group_name(pattern: str) -> str | None:
    """Return the name of the pattern's first group, "answer" if it is unnamed, or None if there is no group."""
    compiled = regex.compile(pattern)
    names = {number: name for name, number in compiled.groupindex.items()}
    return names.get(1, "answer") if compiled.groups else None


def first_group(pattern: str, text: str) -> str | None:
    """Return the first group of the last match, since a reply may try other answers before its final one."""
    if not regex.compile(pattern).groups:
        return None
    try:
        groups = [found[1] for found in regex.finditer(pattern, text, timeout=_TIME_LIMIT_S, concurrent=True)]
    except TimeoutError:
        return None
    return next((group for group in reversed(groups) if group is not None), None)
