"""Reading and writing Parquet, through the optional pyarrow."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from shunter.files.source import Record, Source
from shunter.tasks.errors import InputError
from shunter.tasks.limits import MAX_ROW_CHARS, TOO_LONG
from shunter.tasks.text import Json, as_text, well_formed

_ROWS_AT_ONCE = 1000


def import_pyarrow() -> Any:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise InputError("Parquet needs Shunter's 'parquet' extra; run: pip install pyarrow") from None
    return pyarrow


def records(source: Source) -> Iterator[Record]:
    pyarrow = import_pyarrow()
    try:
        with pyarrow.parquet.ParquetFile(source.path) as file:
            rows = (row for group in file.iter_batches(_ROWS_AT_ONCE) for row in group.to_pylist())
            for number, row in enumerate(rows, 1):
                fields = _to_json(row)
                too_long = sum(len(as_text(value)) for value in fields.values()) > MAX_ROW_CHARS
                yield Record(f"row {number}", f"row-{number}", fields, TOO_LONG if too_long else None)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{source.name} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def write(stream: IO[bytes], columns: Sequence[tuple[str, str]], rows: Iterable[Sequence[Json]]) -> None:
    """Write a table. `columns` pairs each name with its JSON type. Lists and objects are written as text."""
    pyarrow = import_pyarrow()
    types = {"integer": pyarrow.int64(), "number": pyarrow.float64(), "boolean": pyarrow.bool_()}
    schema = pyarrow.schema(
        [(well_formed(name), types.get(type_name, pyarrow.string())) for name, type_name in columns]
    )
    remaining = iter(rows)
    with pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        while group := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
            arrays = [[_cell(row[index], type_name) for row in group] for index, (_, type_name) in enumerate(columns)]
            writer.write_table(pyarrow.table(arrays, schema=schema))


def _cell(value: Json, type_name: str) -> Json:
    if value is None or type_name in ("integer", "boolean"):
        return value
    return float(value) if type_name == "number" else well_formed(as_text(value))


def _to_json(value: Any) -> Json:
    """Convert an Arrow value to JSON. Dates and decimals become text, and NaN becomes null."""
    if isinstance(value, dict):
        return {str(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value if value is None or isinstance(value, str | int | float) else str(value)
