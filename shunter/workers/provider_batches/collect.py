"""Taking a parcel's results into the ledger, and its tasks on through their plans. Doing it twice does no harm."""

import random
from collections.abc import Mapping, Sequence

import sqlalchemy as sa

from shunter.config.loading import Config
from shunter.providers.base import Fault, Remedy
from shunter.providers.http import Response
from shunter.providers.remote import RemoteProvider
from shunter.storage.billing import ledger
from shunter.storage.billing.ledger import Settlement
from shunter.storage.database import Database
from shunter.storage.queue import lifecycle, provider_batches, queues
from shunter.storage.sql import Row
from shunter.tasks.errors import UnavailableError
from shunter.tasks.messages import say
from shunter.tasks.model import Model
from shunter.tasks.money import discounted
from shunter.tasks.outcome import Ending, Failure, Verdict
from shunter.tasks.prompts.prompt import Prompt
from shunter.workers.model.advance import advance
from shunter.workers.model.calls import Call
from shunter.workers.model.send import checked_reply
from shunter.workers.provider_batches.rows import CHUNK, BatchedCall, batched_call, key_of

Outcomes = Mapping[str, Response | None]

_NOTES = ("sent through the batch API",)
# For the reply to a task that has gone on without it, of which only the cost is wanted.
_LATE = Prompt((say("user", "-"),), {}, None, None, 0, 0, 0)


class Collector:
    def __init__(
        self, database: Database, config: Config, model: Model, provider: RemoteProvider, provider_batch: Row
    ) -> None:
        self._database, self._config, self._model, self._provider, self._provider_batch = (
            database,
            config,
            model,
            provider,
            provider_batch,
        )
        self._rng = random.Random()

    def collect(
        self, outcomes: Outcomes, missing: Failure, *, again: bool, counts: bool = True, maybe_billed: bool = False
    ) -> None:
        """A row that was not run ends with the failure `missing`. Its task is gathered `again`, or else runs live."""
        with self._database.read() as connection:
            calls = provider_batches.open_calls(connection, self._provider_batch.id)
        for start in range(0, len(calls), CHUNK):
            some = calls[start : start + CHUNK]
            with self._database.read() as connection:
                batched_calls = self._batched_calls(connection, some)
            # The users' checks run here, outside any transaction.
            ends = {
                call.id: self._end(call, batched_calls.get(call.task_id), outcomes, missing, maybe_billed)
                for call in some
            }
            refs = [batched.task.ref for batched in batched_calls.values()]
            with self._database.write() as connection, lifecycle.lock(connection, refs) as writes:
                ours = set(
                    provider_batches.still_in(connection, self._provider_batch.id, [call.task_id for call in some])
                )
                retried, live = list[int](), list[int]()
                for call in (call for call in some if call.task_id in ours):
                    (end, settlement), batched = ends[call.id], batched_calls.get(call.task_id)
                    if isinstance(end, Verdict) and batched:
                        if batched.task.ref not in writes.locked:
                            raise UnavailableError("A task changed while its provider batch was being read.")
                        lifecycle.unhold(writes, batched.task.ref)
                        made = Call(batched.task, batched.step, batched.request, batched.prompt, call.id)
                        advance(writes, self._config, made, end, settlement, self._rng)
                    else:
                        worth_it = (
                            again
                            if end is None
                            else isinstance(end, Fault) and end.remedy in (Remedy.RETRY, Remedy.ADJUST)
                        )
                        (retried if worth_it else live).append(call.task_id)
                provider_batches.gather_again(connection, retried, counts=counts)
                provider_batches.release(connection, live)
                writes.charges.update(
                    ledger.settle(writes, {call: settlement for call, (_, settlement) in ends.items()})
                )

    def _batched_calls(self, connection: sa.Connection, calls: Sequence[Row]) -> dict[int, BatchedCall]:
        budgeted = {call.task_id: bool(call.budget_keys) for call in calls}
        tasks = queues.by_id(
            connection, provider_batches.still_in(connection, self._provider_batch.id, budgeted, lock=False)
        )
        found = (
            batched_call(connection, self._config, self._model, task, budgeted=budgeted[task.ref.task])
            for task in tasks
        )
        return {batched.task.ref.task: batched for batched in found if batched}

    def _end(
        self, call: Row, batched: BatchedCall | None, outcomes: Outcomes, missing: Failure, maybe_billed: bool
    ) -> tuple[Verdict | Fault | None, Settlement]:
        key = key_of(self._provider_batch.tag, call.id)
        if (response := outcomes.get(key)) is None:
            # The provider says of each row that it did not run. Of a row that it leaves out, nobody knows.
            unknown = maybe_billed and key not in outcomes
            return None, Settlement(
                Ending.UNKNOWN if unknown else Ending.ERROR, call.reserved * unknown, None, _NOTES, None, missing
            )
        made = self._provider.outcome(batched.prompt if batched else _LATE, response)
        end, notes = made.end, (*made.adjustments, *_NOTES)
        if isinstance(end, Fault):
            ending, cost = (Ending.UNKNOWN, call.reserved) if end.maybe_billed else (Ending.ERROR, 0)
            return end, Settlement(ending, cost, None, notes, None, Failure(end.code, end.message))
        name = batched and batched.request.check
        check = (lambda text: self._config.check(name)(text)) if name else None
        verdict, full = (
            checked_reply(batched.request, end, check) if batched else Verdict(Ending.ANSWERED, end),
            self._model.prices.cost(end.usage),
        )
        return verdict, Settlement(
            verdict.ending, discounted(full), None, notes, end.usage, verdict.failure, full - discounted(full)
        )
