"""The worker on a model's queue: claims a task, hydrates it, makes the call and stores the result."""

import random
import threading
import time
from collections.abc import Sequence
from dataclasses import replace

import sqlalchemy as sa

from shunter.logs import describe, log
from shunter.providers.base import Fault, Provider, Remedy
from shunter.storage import conversations, ledger, lifecycle
from shunter.storage.database import Database
from shunter.storage.ledger import Settlement
from shunter.storage.lifecycle import Task
from shunter.tasks.errors import UnavailableError
from shunter.tasks.ids import task_id
from shunter.tasks.model import Model
from shunter.tasks.money import to_usd
from shunter.tasks.outcome import Failure, Verdict
from shunter.tasks.plan import Step
from shunter.tasks.prompt import Prompt, fit
from shunter.tasks.request import Request
from shunter.tasks.states import LEARN, Ticket, model_queue
from shunter.tasks.visits import judging, tries_of
from shunter.workers.attempts import attempt
from shunter.workers.broker import Publisher
from shunter.workers.following import follow
from shunter.workers.live_config import LiveConfig

_KEEP_REPLY_S = 600
_WARN_EVERY_S = 60
_CALLBACKS_EVERY_S = 0.2


class Caller:
    def __init__(
        self,
        database: Database,
        config: LiveConfig,
        model: Model,
        provider: Provider,
        publisher: Publisher,
        lease_s: float,
    ) -> None:
        self._database, self._config, self._model = database, config, model
        self._provider, self._publisher, self._lease_s = provider, publisher, lease_s
        self._rng = random.Random()
        self._lock = threading.Lock()
        self._held: set[Ticket] = set()
        self._settled: list[Ticket] = []
        self._quiet_until = 0.0

    def handle(self, tickets: Sequence[Ticket]) -> None:
        for ticket in tickets:
            with self._database.write() as connection:
                task = lifecycle.claim(connection, ticket, model_queue(self._model.name), self._lease_s)
                if task is None:
                    continue
                step, request, prompt = self._prepare(connection, task)
                assert task.plan
                purpose = "judge" if step.action == "judge" else task.plan.purpose(step.model, tries_of(task.visits))
                call = ledger.open_call(connection, ticket.task, self._model, prompt.worst_cost(self._model), purpose)
            with self._lock:
                self._held.add(task.ticket)
            try:
                name = request.check
                check = (lambda text, name=name: self._config.current.check(name)(text)) if name else None
                self._keep(task, step, call, *attempt(self._provider, self._model, request, prompt, check))
            finally:
                with self._lock:
                    self._held.discard(task.ticket)
                    self._settled.append(task.ticket)

    def heartbeat(self) -> float:
        with self._lock:
            held = list(self._held)
        if held:
            with self._database.write() as connection:
                lifecycle.renew(connection, held, self._lease_s)
        return self._lease_s / 5

    def call_back(self) -> float:
        """Tell the learner of new outcomes. It also looks by itself, so a lost message only delays it."""
        with self._lock:
            settled, self._settled = self._settled, []
        self._publisher.send((LEARN, ticket) for ticket in settled)
        return _CALLBACKS_EVERY_S

    def _prepare(self, connection: sa.Connection, task: Task) -> tuple[Step, Request, Prompt]:
        assert task.plan
        step, request = task.plan.next(tries_of(task.visits)), task.request
        if step.action == "judge":
            request = judging(request, task.visits[task.plan.top].text or "", task.visits[step.model].text or "")
        elif self._model.logprobs and step.model != task.plan.top:
            request = replace(request, sampling={**request.sampling, "logprobs": True})
        history = conversations.history(connection, request.conversation, self._config.current.history)
        return step, request, fit(request, history, self._model, task.spent)

    def _keep(self, task: Task, step: Step, call: int, end: Verdict | Fault, settlement: Settlement) -> None:
        """The reply is paid for, so it is worth waiting for a database that is away."""
        name, failure = task_id(task.ticket.task), settlement.failure
        deadline = time.monotonic() + _KEEP_REPLY_S
        while True:
            try:
                still_ours = self._store(task, step, call, end, settlement)
                break
            except UnavailableError as error:
                if time.monotonic() > deadline:
                    raise
                log.warning("holding a reply until the database is back", task=name, cause=str(error))
                time.sleep(2)
        log.info(
            "called" if still_ours else "called, but the lease had passed",
            task=name,
            model=self._model.name,
            ending=failure.code if failure else settlement.ending.value,
            cost_usd=to_usd(settlement.cost),
            seconds=round(settlement.latency_s, 3),
        )
        if isinstance(end, Fault) and end.remedy is Remedy.WAIT and time.monotonic() > self._quiet_until:
            self._quiet_until = time.monotonic() + _WARN_EVERY_S
            log.warning("the provider is limiting the rate, so tasks wait", task=name, model=self._model.name)
        if failure:
            log.debug("cause", task=name, message=failure.message)

    def _store(self, task: Task, step: Step, call: int, end: Verdict | Fault, settlement: Settlement) -> bool:
        config = self._config.current
        try:
            with self._database.write() as connection:
                still_ours = follow(connection, config, task, step, end, settlement, self._rng)
                ledger.settle(connection, call, settlement)
        except UnavailableError:
            raise
        except Exception as error:
            # Left to its lease, the task would be called, and paid for, again and again.
            failure = Failure("internal_error", f"The call's result could not be stored: {describe(error)}")
            log.error("failed", task=task_id(task.ticket.task), cause=failure.message)
            with self._database.write() as connection:
                verdict = end if isinstance(end, Verdict) else None
                still_ours = lifecycle.fail(connection, task.ticket, failure, verdict, model=self._model.name)
                ledger.settle(connection, call, settlement)
        return still_ours
