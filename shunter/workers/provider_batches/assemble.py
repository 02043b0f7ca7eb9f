"""Making parcels of the tasks that are gathered for a model, or sending them live when time or money is short."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import sqlalchemy as sa

from shunter.config.loading import Config
from shunter.logs import log
from shunter.providers.batch.base import BatchClient
from shunter.providers.remote import RemoteProvider
from shunter.storage.billing import budgets, ledger
from shunter.storage.database import Database
from shunter.storage.queue import pools, provider_batches, queues
from shunter.storage.queue.provider_batches import Status
from shunter.storage.queue.queues import Task
from shunter.storage.sql import Row
from shunter.storage.writes import Writes
from shunter.tasks.errors import UnavailableError
from shunter.tasks.ids import batch_id
from shunter.tasks.model import Model
from shunter.tasks.money import discounted
from shunter.tasks.plans.schedule import Schedule
from shunter.tasks.prompts.prompt import USUAL_OUTPUT_TOKENS
from shunter.workers.model.throttle import Throttle, amounts
from shunter.workers.provider_batches.rows import CHUNK, batched_call, key_of
from shunter.workers.snapshots import LatestSnapshot

# Well under every provider's limit. Several parcels come back sooner than one, and each fits in memory.
_MOST_ROWS = 10_000
_QUIET_S, _LONGEST_GATHERING_S = 0.4, 30
_USUAL_LATENCY_S = 10
_MOST_SUBMISSIONS_A_CALL = 2
_REST_S = 600
_FIRST_PAUSE_S = 0.5
_SHORT_OF_MONEY = "a budget limits how many rows wait for half price; a lower max_tokens lets more go at once"


class Assembler:
    def __init__(self, database: Database, lease_s: float) -> None:
        self._database, self._lease_s = database, lease_s
        self._latest = LatestSnapshot()
        self._most_tokens, self._pause_s, self._refused_at, self._rests_until = math.inf, 0.0, 0.0, 0.0
        self._warned = set[int]()

    def lower_token_limit(self, tokens: int) -> None:
        """The provider has refused so many queued tokens. Others may fill the queue, so the limit is soon forgotten."""
        self._most_tokens, self._refused_at = max(1, min(self._most_tokens, tokens // 2)), time.monotonic()
        self._pause_s = min(_REST_S / 2, 2 * self._pause_s or _FIRST_PAUSE_S)

    def rest(self) -> None:
        """The batch API refuses the model or the account, so tasks run live for a while."""
        self._rests_until = time.monotonic() + _REST_S

    def assemble(self, config: Config, model: Model, provider: RemoteProvider, batch_client: BatchClient) -> None:
        with self._database.read() as connection:
            waiting = provider_batches.waiting_batches(connection, model.name)
        if (calm_s := time.monotonic() - self._refused_at) > _REST_S:
            self._most_tokens, self._pause_s = math.inf, 0
        for batch, schedule in waiting:
            with self._database.write() as connection:
                ready = self._is_ready(connection, config, model, batch, schedule) and calm_s > self._pause_s
                room = min(self._most_tokens, model.batch_tokens or math.inf) - (
                    queued := provider_batches.queued_tokens(connection, model.name)
                )
            if ready and (room > 0 or not queued):
                self._fill(config, provider, batch, _Draft(model, batch_client, room, alone=not queued))

    def _is_ready(
        self, connection: sa.Connection, config: Config, model: Model, batch: int, schedule: Schedule | None
    ) -> bool:
        shared = pools.by_model(connection)[model.name]
        # A routed row may have to go on to the reference, which may be the slower.
        callers = {model.name, config.reference if schedule and schedule.routed else model.name} & config.models.keys()
        tokens = provider_batches.usual_tokens(connection, model.name, batch)
        if (
            schedule
            and not schedule.gone_live
            and any(
                schedule.must_go_live(self._seconds_a_call(connection, config.models[name], tokens, schedule))
                for name in callers
            )
        ):
            log.warning("the deadline is near, so the rest runs live", batch=batch_id(batch), model=model.name)
            provider_batches.go_live(connection, batch)
            schedule = None
        closed = not model.batch_api or time.monotonic() < self._rests_until or shared.control.mode == "draining"
        if closed or not (schedule and schedule.uses_batch_api):
            provider_batches.release_gathered(connection, model.name, batch)
            return False
        count, newest_s, oldest_s, routing = provider_batches.gathering(connection, model.name, batch)
        complete = (
            count >= _MOST_ROWS
            or oldest_s > min(_LONGEST_GATHERING_S, schedule.span_s / 20)
            or (newest_s > _QUIET_S and not routing)
        )
        return bool(count) and complete and shared.control.slots != 0

    def _seconds_a_call(self, connection: sa.Connection, model: Model, tokens: float, schedule: Schedule) -> float:
        """At the live pool's best pace. A short deadline suggests a quick model, until it has been timed."""
        if (shared := pools.by_model(connection).get(model.name)) is None:
            return 0
        profile, limits = self._latest.refresh(connection).profile(model.name), Throttle(**shared.throttle).limits
        slots = shared.control.size or (model.concurrency_range or [0])[-1] or shared.slots.usual or model.concurrency
        output = max((mean.value or 0 for mean in profile.output_tokens.values()), default=USUAL_OUTPUT_TOKENS)
        used = amounts(1, tokens, output)
        latency_s = profile.median_latency_s or min(_USUAL_LATENCY_S, schedule.span_s / 100)
        return max([latency_s / slots, *(60 * used[meter] / limit for meter, limit in limits.items())])

    def _fill(self, config: Config, provider: RemoteProvider, batch: int, draft: "_Draft") -> None:
        """Each call gets its row in the ledger, and its worst case from the budgets, before anything is sent."""
        model = draft.model
        while not draft.full:
            with self._database.write() as connection:
                some = provider_batches.gathered(connection, model.name, batch, min(CHUNK, _MOST_ROWS - draft.rows))
                with Writes(connection) as writes:
                    added, live = self._add_some(writes, config, provider, queues.by_id(connection, some), draft)
                provider_batches.release(connection, live)
                draft.full |= len(some) < CHUNK or draft.rows >= _MOST_ROWS
                if draft.provider_batch:
                    provider_batches.add_tasks(connection, draft.provider_batch.id, added)
                    status, due_in_s = (Status.UPLOADING, 0) if draft.full else (Status.ASSEMBLING, self._lease_s)
                    if not provider_batches.change(
                        connection, draft.provider_batch, due_in_s, rows=draft.rows, tokens=draft.tokens, status=status
                    ):
                        raise UnavailableError("The lease on a parcel has passed.")

    def _add_some(
        self, writes: Writes, config: Config, provider: RemoteProvider, tasks: Sequence[Task], draft: "_Draft"
    ) -> tuple[list[int], list[int]]:
        """The tasks that are in the parcel, and those that must run live."""
        connection = writes.connection
        model, ids, added, live = draft.model, ledger.new_rows(connection, len(tasks)), list[int](), list[int]()
        paying = (
            budgets.lock_for(connection, tasks, writes.now, config.daily_budget).paying_for(tasks[0]) if tasks else []
        )
        in_flight = [budgets.in_flight(connection, budget) for budget in paying]
        # Parcels hold at most half of what is unspent. The rest is for live calls, and for a parcel's loss.
        spare = min(
            ((budget.left - away) / 2 for budget, away in zip(paying, in_flight, strict=True)), default=math.inf
        )
        for task in tasks:
            number, batched = task.ref.task, batched_call(connection, config, model, task, budgeted=bool(paying))
            size = (
                len(draft.batch_client.line(key_of("-" * 40, 10**12), provider.body_for(batched.prompt))) + 1
                if batched
                else 0
            )
            if batched is None or task.retries >= _MOST_SUBMISSIONS_A_CALL or size > draft.batch_client.most_bytes:
                live.append(number)
                continue
            worst = discounted(batched.prompt.worst_cost(model))
            if (short := worst > spare) and task.batch and task.batch not in self._warned:
                self._warned.add(task.batch)
                log.warning(_SHORT_OF_MONEY, batch=batch_id(task.batch), model=model.name)
            if not short and draft.take(batched.prompt.input_tokens, size):
                draft.provider_batch = draft.provider_batch or provider_batches.begin(
                    connection, model.name, self._lease_s
                )
                ledger.open_call(
                    writes,
                    next(ids),
                    number,
                    model,
                    worst,
                    batched.purpose,
                    paying,
                    provider_batch=draft.provider_batch.id,
                )
                added.append(number)
                spare -= worst
            elif draft.rows or (any(in_flight) if short else not draft.alone):
                draft.full = True
                break
            else:
                # No room will come back, and the live pool can make a small budget stretch.
                live.append(number)
        return added, live


@dataclass(slots=True)
class _Draft:
    """A parcel while it is filled."""

    model: Model
    batch_client: BatchClient
    room: float
    """In tokens."""
    alone: bool
    """Whether the provider has nothing else of this model's."""
    provider_batch: Row | None = None
    rows: int = 0
    tokens: int = 0
    size: int = 0
    full: bool = False

    def take(self, tokens: int, size: int) -> bool:
        only_one = self.alone and not self.rows and tokens <= (self.model.batch_tokens or tokens)
        if fits := (self.tokens + tokens <= self.room or only_one) and self.size + size <= self.batch_client.most_bytes:
            self.rows, self.tokens, self.size = self.rows + 1, self.tokens + tokens, self.size + size
        return fits
