"""Reading and writing Parquet, through the optional pyarrow."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

from shunter.files import column_types
from shunter.files.column_types import ColumnType
from shunter.files.source import Record, Source, record_of
from shunter.tasks.errors import InputError
from shunter.tasks.text import Json, well_formed

_ROWS_AT_ONCE = 1000
_ARROW_NAMES = {
    "integer": "int64",
    "number": "float64",
    "boolean": "bool",
    "date": "date32",
    "datetime": "timestamp[us]",
}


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
                yield record_of(f"row {number}", f"row-{number}", column_types.to_json(row))
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{source.name} cannot be read as Parquet: {str(error).splitlines()[0]}") from None


def write(stream: IO[bytes], columns: Sequence[tuple[str, ColumnType]], rows: Iterable[Sequence[Json]]) -> None:
    pyarrow = import_pyarrow()
    schema = pyarrow.schema([(well_formed(name), _arrow_type(kind)) for name, kind in columns])
    remaining = iter(rows)
    with pyarrow.parquet.ParquetWriter(stream, schema) as writer:
        while group := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
            arrays = [[column_types.convert(row[at], kind) for row in group] for at, (_, kind) in enumerate(columns)]
            writer.write_table(pyarrow.table(arrays, schema=schema))


def _arrow_type(column_type: ColumnType) -> Any:
    pyarrow = import_pyarrow()
    match column_type:
        case {"list": items}:
            return pyarrow.list_(_arrow_type(items))
        case {"object": fields}:
            return pyarrow.struct([(well_formed(name), _arrow_type(each)) for name, each in fields.items()])
    return pyarrow.type_for_alias(_ARROW_NAMES.get(column_type, column_type))
