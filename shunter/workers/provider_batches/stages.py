"""One parcel, taken through its stages as far as it can go now.

The one request that must never be repeated blindly is `create`. `creating` is stored before it, and a parcel that
is found in that stage is looked for at the provider, for a minute, before it is created again.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

from shunter.config.loading import Config
from shunter.logs import log
from shunter.providers.base import Remedy
from shunter.providers.batch import batch_client_for
from shunter.providers.batch.base import BatchApiError, RemoteBatch, expecting_its_format
from shunter.providers.remote import RemoteProvider
from shunter.storage.database import Database
from shunter.storage.queue import provider_batches, queues
from shunter.storage.queue.provider_batches import Status
from shunter.storage.sql import Now, Row
from shunter.tasks.model import Model
from shunter.tasks.outcome import Failure
from shunter.workers.provider_batches.assemble import Assembler
from shunter.workers.provider_batches.collect import Collector
from shunter.workers.provider_batches.rows import CHUNK, batched_call, key_of

_SOONEST_LOOK_S, _LATEST_LOOK_S = 0.3, 30
_CANCEL_S = 600
# Providers end a batch within a day. One that has not answered in a week never will.
_FORGOTTEN_AFTER_S = 7 * 86_400

_NOT_RUN = Failure("not_run", "The provider's batch ended without running it.")


class LeaseLostError(Exception):
    pass


class ProviderBatchRun:
    def __init__(
        self,
        database: Database,
        config: Config,
        model: Model,
        provider: RemoteProvider,
        assembler: Assembler,
        batch: Row,
        lease_s: float,
    ) -> None:
        self._database, self._config, self._model, self._provider = database, config, model, provider
        self._assembler, self.batch, self._lease_s = assembler, batch, lease_s
        self._batch_client, self._collector = (
            batch_client_for(provider),
            Collector(database, config, model, provider, batch),
        )

    def advance(self) -> None:
        self._recall_if_late()
        steps = {
            Status.ASSEMBLING: self._upload,
            Status.UPLOADING: self._upload,
            Status.READY: self._create,
            Status.CREATING: self._find,
            Status.SENT: self._collect,
            Status.CLEARING: self._clear,
        }
        wait_s: float | None = None
        try:
            while wait_s is None and self.batch.status != Status.DONE:
                wait_s = steps[self.batch.status]()
        except BatchApiError as error:
            log.warning("the batch API failed, and is asked again", model=self._model.name, code=error.fault.code)
            wait_s = max(1, self._pause_s(), min(error.fault.wait_s or 0, _LATEST_LOOK_S))
        self._abandon_if_later()
        with self._database.write() as connection:
            # The new epoch voids a renewal that is on its way.
            provider_batches.change(connection, self.batch, wait_s or 0, epoch=self.batch.epoch + 1)

    def _recall_if_late(self) -> None:
        """When none of its tasks can wait for it any more."""
        with self._database.read() as connection:
            schedules = provider_batches.schedules_of(connection, self.batch.id)
        if any(schedule and schedule.waits for schedule in schedules):
            if self.batch.recall_by is not None:
                self._set(recall_by=None)  # The deadline has been moved.
        elif self.batch.recall_by is None:
            self._set(
                recall_by=Now() + min((schedule.cancel_s for schedule in schedules if schedule), default=_CANCEL_S)
            )

    def _abandon_if_later(self) -> None:
        """Only after a look, since after a time with no workers the results may well be there."""
        forgotten = self.batch.now > self.batch.created_at + _FORGOTTEN_AFTER_S
        if self.batch.status != Status.DONE and (forgotten or self.batch.now > (self.batch.recall_by or math.inf)):
            with self._database.write() as connection:
                if provider_batches.abandon(connection, self.batch.id):
                    log.warning(
                        "the provider has not handed a batch back, so its tasks go on without it",
                        model=self._model.name,
                    )
            if forgotten:
                self._set(status=Status.DONE)

    def _upload(self) -> float | None:
        if self.batch.recall_by is not None:
            self._withdraw(_NOT_RUN)
            return None
        with self._refusals(), expecting_its_format():
            earlier = self._batch_client.uploads(self.batch.tag, self.batch.created_at) if self.batch.epoch > 1 else []
            self._set(
                status=Status.READY,
                file=earlier[0] if earlier else self._batch_client.upload(self.batch.tag, self._lines()),
            )
        return None

    def _create(self) -> float | None:
        if self.batch.recall_by is not None:
            self._withdraw(_NOT_RUN)
            return None
        lines = [] if self.batch.file else self._lines()
        self._set(status=Status.CREATING, sent_at=Now(), missed_at=None)
        with self._refusals():
            try:
                with expecting_its_format():
                    remote_id = self._batch_client.create(self.batch.tag, lines, self.batch.file)
            except BatchApiError as error:
                if error.had_no_effect:
                    self._set(status=Status.READY)
                raise
            self._set(status=Status.SENT, remote_id=remote_id, sure=True)
            log.info("sent a batch", model=self._model.name, provider_batch=remote_id, rows=self.batch.rows)
        return _SOONEST_LOOK_S if self.batch.status == Status.SENT else None

    def _find(self) -> float | None:
        with expecting_its_format():
            found = self._batch_client.find(self.batch.tag, self.batch.sent_at, self.batch.rows)
        with self._database.read() as connection:
            others = provider_batches.known_remote_ids(connection, found) | set(self.batch.false_matches or ())
        if ours := [remote_id for remote_id in found if remote_id not in others]:
            self._set(status=Status.SENT, remote_id=ours[0], sure=self._batch_client.keeps_tags, missed_at=None)
            return None
        if self.batch.missed_at is None:
            self._set(missed_at=Now())
        # A request may still be on its way, and a list may lag.
        if (left_s := self.batch.missed_at + 4 * self._lease_s - self.batch.now) > 0:
            return min(left_s, self._lease_s)
        self._set(status=Status.READY, sure=True)
        return None

    def _collect(self) -> float | None:
        remote, outcomes = self._fetch()
        if not remote.ended:
            # A batch that only looks like ours may be someone else's.
            if self.batch.recall_by is not None and self.batch.sure and not self.batch.cancelled:
                self._batch_client.cancel(remote.id)
                self._set(cancelled=True)
            return self._pause_s()
        if not self.batch.sure and not any(key.startswith(self.batch.tag) for key in outcomes):
            self._set(
                status=Status.CREATING, remote_id=None, false_matches=[*(self.batch.false_matches or ()), remote.id]
            )
            return None
        self._collect_results(remote, outcomes)
        self._set(status=Status.CLEARING, sure=True, results=remote.files)
        return None

    def _fetch(self) -> tuple[RemoteBatch, dict[str, Any]]:
        """Look at the batch, and read its results if it has ended. What the provider has lost is left out."""
        remote, outcomes = RemoteBatch(self.batch.remote_id, ended=True), {}
        try:
            with expecting_its_format():
                remote = self._batch_client.look(self.batch.remote_id)
                for key, response in self._batch_client.results(remote) if remote.ended else ():
                    outcomes[key] = response
        except BatchApiError as error:
            if error.fault.code != "not_found":
                raise
            # A provider may be a moment late with a file, so it is asked for a while.
            if self.batch.missed_at is None:
                self._set(missed_at=Now())
            if self.batch.now < self.batch.missed_at + self._lease_s:
                raise
            log.warning("the provider has lost a batch's results, so its rows run again", model=self._model.name)
        return remote, outcomes

    def _collect_results(self, remote: RemoteBatch, outcomes: dict[str, Any]) -> None:
        if remote.problem is None:
            self._collector.collect(outcomes, _NOT_RUN, again=True, maybe_billed=True)
        elif remote.too_large:
            self._make_room()
            self._collector.collect(
                outcomes, Failure("batch_too_large", remote.problem[:300]), again=True, counts=self.batch.rows == 1
            )
        else:
            self._assembler.rest()
            log.warning(
                "the provider failed a batch, so its tasks run live", model=self._model.name, provider_batch=remote.id
            )
            self._collector.collect(outcomes, Failure("batch_failed", remote.problem[:300]), again=False)

    def _clear(self) -> float | None:
        with expecting_its_format():
            uploads = (
                [self.batch.file]
                if self.batch.file
                else self._batch_client.uploads(self.batch.tag, self.batch.created_at)
            )
        for file in (*uploads, *(self.batch.results or ())):
            self._batch_client.delete(file)
        self._set(status=Status.DONE)
        return None

    def _withdraw(self, why: Failure, *, again: bool = False) -> None:
        """For a parcel that the provider is known not to have."""
        self._collector.collect({}, why, again=again, counts=self.batch.rows == 1)
        self._set(status=Status.CLEARING)

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        """A provider that says no for good gets its calls live, where a bad key or a bad request is dealt with."""
        try:
            yield
        except BatchApiError as error:
            fault = error.fault
            if fault.remedy is Remedy.RETRY or (
                fault.remedy is Remedy.WAIT and self.batch.now < self.batch.created_at + 60
            ):
                raise
            if fault.remedy is Remedy.WAIT:
                self._make_room()
            else:
                self._assembler.rest()
                log.warning(
                    "the batch API refuses the model, so its tasks run live", model=self._model.name, code=fault.code
                )
            self._withdraw(Failure(fault.code, fault.message), again=fault.remedy is Remedy.WAIT)

    def _make_room(self) -> None:
        with self._database.read() as connection:
            self._assembler.lower_token_limit(provider_batches.queued_tokens(connection, self._model.name))

    def _lines(self) -> list[bytes]:
        with self._database.read() as connection:
            calls, lines = provider_batches.open_calls(connection, self.batch.id), []
        for start in range(0, len(calls), CHUNK):
            some = {call.task_id: call for call in calls[start : start + CHUNK]}
            with self._database.read() as connection:
                for task in queues.by_id(connection, some):
                    call = some[task.ref.task]
                    if batched := batched_call(
                        connection, self._config, self._model, task, budgeted=bool(call.budget_keys)
                    ):
                        lines.append(
                            self._batch_client.line(
                                key_of(self.batch.tag, call.id), self._provider.body_for(batched.prompt)
                            )
                        )
        self._set(rows=len(lines))
        return lines

    def _pause_s(self) -> float:
        """Looks grow rarer with the parcel's age, but not while it is being recalled."""
        pause_s = min(_LATEST_LOOK_S, (self.batch.now - self.batch.created_at) / 30)
        left_s = (self.batch.recall_by or 0) - self.batch.now
        return max(_SOONEST_LOOK_S, min(pause_s, left_s / 4) if left_s > 0 else pause_s)

    def _set(self, **changes: object) -> None:
        with self._database.write() as connection:
            changed = provider_batches.change(connection, self.batch, self._lease_s, **changes)
        if changed is None:
            raise LeaseLostError
        self.batch = changed
