"""The worker on `classify`: picks a model for each task and sends the task to that model's queue."""

import random
from collections.abc import Sequence
from dataclasses import replace

from shunter.config.loading import Config
from shunter.logs import describe, log
from shunter.routing.constraints import NoModelFitsError
from shunter.routing.decide import decide, decide_blind
from shunter.routing.snapshot import Snapshot
from shunter.storage import conversations, lifecycle
from shunter.storage.database import Database
from shunter.tasks.decision import Decision
from shunter.tasks.ids import task_id
from shunter.tasks.messages import Message
from shunter.tasks.outcome import Failure
from shunter.tasks.states import Ticket
from shunter.workers.dispatcher import Dispatcher
from shunter.workers.snapshots import LatestSnapshot


class Router:
    def __init__(self, database: Database, config: Config, dispatcher: Dispatcher) -> None:
        self._database, self._config, self._dispatcher = database, config, dispatcher
        self._latest = LatestSnapshot()
        self._rng = random.Random()

    def handle(self, tickets: Sequence[Ticket]) -> None:
        with self._database.read() as connection:
            snapshot = self._latest.refresh(connection)
            waiting = [
                (task, conversations.history(connection, task.request.conversation, self._config.history))
                for task in lifecycle.unrouted(connection, tickets)
            ]
        if not waiting:
            return
        verdicts = {task.ticket: self._decide(task, history, snapshot) for task, history in waiting}
        with self._database.write() as connection:
            routed = lifecycle.route(connection, verdicts)
        self._dispatcher.send(routed)

    def _decide(self, task: lifecycle.Task, history: tuple[Message, ...], snapshot: Snapshot) -> Decision | Failure:
        name = task_id(task.ticket.task)
        situation = replace(
            self._config.situation(task.request, task.quality, history),
            failed_models=task.failed_models,
            spent=task.spent,
            will_be_scored=task.expected is not None,
        )
        try:
            try:
                decision = decide(situation, snapshot, self._rng)
            except NoModelFitsError:
                raise
            except Exception as error:
                log.error("routing failed", task=name, cause=describe(error))
                decision = decide_blind(situation)
        except NoModelFitsError as error:
            failure = task.last_failure or Failure("no_model_fits", str(error))
            log.info("failed", task=name, code=failure.code)
            return failure
        log.info("routed", task=name, model=decision.model, category=decision.features.category)
        return decision
