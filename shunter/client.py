"""The Python interface."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Self, TypeAlias, TypeVar, Unpack, cast

from shunter.config.settings import Settings
from shunter.files.source import File, FileOrRows, log_warning
from shunter.intake.options import BatchOptions, TaskOptions
from shunter.notebook import progress_display
from shunter.progress import ProgressLine
from shunter.services import Deployment
from shunter.tasks.errors import InputError
from shunter.tasks.options import parameters
from shunter.tasks.options.run_options import RunArguments
from shunter.tasks.result import CostEstimate, Pilot, Progress, Receipt, Result, RowResult, Submission
from shunter.tasks.text import Json

FrameT = TypeVar("FrameT")
OnProgress: TypeAlias = Callable[[Progress], None]


class Client:
    """Submits tasks and reads results. It is safe to share between threads.

    Arguments that are not given come from `SHUNTER_HOME`, `SHUNTER_CONFIG`, `SHUNTER_DATABASE_URL` and
    `SHUNTER_BROKER_URL`. Tasks reach the workers through SQL, so the workers need not be running yet.
    """

    def __init__(
        self,
        *,
        home: File | None = None,
        config: File | None = None,
        database_url: str | None = None,
        broker_url: str | None = None,
    ) -> None:
        self._deployment = Deployment(Settings.resolve(home, config, database_url, broker_url))
        self._latest: str | None = None

    def submit(self, prompt: str | None = None, **fields: Unpack[TaskOptions]) -> str:
        """Enqueue one task and return its id. The keywords are a short row's fields, the checks and the run options."""
        return self._deployment.tasks.submit(prompt, fields)

    def submit_batch(self, rows: FileOrRows, **options: Unpack[BatchOptions]) -> str:
        """Check a file, or rows in memory, and enqueue them. The same rows again give the same batch id."""
        submission = self._deployment.batches.submit(rows, options)
        self._note(submission)
        return submission.batch

    def run(self, rows: FileOrRows, out: File | None = None, **options: Unpack[BatchOptions]) -> Receipt:
        """Start workers, run the batch or resume it, and write its results to `out`."""
        return self._run(rows, out, options, lambda _: None)

    def map(self, frame: FrameT, *, progress: bool = True, **options: Unpack[BatchOptions]) -> FrameT:
        """Return a data frame of pandas, polars or Arrow with the answers in new columns.

        It runs the batch as `run` does. After an interrupt, the same call resumes it.
        """
        return self._map(frame, options, progress_display() if progress else None, lambda _: None)

    def estimate(self, rows: FileOrRows, **options: Unpack[BatchOptions]) -> CostEstimate:
        """Estimate what the rows would cost, and spend nothing."""
        return self._deployment.batches.estimate(rows, options)

    def pilot(self, rows: FileOrRows, sample: int = 100, **options: Unpack[BatchOptions]) -> Pilot:
        """Run `sample` random rows, and project the cost and time of the rest. The full run reuses them."""
        return self._pilot(rows, sample, options, lambda _: None)

    def result(self, task: str, *, wait: bool = True, timeout: float | None = None) -> Result:
        """Return a task's result. Raises `TimeoutError` if it has not finished within `timeout` seconds."""
        return self._deployment.tasks.result(task, wait=wait, timeout=timeout)

    def results(self, batch: str, *, wait: bool = True) -> Iterator[RowResult]:
        """Return the results of a batch's rows, in input order."""
        if wait:
            self._deployment.reports.wait(batch)
        return self._deployment.reports.rows(batch)

    def report(self, batch: str | None = None) -> Receipt:
        """Return a batch's receipt. By default, that is the batch that this client ran or submitted last."""
        if (batch := batch or self._latest) is None:
            raise InputError("This client has run no batch yet; give a batch's id.")
        return self._deployment.reports.receipt(batch)

    def cancel(self, name: str) -> None:
        """End a task, or a batch's unfinished rows. A call in flight is left to finish."""
        self._deployment.control.cancel(name)

    def retry(self, name: str, *, max_tokens: int | None = None, **options: Unpack[RunArguments]) -> None:
        """Enqueue again a task, or those rows of a batch, that failed, were cut off, expired or were cancelled."""
        self._deployment.control.retry(name, options, max_tokens)

    def feedback(self, task: str, outcome: str | None = None, *, rating: int | None = None) -> None:
        """Score an answer: `success`, `corrected`, `failed`, or a rating from 1 to 5. The latest counts."""
        self._deployment.feedback.give(task, outcome, rating)

    def explain(self, task: str) -> Json:
        """Return what `shunter explain --json` prints."""
        return json.loads(json.dumps(self._deployment.tasks.explanation(task).to_json()))

    def history(self, conversation: str) -> list[Json]:
        """Return all stored messages of a conversation, in OpenAI's format."""
        return [message.to_json() for message in self._deployment.tasks.history(conversation)]

    def workers(self) -> AbstractContextManager[None]:
        """Run the workers during a `with` block, for a script that has no `shunter up` beside it."""
        return self._deployment.workers(finish_measuring=True)

    def close(self) -> None:
        self._deployment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _note(self, submission: Submission) -> None:
        self._latest = submission.batch
        for warning in submission.warnings:
            log_warning("Warning: %s", warning)

    def _run(
        self,
        rows: FileOrRows,
        out: File | None,
        options: BatchOptions,
        on_progress: OnProgress,
        sample: int | None = None,
    ) -> Receipt:
        return self._deployment.batches.run(rows, out, options, self._note, on_progress, sample)

    def _pilot(self, rows: FileOrRows, sample: int, options: BatchOptions, on_progress: OnProgress) -> Pilot:
        receipt = self._run(rows, None, options, on_progress, parameters.read("sample", sample))
        return Pilot(receipt, self._deployment.batches.project(receipt.batch))

    def _map(self, native: FrameT, options: BatchOptions, display: ProgressLine | None, check: OnProgress) -> FrameT:
        from shunter.files.frames import Frame
        from shunter.files.results.frame import with_answers

        def on_progress(progress: Progress) -> None:
            check(progress)
            if display:
                display(progress)

        frame, reports = Frame(native), self._deployment.reports
        receipt = self._deployment.batches.run(frame, None, options, self._note, on_progress, joins=True)
        if display:
            display.finish(receipt)
        elif receipt.succeeded < receipt.total:
            log_warning("Warning: %s of %s rows have no answer.", receipt.total - receipt.succeeded, receipt.total)
        return cast("FrameT", with_answers(frame, reports.layout(receipt.batch), reports.rows(receipt.batch)))
