"""Checks a whole file before anything is spent, and holds its rows on disk until they are stored.

The rows wait in a scratch database, so that a file of any size takes little memory.
"""

import contextlib
import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from shunter.tasks.errors import BadRowsError, InputError, quoted
from shunter.tasks.files.encodings import WESTERN
from shunter.tasks.files.layout import Layout, LayoutBuilder
from shunter.tasks.files.options import BatchOptions, make_job
from shunter.tasks.files.rows import Row, Rows
from shunter.tasks.files.source import FileOrRows, open_source, origin_of
from shunter.tasks.job import Job
from shunter.tasks.limits import TOO_LONG
from shunter.tasks.model import Model
from shunter.tasks.offer import NOTHING, Offer
from shunter.tasks.text import Json, counted, digest

_PROBLEMS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class CheckedRow:
    position: int
    id: str
    key: str
    """Equal for two rows when the reply to one serves the other."""
    request: Json
    expected: Json
    fields: Json
    subject: str | None
    repeat: bool
    """Whether an earlier row of the file has the same key, and so pays for both."""


@dataclass(frozen=True, slots=True)
class CheckedFile:
    source: str
    inputs: tuple[str, ...]
    """Every file that was read."""
    fingerprint: str
    """Equal for two files that make the same batch."""
    kind: str
    """Equal for two files that are the same kind of work."""
    routed: bool
    """Whether the router has a choice for some row."""
    open_ended: bool
    """Whether some row may take many calls, in a tool loop or through children."""
    total: int
    skipped: int
    layout: Layout
    models: frozenset[str]
    """The models that the rows can reach."""
    warnings: tuple[str, ...]
    scratch: sqlite3.Connection

    def rows(self, start: int, count: int) -> list[CheckedRow]:
        query = "SELECT position, data FROM rows WHERE position >= ? ORDER BY position LIMIT ?"
        found = self.scratch.execute(query, (start, count))
        return [CheckedRow(position, *json.loads(data)) for position, data in found]


@contextlib.contextmanager
def check_file(
    file: FileOrRows, models: Mapping[str, Model], options: BatchOptions, offer: Offer = NOTHING
) -> Iterator[CheckedFile]:
    job = make_job(models, options, offer)
    encoding, skip_invalid = options.get("encoding"), options.get("skip_invalid")
    # An empty name gives a database on disk that the system removes even after a crash.
    with contextlib.closing(sqlite3.connect("")) as scratch:
        origin = origin_of(file)
        intake = _Intake(scratch, job, origin, options)
        found: list[tuple[str, str]] = []
        bad = 0
        try:
            with open_source(file, encoding) as source:
                rows = Rows(source, options.get("template"))
                for record in rows.records():
                    try:
                        intake.add(rows.read(record, job), record.place)
                    except InputError as error:
                        bad += 1
                        if bad <= _PROBLEMS_SHOWN:
                            found.append((record.place, str(error)))
                        if record.problem == TOO_LONG and not skip_invalid:
                            break
                layout = intake.layout.build()
                doubts = list(rows.warnings(layout.inputs))
        except InputError as error:
            raise BadRowsError(str(error)) from None
        problems = [f"{source.name}, {place}: {cause}" for place, cause in found]
        if bad > len(problems):
            problems.append(f"{source.name}: {counted(bad - len(problems), 'more bad row')}")
        if bad and not (skip_invalid and intake.total):
            advice = " Fix the file, or give --skip-invalid to run the other rows." if intake.total else ""
            raise BadRowsError("\n".join([*problems, f"Nothing was run.{advice}"]), found)
        if not intake.total:
            raise BadRowsError(f"{source.name} has no rows.")

        warnings = [f"Skipped {problem}" for problem in problems] + doubts
        if source.encoding == WESTERN and not encoding:
            warnings.append(f"{source.name} is not UTF-8, and was read as Windows-1252 (see --encoding).")
        yield CheckedFile(
            source=origin,
            inputs=tuple(
                origin_of(f)
                for f in (file, options.get("schema"), options.get("examples"))
                if isinstance(f, str | os.PathLike)
            ),
            fingerprint=intake.fingerprint.hexdigest()[:32],
            kind=_kind(job, options.get("template"), origin, intake.least_key),
            routed=intake.routed,
            open_ended=intake.open_ended,
            total=intake.total,
            skipped=bad,
            layout=layout,
            models=frozenset(intake.models),
            warnings=tuple(warnings),
            scratch=scratch,
        )


