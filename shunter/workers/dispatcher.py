"""Moves tasks from SQL onto the queues, and repairs whatever a crash left behind."""

from collections.abc import Callable, Mapping, Sequence

from sqlalchemy.exc import IntegrityError

from shunter.config.loading import Config
from shunter.logs import log
from shunter.storage import chunks, counting, dispatch, parcels, pools, statistics, stopping
from shunter.storage.database import Database
from shunter.storage.sql import now
from shunter.tasks.ids import task_id
from shunter.tasks.states import CLASSIFY, TaskRef, model_queue
from shunter.workers.broker import Publisher
from shunter.workers.live_config import LiveConfig
from shunter.workers.model.breaker import down

_SOONEST_S, _LATEST_S, _IDLE_S = 0.02, 0.1, 0.5
_REPAIR_EVERY_S = 1.0
_ABSENCE_S = 3.0
_TIDY_EVERY_S = 15
_SMALLEST_WINDOW = 4
# For so few tasks, the trip through the broker takes longer than routing them in this process.
_FEW = 2


class Dispatcher:
    def __init__(
        self,
        database: Database,
        config: LiveConfig,
        publisher: Publisher,
        lease_s: float,
        to_own_router: Callable[[Sequence[TaskRef]], None],
    ) -> None:
        self._to_own_router = to_own_router
        self._database, self._publisher = database, publisher
        self._config, self._lease_s = config, lease_s
        self._window = _window(config.first, {}, {})
        self._tidied_at, self._pause_s, self._busy = 0.0, _SOONEST_S, True
        self._down: list[str] = []
        self._repaired_at = self._trust_leases_at = 0.0

    def tick(self) -> float:
        batch_apis = [name for name, model in self._config.current.models.items() if model.batch_api]
        try:
            with self._database.write() as connection:
                dispatch.wake(connection)
                active_batches = dispatch.admit(connection, self._window, self._down, batch_apis)
                unsent = dispatch.unsent(connection, self._lease_s)
                self._busy = bool(active_batches or unsent or dispatch.anything_live(connection))
        except IntegrityError:
            return _SOONEST_S  # Another dispatcher started a turn of the same conversation.
        if 0 < len(unsent) <= _FEW and all(queue == CLASSIFY for queue, _ in unsent):
            self._to_own_router([ref for _, ref in unsent])
        else:
            self._publisher.send(unsent)
        # Routing costs far less a task in full messages, so a round waits for about a quarter of the window.
        pause_s = self._pause_s * min(1.5, self._window / 4 / (len(unsent) or 0.1))
        self._pause_s = min(_LATEST_S, max(_SOONEST_S, pause_s))
        return self._pause_s if self._busy else _IDLE_S

    def repair(self) -> float:
        with self._database.write() as connection:
            time_now, lapsed = now(connection), []
            # After an outage or a freeze of our own, every lease looks lapsed. Their holders get time to speak.
            if time_now > self._repaired_at + _REPAIR_EVERY_S + _ABSENCE_S:
                self._trust_leases_at = time_now + self._lease_s / 5 + _ABSENCE_S
            if time_now >= self._trust_leases_at:
                lapsed = list(dispatch.take_back(connection))
            shared = pools.by_model(connection)
            held = [model for model, pool in shared.items() if pool.control.mode or pool.control.slots == 0]
            self._down = [*down(shared), *held]
            if stranded := set(held) - self._config.current.models.keys():
                dispatch.reclassify_strays(connection, {*self._config.current.models, *shared} - stranded, parked=False)
            self._window = _window(self._config.current, shared, pools.own_slots(connection))
            dispatch.park(connection)
            more = stopping.sweep(connection)
            if self._busy:
                statistics.refresh(connection)
        self._repaired_at = time_now
        if time_now > self._tidied_at + _TIDY_EVERY_S:
            first_time, self._tidied_at = not self._tidied_at, time_now
            with self._database.write() as connection:
                if not first_time:  # The models' workers have had time to start.
                    parcels.abandon_orphans(connection, pools.staffed(connection))
                counting.fold(connection)
                chunks.discard(connection)
        for task in lapsed:
            log.warning("its worker went silent, so the task is queued again", task=task_id(task))
        return _SOONEST_S if more else _REPAIR_EVERY_S


def _window(config: Config, shared: Mapping[str, pools.Shared], own_slots: Mapping[str, int]) -> int:
    """Twice what the pools can run keeps each of them fed, and no queue long."""
    slots = 0
    for name, model in config.models.items():
        usual = max(model.concurrency, own_slots.get(model_queue(name), 0))
        slots += (name in shared and shared[name].control.slots) or usual
    return max(_SMALLEST_WINDOW, 2 * slots)
