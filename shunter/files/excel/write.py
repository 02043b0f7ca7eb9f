"""Writing results as a workbook. Each cell keeps its type, and no text becomes a formula."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell
from openpyxl.styles import Alignment, Font
from openpyxl.utils.cell import get_column_letter

from shunter.files import column_types
from shunter.files.column_types import ColumnType
from shunter.files.excel import RECEIPT_SHEET
from shunter.tasks.text import Json, as_text, well_formed

Row = tuple[Sequence[Json], Mapping[int, Sequence[Json]]]
"""A row's values and, by their index, the number format and the number of those that were formatted cells."""

_MAX_CELL_CHARS = 32_767
_CUT = "… [cut at the limit of a cell; results as .csv have all of it]"
# XML cannot hold most control characters, so a workbook spells them out. Text that looks like that is escaped too.
_ESCAPED = re.compile("[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_ROWS_MEASURED, _NARROWEST, _WIDEST = 100, 10, 60
_BOLD, _WRAPPED = Font(bold=True), Alignment(wrap_text=True, vertical="top")


def write(
    stream: IO[bytes],
    columns: Sequence[tuple[str, ColumnType]],
    rows: Iterable[Row],
    receipt: Sequence[tuple[str, str]],
) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet, remaining = book.create_sheet("Results"), iter(rows)
    first = list(itertools.islice(remaining, _ROWS_MEASURED))
    for index, (name, _) in enumerate(columns):
        longest = max([len(name) + 2, *(len(as_text(values[index])) for values, _ in first)])
        sheet.column_dimensions[get_column_letter(index + 1)].width = min(max(longest + 2, _NARROWEST), _WIDEST)
    sheet.freeze_panes = "A2"
    sheet.append([_text(sheet, name, font=_BOLD) for name, _ in columns])
    last_row = 1
    for values, formats in itertools.chain(first, remaining):
        last_row += 1
        sheet.append([_cell(sheet, value, columns[at][1], formats.get(at)) for at, value in enumerate(values)])
    sheet.auto_filter.ref = f"A1:{get_column_letter(len(columns))}{last_row}"

    sheet = book.create_sheet(RECEIPT_SHEET)
    sheet.column_dimensions["A"].width, sheet.column_dimensions["B"].width = 16, 110
    for heading, text in receipt:
        sheet.append([_text(sheet, heading, font=_BOLD, alignment=_WRAPPED), _text(sheet, text, alignment=_WRAPPED)])
    book.save(stream)


def _cell(sheet: Any, value: Json, column_type: ColumnType, formatted: Sequence[Json] | None) -> Any:
    if formatted:
        cell = WriteOnlyCell(sheet, formatted[1])
        cell.number_format = formatted[0]
        return cell
    if value is None or isinstance(value, bool | float):
        return value
    if isinstance(value, int) and abs(value) < 1e15:  # A spreadsheet would round a longer one.
        return value
    moment = column_types.convert(value, column_type) if column_type in ("date", "datetime") else None
    return moment if moment and moment.year >= 1900 else _text(sheet, as_text(value))


def _text(sheet: Any, text: str, **style: object) -> Any:
    text = _ESCAPED.sub(lambda found: f"_x{ord(found[0]):04X}_", well_formed(text))
    # The limit is in UTF-16 units.
    if len(text) > _MAX_CELL_CHARS // 2 and len(units := text.encode("utf-16-le")) > 2 * _MAX_CELL_CHARS:
        text = units[: 2 * (_MAX_CELL_CHARS - len(_CUT))].decode("utf-16-le", "ignore") + _CUT
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"  # openpyxl takes "=1+1" for a formula, and "#N/A" for an error.
    for name, value in style.items():
        setattr(cell, name, value)
    return cell
