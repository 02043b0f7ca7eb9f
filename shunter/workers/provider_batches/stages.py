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
from shunter.providers.batch import desk_for
from shunter.providers.batch.base import DeskError, Job, expecting_its_format
from shunter.providers.remote import RemoteProvider
from shunter.storage.database import Database
from shunter.storage.queue import provider_batches, queues
from shunter.storage.queue.provider_batches import Stage
from shunter.storage.sql import Now, Row
from shunter.tasks.model import Model
from shunter.tasks.outcome import Failure
from shunter.workers.provider_batches.assemble import Packer
from shunter.workers.provider_batches.collect import Unpacker
from shunter.workers.provider_batches.rows import CHUNK, key_of, order_for

_SOONEST_LOOK_S, _LATEST_LOOK_S = 0.3, 30
_CANCEL_S = 600
# Providers end a batch within a day. One that has not answered in a week never will.
_FORGOTTEN_AFTER_S = 7 * 86_400

_NOT_RUN = Failure("not_run", "The provider's batch ended without running it.")


class LeaseLostError(Exception):
    pass


class Shipment:
    def __init__(
        self,
        database: Database,
        config: Config,
        model: Model,
        provider: RemoteProvider,
        packer: Packer,
        parcel: Row,
        lease_s: float,
    ) -> None:
        self._database, self._config, self._model, self._provider = database, config, model, provider
        self._packer, self.parcel, self._lease_s = packer, parcel, lease_s
        self._desk, self._unpacker = desk_for(provider), Unpacker(database, config, model, provider, parcel)

    def advance(self) -> None:
        self._recall_if_late()
        steps = {
            Stage.PACKING: self._upload,
            Stage.UPLOADING: self._upload,
            Stage.READY: self._create,
            Stage.CREATING: self._find,
            Stage.SENT: self._collect,
            Stage.CLEARING: self._clear,
        }
        wait_s: float | None = None
        try:
            while wait_s is None and self.parcel.stage != Stage.DONE:
                wait_s = steps[self.parcel.stage]()
        except DeskError as error:
            log.warning("the batch API failed, and is asked again", model=self._model.name, code=error.fault.code)
            wait_s = max(1, self._pause_s(), min(error.fault.wait_s or 0, _LATEST_LOOK_S))
        self._abandon_if_later()
        with self._database.write() as connection:
            # The new epoch voids a renewal that is on its way.
            provider_batches.change(connection, self.parcel, wait_s or 0, epoch=self.parcel.epoch + 1)

    def _recall_if_late(self) -> None:
        """When none of its tasks can wait for it any more."""
        with self._database.read() as connection:
            schedules = provider_batches.schedules_of(connection, self.parcel.id)
        if any(schedule and schedule.waits for schedule in schedules):
            if self.parcel.recall_by is not None:
                self._set(recall_by=None)  # The deadline has been moved.
        elif self.parcel.recall_by is None:
            self._set(
                recall_by=Now() + min((schedule.cancel_s for schedule in schedules if schedule), default=_CANCEL_S)
            )

    def _abandon_if_later(self) -> None:
        """Only after a look, since after a time with no workers the results may well be there."""
        forgotten = self.parcel.now > self.parcel.created_at + _FORGOTTEN_AFTER_S
        if self.parcel.stage != Stage.DONE and (forgotten or self.parcel.now > (self.parcel.recall_by or math.inf)):
            with self._database.write() as connection:
                if provider_batches.abandon(connection, self.parcel.id):
                    log.warning(
                        "the provider has not handed a batch back, so its tasks go on without it",
                        model=self._model.name,
                    )
            if forgotten:
                self._set(stage=Stage.DONE)

    def _upload(self) -> float | None:
        if self.parcel.recall_by is not None:
            self._withdraw(_NOT_RUN)
            return None
        with self._refusals(), expecting_its_format():
            earlier = self._desk.uploads(self.parcel.tag, self.parcel.created_at) if self.parcel.epoch > 1 else []
            self._set(
                stage=Stage.READY, file=earlier[0] if earlier else self._desk.upload(self.parcel.tag, self._lines())
            )
        return None

    def _create(self) -> float | None:
        if self.parcel.recall_by is not None:
            self._withdraw(_NOT_RUN)
            return None
        lines = [] if self.parcel.file else self._lines()
        self._set(stage=Stage.CREATING, sent_at=Now(), missed_at=None)
        with self._refusals():
            try:
                with expecting_its_format():
                    job = self._desk.create(self.parcel.tag, lines, self.parcel.file)
            except DeskError as error:
                if error.had_no_effect:
                    self._set(stage=Stage.READY)
                raise
            self._set(stage=Stage.SENT, job=job, sure=True)
            log.info("sent a batch", model=self._model.name, job=job, rows=self.parcel.rows)
        return _SOONEST_LOOK_S if self.parcel.stage == Stage.SENT else None

    def _find(self) -> float | None:
        with expecting_its_format():
            found = self._desk.find(self.parcel.tag, self.parcel.sent_at, self.parcel.rows)
        with self._database.read() as connection:
            others = provider_batches.known_jobs(connection, found) | set(self.parcel.strangers or ())
        if jobs := [job for job in found if job not in others]:
            self._set(stage=Stage.SENT, job=jobs[0], sure=self._desk.keeps_tags, missed_at=None)
            return None
        if self.parcel.missed_at is None:
            self._set(missed_at=Now())
        # A request may still be on its way, and a list may lag.
        if (left_s := self.parcel.missed_at + 4 * self._lease_s - self.parcel.now) > 0:
            return min(left_s, self._lease_s)
        self._set(stage=Stage.READY, sure=True)
        return None

    def _collect(self) -> float | None:
        job, outcomes = self._fetch()
        if not job.ended:
            # A batch that only looks like ours may be someone else's.
            if self.parcel.recall_by is not None and self.parcel.sure and not self.parcel.cancelled:
                self._desk.cancel(job.id)
                self._set(cancelled=True)
            return self._pause_s()
        if not self.parcel.sure and not any(key.startswith(self.parcel.tag) for key in outcomes):
            self._set(stage=Stage.CREATING, job=None, strangers=[*(self.parcel.strangers or ()), job.id])
            return None
        self._unpack(job, outcomes)
        self._set(stage=Stage.CLEARING, sure=True, results=job.files)
        return None

    def _fetch(self) -> tuple[Job, dict[str, Any]]:
        """Look at the batch, and read its results if it has ended. What the provider has lost is left out."""
        job, outcomes = Job(self.parcel.job, ended=True), {}
        try:
            with expecting_its_format():
                job = self._desk.look(self.parcel.job)
                for key, response in self._desk.results(job) if job.ended else ():
                    outcomes[key] = response
        except DeskError as error:
            if error.fault.code != "not_found":
                raise
            # A provider may be a moment late with a file, so it is asked for a while.
            if self.parcel.missed_at is None:
                self._set(missed_at=Now())
            if self.parcel.now < self.parcel.missed_at + self._lease_s:
                raise
            log.warning("the provider has lost a batch's results, so its rows run again", model=self._model.name)
        return job, outcomes

    def _unpack(self, job: Job, outcomes: dict[str, Any]) -> None:
        if job.problem is None:
            self._unpacker.unpack(outcomes, _NOT_RUN, again=True, maybe_billed=True)
        elif job.too_large:
            self._make_room()
            self._unpacker.unpack(
                outcomes, Failure("batch_too_large", job.problem[:300]), again=True, counts=self.parcel.rows == 1
            )
        else:
            self._packer.rest()
            log.warning("the provider failed a batch, so its tasks run live", model=self._model.name, job=job.id)
            self._unpacker.unpack(outcomes, Failure("batch_failed", job.problem[:300]), again=False)

    def _clear(self) -> float | None:
        with expecting_its_format():
            uploads = (
                [self.parcel.file] if self.parcel.file else self._desk.uploads(self.parcel.tag, self.parcel.created_at)
            )
        for file in (*uploads, *(self.parcel.results or ())):
            self._desk.delete(file)
        self._set(stage=Stage.DONE)
        return None

    def _withdraw(self, why: Failure, *, again: bool = False) -> None:
        """For a parcel that the provider is known not to have."""
        self._unpacker.unpack({}, why, again=again, counts=self.parcel.rows == 1)
        self._set(stage=Stage.CLEARING)

    @contextlib.contextmanager
    def _refusals(self) -> Iterator[None]:
        """A provider that says no for good gets its calls live, where a bad key or a bad request is dealt with."""
        try:
            yield
        except DeskError as error:
            fault = error.fault
            if fault.remedy is Remedy.RETRY or (
                fault.remedy is Remedy.WAIT and self.parcel.now < self.parcel.created_at + 60
            ):
                raise
            if fault.remedy is Remedy.WAIT:
                self._make_room()
            else:
                self._packer.rest()
                log.warning(
                    "the batch API refuses the model, so its tasks run live", model=self._model.name, code=fault.code
                )
            self._withdraw(Failure(fault.code, fault.message), again=fault.remedy is Remedy.WAIT)

    def _make_room(self) -> None:
        with self._database.read() as connection:
            self._packer.pack_less_than(provider_batches.queued_tokens(connection, self._model.name))

    def _lines(self) -> list[bytes]:
        with self._database.read() as connection:
            calls, lines = provider_batches.open_calls(connection, self.parcel.id), []
        for start in range(0, len(calls), CHUNK):
            some = {call.task_id: call for call in calls[start : start + CHUNK]}
            with self._database.read() as connection:
                for task in queues.by_id(connection, some):
                    call = some[task.ref.task]
                    if order := order_for(connection, self._config, self._model, task, budgeted=bool(call.purses)):
                        lines.append(
                            self._desk.line(key_of(self.parcel.tag, call.id), self._provider.body_for(order.prompt))
                        )
        self._set(rows=len(lines))
        return lines

    def _pause_s(self) -> float:
        """Looks grow rarer with the parcel's age, but not while it is being recalled."""
        pause_s = min(_LATEST_LOOK_S, (self.parcel.now - self.parcel.created_at) / 30)
        left_s = (self.parcel.recall_by or 0) - self.parcel.now
        return max(_SOONEST_LOOK_S, min(pause_s, left_s / 4) if left_s > 0 else pause_s)

    def _set(self, **changes: object) -> None:
        with self._database.write() as connection:
            changed = provider_batches.change(connection, self.parcel, self._lease_s, **changes)
        if changed is None:
            raise LeaseLostError
        self.parcel = changed
