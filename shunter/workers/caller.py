"""Making one call, and storing what came of it."""

import random
import time
from collections.abc import Callable

from shunter import tracing
from shunter.logs import describe, log
from shunter.providers.base import Fault, Provider, Remedy
from shunter.storage import ledger, lifecycle
from shunter.storage.database import Database
from shunter.storage.ledger import Settlement
from shunter.tasks.errors import UnavailableError
from shunter.tasks.ids import task_id
from shunter.tasks.model import Model
from shunter.tasks.money import Usage, to_usd
from shunter.tasks.outcome import Failure, Verdict
from shunter.workers.attempts import attempt
from shunter.workers.calls import Call, Report
from shunter.workers.following import follow
from shunter.workers.live_config import LiveConfig
from shunter.workers.streaming import Streamer

_WARN_EVERY_S = 60
_STORE_AGAIN_S = 1


class Caller:
    def __init__(
        self, database: Database, config: LiveConfig, model: Model, provider: Provider, streamer: Streamer
    ) -> None:
        self._streamer = streamer
        self._database, self._config, self._model, self._provider = database, config, model, provider
        self._rng = random.Random()
        self._quiet_until: dict[str, float] = {}

    def make(self, call: Call, returned: Callable[[Report], None]) -> None:
        name, check = task_id(call.task.ticket.task), call.request.check
        # Loaded inside the attempt, where a check that is missing fails the task and loses no reply.
        passes = (lambda text: self._config.current.check(check)(text)) if check else None
        emit = self._streamer.emitter(call) if call.streams else None
        end, settlement, allowance = attempt(self._provider, self._model, call.request, call.prompt, passes, emit)
        self._trace(call, settlement)
        fault = end if isinstance(end, Fault) else None
        returned(Report(call, fault, settlement.usage or Usage(), allowance))
        while True:
            try:
                still_ours = self._store(call, end, settlement)
                break
            except UnavailableError as error:
                # The reply is paid for, and no other work can be done without the database anyway.
                self._warn("holding replies until the database is back", task=name, cause=str(error))
                time.sleep(_STORE_AGAIN_S)
        plan = call.task.plan
        if (
            emit
            and still_ours
            and isinstance(end, Verdict)
            and not end.failure
            and plan
            and plan.top == call.step.model
        ):
            self._streamer.settle(call, end.reply)
        log.info(
            "called" if still_ours else "called, but the lease had passed",
            task=name,
            model=self._model.name,
            ending=settlement.failure.code if settlement.failure else settlement.ending.value,
            cost_usd=to_usd(settlement.cost),
            seconds=round(settlement.latency_s or 0, 3),
        )
        if fault and fault.remedy is Remedy.WAIT:
            self._warn("the provider is limiting the rate, so tasks wait", task=name)
        if settlement.failure:
            log.debug("cause", task=name, message=settlement.failure.message)

    def _trace(self, call: Call, settlement: Settlement) -> None:
        usage, failure = settlement.usage or Usage(), settlement.failure
        figures = {"input_tokens": usage.input, "output_tokens": usage.output, "cost_usd": to_usd(settlement.cost)}
        about = {"task": task_id(call.task.ticket.task), "model": self._model.name, "ending": settlement.ending.value}
        tracing.record(
            "call",
            call.task.trace,
            settlement.latency_s or 0,
            str(failure.code) if failure else None,
            **about,
            **figures,
        )

    def _store(self, call: Call, end: Verdict | Fault, settlement: Settlement) -> bool:
        config, ticket = self._config.current, call.task.ticket
        try:
            with self._database.write() as connection:
                still_ours = follow(connection, config, call, end, settlement, self._rng)
                ledger.settle(connection, call.row, settlement)
        except UnavailableError:
            raise
        except Exception as error:
            # Left to its lease, the task would be called, and paid for, again and again.
            failure = Failure("internal_error", f"The call's result could not be stored: {describe(error)}")
            log.error("failed", task=task_id(ticket.task), cause=failure.message)
            with self._database.write() as connection:
                verdict = end if isinstance(end, Verdict) else None
                still_ours = lifecycle.fail(connection, ticket, failure, verdict, model=self._model.name)
                ledger.settle(connection, call.row, settlement)
        return still_ours

    def _warn(self, event: str, **fields: str) -> None:
        if time.monotonic() > self._quiet_until.get(event, 0):
            self._quiet_until[event] = time.monotonic() + _WARN_EVERY_S
            log.warning(event, model=self._model.name, **fields)
