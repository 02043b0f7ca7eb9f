"""The objects that all of a worker's steps share."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from shunter.config.live import LiveConfig
from shunter.storage.database import Database
from shunter.workers.runtime.leases import Leases

if TYPE_CHECKING:
    from shunter.broker.publisher import Publisher


@dataclass(frozen=True, slots=True)
class Context:
    database: Database
    config: LiveConfig
    publisher: "Publisher"
    leases: Leases
    lease_s: float
