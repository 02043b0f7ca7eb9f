"""One installation's settings, config and database, and the tasks and batches in it."""

import contextlib
import functools
import os
import random
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from shunter import tracing
from shunter.broker.notifier import Notifier
from shunter.config.settings import Settings
from shunter.files.feedback import read_labels, write_disagreements
from shunter.files.source import File, FileOrRows
from shunter.files.write import check_output, write_results
from shunter.intake.batch import check_file
from shunter.intake.options import BatchOptions, refuse_unknown, single_task
from shunter.services import diagnosis, waiting
from shunter.storage import pruning
from shunter.storage.database import Database
from shunter.storage.queue import controls, dispatch, lifecycle, pools, provider_batches, reopening, stopping
from shunter.storage.records import batches, conversations, learning, scoring
from shunter.storage.reports import batch_reports, results
from shunter.tasks.checks.answers import feedback_score
from shunter.tasks.errors import ConfigError, InputError, UnavailableError
from shunter.tasks.ids import batch_id, is_task, number_of, task_id
from shunter.tasks.messages import Message
from shunter.tasks.options import parameters
from shunter.tasks.options.permissions import NO_PERMISSIONS, ApiKey
from shunter.tasks.options.run_options import RunArguments, RunOptions
from shunter.tasks.plans.decision import Decision
from shunter.tasks.result import (
    Blocker,
    CostEstimate,
    Explanation,
    Finding,
    Progress,
    Projection,
    Pruned,
    Receipt,
    Result,
    RowResult,
    Submission,
)
from shunter.tasks.states import TaskRef
from shunter.tasks.text import Json, digest

if TYPE_CHECKING:
    from shunter.config.live import LiveConfig
    from shunter.config.loading import Config
    from shunter.routing.profiles import Snapshot


def _ignore(_: object) -> None:
    pass


