"""Turning a file's records into requests: which fields are parameters, and which are the user's own data."""

import difflib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from shunter.files import csv_rows, json_rows, parquet
from shunter.files.source import Record, Source
from shunter.files.template import Template, mentioned
from shunter.tasks.errors import InputError, quoted, suggestion
from shunter.tasks.options import parameters
from shunter.tasks.options.builder import RequestBuilder
from shunter.tasks.request import Request
from shunter.tasks.text import Json, as_text, fold

IDS = ("custom_id", "id")
_IDS = {name.replace("_", gap): name for name in IDS for gap in "_- "}
PROMPTS = ("prompt", "messages")

# In a spreadsheet with a template, these are more likely data (a car's model, the weather) than parameters.
_AMBIGUOUS_COLUMNS = {"model", "system", "conversation", "temperature", "seed", "stop", "capabilities", "verbosity"}
_RISKY_TO_MISSPELL = (*parameters.CONSTRAINTS, "max_tokens", "temperature", "response_format")
_UNSUPPORTED = ("functions", "function_call", "audio")
_BODY_KEYS = ("messages", *parameters.REQUEST, *parameters.BOOKKEEPING)
_SUPPORTED_DEFAULTS = (("n", 1), ("stream", False), ("modalities", ["text"]))
# These ask OpenAI for speed or a price. They change no reply, so they are ignored.
_HINTS = ("service_tier", "prediction", "prompt_cache_retention", "prompt_cache_options")


class Row(NamedTuple):
    id: str
    request: Request
    expected: Json
    fields: dict[str, Json]
    """The input fields that are copied to the result."""
    subject: str | None = None
    """The text of the cells that were filled into the template."""


class Rows:
    """The rows of one file."""

    def __init__(self, source: Source, template: str | None) -> None:
        self.source = source
        self.template: Template | None = None
        wanted = PROMPTS if template is None else mentioned(template)
        self._header = csv_rows.find_header(source, wanted) if source.kind == "table" else None
        if template is not None:
            self.template = Template.for_columns(template, self._columns(), source.name)
        elif self._header and not any(fold(column) in PROMPTS for column in self._header.columns):
            raise InputError(
                f"{source.name} has no 'prompt' column. Its columns are {quoted(list(self._header.columns), 300)}: "
                f"add one, or give a --template such as {quoted(f'Summarise: {{{self._header.columns[-1]}}}')}."
            )

    def records(self) -> Iterator[Record]:
        if self._header:
            return csv_rows.records(self.source, self._header)
        return parquet.records(self.source) if self.source.kind == "parquet" else json_rows.records(self.source)

    def warnings(self, columns: Iterable[str]) -> Iterator[str]:
        """Yield a warning for each thing that was read in a way that the user may not have meant."""
        name = self.source.name
        if self._header and self._header.titled:
            yield f"{name}: line {self._header.last_line} is taken as the header, and the lines above it as a title."
        if self.source.kind == "json" and (lines := json_rows.title_lines(self.source)):
            yield f"{name}: the text above line {lines + 1} is taken as a title."
        if self.template:
            for unknown in self.template.unknown_names():
                yield f"{{{unknown}}} in the template names no column, so it stays as text."
        for column in itertools.islice(columns, 200):
            key = _parameter_name(fold(column))
            if key in parameters.REQUEST or (self.template and fold(column) in self.template.used):
                continue
            if key in ("schema", "labels"):
                yield f"{name}: {quoted(column)} only comes back with the result; --{key} is what sets it."
            elif near := difflib.get_close_matches(key, _RISKY_TO_MISSPELL, n=1, cutoff=0.8):
                yield f"{name}: {quoted(column)} only comes back with the result; did you mean {near[0]!r}?"

    def read(self, record: Record, builder: RequestBuilder) -> Row:
        if record.problem:
            raise InputError(record.problem)
        fields = folded(record.fields)
        ids = {_IDS[key]: value for key, value in fields.items() if key in _IDS and not is_empty(value)}
        name = next((name for name in IDS if name in ids), None)
        row_id = parameters.read(name, ids[name]) if name else record.default_id
        expected = None if is_empty(fields.get("expected")) else fields["expected"]
        if not self.template and isinstance(fields.get("body"), dict) and fields.keys().isdisjoint(PROMPTS):
            user_fields = {
                key: value for key, value in record.fields.items() if fold(key) not in ("body", "method", "url")
            }
            return Row(row_id, builder.request(_openai_line(fields)), expected, user_fields)
        request = builder.request(self._request_fields(fields))
        subject = "\n".join(as_text(fields[name]) for name in sorted(self.template.used)) if self.template else None
        return Row(row_id, request, expected, record.fields, subject)

    def _request_fields(self, fields: Mapping[str, Json]) -> dict[str, Json]:
        data_columns: set[str] = set()
        if self.template:
            data_columns = set(self.template.used) | (set() if self.source.kind == "json" else _AMBIGUOUS_COLUMNS)
            data_columns |= {"tools", "strategy", "workspace", "documents"}  # Only the options may set these.
            request: dict[str, Json] = {"prompt": self.template.fill(fields)}
        elif fields.keys().isdisjoint(PROMPTS):
            raise InputError(f"it has no 'prompt' or 'messages', only {quoted(list(fields))} (see --template)")
        else:
            request = {name: fields[name] for name in PROMPTS if not is_empty(fields.get(name))}
        for key, value in fields.items():
            name = _parameter_name(key)
            if name in parameters.REQUEST and key not in data_columns and not is_empty(value):
                request[name] = value
        return request

    def _columns(self) -> list[str]:
        if self._header:
            return list(self._header.columns)
        columns: dict[str, None] = {}
        first_problem = None
        for record in self.records():
            columns.update(dict.fromkeys(record.fields))
            if record.problem and not first_problem:
                first_problem = f"{self.source.name}, {record.place}: {record.problem}"
        if not columns:
            raise InputError(first_problem or f"{self.source.name} has no rows.")
        return list(columns)


