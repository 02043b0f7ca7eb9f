"""What the operator lets tasks use besides models: tools and folders."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from shunter.tasks.errors import InputError, quoted


@dataclass(frozen=True, slots=True)
class Offer:
    tools: Collection[str] = ()
    workspaces: Mapping[str, Path] = field(default_factory=dict)

    def workspace(self, given: str) -> str:
        """A name, or a path inside an allowed folder, as `name` or `name/subfolder`: the same on every machine."""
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
