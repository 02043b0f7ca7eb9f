"""Reading rows from a workbook: finding the sheet and its header, and naming each cell by its column."""

import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from openpyxl.utils.cell import get_column_letter

from shunter.files import headers
from shunter.files.excel import RECEIPT_SHEET
from shunter.files.excel.sheets import EMPTY, Cell, Marks, open_sheets, rows_of
from shunter.files.source import Record, Source
from shunter.tasks.errors import InputError, quoted, suggestion
from shunter.tasks.text import as_text, counted, fold

_UNCALCULATED = "a formula that was saved without its result; open the workbook in a spreadsheet and save it"


class _Found(NamedTuple):
    sheet: Any
    header: headers.Candidate


class SheetRows:
    """The rows of the sheet of that `name`, or else of the only one that has the `wanted` columns."""

    def __init__(self, source: Source, name: str | None, wanted: Collection[str], warn: Callable[[str], None]) -> None:
        self._source, self._wanted, self._warn = source, wanted, warn
        with open_sheets(source) as sheets:
            sheet, header = self._named(sheets, name) if name else self._only(sheets)
        self._title, self._header_row = sheet.title, header.line
        self._names = headers.column_names(source, header, wanted, "row")
        # A column without a heading counts only once a cell in it is filled.
        self.columns = tuple(name for name, cell in zip(self._names, header.cells, strict=False) if cell.strip())
        if header.row_index:
            warn(f"{source.name}: row {header.line} is taken as the header, and the rows above it as a title.")

    def records(self) -> Iterator[Record]:
        heading, count = [fold(name) for name in self.columns], 0
        with open_sheets(self._source) as sheets:
            sheet = next(sheet for sheet in sheets if sheet.title == self._title)
            marks = Marks(sheet)
            self._warn_of(marks)
            for number, cells in _unmerged(rows_of(sheet), marks, self._header_row):
                filled = (fold(as_text(cell.value)) for cell in cells if cell is not EMPTY)
                is_heading = len(heading) > 1 and all(a == b for a, b in itertools.zip_longest(filled, heading))
                if (cells or number in marks.uncalculated) and not is_heading:
                    count += 1
                    yield self._record(number, count, cells, marks.uncalculated.get(number, ()))

    def _record(self, number: int, count: int, cells: list[Cell], uncalculated: Collection[int]) -> Record:
        fields, formats, problem = dict.fromkeys(self.columns), {}, None
        for index, cell in enumerate(cells):
            if cell is not EMPTY and index not in uncalculated:
                fields[name := self._name(index)] = cell.value
                if cell.format:
                    formats[name] = cell.format
                if cell.is_error and fold(name) in self._wanted:
                    problem = f"the cell {get_column_letter(index + 1)}{number} holds the error {cell.value}"
        for index in uncalculated:
            if fold(self._name(index)) in self._wanted:
                problem = f"the cell {get_column_letter(index + 1)}{number} is {_UNCALCULATED}"
        return Record(f"row {number}", f"row-{count}", fields, problem, formats)

    def _name(self, index: int) -> str:
        return self._names[index] if index < len(self._names) else f"column_{index + 1}"

    def _warn_of(self, marks: Marks) -> None:
        if marks.hidden_rows:
            hidden = counted(marks.hidden_rows, "hidden or filtered row")
            self._warn(f"{self._source.name} has {hidden}. Such rows run too; delete them to leave them out.")
        for row, (index, *_) in itertools.islice(marks.uncalculated.items(), 1):
            cell = f"{get_column_letter(index + 1)}{row}"
            self._warn(f"{self._source.name}: the cell {cell} reads as empty, since it is {_UNCALCULATED}.")

    def _named(self, sheets: list[Any], name: str) -> _Found:
        sheet = next((sheet for sheet in sheets if fold(sheet.title) == fold(name)), None)
        if sheet is None:
            titles = [sheet.title for sheet in sheets]
            raise InputError(f"{self._source.name} has no sheet {quoted(name)} {suggestion(name, titles)}.")
        if not (candidates := self._candidates(sheet)):
            raise InputError(f"The sheet {quoted(sheet.title)} of {self._source.name} has no rows.")
        return _Found(sheet, headers.choose(self._source, candidates, "row"))

    def _only(self, sheets: list[Any]) -> _Found:
        visible = (sheet for sheet in sheets if sheet.sheet_state == "visible")
        filled = [(sheet, candidates) for sheet in visible if (candidates := self._candidates(sheet))]
        if not filled:
            raise InputError(f"{self._source.name} has no rows.")
        matches = [max(candidate.matches for candidate in candidates) for _, candidates in filled]
        fitting = [pair for pair, count in zip(filled, matches, strict=True) if count == max(matches)]
        if len(fitting) > 1:
            fitting = [pair for pair in fitting if pair[0].title != RECEIPT_SHEET]
        if len(fitting) > 1:
            titles = ", ".join(quoted(sheet.title) for sheet, _ in fitting)
            which = "that could be meant" if max(matches) else "and none has the columns that the prompt needs"
            raise InputError(f"{self._source.name} has several sheets {which}: {titles}. Choose one with --sheet.")
        ((sheet, candidates),) = fitting
        if any(other.title not in (sheet.title, RECEIPT_SHEET) for other, _ in filled):
            self._warn(f"{self._source.name}: only the sheet {quoted(sheet.title)} is read; --sheet names another.")
        return _Found(sheet, headers.choose(self._source, candidates, "row"))

    def _candidates(self, sheet: Any) -> list[headers.Candidate]:
        filled = (([as_text(cell.value) for cell in cells], number) for number, cells in rows_of(sheet) if cells)
        rows = list(itertools.islice(filled, headers.WITHIN))
        width = max((len(cells) for cells, _ in rows), default=0)
        return headers.candidates([(cells + [""] * (width - len(cells)), line) for cells, line in rows], self._wanted)


def _unmerged(rows: Iterator[tuple[int, list[Cell]]], marks: Marks, header: int) -> Iterator[tuple[int, list[Cell]]]:
    """Yield the rows below the header. A cell that is merged over several rows belongs to each that has other cells."""
    spanning: dict[int, tuple[Cell, int]] = {}
    header = max([header, *(last for _, last in marks.merged_down.get(header, ()))])  # It may be several rows high.
    for number, cells in rows:
        if number <= header:
            continue
        spanning = {index: span for index, span in spanning.items() if number <= span[1]}
        for index, (cell, _) in spanning.items() if cells else ():
            cells += [EMPTY] * (index + 1 - len(cells))
            cells[index] = cell
        spanning |= {at: (cells[at], last) for at, last in marks.merged_down.get(number, ()) if at < len(cells)}
        yield number, cells
