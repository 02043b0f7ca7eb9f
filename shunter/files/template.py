"""A prompt template with `{column}` placeholders. Braces that name no column, or are inside a cell, stay as text."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from shunter.tasks.errors import InputError, quoted
from shunter.tasks.limits import MAX_ROW_CHARS, TOO_LONG
from shunter.tasks.text import Json, as_text, fold

_BRACES = re.compile(r"\{([^{}]+)\}")
_LOOKS_LIKE_A_NAME = re.compile(r"[^\W\d][\w -]*")


def mentioned(template: str) -> set[str]:
    """Return every name in braces, whether or not it is a column."""
    return {fold(name) for name in _BRACES.findall(template)}


@dataclass(frozen=True, slots=True)
class Template:
    text: str
    used: frozenset[str]

    @classmethod
    def for_columns(cls, text: str, columns: Collection[str], file: str) -> "Template":
        used = mentioned(text) & {fold(column) for column in columns}
        if not used:
            listed = ", ".join(f"{{{column}}}" for column in list(columns)[:40])
            raise InputError(f"The template names no column of {file}. Its columns are: {listed}.")
        return cls(text, frozenset(used))

    def unknown_names(self) -> list[str]:
        """Return the placeholders that look like a column's name but are not one, and so may be typing errors."""
        return sorted(name for name in mentioned(self.text) - self.used if _LOOKS_LIKE_A_NAME.fullmatch(name))

    def fill(self, fields: Mapping[str, Json]) -> str:
        if missing := sorted(self.used - fields.keys()):
            raise InputError(f"it has no {quoted(missing[0])}, which the template needs")
        cells = {name: as_text(fields[name]) for name in self.used}
        if not any(cell.strip() for cell in cells.values()):
            raise InputError(f"the template has nothing to fill in: {quoted(min(self.used))} is empty")
        prompt = _BRACES.sub(lambda found: cells.get(fold(found[1]), found[0]), self.text)
        if len(prompt) > MAX_ROW_CHARS:
            raise InputError(TOO_LONG)
        return prompt
