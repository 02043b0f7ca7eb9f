"""A folder or a glob as the input of a batch, with a row for each file."""

import glob
import os
import re
from pathlib import Path

from shunter.tasks.errors import InputError

COLUMN = "file"
_NEVER_TABLES = (".pdf", ".png", ".jpg", ".jpeg", ".gif", ".webp")
_CLUTTER = re.compile(r"\..*|~\$.*|thumbs\.db|desktop\.ini|__MACOSX|Icon\r", re.IGNORECASE | re.DOTALL)


def list_files(given: str | os.PathLike[str]) -> list[str] | None:
    """Return the files in and below a folder, those that match a glob, or one image or PDF. Else return None."""
    name = os.path.expanduser(given)  # noqa: PTH111
    if Path(name).is_dir():
        found, seen = [], set[Path]()
        for folder, below, names in os.walk(name, onerror=_refuse, followlinks=True):
            seen.add(Path(folder).resolve())
            below[:] = (each for each in below if is_document(each) and Path(folder, each).resolve() not in seen)
            found += [str(Path(folder, each)) for each in filter(is_document, names)]
    elif glob.has_magic(name) and not Path(name).exists():
        matching = glob.glob(name, recursive=True)  # noqa: PTH207
        found = [each for each in matching if is_document(Path(each).name) and not Path(each).is_dir()]
    else:
        return [name] if Path(name).suffix.lower() in _NEVER_TABLES else None
    if not found:
        raise InputError(f"There is no file in {name}." if Path(name).is_dir() else f"No file matches {name}.")
    return sorted(found)


def is_document(name: str) -> bool:
    """Whether a name is the user's own, and not a hidden file or one that the system or Office leaves behind."""
    return not _CLUTTER.fullmatch(name)


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot read {error.filename}: {error.strerror}.")
