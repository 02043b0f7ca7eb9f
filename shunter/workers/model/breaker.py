"""Whether a model is down. All of its workers share one breaker, through SQL, and the routers read it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from shunter.providers.base import Fault, Remedy
from shunter.storage.queue.pools import Pool

STRIKES = 5

_LONGEST_PROBE_GAP_S = 15
_STALE_AFTER_S = 60
_PROBES_BEFORE_A_PING = 4
_ROWS_A_SECOND_OF_PATIENCE = 20
_LONGEST_PATIENCE_S = 3600


@dataclass(slots=True)
class Breaker:
    """Times are on the database's clock."""

    strikes: int = 0
    down_since: float | None = None
    up_since: float = 0
    answered: bool = False
    """Whether the model has answered since the breaker was last reset."""
    probe_at: float = 0
    probes: int = 0
    confirmed: bool = False
    """Whether a probe has failed too, so that this is no run of bad luck."""
    account: bool = False
    billed: bool = False
    """Whether its failures may be billed, as timeouts are."""
    code: str = ""
    message: str = ""

    @property
    def misconfigured(self) -> bool:
        """A key, a name or an address that has never worked will not start to by itself."""
        return self.confirmed and self.account and not self.answered and self.code != "out_of_quota"

    def room(self, now: float) -> float:
        """How many calls may start now: while the model is down, only a probe that is due."""
        return math.inf if self.down_since is None else int(now >= self.probe_at)

    def is_stale(self, now: float) -> bool:
        """Whether nobody has probed the model for so long that its outage may well be over."""
        return self.down_since is not None and now > self.probe_at + _STALE_AFTER_S

    def failed(self, now: float, started: float, fault: Fault, strikes: int) -> None:
        if started < self.up_since:
            return
        if self.down_since is None:
            self.strikes += strikes
            if self.strikes < STRIKES:
                return
            self.down_since, self.probe_at = now, now + 1
        self.confirmed |= started > self.down_since
        self.account, self.code, self.message = fault.remedy is Remedy.ACCOUNT, fault.code, fault.message
        self.billed = fault.maybe_billed

    def responded(self, now: float, started: float, *, answered: bool) -> None:
        self.answered |= answered
        if self.down_since is not None:
            if started <= self.down_since:
                return
            self.down_since, self.up_since, self.probes, self.confirmed = None, now, 0, False
        self.strikes = 0

    @property
    def wants_ping(self) -> bool:
        """Whether the next probe should be a tiny prompt of our own, and not a task.

        Tasks are the better test. But each failure may cost a worst case, or all that wait may be bad prompts.
        """
        number = self.probes + 1
        return number.bit_count() > 1 if self.billed else number > _PROBES_BEFORE_A_PING and number % 2 == 1

    def probing(self, now: float) -> None:
        self.probes += 1
        self.probe_at = now + min(_LONGEST_PROBE_GAP_S, 2 ** min(10, self.probes))

    def hold_off(self, now: float, asked_s: float) -> None:
        self.probe_at = max(self.probe_at, now + min(asked_s, _LONGEST_PATIENCE_S))

    def waited_out(self, now: float, rows: int, deadline: float | None, configured_s: float | None) -> bool:
        """Whether a batch of so many rows has waited long enough. The more is at stake, the longer it waits."""
        if self.down_since is None or (rows and self.misconfigured):
            return False
        patience_s = min(_LONGEST_PATIENCE_S, rows / _ROWS_A_SECOND_OF_PATIENCE)
        if rows and configured_s is not None:
            patience_s = configured_s
        if deadline is not None:
            patience_s = min(patience_s, (deadline - self.down_since) / 4)
        return now >= self.down_since + patience_s


def strikes_for(fault: Fault, retries: int) -> int:
    """A prompt that breaks the server or trips a firewall counts once, however often it is tried."""
    if fault.remedy is Remedy.ACCOUNT and fault.code != "forbidden":
        return STRIKES if fault.code == "out_of_quota" or not retries else 0
    return 2 if fault.code == "unreachable" else int(not retries)


def down(shared: Mapping[str, Pool]) -> dict[str, Breaker]:
    """The breakers of the models that are known to be down."""
    return {model: Breaker(**pool.breaker) for model, pool in shared.items() if pool.breaker.get("confirmed")}
