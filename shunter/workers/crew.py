"""The workers of one process: one role on Redis, or all of them when embedded."""

import contextlib
import time
from collections.abc import Callable, Sequence

from shunter.config.loading import Config
from shunter.config.settings import Settings
from shunter.logs import log
from shunter.providers import provider_for
from shunter.storage import dispatch, learning
from shunter.storage.database import Database
from shunter.tasks.errors import UnavailableError
from shunter.tasks.model import Model
from shunter.tasks.states import CLASSIFY, LEARN, Ticket, model_queue
from shunter.workers.broker import Publisher
from shunter.workers.caller import Caller
from shunter.workers.consumer import Consumer
from shunter.workers.dispatcher import Dispatcher
from shunter.workers.live_config import LiveConfig
from shunter.workers.ticker import Ticker

_SMALLEST_WINDOW = 4


class Crew:
    def __init__(self, settings: Settings, config: Config, database: Database) -> None:
        self._settings, self._database = settings, database
        self.config = LiveConfig(config)
        self._running = False
        self._publisher = Publisher(settings.broker_url)
        self._consumers: list[Consumer] = []
        self._feeders: list[Ticker] = []
        self._keepers: list[Ticker] = []
        self._last_steps: list[Callable[[], object]] = []

    def add_router(self) -> None:
        # Imported late, as is the learner: a model's worker has no use for FAISS.
        from shunter.workers.router import Router

        # Twice what the pools can run keeps each of them fed, and no queue long.
        window = max(_SMALLEST_WINDOW, 2 * sum(model.concurrency for model in self.config.first.models.values()))
        dispatcher = Dispatcher(self._database, self._publisher, window, self._settings.lease_s)
        with self._database.write() as connection:
            dispatch.reclassify_strays(connection, self.config.first.models)
        self._consume(CLASSIFY, 1, Router(self._database, self.config, dispatcher).handle)
        self._feeders.append(Ticker("the dispatcher", dispatcher.tick))

    def add_learner(self) -> None:
        from shunter.workers.learner import Learner

        learner = Learner(self._database, self.config, self._settings.lease_s)
        self._consume(LEARN, 1, learner.handle)
        self._keepers.append(Ticker("the learner", learner.tick))
        self._last_steps.append(learner.finish)

    def add_model(self, model: Model) -> None:
        provider = provider_for(model)
        provider.prepare()
        caller = Caller(self._database, self.config, model, provider, self._publisher, self._settings.lease_s)
        self._consume(model_queue(model.name), model.concurrency, caller.handle)
        tickers = [Ticker("the heartbeat", caller.heartbeat), Ticker("the callback", caller.call_back)]
        self._keepers += tickers
        with self._database.write() as connection:
            learning.announce(connection, model_queue(model.name))
        if self._running:
            self._consumers[-1].start()
            for ticker in tickers:
                ticker.start()

    def start(self) -> None:
        self._running = True
        self._resend_queues()
        for consumer in self._consumers:
            consumer.start()
        for ticker in (*self._keepers, *self._feeders):
            ticker.start()
        log.info("ready", queues=[consumer.queue for consumer in self._consumers])

    def check(self) -> None:
        for consumer in self._consumers:
            consumer.watch()
            if not consumer.alive:
                raise UnavailableError(f"The worker on the queue {consumer.queue} has stopped; see its log above.")

    def stop(self, patience_s: float) -> bool:
        """Take no more tasks, and wait for the calls in flight. False if some were left unfinished."""
        for consumer in self._consumers:
            consumer.stop_taking()
        for feeder in self._feeders:
            feeder.stop()
        deadline = time.monotonic() + patience_s
        drained = all(consumer.drain(deadline - time.monotonic()) for consumer in self._consumers)
        for keeper in self._keepers:
            keeper.stop()
        for consumer in self._consumers:
            if not consumer.busy:
                consumer.close()
        with contextlib.suppress(UnavailableError):
            for step in (*self._last_steps, self._resend_queues):
                step()
        self._publisher.close()
        return drained

    def _consume(self, queue: str, concurrency: int, handle: Callable[[Sequence[Ticket]], None]) -> None:
        self._consumers.append(Consumer(self._settings.broker_url, queue, concurrency, handle))

    def _resend_queues(self) -> None:
        with self._database.write() as connection:
            for consumer in self._consumers:
                dispatch.unstamp(connection, consumer.queue)
