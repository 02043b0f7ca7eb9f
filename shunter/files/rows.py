"""What the fields of a row mean: which make the request, and which are the user's own."""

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

# In a spreadsheet that is given a template, these are far more likely a car's model or the weather.
_EVERYDAY_WORDS = {
    "model",
    "system",
    "conversation",
    "temperature",
    "seed",
    "stop",
    "capabilities",
    "verbosity",
}
_RISKY_TO_MISSPELL = (*parameters.CONSTRAINTS, "max_tokens", "temperature", "response_format")
_UNSUPPORTED = ("functions", "function_call", "audio")
_IN_A_BODY = ("messages", *parameters.REQUEST, *parameters.BOOKKEEPING)
_HARMLESS = (("n", 1), ("stream", False), ("modalities", ["text"]))
# They ask OpenAI for speed or a price, and change no reply.
_HINTS = ("service_tier", "prediction", "prompt_cache_retention", "prompt_cache_options")


class Row(NamedTuple):
    id: str
    request: Request
    expected: Json
    fields: dict[str, Json]
    """What comes back beside the answer."""
    subject: str | None = None
    """The cells that a template took."""


class Rows:
    """The rows of one file."""

    def __init__(self, source: Source, template: str | None) -> None:
        self.source = source
        self.template: Template | None = None
        wanted = PROMPTS if template is None else mentioned(template)
        self._header = csv_rows.find_header(source, wanted) if source.kind == "table" else None
        if template is not None:
            self.template = Template.over(template, self._columns(), source.name)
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
        """What was read in a way that the user may not have meant."""
        name = self.source.name
        if self._header and self._header.titled:
            yield f"{name}: line {self._header.last_line} is taken as the header, and the lines above it as a title."
        if self.source.kind == "json" and (lines := json_rows.title_lines(self.source)):
            yield f"{name}: the text above line {lines + 1} is taken as a title."
        for stray in self.template.strays() if self.template else ():
            yield f"{{{stray}}} in the template names no column, so it stays as text."
        for column in itertools.islice(columns, 200):
            key = _joined(fold(column))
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
            own = {key: value for key, value in record.fields.items() if fold(key) not in ("body", "method", "url")}
            return Row(row_id, builder.request(_openai_line(fields)), expected, own)
        request = builder.request(self._short_row(fields))
        subject = "\n".join(as_text(fields[name]) for name in sorted(self.template.used)) if self.template else None
        return Row(row_id, request, expected, record.fields, subject)

    def _short_row(self, fields: Mapping[str, Json]) -> dict[str, Json]:
        own: set[str] = set()
        if self.template:
            own = set(self.template.used) | (set() if self.source.kind == "json" else _EVERYDAY_WORDS)
            own |= {"tools", "strategy", "workspace", "documents"}  # A template's job gets these from its options.
            request: dict[str, Json] = {"prompt": self.template.fill(fields)}
        elif fields.keys().isdisjoint(PROMPTS):
            raise InputError(f"it has no 'prompt' or 'messages', only {quoted(list(fields))} (see --template)")
        else:
            request = {name: fields[name] for name in PROMPTS if not is_empty(fields.get(name))}
        for key, value in fields.items():
            name = _joined(key)
            if name in parameters.REQUEST and key not in own and not is_empty(value):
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
    result: dict[str, Json] = {}
    for key, value in fields.items():
        name = fold(key)
        if name in result and (name in parameters.READERS or name in ("messages", "expected")):
            raise InputError(f"the key {quoted(name)} stands twice, in different spellings")
        result.setdefault(name, value)
    return result


def is_empty(value: Json) -> bool:
    return value is None or value == "" or (isinstance(value, str) and not value.strip(" \xa0"))


def _joined(key: str) -> str:
    """A heading such as "Max tokens" names the parameter max_tokens."""
    return key.replace(" ", "_").replace("-", "_")


def _openai_line(fields: Mapping[str, Json]) -> dict[str, Json]:
    if not str(fields.get("url") or "/chat/completions").lower().rstrip("/").endswith("/chat/completions"):
        raise InputError(f"only /v1/chat/completions is supported, not {quoted(fields['url'])}")
    return openai_body(fields["body"])


def openai_body(given: Mapping[str, Json]) -> dict[str, Json]:
    """The fields of a request for a chat completion."""
    body = {}
    for name, value in folded(given).items():
        if value is None or name in _HINTS or (name, value) in _HARMLESS:
            continue
        if name in _UNSUPPORTED or name in dict(_HARMLESS):
            raise InputError(f"{name!r} is not supported" + (f" as {quoted(value)}" if name == "n" else ""))
        if name not in _IN_A_BODY:
            raise InputError(f"the body has the unknown key {quoted(name)} {suggestion(name, _IN_A_BODY)}")
        body[name] = value
    if "messages" not in body:
        raise InputError("the body has no 'messages'")
    match body["messages"]:
        case [{"role": "system" | "developer"} as only]:
            body["messages"] = [only | {"role": "user"}]  # Other providers need a turn of the user.
    return body
