"""Reading a workspace's text files. No path or link can reach a file that is ignored or outside the workspace."""

import codecs
import io
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import regex
from dulwich.ignore import IgnoreFilter, read_ignore_patterns, translate

from shunter.files import encodings
from shunter.tasks.errors import quoted
from shunter.tools.functions import RefusalError

MAX_FILE_BYTES = 8_000_000

_ALWAYS_IGNORED = b".git .hg .svn .shunter node_modules __pycache__ .venv .env .env.* .netrc .ssh .aws *.pem *.key"
_ALWAYS_IGNORED += b" id_rsa id_ecdsa id_ed25519"


class _Rule(NamedTuple):
    """One line of a .gitignore file."""

    pattern: regex.Pattern[bytes]
    ignores: bool
    folders_only: bool


class TooLargeError(RefusalError):
    pass


class Folder:
    def __init__(self, allowed: Path, inner: str = "") -> None:
        """`allowed` is the operator's folder, and `inner` the part of it that the task named."""
        self._allowed = Path(os.path.realpath(allowed))
        self._root = Path(os.path.realpath(self._allowed / inner))
        self._always = _compile(_ALWAYS_IGNORED.split())
        self._rules: dict[Path, list[tuple[Path, list[_Rule]]]] = {}
        if not self._root.is_dir() or not self._root.is_relative_to(self._allowed) or self._hidden(self._root):
            raise RefusalError("The workspace is missing on this machine, is ignored, or leaves its allowed folder.")

    def paths(self) -> Iterator[str]:
        """Yield the files' relative paths. Links are skipped: a target is either listed itself or out of bounds."""
        for folder, folders, files in os.walk(self._root):
            parent = Path(folder)
            folders[:] = sorted(name for name in folders if not self._ignored(parent / name, is_folder=True))
            for path in (parent / name for name in sorted(files)):
                if not self._ignored(path, is_folder=False) and path.is_file() and not path.is_symlink():
                    yield path.relative_to(self._root).as_posix()

    def text(self, name: str) -> str:
        missing = RefusalError(f"The workspace has no file {quoted(name, 200)}.")
        try:
            named = Path(os.path.normpath(self._root / name))
            path = Path(os.path.realpath(named))
            if not all(each.is_relative_to(self._root) and not self._hidden(each) for each in (named, path)):
                raise missing
            data = _read(path)
        except (OSError, ValueError):
            raise missing from None
        if len(data) > MAX_FILE_BYTES:
            raise TooLargeError(f"{quoted(name, 200)} is larger than the limit of {MAX_FILE_BYTES:,} bytes.")
        encoding = encodings.detect(data)
        if encoding is None or data.startswith(b"%PDF-") or "\0" in (text := data.decode(encoding, "replace")):
            raise RefusalError(f"{quoted(name, 200)} is not text.")
        return text

    def _hidden(self, path: Path) -> bool:
        """Whether the path, or any folder above it in the allowed folder, is ignored."""
        below = [each for each in (path, *path.parents) if each.is_relative_to(self._allowed) and each != self._allowed]
        return any(self._ignored(each, is_folder=each.is_dir()) for each in reversed(below))

    def _ignored(self, path: Path, *, is_folder: bool) -> bool:
        """Apply the nearest ignore file that has a matching pattern. Within a file, the last match wins."""
        if any(rule.pattern.match(os.fsencode(path.name.lower())) for rule in self._always):
            return True
        for base, rules in self._rules_in(path.parent):
            relative = os.fsencode(path.relative_to(base))
            for rule in reversed(rules):
                if (is_folder or not rule.folders_only) and rule.pattern.match(relative):
                    return rule.ignores
        return False

    def _rules_in(self, folder: Path) -> list[tuple[Path, list[_Rule]]]:
        """Return the ignore rules that apply in a folder, nearest first, up to the root of the repository."""
        if folder not in self._rules:
            rules = [(folder, r) for name in (".gitignore", ".git/info/exclude") if (r := _rules_at(folder / name))]
            inside = folder != self._allowed and folder.is_relative_to(self._allowed)
            inherits = inside or (not _is_repository(folder) and any(map(_is_repository, folder.parents)))
            self._rules[folder] = rules + (self._rules_in(folder.parent) if inherits else [])
        return self._rules[folder]


def _is_repository(folder: Path) -> bool:
    return os.path.exists(folder / ".git")  # noqa: PTH110 - Path.exists raises where a folder may not be entered.


def _read(path: Path) -> bytes:
    """Read a regular file, without following a link that appeared since the check or blocking on a pipe."""
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise OSError
        with open(descriptor, "rb", closefd=False) as file:
            return file.read(MAX_FILE_BYTES + 1)
    finally:
        os.close(descriptor)


def _rules_at(path: Path) -> list[_Rule]:
    try:
        return _compile(read_ignore_patterns(io.BytesIO(_read(path).removeprefix(codecs.BOM_UTF8))))
    except OSError:
        return []


def _compile(lines: Iterable[bytes]) -> list[_Rule]:
    """Compile ignore patterns for `regex`, because `re` can take minutes on one like `*a*a*a*a*a*a*a*a*b`."""
    rules = []
    for line in IgnoreFilter(lines).patterns:
        glob = line.pattern.removeprefix(b"!").rstrip(b"/")
        rules.append(_Rule(regex.compile(translate(glob)), line.is_exclude, line.is_directory_only))
    return rules
