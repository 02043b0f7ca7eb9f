"""Git's rules for ignoring files. A pattern is matched against one path, and never against the folders above it."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Pattern(NamedTuple):
    parts: tuple[re.Pattern[str] | None, ...]
    """None stands for any number of folders."""
    ignores: bool
    folders_only: bool

    def matches(self, path: Sequence[str], *, is_folder: bool) -> bool:
        reached = {0}
        for part in self.parts:
            if part is None:
                reached = set(range(min(reached), len(path) + 1))
            elif not (reached := {n + 1 for n in reached if n < len(path) and part.match(path[n])}):
                return False
        return len(path) in reached and (is_folder or not self.folders_only)


def patterns(lines: Iterable[str]) -> list[Pattern]:
    """Last first, since that one wins."""
    found = []
    for line in lines:
        text = line if line.endswith("\\ ") else line.rstrip(" ")
        body = text.removeprefix("!").removesuffix("/")
        if not body.strip("/") or text.startswith("#"):
            continue
        names = body.removeprefix("/").split("/") if "/" in body else ["**", body]
        names += ["*"] * (names[-1] == "**")
        found.append(Pattern(tuple(map(_part, names)), not text.startswith("!"), text.endswith("/")))
    return found[::-1]


def verdict(rules: Sequence[Pattern], path: Sequence[str], *, is_folder: bool) -> bool | None:
    """Whether the path is ignored. None if the rules do not say."""
    return next((rule.ignores for rule in rules if rule.matches(path, is_folder=is_folder)), None)


def _part(name: str) -> re.Pattern[str] | None:
    plain = re.sub(r"\\(.)", lambda found: f"[{found[1]}]" if found[1] in "*?[" else found[1], name.replace("[^", "[!"))
    return None if name == "**" else re.compile(fnmatch.translate(plain))
