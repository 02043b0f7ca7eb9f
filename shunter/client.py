"""The Python interface."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Self, Unpack

from shunter.config.settings import Settings
from shunter.files.source import File, FileOrRows
from shunter.intake.options import BatchOptions, TaskOptions
from shunter.services import Deployment
from shunter.tasks.options.run_options import RunArguments
from shunter.tasks.result import Receipt, Result, RowResult
from shunter.tasks.text import Json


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

    def submit(self, prompt: str | None = None, **fields: Unpack[TaskOptions]) -> str:
        """Enqueue one task and return its id. The keywords are a short row's fields, the checks and the run options."""
        return self._deployment.tasks.submit(prompt, fields)

    def submit_batch(self, rows: FileOrRows, **options: Unpack[BatchOptions]) -> str:
        """Check a file, or rows in memory, and enqueue them. The same rows again give the same batch id."""
        return self._deployment.batches.submit(rows, options).batch

    def run(self, rows: FileOrRows, out: File | None = None, **options: Unpack[BatchOptions]) -> Receipt:
        """Start workers, run the batch or resume it, and write its results to `out`."""
        return self._deployment.batches.run(rows, out, options)

    def result(self, task: str, *, wait: bool = True, timeout: float | None = None) -> Result:
        """Return a task's result. Raises `TimeoutError` if it has not finished within `timeout` seconds."""
        return self._deployment.tasks.result(task, wait=wait, timeout=timeout)

    def results(self, batch: str, *, wait: bool = True) -> Iterator[RowResult]:
        """Return the results of a batch's rows, in input order."""
        if wait:
            self._deployment.reports.wait(batch)
        return self._deployment.reports.rows(batch)

    def report(self, batch: str) -> Receipt:
        """Return a batch's receipt: its counts, its cost and its estimated quality."""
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
        return self._deployment.workers()

    def close(self) -> None:
        self._deployment.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
