"""Checking JSON schemas, looking into them, and validating replies against them."""

import copy
import functools
import graphlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from shunter.tasks.checks import patterns
from shunter.tasks.errors import InputError, quoted, suggestion
from shunter.tasks.text import Json

_MAP_KEYWORDS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies")
_LIST_KEYWORDS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SCHEMA_KEYWORDS = (
    *("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames"),
    *("additionalItems", "unevaluatedItems", "unevaluatedProperties"),
)
_DEEPEST_FINITE = 4
_LONGEST_PATTERN = 100_000
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


@dataclass(frozen=True, slots=True)
class SchemaNode:
    """What a schema says about one place in a value, with its references and alternatives followed."""

    parts: tuple[Mapping[str, Json], ...]
    targets: Mapping[str, Json]

    @classmethod
    def of(cls, schema: Json) -> "SchemaNode":
        return cls((), {}) if schema is None else _root_node(json.dumps(schema))

    @property
    def properties(self) -> list[str]:
        return [name for part in self.parts for name in part.get("properties", ())]

    @property
    def items(self) -> "SchemaNode":
        return self._below(part.get("items") for part in self.parts)

    @property
    def is_set(self) -> bool:
        return any(part.get("uniqueItems") for part in self.parts)

    @property
    def is_closed(self) -> bool:
        """Whether the value is one of a fixed set."""
        return any("enum" in part or "const" in part for part in self.parts)

    @property
    def is_text(self) -> bool:
        """Whether the value is a string, and may not be a number."""
        listed = [part["type"] for part in self.parts if "type" in part]
        types = {name for each in listed for name in (each if isinstance(each, list) else [each])}
        return types - {"null"} == {"string"}

    @property
    def element(self) -> "SchemaNode":
        """The node of a list's items, or this node if it is no list. A dotted path passes through lists."""
        node, passed = self, []
        while (items := node.items).parts and items not in passed:
            passed.append(node := items)
        return node

    def is_finite(self, depth: int = 0) -> bool:
        """Whether the value is made only of enums and booleans, perhaps inside objects and lists."""
        if self.is_closed or any(part.get("type") == "boolean" for part in self.parts):
            return True
        inner = [self.items] if self.items.parts else [self.child(name) for name in self.properties]
        return bool(inner) and depth < _DEEPEST_FINITE and all(node.is_finite(depth + 1) for node in inner)

    def child(self, name: str) -> "SchemaNode":
        return self._below(
            part.get("properties", {}).get(name, part.get("additionalProperties")) for part in self.parts
        )

    def at(self, path: str) -> "SchemaNode":
        name, rest = self._step(path)
        node = self.element.child(name)
        return node.at(rest) if rest else node

    def check_path(self, path: str) -> None:
        """Raise `InputError` unless the dotted path names a field. An object with no properties may have any."""
        (name, rest), known = self._step(path), self.element.properties
        is_open = not self.parts or any(map(describes_object, self.element.parts))
        if name not in known and (known or not is_open):
            raise InputError(f"the schema has no field {quoted(name)} {suggestion(name, known) if known else 'there'}")
        if rest:
            self.element.child(name).check_path(rest)

    def _step(self, path: str) -> tuple[str, str]:
        name, _, rest = (path, "", "") if path in self.element.properties else path.partition(".")
        return name, rest

    def _below(self, schemas: Iterable[Json]) -> "SchemaNode":
        parts, waiting = {}, list(schemas)
        while waiting:
            if isinstance(part := waiting.pop(0), dict) and id(part) not in parts:
                parts[id(part)] = part
                waiting += [self.targets.get(part[key]) for key in _REFERENCES if key in part]
                waiting += [inner for key in ("allOf", "anyOf", "oneOf") for inner in part.get(key, ())]
        return SchemaNode(tuple(parts.values()), self.targets)


@functools.lru_cache(maxsize=64)
def _root_node(schema_text: str) -> SchemaNode:
    schema = json.loads(schema_text)
    return SchemaNode((), _reachable(schema)[1])._below([schema])


def subschemas(schema: Json) -> Iterator[dict[str, Json]]:
    """Yield the schema and every schema inside it. A caller may edit one before its children are visited."""
    if not isinstance(schema, dict):
        return
    yield schema
    children = [schema.get(key) for key in _SCHEMA_KEYWORDS]
    children += [child for key in _MAP_KEYWORDS if isinstance(schema.get(key), dict) for child in schema[key].values()]
    children += [child for key in _LIST_KEYWORDS if isinstance(schema.get(key), list) for child in schema[key]]
    for child in children:
        yield from subschemas(child)


def describes_object(schema: Mapping[str, Json]) -> bool:
    types = schema.get("type")
    return "properties" in schema or "object" in (types if isinstance(types, list) else [types])


def check_schema(schema: Json) -> None:
    _validator(json.dumps(schema))


