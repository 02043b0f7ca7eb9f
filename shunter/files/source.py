"""Opening an input file, which may be gzipped, piped, or in any encoding."""

import abc
import contextlib
import errno
import gzip
import io
import json
import logging
import os
import shutil
import sqlite3
import sys
import tempfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Literal, NamedTuple, TypeAlias, cast

from shunter.files import encodings
from shunter.tasks.errors import ConfigError, InputError, quoted
from shunter.tasks.limits import MAX_ROW_CHARS, TOO_LONG
from shunter.tasks.text import Json, as_text

File: TypeAlias = str | os.PathLike[str]
FileFormat: TypeAlias = Literal["json", "table", "parquet", "workbook"]

STDIN = "-"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
log_warning = logging.getLogger("shunter").warning
_SAMPLE_BYTES = 1 << 20
_ZIP, _OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


@dataclass(frozen=True, slots=True)
class Upload(os.PathLike[str]):
    """A temporary copy of an uploaded file, with the name by which its user knows it."""

    path: str
    name: str

    def __fspath__(self) -> str:
        return self.path


class Record(NamedTuple):
    """One row of a file, or the reason why it cannot be read."""

    place: str
    default_id: str
    fields: dict[str, Json]
    problem: str | None = None
    formats: Mapping[str, tuple[str, float]] = {}
    """For a workbook's formatted cells: the number format, and the number behind the cell."""


class Table(abc.ABC):
    """Rows in memory that have columns."""

    name: str
    columns: Sequence[str]

    @abc.abstractmethod
    def records(self, needed: Collection[str]) -> Iterator[Record]: ...


@dataclass(frozen=True, slots=True)
class Paths:
    """Several files or folders as one input, as when the shell has expanded a glob."""

    paths: Sequence[File]


FileOrRows: TypeAlias = File | Iterable[Mapping[str, Json]] | Table | Paths


def record_of(place: str, default_id: str, fields: dict[str, Json]) -> Record:
    """Make a record, and check its size."""
    too_long = sum(len(as_text(value)) for value in fields.values()) > MAX_ROW_CHARS
    return Record(place, default_id, fields, TOO_LONG if too_long else None)


@dataclass(frozen=True, slots=True)
class Source:
    """An input file whose format and encoding are known. It can be read any number of times."""

    name: str
    path: Path
    kind: FileFormat
    encoding: str

    @contextlib.contextmanager
    def text(self) -> Iterator[IO[str]]:
        """Open the file as text, with every kind of line ending read as a line feed."""
        with _open_bytes(self.path, self.name) as stream:
            try:
                yield io.TextIOWrapper(stream, self.encoding, errors="surrogateescape")
            except UnicodeError as error:
                raise InputError(f"{self.name} is not valid {self.encoding} text: {error}.") from None

    def bad_bytes(self) -> str:
        encoding = self.encoding.removesuffix("-sig")
        return f"it has bytes that are not {encoding} (save the file as UTF-8, or give --encoding)"


@contextlib.contextmanager
def open_source(
    rows: File | Iterable[Mapping[str, Json]], encoding: str | None = None, warn: Callable[[str], None] = log_warning
) -> Iterator[Source]:
    """Open a file, stdin or a caller's rows. `warn` is told if the encoding had to be guessed.

    Input that can be read only once, such as a pipe or a generator, is first copied to a temporary file.
    """
    if isinstance(rows, str | os.PathLike) and rows != STDIN and Path(rows).is_file():
        yield _identify(rows.name if isinstance(rows, Upload) else os.fspath(rows), Path(rows), encoding, warn)
        return
    with reporting_full_disk(), tempfile.TemporaryDirectory(prefix="shunter-") as folder:
        copy = Path(folder, "input")
        if not isinstance(rows, str | os.PathLike):
            with copy.open("w", encoding="ascii") as lines:
                lines.writelines(f"{json_line(row)}\n" for row in rows)
            yield Source("the rows", copy, "json", "ascii")
            return
        name = "standard input" if rows == STDIN else os.fspath(rows)
        try:
            with (
                contextlib.nullcontext(sys.stdin.buffer) if rows == STDIN else Path(rows).open("rb") as pipe,
                copy.open("wb") as target,
            ):
                shutil.copyfileobj(pipe, target)
        except OSError as error:
            if error.errno in NO_ROOM:
                raise
            raise InputError(f"Cannot read {name}: {error.strerror}.") from None
        yield _identify(name, copy, encoding, warn)


def origin_of(rows: FileOrRows) -> str:
    """Return a name that is the same for all versions of one file: its full path, or an upload's name."""
    if isinstance(rows, Upload):
        return rows.name
    return str(Path(rows).resolve()) if isinstance(rows, str | os.PathLike) and rows != STDIN else STDIN


