"""The worker on a model's queue: claims a task, hydrates it, makes the call and stores the result."""

import random
import threading
import time
from collections.abc import Sequence

import sqlalchemy as sa

from shunter.config.loading import Config
from shunter.logs import describe, log
from shunter.providers.base import Attempt, Fault, Provider, Remedy
from shunter.storage import conversations, learning, ledger, lifecycle
from shunter.storage.database import Database
from shunter.storage.ledger import Settlement
from shunter.storage.lifecycle import Task
from shunter.tasks import answers
from shunter.tasks.errors import UnavailableError
from shunter.tasks.ids import task_id
from shunter.tasks.messages import say
from shunter.tasks.model import Model
from shunter.tasks.money import to_usd
from shunter.tasks.outcome import Ending, Failure, Outcome, Reply, Verdict, judge
from shunter.tasks.prompt import Prompt, fit
from shunter.tasks.states import LEARN, Ticket, model_queue
from shunter.workers.broker import Publisher
from shunter.workers.next_step import Again, Elsewhere, next_step

_KEEP_REPLY_S = 600
_WARN_EVERY_S = 60
_CALLBACKS_EVERY_S = 0.2


class Caller:
    def __init__(
        self,
        database: Database,
        config: Config,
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
                history = conversations.history(connection, task.request.conversation, self._config.history)
                prompt = fit(task.request, history, self._model, task.spent)
                call = ledger.open_call(connection, ticket.task, self._model, prompt.worst_cost(self._model))
            with self._lock:
                self._held.add(task.ticket)
            try:
                self._keep(task, call, *self._call(task, prompt))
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

    def _call(self, task: Task, prompt: Prompt) -> tuple[Verdict | Fault, Settlement]:
        started = time.monotonic()
        try:
            attempt = self._provider.call(prompt)
        except Exception as error:
            attempt = Attempt(Fault(Remedy.MOVE, "internal_error", describe(error), maybe_billed=True), ())
        latency_s = time.monotonic() - started
        end, notes = attempt.end, attempt.adjustments
        if isinstance(end, Reply):
            try:
                verdict = judge(task.request, end)
            except Exception as error:
                # Left to escape, this would have the call made and paid for again.
                failure = Failure(Ending.INVALID, f"The reply could not be checked: {describe(error)}")
                verdict = Verdict(Ending.INVALID, end, failure)
            cost = self._model.prices.cost(end.usage)
            return verdict, Settlement(verdict.ending, cost, latency_s, notes, end.usage, verdict.failure)
        ending, cost = (Ending.UNKNOWN, prompt.worst_cost(self._model)) if end.maybe_billed else (Ending.ERROR, 0)
        return end, Settlement(ending, cost, latency_s, notes, None, Failure(end.code, end.message))

    def _keep(self, task: Task, call: int, end: Verdict | Fault, settlement: Settlement) -> None:
        """The reply is paid for, so it is worth waiting for a database that is away."""
        name, failure = task_id(task.ticket.task), settlement.failure
        outcome = self._outcome(task, end, settlement)
        deadline = time.monotonic() + _KEEP_REPLY_S
        while True:
            try:
                with self._database.write() as connection:
                    still_ours = self._advance(connection, task, end, failure, outcome.score)
                    telling = not isinstance(end, Fault) or end.remedy not in (Remedy.WAIT, Remedy.ADJUST)
                    if ledger.settle(connection, call, settlement) and still_ours and telling:
                        learning.record(connection, outcome)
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

    def _advance(
        self,
        connection: sa.Connection,
        task: Task,
        end: Verdict | Fault,
        failure: Failure | None,
        score: float | None,
    ) -> bool:
        ticket, request = task.ticket, task.request
        verdict = end if isinstance(end, Verdict) else None
        if failure is None:
            assert verdict
            reference = self._config.models.get(task.reference, self._model)
            if not lifecycle.succeed(connection, ticket, verdict, score, reference.prices.cost(verdict.reply.usage)):
                return False
            if request.conversation:
                turn = (*request.messages, say("assistant", verdict.reply.text or ""))
                conversations.append(connection, request.conversation, ticket.task, turn)
            return True
        failure = Failure(failure.code, f"{self._model.name}: {failure.message}")
        match next_step(task, end, self._rng):
            case Again(wait_s, attempts):
                return lifecycle.postpone(connection, ticket, wait_s, attempts)
            case Elsewhere():
                return lifecycle.reroute(connection, ticket, (*task.failed_models, self._model.name), failure, verdict)
            case _:
                return lifecycle.fail(connection, ticket, failure, verdict)

    def _outcome(self, task: Task, end: Verdict | Fault, settlement: Settlement) -> Outcome:
        about = task.ticket.task, self._model.name, task.category, task.signature
        if isinstance(end, Fault):
            return Outcome(*about, succeeded=False)
        score = None
        if task.expected is not None:
            score = 0 if end.failure else answers.score(end.reply.text or "", task.expected, self._config.answer_field)
        return Outcome(*about, end.ending is Ending.ANSWERED, settlement.latency_s, end.reply.usage.output, score)
