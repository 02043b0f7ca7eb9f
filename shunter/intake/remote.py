"""The fields that a producer may send over HTTP or Celery. None of them can name a path, an address or a function."""

import json
import typing
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from shunter.intake.options import LOCAL_OPTIONS, TaskOptions, refuse_unknown
from shunter.tasks.errors import InputError
from shunter.tasks.limits import check_nesting
from shunter.tasks.text import Json

# These replace the option types that name a file or that JSON cannot hold.
_REMOTE_TYPES = {"schema": dict[str, Any] | None, "workspace": str | None, "deadline": str | float | None}
# A slow pattern would take worker time from every API key, and results over HTTP have no columns.
_LOCAL_ONLY = ("regex", "column", *LOCAL_OPTIONS)


def request_model(name: str, options: type, doc: str, **extra_fields: Any) -> type[BaseModel]:
    """Make the pydantic model of a request from the options that the Python client takes."""
    hints = {
        key: _REMOTE_TYPES.get(key, hint)
        for key, hint in typing.get_type_hints(options).items()
        if key not in _LOCAL_ONLY
    }
    fields: dict[str, Any] = {f"{key}_": (hint, Field(None, alias=key)) for key, hint in hints.items()}
    return create_model(
        name, __config__=ConfigDict(extra="forbid", protected_namespaces=()), __doc__=doc, **extra_fields, **fields
    )


TaskRequest = request_model(
    "TaskRequest", TaskOptions, "A `prompt` or `messages`.", prompt=(str | None, Field(None, examples=["Name a bird."]))
)


def set_fields(body: BaseModel, **defaults: Json) -> dict[str, Json]:
    """Return the fields that a request set, over the defaults, as plain JSON."""
    aliases = {name: field.alias for name, field in type(body).model_fields.items()}
    fields = {aliases.get(name) or name: value for name, value in body}
    fields = {name: value for name, value in (*defaults.items(), *fields.items()) if value is not None}
    check_nesting(fields)
    try:
        json.dumps(fields, allow_nan=False)
    except ValueError:
        raise InputError("The body has NaN or an infinity, which JSON lacks.") from None
    except TypeError as error:
        raise InputError(f"The fields must be plain JSON. {error}.") from None
    return fields


def read_task_fields(fields: Mapping[str, Json]) -> dict[str, Json]:
    """Check a task's fields as `POST /api/tasks` does."""
    refuse_unknown(fields, [field.alias or name for name, field in TaskRequest.model_fields.items()])
    try:
        return set_fields(TaskRequest.model_validate(fields))
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]!r}: {first['msg']}.") from None
