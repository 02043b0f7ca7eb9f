"""Who is asking, over HTTP."""

from dataclasses import dataclass

from shunter.tasks.money import Nanos


@dataclass(frozen=True, slots=True)
class Key:
    id: int | None
    name: str
    operator: bool
    budget: Nanos | None = None
    tools: tuple[str, ...] = ()
    workspaces: tuple[str, ...] = ()
    """Those of the config that it may use, as with `tools`. An operator may use all."""


KEYLESS = Key(None, "", operator=True)
"""Anyone on this machine, while no key exists."""


def conversation_of(owner: int | None, name: str) -> str:
    """The stored name. Each key has its own conversations."""
    return name if owner is None else f"key {owner}: {name}"
