"""When a task goes elsewhere because a model is down."""

from collections.abc import Collection


def may_leave(model: str, options: Collection[str], top: str, down: Collection[str], *, waited: bool) -> bool:
    """Another cheap model takes over at once. Moving to the top costs money, and moving from it costs quality,
    so for those the task must first have `waited` for the model's return.
    """
    others = set(options).difference(down, [model])
    return bool(others) and (waited or (model != top and others != {top}))