def violation(schema: Json, value: Json) -> str | None:
    """Describe the first way in which the value does not fit the schema, if any. Raises `SlowPatternError`."""
    text = json.dumps(schema)
    validator = _validator(text)
    if '"patternProperties"' in text:
        validator = validator.evolve(schema=_with_literal_names(validator.schema, value), _resolver=None)
    error = next(validator.iter_errors(value), None)
    return error and f"{error.json_path}: {error.message[:200]}"


def _with_literal_names(schema: Json, value: Json) -> Json:
    """Replace each pattern for property names with the value's names that match it.

    jsonschema matches these patterns with `re`, in several places that cannot be replaced.
    """
    schema, names = copy.deepcopy(schema), set(_names_in(value))
    for part in _reachable(schema)[0]:
        if isinstance(by_pattern := part.get("patternProperties"), dict):
            part["patternProperties"] = {}
            for number, (pattern, inner) in enumerate(by_pattern.items()):
                matching = "|".join(re.escape(name) for name in names if patterns.search(pattern, name))
                part["patternProperties"][rf"(?#{number})\A(?:{matching or '(?!)'})\Z"] = inner
    return schema


def _names_in(value: Json) -> Iterator[str]:
    if isinstance(value, dict):
        yield from value
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            yield from _names_in(inner)


@functools.lru_cache(maxsize=64)
def _validator(schema_text: str) -> Json:
    # Imported late: it takes a tenth of a second, and most batches have no schema.
    import jsonschema
    import referencing

    schema = json.loads(schema_text)
    validator_class = jsonschema.Draft202012Validator
    try:
        if isinstance(schema.get("$schema"), str):
            validator_class = jsonschema.validators.validator_for(schema, default=validator_class)  # type: ignore[assignment]
        validator_class.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise InputError(f"the JSON schema is invalid at {error.json_path}: {error.message[:200]}") from None
    parts, targets = _reachable(schema)
    for part in parts:
        part.pop("$schema", None)  # With it, jsonschema would go back to its own validator for that part.
        _check_patterns(part)
    try:
        graphlib.TopologicalSorter(
            {name: list(_direct_references(target)) for name, target in targets.items()}
        ).prepare()
    except graphlib.CycleError as error:
        raise InputError(f"the JSON schema's reference {quoted(error.args[1][0])} leads only back to itself") from None

    def pattern(_validator: object, wanted: str, value: Json, _schema: Json) -> Iterator[Exception]:
        if isinstance(value, str) and not patterns.search(wanted, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {wanted!r}")

    return jsonschema.validators.extend(validator_class, {"pattern": pattern})(schema, registry=referencing.Registry())  # type: ignore[no-untyped-call]


def _check_patterns(part: Mapping[str, Json]) -> None:
    by_name = part.get("patternProperties")
    for pattern in (part.get("pattern"), *(by_name if isinstance(by_name, dict) else ())):
        if isinstance(pattern, str) and patterns.expanded_length(pattern) > _LONGEST_PATTERN:
            raise InputError(
                f"the JSON schema's pattern {quoted(pattern)} has over {_LONGEST_PATTERN:,} characters "
                "with its repeats written out; use minLength for a length"
            )


def _reachable(schema: Json) -> tuple[list[dict[str, Json]], dict[str, Json]]:
    """Return each part of the schema that validation can reach, once, and what each reference leads to."""
    import referencing.exceptions
    import referencing.jsonschema

    # An empty registry, because the default one would fetch any URL that a schema names.
    registry: referencing.Registry[Json] = referencing.Registry()
    resolver = registry.resolver_with_root(referencing.jsonschema.DRAFT202012.create_resource(schema))
    parts, targets, waiting = dict[int, Json](), dict[str, Json](), [schema]
    while waiting:
        for part in subschemas(waiting.pop()):
            parts[id(part)] = part
            for reference in {part[key] for key in _REFERENCES if isinstance(part.get(key), str)} - targets.keys():
                try:
                    targets[reference] = resolver.lookup(reference).contents
                except referencing.exceptions.Unresolvable:
                    raise InputError(f"the JSON schema refers to {quoted(reference)}, which is not in it") from None
                waiting.append(targets[reference])
    return list(parts.values()), targets


def _direct_references(schema: Json) -> Iterator[str]:
    """Yield the references that a schema applies to the value itself, rather than to a part of it."""
    if not isinstance(schema, dict):
        return
    yield from (schema[key] for key in _REFERENCES if isinstance(schema.get(key), str))
    children = [schema.get(key) for key in ("not", "if", "then", "else")]
    for key in ("allOf", "anyOf", "oneOf"):
        if isinstance(schema.get(key), list):
            children += schema[key]
    if isinstance(schema.get("dependentSchemas"), dict):
        children += schema["dependentSchemas"].values()
    for child in children:
        yield from _direct_references(child)