def folder_of(rows: FileOrRows) -> Path | None:
    """Return the folder of an input that is one file."""
    return Path(rows).parent if isinstance(rows, str | os.PathLike) and Path(rows).is_file() else None


def format_suffix(name: str) -> str:
    return Path(name.lower().removesuffix(".gz")).suffix


def json_line(row: Json) -> str:
    """Return a caller's row as JSON. A value that JSON has no type for, such as a date, becomes text."""
    try:
        return json.dumps(dict(row) if isinstance(row, Mapping) else row, default=str)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"A row cannot be written as JSON: {error}.") from None


def read_text(file: File) -> str:
    """Read all of a small text file, such as a config or a schema."""
    with open_source(file) as source, source.text() as stream:
        if source.kind in ("workbook", "parquet"):
            raise InputError(f"{source.name} is not a text file.")
        text = stream.read(MAX_ROW_CHARS + 1)
    if len(text) > MAX_ROW_CHARS:
        raise InputError(f"{source.name} is longer than the limit of {MAX_ROW_CHARS:,} characters.")
    if encodings.undecodable(text):
        raise InputError(f"{source.name} has bytes that are not valid text; save it as UTF-8.")
    return text


def decode(content: bytes, name: str, warn: Callable[[str], None]) -> str | None:
    """Return a document's text, with every kind of line ending as a line feed. Return None if it is not text."""
    try:
        return io.TextIOWrapper(io.BytesIO(content), _find_encoding(io.BytesIO(content), name, warn)).read()
    except (InputError, UnicodeError):
        return None


def _identify(name: str, path: Path, encoding: str | None, warn: Callable[[str], None]) -> Source:
    with _open_bytes(path, name) as stream:
        magic = stream.read(4)
        if magic == b"PAR1":
            return Source(name, path, "parquet", "utf-8")
        if magic == _ZIP:
            return Source(name, path, "workbook", "utf-8")
        if magic == _OLD_OFFICE:
            raise InputError(f"{name} is an .xls workbook, or has a password. Save it as .xlsx with no password.")
        stream.seek(0)
        encoding = encoding or _find_encoding(stream, name, warn)
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        raise InputError(f"There is no text encoding called {quoted(encoding)}.") from None

    table = Source(name, path, "table", encoding)
    suffix = format_suffix(name)
    with table.text() as text:
        start = "".join(text.read(4096).replace("\ufeff", "").split())
    if start.startswith(('{"', '[{"')) or suffix in (".jsonl", ".ndjson", ".json"):
        return Source(name, path, "json", encoding)
    return table


def _find_encoding(stream: IO[bytes], name: str, warn: Callable[[str], None]) -> str:
    """Detect the encoding from the first part of the file that is not plain ASCII."""
    sample = stream.read(_SAMPLE_BYTES)
    line_bytes = 0
    # A line that is far past the limit will be refused anyway, so the search need not reach its end.
    while sample and sample.isascii() and b"\0" not in sample and line_bytes <= 4 * MAX_ROW_CHARS:
        line_bytes = 0 if b"\n" in sample or b"\r" in sample else line_bytes + len(sample)
        sample = stream.read(_SAMPLE_BYTES)
    encoding = encodings.detect(sample)
    if encoding is None:
        raise InputError(
            f"{name} is not text in an encoding that can be recognised. Save it as UTF-8, or name its encoding, "
            "as in --encoding cp1251."
        )
    if not encoding.startswith("utf"):
        words = sample.decode(encoding, "replace").split()
        example = next((word for word in words if not word.isascii()), "")
        warn(
            f"{name} is not UTF-8. It was read as {encoding}, which gives {quoted(example)}. "
            "If that is wrong, save it as UTF-8 or give --encoding."
        )
    return encoding


@contextlib.contextmanager
def _open_bytes(path: Path, name: str) -> Iterator[IO[bytes]]:
    try:
        with path.open("rb") as raw:
            yield cast("IO[bytes]", gzip.GzipFile(fileobj=raw)) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{name} is a damaged or incomplete gzip file.") from None
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None


@contextlib.contextmanager
def reporting_full_disk() -> Iterator[None]:
    """Turn a failure to write temporary files into a message that names the remedy."""
    try:
        yield
    except (OSError, sqlite3.OperationalError) as error:
        if isinstance(error, OSError) and error.errno not in NO_ROOM and "No usable temporary" not in str(error):
            raise
        cause = getattr(error, "strerror", None) or error
        raise ConfigError(f"Cannot write to the temporary folder ({cause}); free some space, or set TMPDIR.") from None