def folded(fields: Mapping[str, Json]) -> dict[str, Json]:
    """Return the fields under their normalised names. Two spellings of one parameter are an error."""
    result: dict[str, Json] = {}
    for key, value in fields.items():
        name = fold(key)
        if name in result and (name in parameters.READERS or name in ("messages", "expected")):
            raise InputError(f"the key {quoted(name)} appears twice, in different spellings")
        result.setdefault(name, value)
    return result


def is_empty(value: Json) -> bool:
    return value is None or value == "" or (isinstance(value, str) and not value.strip(" \xa0"))


def _parameter_name(key: str) -> str:
    """Turn a heading such as "max tokens" into the name max_tokens."""
    return key.replace(" ", "_").replace("-", "_")


def _openai_line(fields: Mapping[str, Json]) -> dict[str, Json]:
    if not str(fields.get("url") or "/chat/completions").lower().rstrip("/").endswith("/chat/completions"):
        raise InputError(f"only /v1/chat/completions is supported, not {quoted(fields['url'])}")
    return openai_body(fields["body"])


def openai_body(given: Mapping[str, Json]) -> dict[str, Json]:
    """Check the body of a chat completion request, and return the fields that Shunter uses."""
    body = {}
    for name, value in folded(given).items():
        if value is None or name in _HINTS or (name, value) in _SUPPORTED_DEFAULTS:
            continue
        if name in _UNSUPPORTED or name in dict(_SUPPORTED_DEFAULTS):
            raise InputError(f"{name!r} is not supported" + (f" as {quoted(value)}" if name == "n" else ""))
        if name not in _BODY_KEYS:
            raise InputError(f"the body has the unknown key {quoted(name)} {suggestion(name, _BODY_KEYS)}")
        body[name] = value
    if "messages" not in body:
        raise InputError("the body has no 'messages'")
    match body["messages"]:
        case [{"role": "system" | "developer"} as only]:
            body["messages"] = [only | {"role": "user"}]  # Other providers need a user message.
    return body
