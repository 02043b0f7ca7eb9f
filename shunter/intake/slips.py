"""Warnings about slips that would be paid for on every row. They are given before the first call."""

import collections
import difflib
import itertools
import re
from collections.abc import Collection, Iterator

from shunter.files.results.reread import ABOUT, answer_column
from shunter.files.rows import Row, Rows, parameter_name
from shunter.files.source import format_suffix
from shunter.files.template import Template
from shunter.tasks.errors import quoted, suggestion
from shunter.tasks.options import parameters
from shunter.tasks.text import counted, fold

_FILE_NAME = re.compile(
    r"(\S+|[\w .~/\\:-]*[/\\][\w .-]+)\.(txt|md|prompt|j2|jinja2?|tmpl|json|ya?ml|csv|xlsx)", re.IGNORECASE
)
_DOCUMENT = re.compile(r"[^\n]{1,300}\.(pdf|png|jpe?g|gif|webp|tiff?|heic|docx|txt)(\?\S*)?", re.IGNORECASE)
_TOTAL = re.compile(
    r"((grand|sub) ?)?(totals?|sum)|summe|gesamt(summe|ergebnis)?|total (général|general|geral)|totale|totaal|toplam"
    r"|итого|всего|合計|合计|总计|総計"
)
_ROWS_SAMPLED = 200


def names_a_file(text: str) -> bool:
    """Whether an option's text is just the name of a file. The disk is not asked, since a request may not probe it."""
    return len(text) < 500 and bool(_FILE_NAME.fullmatch(text.strip()))


class Slips:
    """Watches a file's rows go by, and then says what looks unintended."""

    def __init__(self, rows: Rows, system: str | None) -> None:
        self._rows, self._system = rows, system or ""
        self._total = 0
        self._filled, self._paths = collections.Counter[str](), collections.Counter[str]()
        self._last = collections.deque[tuple[Row, str]](maxlen=3)
        self._table: str | None = None

    def add(self, row: Row, place: str) -> None:
        self._total += 1
        self._last.append((row, place))
        if self._rows.is_folder and format_suffix(row.id) in (".csv", ".tsv", ".jsonl"):
            self._table = row.id
        for name, text in row.cells.items():
            if text and not text.isspace():
                self._filled[name] += 1
                if self._filled[name] <= _ROWS_SAMPLED and _DOCUMENT.fullmatch(text.strip()):
                    self._paths[name] += 1

    def warnings(self, columns: Collection[str]) -> Iterator[str]:
        if self._rows.template:
            yield from self._in_template(self._rows.template, columns)
        if names_a_file(self._system):
            yield f"The system prompt is just the text {quoted(self._system)}. To send that file, give --system-file."
        for name in Template.for_columns(self._system, columns).placeholders:
            yield f"{{{name}}} in the system prompt stays as text, since only --template is filled in from columns."
        yield from self._in_columns(columns)
        if self._table:
            yield f"{self._table} is sent whole, as one document. To answer each of its rows, run it alone."
        for row, place in self._last if self._total > 2 else ():
            short = (value for value in row.fields.values() if isinstance(value, str) and len(value) < 30)
            if word := next((value for value in short if _TOTAL.fullmatch(fold(value).rstrip(" :"))), None):
                yield f"{self._rows.name}, {place}: the row says {quoted(word)}. If it holds totals, delete it."

    def _in_template(self, template: Template, columns: Collection[str]) -> Iterator[str]:
        for unknown in template.unknown_names():
            hint = f" {suggestion(unknown, columns)}" if difflib.get_close_matches(unknown, columns) else ""
            yield f"{{{unknown}}} in the template names no column, so it stays as text{hint}."
        if names_a_file(template.text):
            yield f"The template is just the text {quoted(template.text)}. To send that file, give --template-file."
        if doubled := [name for name in re.findall(r"\{\{([^{}]+)\}\}", template.text) if fold(name) in self._filled]:
            yield f"{{{{{doubled[0]}}}}} in the template keeps its outer braces; write {{{doubled[0].strip()}}}."
        names = list(columns)
        answers = (
            set(map(fold, names[names.index(first) :])).difference(ABOUT) if (first := answer_column(names)) else ()
        )
        for name in template.placeholders if self._total else ():
            if not (filled := self._filled[name]):
                yield f"{{{name}}} in the template is empty in every row."
            elif first and name in ABOUT and f"input_{name}" in map(fold, names):
                yield f"{{{name}}} is the column that the earlier batch added. Your own is now {{input_{name}}}."
            elif template.placeholders[name].column in answers and filled < self._total:
                empty = counted(self._total - filled, "row")
                yield f"{{{name}}} is empty in {empty}, where the earlier batch gave no answer."
            elif 2 * self._paths[name] > min(filled, _ROWS_SAMPLED) and not self._rows.attach:
                yield f"{{{name}}} holds files' names, which are sent as text. To send the files, give --attach {name}."

    def _in_columns(self, columns: Collection[str]) -> Iterator[str]:
        name, template, is_result = self._rows.name, self._rows.template, answer_column(list(columns))
        if is_result and "expected" in map(fold, columns):
            yield f"{name}: 'expected' scores this batch's answers too. If it was for the earlier batch, rename it."
        for column in itertools.islice(columns, 200):
            key = parameter_name(fold(column))
            if key in parameters.REQUEST or (template and fold(column) in template.used):
                continue
            if key.endswith("cost_usd") and (is_result or key != "cost_usd") and not key.startswith("max"):
                continue
            if key in ("schema", "labels"):
                yield f"{name}: {quoted(column)} only comes back with the result; --{key} is what sets it."
            elif near := difflib.get_close_matches(key, parameters.RISKY_TO_MISSPELL, n=1, cutoff=0.8):
                yield f"{name}: {quoted(column)} only comes back with the result; did you mean {near[0]!r}?"