class _Intake:
    def __init__(self, scratch: sqlite3.Connection, job: Job, origin: str, options: BatchOptions) -> None:
        self._scratch, self._job, self._origin = scratch, job, origin
        self._scope: Json = options.get("scope")
        if job.offer.owner is not None:
            self._scope = [self._scope, job.offer.owner]  # One key never gets the replies of another.
        self._keep_duplicates = options.get("keep_duplicates")
        self.routed = self.open_ended = False
        self.total = 0
        self.least_key = "~"
        self.fingerprint = hashlib.sha256()
        self.layout = LayoutBuilder()
        self.models: set[str] = set()
        scratch.executescript(
            "PRAGMA journal_mode = OFF;"
            "CREATE TABLE rows (position INTEGER PRIMARY KEY, id TEXT UNIQUE, place TEXT, data TEXT);"
            "CREATE TABLE chains (name TEXT PRIMARY KEY, key TEXT) WITHOUT ROWID;"
        )

    def add(self, row: Row, place: str) -> None:
        row_id = json.dumps(row.id)
        if first := self._scratch.execute("SELECT place FROM rows WHERE id = ?", (row_id,)).fetchone():
            raise InputError(f"the id {quoted(row.id)} is already used on {first[0]}")
        request = row.request.to_json()
        key, repeat = self._key(row, request)
        data = json.dumps([row.id, key, request, row.expected, row.fields, row.subject, repeat])
        self._scratch.execute("INSERT INTO rows VALUES (?, ?, ?, ?)", (self.total, row_id, place, data))
        self.total += 1
        self.least_key = min(self.least_key, key)
        self.fingerprint.update(data.encode())
        self.layout.add(row)
        route, models = row.request.model or "", self._job.models
        reachable = {route} if route in models else {m.name for m in models.values() if not route or route in m.groups}
        self.models |= reachable - set(row.request.constraints.exclude_models)
        self.routed = self.routed or len(reachable) > 1
        self.open_ended |= bool(row.request.granted or row.request.strategy)

    def _key(self, row: Row, request: Json) -> tuple[str, bool]:
        """A row's key comes from its request and not from its place, so rows may move or be renamed.

        Rows that belong together are chained, each key taking in the one before. A second sample of a
        request thus gets its own reply, and a changed turn changes all later turns of its conversation.
        """
        model = self._job.models.get(row.request.model or "")
        key = digest(request, self._scope, model and [model.provider, model.upstream, dict(model.extra_body)])
        chain = key
        if row.request.conversation:
            # "Go on" in another file is a new turn, not a repeat.
            chain, key = digest(row.request.conversation), digest(key, self._origin)
        elif row.request.granted:
            # What tools do and find is not the same another time.
            chain = key = digest(key, self._origin)
        if before := self._scratch.execute("SELECT key FROM chains WHERE name = ?", (chain,)).fetchone():
            sampled = row.request.sampling.get("temperature", 0) > 0 and "seed" not in row.request.sampling
            if not (row.request.conversation or row.request.granted or sampled or self._keep_duplicates):
                return key, True
            key = digest(key, before[0])
        self._scratch.execute("REPLACE INTO chains VALUES (?, ?)", (chain, key))
        return key, False


def _kind(job: Job, template: str | None, origin: str, least_key: str) -> str:
    """Without a template, nothing says that two files' prompts are alike, so each file is its own kind.

    Two versions of a file have the same least key with a chance equal to the share of rows that they have in common.
    """
    examples = [message.to_json() for message in job.examples]
    return digest(template or [origin, least_key], job.system, job.format and job.format.schema, job.labels, examples)
