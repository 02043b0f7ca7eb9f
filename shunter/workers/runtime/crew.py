"""The workers of one process: one role on Redis, or all of them when embedded."""

import contextlib
import time
import uuid
from collections.abc import Callable, Sequence

from shunter.config.loading import Config
from shunter.config.settings import Settings
from shunter.logs import log
from shunter.storage import dispatch, pools
from shunter.storage.bells import WORK
from shunter.storage.database import Database
from shunter.tasks.errors import UnavailableError
from shunter.tasks.model import Model
from shunter.tasks.states import CLASSIFY, LEARN, TaskRef, model_queue
from shunter.workers.broker import Publisher
from shunter.workers.dispatcher import Dispatcher
from shunter.workers.live_config import LiveConfig
from shunter.workers.model.pool import Pool
from shunter.workers.quarantine import SUSPECT, Quarantine
from shunter.workers.runtime.affinity import Affinity
from shunter.workers.runtime.consumer import Consumer
from shunter.workers.runtime.ticker import Ticker


class Crew:
    def __init__(self, settings: Settings, config: Config, database: Database) -> None:
        self._settings, self._database = settings, database
        self.config = LiveConfig(config)
        self._running = False
        self._publisher = Publisher(settings.broker_url)
        self._consumers: list[Consumer] = []
        self._feeders: list[Ticker] = []
        self._keepers: list[Ticker] = []
        self._pools: list[Pool] = []
        self._last_steps: list[Callable[[], object]] = []
        self._listening = contextlib.ExitStack()
        self._name, self._quarantine = uuid.uuid4().hex, Quarantine()
        self._presence = Ticker("the roll call", self._report_present)
        if settings.owns_process:
            self._keepers.append(Ticker("the choice of a core", Affinity(self.config).tick))

    def add_router(self) -> None:
        # Imported late, as is the learner: a model's worker has no use for FAISS.
        from shunter.workers.autoscaler import Autoscaler
        from shunter.workers.orchestrator import Orchestrator
        from shunter.workers.router import Router
        from shunter.workers.webhooks import WebhookSender

        courier = WebhookSender(self._database, self.config)
        with self._database.write() as connection:
            dispatch.reclassify_strays(connection, self.config.first.models)
            dispatch.suspect_unrouted(connection, SUSPECT)
            pools.forget_absent(connection)
        conductor = Ticker("the conductor", Orchestrator(self._database, self.config, self._publisher).tick)
        router = Router(self._database, self.config, self._publisher, conductor.wake)
        dispatcher = Dispatcher(self._database, self.config, self._publisher, self._settings.lease_s, router.hand)
        self._consume(CLASSIFY, router.handle)
        dispatching = Ticker("the dispatcher", dispatcher.tick)
        self._listening.enter_context(self._database.bells.listening(WORK, dispatching.wake))
        self._feeders += [
            dispatching,
            Ticker("the repair of leases", dispatcher.repair),
            router.ticker,
            conductor,
            Ticker("the sizer", Autoscaler(self._database, self.config).tick),
            Ticker("the courier", courier.tick),
        ]
        self._last_steps.append(courier.finish)

    def add_learner(self) -> None:
        from shunter.workers.learner import Learner

        learner = Learner(self._database, self.config, self._settings.lease_s)
        self._consume(LEARN, learner.handle)
        self._keepers.append(Ticker("the learner", learner.tick))
        self._last_steps.append(learner.finish)

    def add_model(self, model: Model, concurrency: int | None = None) -> None:
        pool = Pool(
            self._database, self.config, model, concurrency, self._publisher, self._quarantine, self._settings.lease_s
        )
        self._consume(model_queue(model.name), pool.wake)
        self._listening.enter_context(self._database.bells.listening(model_queue(model.name), pool.feeder.wake))
        self._pools.append(pool)
        self._feeders += [pool.feeder, pool.shipper.ticker]
        self._keepers += pool.keepers
        self._last_steps.insert(0, pool.finish)
        if self._running:
            self._consumers[-1].start()
            for ticker in (*pool.keepers, pool.feeder, pool.shipper.ticker):
                ticker.start()
            self._presence.wake()

    def start(self) -> None:
        self._running = True
        for consumer in self._consumers:
            consumer.start()
        for ticker in (self._presence, *self._keepers, *self._feeders):
            ticker.start()
        log.info("ready", queues=[consumer.queue for consumer in self._consumers])

    def check(self) -> None:
        for consumer in self._consumers:
            consumer.watch()
            if not consumer.alive:
                raise UnavailableError(f"The worker on the queue {consumer.queue} has stopped; see its log above.")

    def stop(self, patience_s: float) -> bool:
        """Take no more tasks, and wait for the calls in flight. False if some were left unfinished."""
        self._listening.close()
        for consumer in self._consumers:
            consumer.stop_taking()
        for feeder in self._feeders:
            feeder.stop()
        deadline = time.monotonic() + patience_s
        parts: list[Consumer | Pool] = [*self._consumers, *self._pools]
        drained = [part.drain(deadline - time.monotonic()) for part in parts]
        for keeper in (*self._keepers, self._presence):
            keeper.stop()
        # On Redis, Celery takes a second to notice, and a worker's own process is about to end anyway.
        for consumer in () if self._settings.owns_process and self._settings.broker_url else self._consumers:
            if not consumer.busy:
                consumer.close()
        with contextlib.suppress(UnavailableError):
            for step in self._last_steps:
                step()
            self._report_present(staying=False)
        self._publisher.close()
        return all(drained)

    def _consume(self, queue: str, handle: Callable[[Sequence[TaskRef]], None]) -> None:
        self._consumers.append(Consumer(self._settings.broker_url, queue, handle))

    def _report_present(self, *, staying: bool = True) -> float:
        slots = {model_queue(pool.model.name): pool.model.concurrency for pool in self._pools}
        queues = {consumer.queue: slots.get(consumer.queue, 0) for consumer in self._consumers if staying}
        with self._database.write() as connection:
            pools.report_present(connection, self._name, queues, self._settings.lease_s)
        return self._settings.lease_s / 3
