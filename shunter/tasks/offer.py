"""What the operator lets a producer use besides models: tools, folders, and hosts for webhooks."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from shunter.tasks.access import Key
from shunter.tasks.errors import InputError, quoted


@dataclass(frozen=True, slots=True)
class Offer:
    tools: Collection[str] = ()
    workspaces: Mapping[str, Path] = field(default_factory=dict)
    webhook_hosts: Collection[str] = ()
    owner: int | None = None
    remote: bool = False
    """Whether the request came over HTTP, and so may name no path."""

    def to(self, key: Key | None) -> "Offer":
        if key is None:
            return self
        tools = [name for name in self.tools if key.operator or name in key.tools]
        folders = {name: path for name, path in self.workspaces.items() if key.operator or name in key.workspaces}
        return replace(self, tools=tools, workspaces=folders, owner=key.id, remote=True)

    def workspace(self, given: str) -> str:
        """A name, or a path inside an allowed folder, as `name` or `name/subfolder`: the same on every machine."""
        if self.remote and given not in self.workspaces:
            raise InputError(f"the workspace {quoted(given)} is not the name of one that this key may use")
        name, _, inner = given.partition("/")
        try:
            named = name in self.workspaces
            path = Path(os.path.realpath(self.workspaces[name] / inner if named else Path(given).expanduser()))
            for allowed, folder in {name: self.workspaces[name]}.items() if named else self.workspaces.items():
                if path.is_relative_to(root := os.path.realpath(folder)):
                    # A producer need not have the folder. The workers do.
                    if Path(root).exists() and not path.is_dir():
                        raise InputError(f"the workspace {quoted(given)} is not a folder")
                    return Path(allowed, path.relative_to(root)).as_posix()
        except (OSError, ValueError, RuntimeError):
            pass
        known = f" (it has {', '.join(self.workspaces)})" if self.workspaces else ", as in 'workspaces: {app: ./src}'"
        raise InputError(f"the workspace {quoted(given)} must be in a folder that the config allows{known}")


NOTHING = Offer()
