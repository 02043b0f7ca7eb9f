"""Results as a table: the user's own columns, and the answers beside them."""

import csv
import itertools
import re
from collections.abc import Iterable, Sequence
from typing import IO

from shunter.files.layout import Layout, json_type
from shunter.files.result_lines import failure_of
from shunter.tasks.checks import answers, patterns
from shunter.tasks.result import RowResult
from shunter.tasks.text import Json, as_text, fold, well_formed

_RESULT_COLUMNS = (("response", "string"), ("model", "string"), ("cost_usd", "number"), ("error", "string"))
_FORMULA = re.compile(r"[\t\r]|[\s\x00-\x1f\ufeff\u200b]*[=+\-@＝＋－＠]")
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")


def columns(layout: Layout) -> list[tuple[str, str]]:
    """Return the column names and JSON types. Scripts rely on `_RESULT_COLUMNS`, so a clashing name gets a prefix."""
    taken = {name for name, _ in _RESULT_COLUMNS}

    def unique(name: str, prefix: str) -> str:
        while fold(name) in taken:
            name = f"{prefix}_{name}"
        taken.add(fold(name))
        return name

    inputs = [(unique(name, "input"), type_name) for name, type_name in layout.inputs.items()]
    return [
        *inputs,
        *_RESULT_COLUMNS,
        *((unique(name, "response"), type_name) for name, type_name in layout.reply_fields.items()),
        *([(unique(patterns.group_name(layout.regex) or "", "response"), "string")] if layout.regex else ()),
    ]


def cells(layout: Layout, row: RowResult) -> list[Json]:
    result = row.result
    failure = failure_of(result)
    error = failure and f"{failure.code}: {failure.message}"
    if not failure and result.reply and result.reply.finish == "length" and not layout.reply_fields:
        used = f" Thinking used {thought:,} tokens of it." if (thought := result.reply.usage.reasoning) else ""
        error = f"cut_off: The reply stops at its token limit.{used}"
    elif not failure and result.reply and result.reply.warning:
        error = f"warning: {result.reply.warning}"
    elif result.provisional:
        error = "provisional: The batch has not closed, and may yet replace this answer."
    parsed = answers.json_value(result.text) if layout.reply_fields and result.text else None
    reply_fields = parsed if isinstance(parsed, dict) else {}
    return [
        *(row.fields.get(name) for name in layout.inputs),
        result.reply and result.reply.as_text,
        result.model,
        result.cost_usd,
        error,
        *(_typed(reply_fields.get(name), type_name) for name, type_name in layout.reply_fields.items()),
        *([result.text and patterns.first_group(layout.regex, result.text)] if layout.regex else ()),
    ]


def write_csv(stream: IO[str], names: Sequence[str], rows: Iterable[Sequence[Json]]) -> bool:
    """Write a table as CSV, and return whether all of it was ASCII."""
    # Quoting every cell keeps it whole in spreadsheets that split at semicolons or tabs as well.
    minimal, full = csv.writer(stream), csv.writer(stream, quoting=csv.QUOTE_ALL)
    all_ascii = True
    for row in itertools.chain([names], rows):
        texts = [_safe_cell(value) for value in row]
        all_ascii = all_ascii and all(map(str.isascii, texts))
        writer = full if any(";" in text or "\t" in text for text in texts) else minimal
        writer.writerow(texts)
    return all_ascii


def _safe_cell(value: Json) -> str:
    """Return a value as text that no spreadsheet takes for a formula."""
    if isinstance(value, float) and 0 < value < 1e-4 and value == round(value, 9):
        return f"{value:.9f}".rstrip("0")
    text = well_formed(as_text(value))
    return f"'{text}" if _FORMULA.match(text) and not _PLAIN_NUMBER.fullmatch(text) else text


def _typed(value: Json, type_name: str) -> Json:
    """Return the value if its column's type can hold it, and otherwise None. The `response` column has it anyway."""
    if type_name == "integer" and isinstance(value, float) and value.is_integer():
        value = int(value)
    fits = (
        type_name == "string" or json_type(value) == type_name or (type_name, json_type(value)) == ("number", "integer")
    )
    return value if fits else None
