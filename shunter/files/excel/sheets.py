"""The cells of a workbook's sheets, as their user sees them."""

import contextlib
import datetime
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from xml.parsers import expat

import openpyxl
from openpyxl.styles.numbers import is_datetime
from openpyxl.utils.cell import range_boundaries
from openpyxl.utils.datetime import to_excel

from shunter.files.column_types import Date, DateTime
from shunter.files.excel import number_formats
from shunter.files.source import Source
from shunter.tasks.errors import InputError
from shunter.tasks.text import Json

_MAX_UNPACKED_BYTES = 4_000_000_000
_ESCAPE = re.compile("_x(00[01][0-9A-F]|005F)_", re.IGNORECASE)
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, ValueError, TypeError, SyntaxError, expat.ExpatError)


class Cell(NamedTuple):
    value: Json = None
    format: tuple[str, float] | None = None
    """A number format, and the number to which it applies. A date is a number of days."""
    is_error: bool = False


EMPTY = Cell()


@contextlib.contextmanager
def open_sheets(source: Source) -> Iterator[list[Any]]:
    """Give a workbook's sheets, which are read a row at a time."""
    try:
        with source.path.open("rb") as file:
            if sum(member.file_size for member in zipfile.ZipFile(file).infolist()) > _MAX_UNPACKED_BYTES:
                raise InputError(f"{source.name} unpacks to more than the limit of {_MAX_UNPACKED_BYTES / 1e9:g} GB.")
            # openpyxl warns of features that it would lose on saving, but the file is only read.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                sheets = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False).worksheets
                if not sheets:
                    raise InputError(
                        f"{source.name} has no worksheet. If it is Strict Open XML, save it as plain .xlsx."
                    )
                yield sheets
    except (*_DAMAGE, OSError) as error:
        raise InputError(
            f"{source.name} is a zip archive, but not an .xlsx workbook that can be read ({error}). "
            "Save it as .xlsx or CSV, or unpack it."
        ) from None


def rows_of(sheet: Any) -> Iterator[tuple[int, list[Cell]]]:
    """Yield each row's number and its cells, up to the last that is not empty."""
    sheet.reset_dimensions()  # Some programs record a wrong size, which would cut rows off.
    for number, row in enumerate(sheet.iter_rows(), 1):
        cells = [EMPTY if cell.value is None else _cell(cell) for cell in row]
        while cells and cells[-1] is EMPTY:
            cells.pop()
        yield number, cells


class Marks:
    """What a sheet records beside its values. openpyxl keeps none of it unless it loads the whole sheet."""

    def __init__(self, sheet: Any) -> None:
        self.merged_down: dict[int, list[tuple[int, int]]] = {}
        """For a row, each cell that is merged with those below it: its index, and its last row."""
        self.hidden_rows = 0
        self.uncalculated: dict[int, list[int]] = {}
        """For a row, the index of each formula that was saved without its result."""
        self._cell: dict[str, str] = {}
        self._open, self._lacks_result = "", False
        # XlsxWriter saves 0 as every formula's result, and asks the spreadsheet to calculate them all.
        book = sheet.parent._archive
        stale = any(b'fullCalcOnLoad="1"' in book.read(name) for name in book.namelist() if name == "xl/workbook.xml")
        self._no_result = "0" if stale else None
        parser = expat.ParserCreate()
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._text
        with sheet._get_source() as xml:
            parser.ParseFile(xml)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._open = tag = tag.rpartition(":")[2]
        if tag == "c":
            self._cell, self._lacks_result = attributes, False
        elif tag == "f":
            self._lacks_result = self._cell.get("t") != "str"  # Such a formula's result may be empty text.
        elif tag == "row":
            self.hidden_rows += attributes.get("hidden") in ("1", "true")
        elif tag == "mergeCell":
            left, top, _, bottom = range_boundaries(attributes["ref"])
            if left and top and bottom and bottom > top:
                self.merged_down.setdefault(top, []).append((left - 1, bottom))

    def _text(self, text: str) -> None:
        self._lacks_result &= self._open != "v" or text == self._no_result

    def _end(self, tag: str) -> None:
        self._open = ""
        if self._lacks_result and tag.rpartition(":")[2] == "c":
            column, row, _, _ = range_boundaries(self._cell.get("r", "A1"))
            self.uncalculated.setdefault(row or 1, []).append((column or 1) - 1)


def _cell(cell: Any) -> Cell:
    value, number_format = cell.value, cell.number_format or "General"
    if isinstance(value, str):
        text = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), value).replace("\r\n", "\n").replace("\r", "\n")
        return Cell(text, None, cell.data_type == "e") if text.strip() else EMPTY
    if isinstance(value, bool):
        return Cell(value)
    if not isinstance(value, int | float):
        return Cell(_moment(value, number_format), (number_format, to_excel(value)))  # type: ignore[no-untyped-call]
    if isinstance(value, float):
        value = int(value) if value.is_integer() and abs(value) < 1e15 else float(number_formats.plain(value))
    if number_format in ("General", "@"):
        return Cell(value)
    is_id = isinstance(value, int) and number_formats.pads_with_zeros(number_format)
    return Cell(number_formats.shown(value, number_format) if is_id else value, (number_format, value))


def _moment(value: datetime.date | datetime.time | datetime.timedelta, number_format: str) -> str:
    """Return a date or a time in ISO order, which no reader can take for another day."""
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(abs(round(value.total_seconds())), 60)
        return f"{'-' if value.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(value, datetime.time):
        return value.isoformat("seconds")
    if not isinstance(value, datetime.datetime):
        return Date(value)
    if (shows := is_datetime(number_format.lower())) == "time":
        return value.time().isoformat("seconds")
    return Date(value.date()) if shows == "date" else DateTime(value.isoformat(" ", "seconds"))
