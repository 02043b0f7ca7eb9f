"""A model's worker: it keeps its slots full of calls.

A message only wakes it. Which task goes next is settled in SQL at the moment that a slot is free, so that
priorities, limits and budgets apply to the present and not to the time at which a message was sent.
"""

import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from shunter.logs import describe, log
from shunter.providers import provider_for
from shunter.providers.base import Provider
from shunter.storage import controls, lifecycle
from shunter.storage.database import Database
from shunter.tasks.errors import ConfigError
from shunter.tasks.ids import task_id
from shunter.tasks.model import MOST_CONCURRENCY, Model
from shunter.tasks.states import LEARN, TaskRef
from shunter.workers.broker import TASKS_A_MESSAGE, Publisher
from shunter.workers.live_config import LiveConfig
from shunter.workers.model.caller import make_call
from shunter.workers.model.calls import Call, ToolRun
from shunter.workers.model.claim import Slots, Starter
from shunter.workers.model.settler import Settler
from shunter.workers.model.stream import Streamer
from shunter.workers.model.tools import run_tools
from shunter.workers.provider_batches.poll import Shipper
from shunter.workers.quarantine import Quarantine
from shunter.workers.runtime.ticker import UNTIL_WOKEN_S, Lookout, Ticker

_CALLBACKS_EVERY_S = 0.2
_HUNG_AFTER_LEASES = 4


class Pool:
    def __init__(
        self,
        database: Database,
        config: LiveConfig,
        model: Model,
        concurrency: int | None,
        publisher: Publisher,
        quarantine: Quarantine,
        lease_s: float,
    ) -> None:
        """`concurrency` stands in for the config's. Raises `ConfigError` if the model cannot be called."""
        self._database, self._publisher, self._concurrency = database, publisher, concurrency
        self._config, self._quarantine, self._lease_s = config, quarantine, lease_s
        self._configured, self.model = model, replace(model, concurrency=concurrency or model.concurrency)
        self._provider, self._streamer = provider_for(model), Streamer(database)
        self._prepare(self._provider)
        self._starter = Starter(database, config, self.model, quarantine, lease_s)
        self._settler = Settler(database, config, model.name, self._streamer, self._release)
        # Threads are made on demand. The room to spare is for those that hang.
        self._threads = ThreadPoolExecutor(2 * MOST_CONCURRENCY, thread_name_prefix=model.name)
        self._changed = threading.Condition()
        self._calls: dict[TaskRef, Call | ToolRun] = {}
        self._hung_at: dict[TaskRef, float] = {}
        self._settled: list[TaskRef] = []
        self._lookout, self._callback = Lookout(), Ticker("the callback", self._call_back)
        self.shipper = Shipper(database, config, lambda: (self.model, self._provider), lease_s)
        self.feeder = Ticker(f"the worker of {model.name}", self._fill)
        self.keepers = (
            Ticker("the heartbeat", self._heartbeat),
            self._settler.ticker,
            self._callback,
            self._streamer.ticker,
            self.shipper.keeper,
        )

    def wake(self, refs: Sequence[TaskRef]) -> None:
        self.feeder.wake()

    def drain(self, timeout_s: float) -> bool:
        with self._changed:
            drained = self._changed.wait_for(lambda: not self._calls, timeout_s)
        self._threads.shutdown(wait=False)
        return drained

    def finish(self) -> None:
        """Pass on what the last calls showed, such as a wait that the provider asked for."""
        self._settler.close()
        self._starter.start(None)
        self.shipper.finish()

    def _follow_config(self) -> None:
        """Calls in flight end under the settings that they started with."""
        configured = self._config.current.models.get(self.model.name, self._configured)
        if configured is self._configured:
            return
        model, provider = replace(configured, concurrency=self._concurrency or configured.concurrency), self._provider
        try:
            self._prepare(provider := provider_for(model) if model.connection != self.model.connection else provider)
        except ConfigError as error:
            log.warning(
                "the model's new settings are refused, and the old ones stay", model=model.name, cause=str(error)
            )
        else:
            self._starter.use(model)
            self.model, self._provider = model, provider
        self._configured = configured

    def _prepare(self, provider: Provider) -> None:
        """Only a model's worker has its key, so it tells the others whether the settings can be used."""
        refusal = None
        try:
            provider.prepare()
        except ConfigError as error:
            refusal = str(error)
            raise
        finally:
            with self._database.write() as connection:
                controls.note_refusal(connection, self.model.name, refusal)

    def _fill(self) -> float:
        self._follow_config()
        with self._changed:
            busy, interactive = len(self._calls), sum(call.task.interactive for call in self._calls.values())
        started, wait_s = self._starter.start(Slots(busy, interactive))
        with self._changed:
            for call in started:
                self._calls[call.task.ref] = call
                patience_s = call.timeout_s + _HUNG_AFTER_LEASES * self._lease_s
                self._hung_at[call.task.ref] = time.monotonic() + patience_s
        for call in started:
            self._threads.submit(self._run, self.model, self._provider, call)
        if busy or started:
            self._lookout.saw_work()
        return min(wait_s, self._lookout.pause_s)

    def _run(self, model: Model, provider: Provider, call: Call | ToolRun) -> None:
        ref, config = call.task.ref, self._config.current
        try:
            if isinstance(call, Call):
                report = make_call(config, model, provider, self._streamer, call)
                with self._changed:
                    self._hung_at.pop(ref, None)
                self._starter.report(report)
                self._settler.add(report, len(self._calls))
                return
            run_tools(self._database, config, model.name, call)
        except Exception as error:
            log.error("step failed; it will be tried again", task=task_id(ref.task), cause=describe(error))
        self._release([ref])

    def _release(self, refs: Sequence[TaskRef]) -> None:
        with self._changed:
            for ref in refs:
                self._hung_at.pop(ref, None)
                if self._calls.pop(ref, None):
                    self._quarantine.leave()
                    self._settled.append(ref)
            self._changed.notify_all()
        self.feeder.wake()
        self._callback.wake()

    def _heartbeat(self) -> float:
        with self._changed:
            for ref in [ref for ref, moment in self._hung_at.items() if moment < time.monotonic()]:
                # A check that never returns is beyond any timeout. Its lease is left to pass, as at a crash.
                log.error("a call or its check hangs, and is given up", task=task_id(ref.task))
                self._release([ref])
            held = list(self._calls)
        if held:
            with self._database.write() as connection:
                lifecycle.renew(connection, held, self._lease_s)
        return self._lease_s / 5

    def _call_back(self) -> float:
        """Tell the learner of new outcomes. It also looks by itself, so a lost message only delays it."""
        with self._changed:
            settled, self._settled = self._settled, []
        if settled:
            time.sleep(_CALLBACKS_EVERY_S)
            self._publisher.send((LEARN, ref) for ref in settled[-TASKS_A_MESSAGE:])
        return UNTIL_WOKEN_S
