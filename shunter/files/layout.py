"""The columns of a batch's result table, collected while its input is read."""

from dataclasses import dataclass

from shunter.files.rows import Row
from shunter.tasks.checks.patterns import group_name
from shunter.tasks.checks.schemas import SchemaNode
from shunter.tasks.text import Json

_JSON_TYPES = {bool: "boolean", int: "integer", float: "number"}


@dataclass(frozen=True, slots=True)
class Layout:
    inputs: dict[str, str]
    """The input's columns, each with the JSON type of its values."""
    reply_fields: dict[str, str]
    """The top-level fields of the rows' schemas, each with its JSON type."""
    regex: str | None = None
    """The pattern whose first group is the answer, if it has a group."""


class LayoutBuilder:
    def __init__(self) -> None:
        self._inputs: dict[str, str | None] = {}
        self._reply_fields: dict[str, str] = {}
        self._schema: Json = None

    def add(self, row: Row) -> None:
        for name, value in row.fields.items():
            self._inputs[name] = _wider(self._inputs.get(name), json_type(value))
        schema = row.request.format and row.request.format.schema
        if schema is self._schema:
            return
        self._schema, root = schema, SchemaNode.of(schema)
        for name in root.properties:
            type_name = next((part.get("type") for part in root.child(name).parts[:1]), None)
            type_name = type_name if type_name in _JSON_TYPES.values() else "string"
            self._reply_fields[name] = _wider(self._reply_fields.get(name), type_name) or "string"

    def build(self, regex: str | None) -> Layout:
        inputs = {name: type_name or "string" for name, type_name in self._inputs.items()}
        return Layout(inputs, self._reply_fields, regex if regex and group_name(regex) else None)


def json_type(value: Json) -> str | None:
    """Return the type of column that can hold a value, or None for null."""
    if value is None:
        return None
    return "string" if type(value) is int and abs(value) >= 2**63 else _JSON_TYPES.get(type(value), "string")


def _wider(one: str | None, other: str | None) -> str | None:
    if one is None or other is None or one == other:
        return one or other
    return "number" if {one, other} == {"integer", "number"} else "string"