class Deployment:
    """Workers, routing and the config are imported where they are used: together they take a second."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._database: Database | None = None
        self._notifier = Notifier(settings)
        self._opening, self._pid = threading.Lock(), os.getpid()

    @property
    def config(self) -> "Config":
        """The last good one."""
        return self._live_config.current

    @property
    def config_refusal(self) -> str | None:
        with self.database.read() as connection:
            of_workers = (
                cause for model, cause in controls.refusals(connection).items() if model in self.config.models
            )
        return self._live_config.refusal or next(of_workers, None)

    @property
    def database(self) -> Database:
        if self._pid != os.getpid():
            # After a fork, as in a user's Celery worker, the connections and the locks are the parent's.
            if self._database:
                self._database.abandon()
            self._database, self._opening, self._pid = None, threading.Lock(), os.getpid()
            self._notifier = Notifier(self.settings)
        with self._opening:
            self._database = self._database or Database.open(self.settings.database_url, self.settings.home)
            return self._database

    @functools.cached_property
    def _live_config(self) -> "LiveConfig":
        from shunter.config.live import LiveConfig
        from shunter.config.loading import load_config

        return LiveConfig(load_config(self.settings.config_path))

    def close(self) -> None:
        if self._database and self._pid == os.getpid():
            self._notifier.close()
            self._database.close()
            self._database = None

    @contextlib.contextmanager
    def workers(self) -> Iterator[None]:
        from shunter.services.supervision.supervisor import all_workers
        from shunter.workers.runtime.ticker import Ticker

        with all_workers(self.settings, self.config, self.database, self.config.models) as workers:
            workers.keep_running()

            def supervise() -> float:
                workers.keep_running()
                return 0.2

            with Ticker("the supervisor", supervise):
                yield

    def has_workers(self) -> bool:
        with self.database.read() as connection:
            return bool(pools.staffed(connection))

    def submit(
        self,
        prompt: str | None,
        fields: Mapping[str, Json],
        key: ApiKey | None = None,
        trace: str | None = None,
        *,
        stream: bool = False,
    ) -> str:
        config = self.config
        permissions = config.permissions.to(key)
        request, expected = single_task(config.models, prompt, fields, permissions)
        if request.check:
            config.check(request.check)
        task = lifecycle.NewTask((replace(request, stream=True) if stream else request).to_json(), expected)
        run_options = replace(RunOptions.read(fields, permissions), trace=tracing.record("submit", trace, 0))
        with self.database.write() as connection:
            number = batches.store_task(connection, task, run_options)
        self._notifier.notify(TaskRef(number, 0))
        return task_id(number)

    def result(self, task: str, *, wait: bool, timeout: float | None = None) -> Result:
        result = waiting.watch_task(self.database, number_of("task", task), timeout if wait else 0)
        if wait and not result.finished:
            why = (blocker.message for blocker in self.blockers())
            raise TimeoutError(" ".join((f"{result.task} is still {result.state}.", *why)))
        return result

    def history(self, conversation: str) -> list[Message]:
        with self.database.read() as connection:
            return conversations.everything(connection, parameters.read("conversation", conversation))

    def submit_batch(self, rows: FileOrRows, options: BatchOptions, key: ApiKey | None = None) -> Submission:
        submission, _ = self.store(rows, options, key)
        with self.database.write() as connection:
            batches.release(connection, number_of("batch", submission.batch))
        return submission

    def run(
        self,
        rows: FileOrRows,
        out: File | None,
        options: BatchOptions,
        on_stored: Callable[[Submission], None] = _ignore,
        on_progress: Callable[[Progress], None] = _ignore,
        sample: int | None = None,
    ) -> Receipt:
        if out is not None:
            inputs = (rows, options.get("schema"), options.get("examples"))
            check_output(out, [*(file for file in inputs if isinstance(file, str | os.PathLike)), *self._own_files()])
        submission, models = self.store(rows, options, sample=sample)
        on_stored(submission)
        return self._run_in_foreground(submission, models, out, on_progress, finished_only=sample is not None)

    def reopen(self, batch: str, options: RunArguments, max_tokens: int | None) -> tuple[Submission, bool]:
        """Make the batch's failed, cut-off and stopped rows wait again. The flag: other workers will run them."""
        number, run_options = (
            number_of("batch", batch),
            RunOptions.read(options, self.config.permissions if options.get("webhook") else NO_PERMISSIONS),
        )
        limit = parameters.read_optional("max_tokens", max_tokens)
        self._require_loaded(batch)
        with self.database.write() as connection:
            reopening.retry(connection, number, run_options, limit)
            dispatch.adopt(connection, number)
            now, row = batch_reports.progress(connection, number), batch_reports.find(connection, number)
        return Submission(now.batch, now.total, now.done, row.skipped, ()), row.submitted

    def finish(self, submission: Submission, out: File | None, on_progress: Callable[[Progress], None]) -> Receipt:
        """Run what `reopen` left waiting."""
        with self.database.read() as connection:
            reachable = batch_reports.find(connection, number_of("batch", submission.batch)).models
        return self._run_in_foreground(submission, self.config.models.keys() & reachable, out, on_progress)

    def retry(self, name: str, options: RunArguments, max_tokens: int | None) -> None:
        """A task or a batch, for workers that run elsewhere."""
        refuse_unknown(options, () if is_task(name) else RunArguments.__annotations__)
        if is_task(name):
            self.retry_task(name, max_tokens)
            return
        self.reopen(name, options, max_tokens)
        with self.database.write() as connection:
            batches.release(connection, number_of("batch", name))

    def retry_task(self, task: str, max_tokens: int | None) -> bool:
        number = number_of("task", task)
        limit = parameters.read_optional("max_tokens", max_tokens)
        with self.database.write() as connection:
            if whole := results.part_of(connection, number):
                raise InputError(f"{task_id(number)} is part of {whole}; retry that.")
            return reopening.retry_task(connection, number, limit)

    def cancel(self, name: str) -> None:
        """A batch or a task. Calls in flight are left to finish."""
        with self.database.write() as connection:
            if is_task(name):
                results.result(connection, number := number_of("task", name))
                stopping.cancel_task(connection, number)
            else:
                stopping.cancel_batch(connection, number := batch_reports.find(connection, number_of("batch", name)).id)
                provider_batches.look_now(connection, number)
            if unstaffed := not pools.staffed(connection):
                # No dispatcher is there to notice a dead worker's tasks.
                dispatch.take_back(connection, only_stopped=True)
            away = provider_batches.at_providers(connection, None) if unstaffed and not is_task(name) else ()
        for row in away:
            with contextlib.suppress(ConfigError):
                self._recall(row.model, row.provider_batches)
        more = True
        while more:
            with self.database.write() as connection:
                more = stopping.sweep(connection)

    def prune(self, age_s: float, *, dry_run: bool) -> Pruned:
        from shunter.services.maintenance import forget_pruned

        pruned = pruning.prune(self.database, age_s, dry_run=dry_run)
        if not dry_run:
            forget_pruned(self.database)
            if pruned.tasks or pruned.batches:
                self.database.compact()
        return pruned

    def examine(self) -> list[Finding]:
        from shunter.services.doctor import examine

        return examine(self.settings, lambda: self.config, lambda: self.database)

    def blockers(self, batch: str | None = None) -> tuple[Blocker, ...]:
        with self.database.read() as connection:
            return diagnosis.blockers(connection, number_of("batch", batch) if batch else None)

    def estimate(self, rows: FileOrRows, options: BatchOptions) -> tuple[CostEstimate, tuple[str, ...]]:
        """What running the rows would cost, and the warnings about them. Nothing is stored."""
        from shunter.services.estimates import estimate

        with check_file(rows, self.config.models, options, self.config.permissions) as file:
            unpaid = batches.unpaid(self.database, file)
            found = estimate(self.config, self.database, file, unpaid, _quality(options.get("quality")))
        open_ended = (
            "A row with tools or a strategy is counted as one call, and may make many; see --sample and --budget."
        )
        return found, (*self.config.warnings, *file.warnings, *[open_ended] * file.open_ended)

    def project(self, batch: str) -> Projection:
        from shunter.services.estimates import project

        return project(self.config, self.database, number_of("batch", batch))

    def wait(self, batch: str, on_progress: Callable[[Progress], None] = _ignore) -> None:
        waiting.watch(self.database, number_of("batch", batch), on_progress, unattended_s=self.settings.lease_s)

    def has_stopped(self, batch: str) -> bool:
        with contextlib.suppress(UnavailableError), self.database.read() as connection:
            row = batch_reports.find(connection, number_of("batch", batch))
            unattended = (
                not row.submitted and max(row.foreground_until, row.created_at) + self.settings.lease_s < row.now
            )
            return bool(row.finished_at or row.pause or unattended)
        return False

    def rows(self, batch: str) -> Iterator[RowResult]:
        self._require_loaded(batch)
        return results.rows(self.database, number_of("batch", batch))

    def check_destination(self, batch: str, out: File) -> None:
        with self.database.read() as connection:
            check_output(out, [*batch_reports.inputs(connection, number_of("batch", batch)), *self._own_files()])

    def write(self, batch: str, out: File, *, finished_only: bool = False) -> None:
        with self.database.read() as connection:
            layout = batch_reports.layout(connection, number_of("batch", batch))
        write_results(out, layout, (row for row in self.rows(batch) if row.result.finished or not finished_only))

    def progress(self, batch: str) -> Progress:
        with self.database.read() as connection:
            progress = batch_reports.progress(connection, number_of("batch", batch))
        return replace(progress, why=self.blockers(batch))

    def latest(self, count: int) -> list[Progress]:
        with self.database.read() as connection:
            numbers = batch_reports.latest(connection, count)
        return [self.progress(batch_id(number)) for number in numbers]

    def receipt(self, batch: str) -> Receipt:
        with self.database.read() as connection:
            receipt = batch_reports.receipt(connection, number_of("batch", batch))
        return replace(receipt, why=self.blockers(batch))

    def explanation(self, task: str) -> Explanation:
        with self.database.read() as connection:
            return results.explanation(connection, number_of("task", task))

    def feedback(self, task: str, outcome: str | None, rating: int | None) -> None:
        number, score = number_of("task", task), feedback_score(outcome, rating)
        with self.database.write() as connection:
            if not scoring.rescore(connection, number, score=score):
                state = results.result(connection, number).state
                raise InputError(f"{task_id(number)} has no answer to judge; it is {state}.")

    def feedback_from(self, file: File) -> int:
        """All of the file is taken, or none of it."""
        labels, field = read_labels(file), self.config.answer_field
        with self.database.write() as connection:
            for label in sorted(labels, key=lambda label: label.task):
                if not scoring.rescore(
                    connection, label.task, score=label.score, expected=label.expected, answer_field=field
                ):
                    raise InputError(f"{label.place}: {task_id(label.task)} does not exist or has no answer to judge.")
        return len(labels)

    def write_disagreements(self, batch: str, out: File) -> int:
        self.check_destination(batch, out)
        number = number_of("batch", batch)
        with self.database.read() as connection:
            models = batch_reports.models_asked(connection, number)
        return write_disagreements(out, models, scoring.disagreements(self.database, number))

    def profiles(self) -> "Snapshot":
        from shunter.workers.snapshots import LatestSnapshot

        with self.database.read() as connection:
            return LatestSnapshot().refresh(connection)

    def index_size(self) -> int:
        with self.database.read() as connection:
            return learning.index_size(connection)

    def route(self, prompt: str, fields: Mapping[str, Json], quality: float | None) -> Decision:
        """The decision that a router would make now. No model is called and nothing is stored."""
        from shunter.routing.decide import decide
        from shunter.routing.shortlist import shortlist
        from shunter.routing.situation import Situation
        from shunter.workers.hydration import hydrate_request
        from shunter.workers.snapshots import LatestWorkloads, sensitivity_shift_for

        request, _ = single_task(self.config.models, prompt, fields, self.config.permissions)
        policy, snapshot = self.config.policy, self.profiles()
        with self.database.read() as connection:
            whole = hydrate_request(connection, self.config, request)
            situation = Situation(
                whole.request,
                history=whole.history,
                cached_prefix=whole.cached_prefix,
                sensitivity_shift=sensitivity_shift_for(connection),
            )
            task = shortlist(policy, replace(situation, quality=_quality(quality)), snapshot)
            return decide(policy, [task], functools.partial(LatestWorkloads().get, connection), random.Random())[0]

    def store(
        self,
        rows: FileOrRows,
        options: BatchOptions,
        key: ApiKey | None = None,
        *,
        sample: int | None = None,
        salt: str | None = None,
    ) -> tuple[Submission, frozenset[str]]:
        """A batch that does not run yet, and the models that it can reach. A `salt` sets it apart from its twins."""
        config = self.config
        permissions = config.permissions.to(key)
        quality, run_options = _quality(options.get("quality")), RunOptions.read(options, permissions)
        if check := options.get("check"):
            config.check(check)
        with check_file(rows, config.models, options, permissions) as file:
            file = replace(file, fingerprint=digest(file.fingerprint, salt)) if salt else file
            batch = batches.store(self.database, file, run_options, quality, config.answer_field, sample)
        warnings = [*self.config.warnings, *file.warnings]
        with self.database.read() as connection:
            done = batch_reports.progress(connection, batch).done
            gone = batch_reports.models_called(connection, batch) - {
                (m.name, m.upstream) for m in self.config.models.values()
            }
            others = ", ".join(map(batch_id, batch_reports.submitted_before(connection, batch)))
        if gone:
            names = ", ".join(sorted(f"{name} ({upstream})" for name, upstream in gone))
            warnings.append(
                f"Answers are reused from {names}, which the config no longer has; a new --scope asks afresh."
            )
        if others and done < file.total and not self.settings.broker_url:
            warnings.append(f"The workers will also run what was submitted earlier: {others}.")
        return Submission(batch_id(batch), file.total, done, file.skipped, tuple(warnings)), file.models

    def _run_in_foreground(
        self,
        submission: Submission,
        models: Collection[str],
        out: File | None,
        on_progress: Callable[[Progress], None],
        *,
        finished_only: bool = False,
    ) -> Receipt:
        if submission.reused < submission.rows:
            from shunter.services.supervision.foreground import run_in_foreground

            batch = number_of("batch", submission.batch)
            run_in_foreground(self.settings, self.config, self.database, batch, models, on_progress)
        if out is not None:
            self.write(submission.batch, out, finished_only=finished_only)
        return self.receipt(submission.batch)

    def _recall(self, name: str, count: int) -> None:
        """Take the next step of a model's provider batches, so that `cancel` reaches them though no worker runs."""
        from shunter.providers import provider_for
        from shunter.workers.provider_batches.poll import BatchPoller, settings_for_collecting

        with self.database.read() as connection:
            config, model = self.config, self.config.models.get(name)
            current = (
                (config, model, provider_for(model)) if model else settings_for_collecting(connection, config, name)
            )
        poller = BatchPoller(self.database, self.settings.lease_s, lambda: current)
        for _ in range(count):
            poller.advance()

    def _require_loaded(self, batch: str) -> None:
        with self.database.read() as connection:
            row = batch_reports.find(connection, number_of("batch", batch))
        if row.loaded < row.total:
            raise InputError(f"{batch} is not fully stored. If its submit or its pruning was cut short, repeat that.")

    def _own_files(self) -> list[File | None]:
        return [self.settings.config_path, self.settings.home / "shunter.db"]


def _quality(given: float | None) -> float | None:
    return None if given is None else float(parameters.read("quality", given))
