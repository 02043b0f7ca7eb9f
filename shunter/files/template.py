"""A prompt template with `{column}` placeholders. Braces that name no column, or are inside a cell, stay as text."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from shunter.tasks.errors import InputError, quoted
from shunter.tasks.limits import MAX_ROW_CHARS, TOO_LONG
from shunter.tasks.text import Json, as_text, fold

_BRACES = re.compile(r"\{([^{}]+)\}")
_STEP = re.compile(r"""\.([^.\[\]]+)|\[(-?[0-9]{1,9})\]|\[["']?([^\[\]"']+)["']?\]""")
_LOOKS_LIKE_A_NAME = re.compile(r"""[^\W\d][\w -]*(\.\w[\w -]*|\[[\w "'-]+\])*([:!][^\s"']+)?""")


class Placeholder(NamedTuple):
    column: str
    steps: tuple[str | int, ...] = ()
    """The keys and list indexes that lead into the cell, as in `{user.city}` or `{tags[0]}`."""


def mentioned(template: str) -> set[str]:
    """Return every name in braces that could be a column."""
    return {reading.column for name in _BRACES.findall(template) for reading in _readings(fold(name))}


@dataclass(frozen=True, slots=True)
class Template:
    text: str
    placeholders: Mapping[str, Placeholder]
    """By what stands between the braces, in normalised form."""
    used: frozenset[str]
    """The columns that it reads."""

    @classmethod
    def for_columns(cls, text: str, columns: Collection[str]) -> "Template":
        known, placeholders = set(map(fold, columns)), {}
        for name in map(fold, _BRACES.findall(text)):
            if found := next((reading for reading in _readings(name) if reading.column in known), None):
                placeholders[name] = found
        return cls(text, placeholders, frozenset(each.column for each in placeholders.values()))

    def unknown_names(self) -> list[str]:
        """Return the placeholders that look like a column's name but are not one, and so may be typing errors."""
        names = set(map(fold, _BRACES.findall(self.text))) - self.placeholders.keys()
        return sorted(filter(_LOOKS_LIKE_A_NAME.fullmatch, names))

    def cells(self, fields: Mapping[str, Json]) -> dict[str, str]:
        """Return the text for each placeholder, from a row's fields under their normalised names."""
        if missing := sorted(self.used - fields.keys()):
            raise InputError(f"it has no {quoted(missing[0])}, which the template needs")
        return {name: as_text(_follow(fields, self.placeholders[name], name)) for name in sorted(self.placeholders)}

    def fill(self, cells: Mapping[str, str]) -> str:
        prompt = _BRACES.sub(lambda found: cells.get(fold(found[1]), found[0]), self.text)
        if len(prompt) > MAX_ROW_CHARS:
            raise InputError(TOO_LONG)
        return prompt


def _readings(name: str) -> list[Placeholder]:
    """Return the ways to read a placeholder, with the longest column first. A column's own name may have a dot."""
    readings, steps, end = [Placeholder(name)], list[str | int](), len(name)
    for step in reversed(list(_STEP.finditer(name))):
        if step.end() != end:
            break
        steps.insert(0, int(step[2]) if step[2] else step[1] or step[3])
        readings.append(Placeholder(name[: (end := step.start())], tuple(steps)))
    return readings


def _follow(fields: Mapping[str, Json], placeholder: Placeholder, name: str) -> Json:
    """Return the value that a placeholder names. A key or an index that the cell lacks gives None."""
    value = fields[placeholder.column]
    for step in placeholder.steps:
        if isinstance(value, str) and value.strip()[:1] in ("", "[", "{"):
            try:
                value = json.loads(value.strip() or "null")  # A spreadsheet's cell holds a list or an object as JSON.
            except (ValueError, RecursionError):
                raise InputError(f"{{{name}}} needs valid JSON, not {quoted(value)}") from None
        if isinstance(value, dict):
            value = next((item for key, item in value.items() if fold(key) == str(step)), None)
        elif isinstance(value, list) and isinstance(step, int):
            value = value[step] if -len(value) <= step < len(value) else None
        elif value is not None:
            needed = "a list" if isinstance(step, int) else "an object"
            raise InputError(f"{{{name}}} needs {needed}, not {quoted(value)}")
    return value
