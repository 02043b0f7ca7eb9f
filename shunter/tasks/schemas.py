"""JSON schemas for replies."""

import functools
import json
from collections.abc import Iterator

from shunter.tasks.errors import InputError, quoted
from shunter.tasks.text import Json

_MAPS = ("properties", "patternProperties", "$defs", "definitions", "dependentSchemas")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems", "items")
_SINGLES = ("items", "additionalProperties", "not", "if", "then", "else", "contains", "propertyNames")


def subschemas(schema: Json) -> Iterator[dict[str, Json]]:
    """The schema and each one inside it. A caller may edit a schema before its children are visited."""
    if not isinstance(schema, dict):
        return
    yield schema
    children = [schema.get(key) for key in _SINGLES]
    children += [child for key in _MAPS if isinstance(schema.get(key), dict) for child in schema[key].values()]
    children += [child for key in _LISTS if isinstance(schema.get(key), list) for child in schema[key]]
    for child in children:
        yield from subschemas(child)


def describes_object(schema: dict[str, Json]) -> bool:
    kind = schema.get("type")
    return "properties" in schema or "object" in (kind if isinstance(kind, list) else [kind])


def check_schema(schema: Json) -> None:
    _validator(json.dumps(schema))


def violation(schema: Json, value: Json) -> str | None:
    """The first way in which the value does not fit the schema, if any."""
    error = next(_validator(json.dumps(schema)).iter_errors(value), None)
    return error and f"{error.json_path}: {error.message[:200]}"


@functools.lru_cache(maxsize=64)
def _validator(schema_text: str) -> Json:
    # Imported late: it takes a tenth of a second, and most jobs have no schema.
    import jsonschema
    import referencing.exceptions
    import referencing.jsonschema

    schema = json.loads(schema_text)
    kind = jsonschema.Draft202012Validator
    try:
        if isinstance(schema.get("$schema"), str):
            kind = jsonschema.validators.validator_for(schema, default=kind)  # type: ignore[assignment]
        kind.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise InputError(f"the JSON schema is invalid at {error.json_path}: {error.message[:200]}") from None
    # An empty registry, because the default one would fetch any URL that a schema names.
    registry: referencing.Registry[Json] = referencing.Registry()
    resolver = registry.resolver_with_root(referencing.jsonschema.DRAFT202012.create_resource(schema))
    for reference in (part["$ref"] for part in subschemas(schema) if "$ref" in part):
        try:
            resolver.lookup(reference)
        except referencing.exceptions.Unresolvable:
            raise InputError(f"the JSON schema refers to {quoted(reference)}, which is not in it") from None
    return kind(schema, registry=registry)
