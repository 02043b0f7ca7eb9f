"""Writing a results file atomically, and never over an input."""

import codecs
import contextlib
import gzip
import io
import os
import secrets
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, cast

from shunter.files import parquet, result_table
from shunter.files.layout import Layout
from shunter.files.result_lines import result_line
from shunter.files.source import File, format_suffix
from shunter.tasks.errors import InputError
from shunter.tasks.result import RowResult
from shunter.tasks.text import Json

STDOUT = "-"


def check_output(out: File, inputs: Iterable[File | None]) -> None:
    """Refuse a destination that would destroy an input, or that will fail once the money is spent."""
    if out == STDOUT:
        return
    path = Path(out)
    for source in inputs:
        with contextlib.suppress(OSError, ValueError):
            status = os.fstat(sys.stdin.fileno()) if source == "-" else source and Path(source).stat()
            if status and path.is_file() and os.path.samestat(status, path.stat()):
                raise InputError(f"{out} is an input of this batch; write the results to another file.")
    if format_suffix(path.name) in (".xlsx", ".xls", ".ods", ".tsv"):
        raise InputError(f"Cannot write {out} in that format; use .csv, which spreadsheets open.")
    if format_suffix(path.name) == ".parquet":
        parquet.import_pyarrow()
    if path.is_dir():
        raise InputError(f"Cannot write {out}: it is a folder.")
    if not _is_device(path):
        with _writing(out):
            path.resolve().parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=path.resolve().parent).close()


def write_results(out: File, layout: Layout, rows: Iterable[RowResult]) -> None:
    """Write results in the format that the name gives: `.csv`, `.parquet`, or else JSONL. A final `.gz` compresses."""
    suffix = format_suffix(Path(out).name)
    columns = result_table.columns(layout)
    table = (result_table.cells(layout, row) for row in rows)
    with _writing(out), _destination(out) as stream:
        if suffix == ".parquet":
            parquet.write(stream, columns, table)
        elif suffix == ".csv":
            _write_csv(stream, [name for name, _ in columns], table)
        else:
            stream.writelines(result_line(row, layout.regex) for row in rows)


def write_table(out: File, names: Sequence[str], rows: Iterable[Sequence[Json]]) -> None:
    with _writing(out), _destination(out) as stream:
        _write_csv(stream, names, rows)


def _write_csv(stream: IO[bytes], names: Sequence[str], rows: Iterable[Sequence[Json]]) -> None:
    with tempfile.TemporaryFile() as body, io.TextIOWrapper(body, "utf-8", newline="") as text:
        all_ascii = result_table.write_csv(text, names, rows)
        text.seek(0)
        # Excel needs a byte order mark to read UTF-8. It is left out of ASCII files, since it can trip up scripts.
        if not all_ascii:
            stream.write(codecs.BOM_UTF8)
        shutil.copyfileobj(body, stream)


@contextlib.contextmanager
def _destination(out: File) -> Iterator[IO[bytes]]:
    if out == STDOUT:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    if _is_device(Path(out)):
        with Path(out).open("wb") as device:
            yield device
        return
    path = Path(out).resolve()
    partial = path.with_name(f".shunter-{secrets.token_hex(4)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            zipped = Path(out).suffix.lower() == ".gz"
            with gzip.GzipFile("", "wb", fileobj=file) if zipped else contextlib.nullcontext(file) as stream:
                yield cast("IO[bytes]", stream)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _writing(out: File) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror}.") from None


def _is_device(path: Path) -> bool:
    return path.exists() and not path.is_file()


def write_bytes(out: File, data: bytes) -> None:
    with _writing(out), _destination(out) as stream:
        stream.write(data)
