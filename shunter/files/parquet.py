"""Parquet in and out, through the optional pyarrow."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from shunter.files.source import Record, Source
from shunter.tasks.errors import InputError
from shunter.tasks.limits import MAX_ROW_CHARS, TOO_LONG
from shunter.tasks.text import Json, as_text, well_formed

_ROWS_AT_ONCE = 1000


def arrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError("Parquet needs Shunter's 'parquet' extra; run: pip install pyarrow") from None
    return pyarrow


def records(source: Source) -> Iterator[Record]:
    pyarrow = arrow()
    try:
        with pyarrow.parquet.ParquetFile(source.path) as file:
            rows = (row for group in file.iter_batches(_ROWS_AT_ONCE) for row in group.to_pylist())
            for number, row in enumerate(rows, 1):
                fields = _plain(row)
                too_long = sum(len(as_text(value)) for value in fields.values()) > MAX_ROW_CHARS
                yield Record(f"row {number}", f"row-{number}", fields, TOO_LONG if too_long else None)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{source.name} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def write(stream: IO[bytes], columns: Sequence[tuple[str, str]], rows: Iterable[Sequence[Json]]) -> None:
    """`columns` pairs each name with the JSON type of its values. Lists and objects are written as text."""
    pyarrow = arrow()
    types = {"integer": pyarrow.int64(), "number": pyarrow.float64(), "boolean": pyarrow.bool_()}
    schema = pyarrow.schema([(well_formed(name), types.get(kind, pyarrow.string())) for name, kind in columns])
    remaining = iter(rows)
    with pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        while group := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
            arrays = [[_cell(row[place], kind) for row in group] for place, (_, kind) in enumerate(columns)]
            writer.write_table(pyarrow.table(arrays, schema=schema))


def _cell(value: Json, kind: str) -> Json:
    if value is None or kind in ("integer", "boolean"):
        return value
    return float(value) if kind == "number" else well_formed(as_text(value))


def _plain(value: Any) -> Json:
    """Arrow's values as JSON: dates and decimals become text, and NaN is an empty cell."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, str | int | float) else str(value)
