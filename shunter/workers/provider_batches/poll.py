"""A model's dealings with its batch API.

Between two steps a parcel holds no worker, and any worker may take the next.
"""

import contextlib
import time
from collections.abc import Callable

from shunter.providers.desks import desk_for
from shunter.providers.remote import RemoteProvider
from shunter.storage import parcels
from shunter.storage.database import Database
from shunter.storage.parcels import Stage
from shunter.tasks.model import Model
from shunter.workers.live_config import LiveConfig
from shunter.workers.provider_batches.assemble import Packer
from shunter.workers.provider_batches.stages import LeaseLostError, Shipment
from shunter.workers.runtime.ticker import Lookout, Ticker

_AWAY_S, _IDLE_S = 1, 5


class Shipper:
    """`current` gives the model and its provider, which follow the config."""

    def __init__(
        self, database: Database, config: LiveConfig, current: Callable[[], tuple[Model, object]], lease_s: float
    ) -> None:
        self._database, self._config, self._current, self._lease_s = database, config, current, lease_s
        self._packer, self._in_hand = Packer(database, lease_s), list[Shipment]()
        self._lookout, self._packed_at = Lookout(), 0.0
        self.ticker, self.keeper = Ticker("the batch API", self._tick), Ticker("a parcel's lease", self._renew)

    def finish(self) -> None:
        """Clear away the files of what has just been collected, since `run` stops its workers with its batch."""
        while self._advance(only=Stage.CLEARING):
            pass

    def look_without_worker(self, count: int) -> None:
        """At so many of the parcels that are due, so that `cancel` reaches the provider."""
        self.keeper.start()
        try:
            for _ in range(count):
                self._advance()
        finally:
            self.keeper.stop()

    def _tick(self) -> float:
        model, provider = self._current()
        if not isinstance(provider, RemoteProvider):
            return _IDLE_S
        with self._database.read() as connection:
            due, gathered, shipped = parcels.outlook(connection, model.name)
        # With all of its tasks at the provider, only the time to the deadline changes.
        if gathered or (shipped and time.monotonic() > self._packed_at + _AWAY_S):
            self._packer.pack(self._config.current, model, provider, desk_for(provider))
            self._packed_at = time.monotonic()
        if due or gathered or shipped:
            self._lookout.saw_work()
        if (due or gathered) and self._advance():
            return 0
        return self._lookout.pause_s if model.batch_api else _IDLE_S

    def _advance(self, only: Stage | None = None) -> bool:
        model, provider = self._current()
        if not isinstance(provider, RemoteProvider):
            return False
        with self._database.write() as connection:
            parcel = parcels.take(connection, model.name, self._lease_s, only)
        if parcel:
            shipment = Shipment(
                self._database, self._config.current, model, provider, self._packer, parcel, self._lease_s
            )
            self._in_hand = [shipment]
            try:
                with contextlib.suppress(LeaseLostError):
                    shipment.advance()
            finally:
                self._in_hand = []
        return parcel is not None

    def _renew(self) -> float:
        for shipment in self._in_hand:
            with self._database.write() as connection:
                parcels.change(connection, shipment.parcel, self._lease_s)
        return self._lease_s / 5
