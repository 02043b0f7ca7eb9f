"""The throttle, which keeps calls within a provider's rate limits. A model's workers share it through SQL."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

# Calls are spaced evenly, since providers enforce a minute's limit over shorter spans too. They do not
# arrive quite evenly, hence the headroom.
_HEADROOM = 0.95
_CATCH_UP_S = {"requests": 0.1}
_TOKENS_CATCH_UP_S = 1.0
LONGEST_WAIT_S = 3600
_LONGEST_GUESS_S = 20
_SHRINK_FACTOR = 0.7
_GROWTH_A_ROUND = 0.1
_GROWTH_A_SECOND = 0.1
_WIDEST = 5000


def amounts(requests: int, input_tokens: float, output_tokens: float) -> dict[str, float]:
    """Return what calls use of each meter, that is, of each quantity that a provider may limit."""
    tokens = input_tokens + output_tokens
    return {"requests": requests, "tokens": tokens, "input-tokens": input_tokens, "output-tokens": output_tokens}


@dataclass(slots=True)
class Throttle:
    """The state of one rate limit. Times are on the database's clock."""

    configured: Mapping[str, int] = field(default_factory=dict)
    announced: Mapping[str, int] = field(default_factory=dict)
    clocks: dict[str, float] = field(default_factory=dict)
    """For each meter, the time at which its limit will have allowed for all that has been used."""
    closed_until: float = 0
    refused_at: float = 0
    refusals: int = 0
    """Rounds of 429s with no success between them."""
    width: float | None = None
    """The most concurrent calls over all workers. The first 429 sets it, if no limit is configured."""

    @property
    def limits(self) -> dict[str, int]:
        """The lower of the configured and the announced limit, for each meter."""
        both = (self.configured, self.announced)
        return {meter: min(given[meter] for given in both if meter in given) for each in both for meter in each}

    def set_limits(self, now: float, configured: Mapping[str, int], announced: Mapping[str, int]) -> None:
        """Update the limits, and rescale the wait for what has already been used to the new rate."""
        before, self.configured, self.announced = self.limits, configured, {**self.announced, **announced}
        self.clocks = {
            meter: clock if limit == before[meter] else now + (clock - now) * before[meter] / limit
            for meter, clock in self.clocks.items()
            if meter in before and (limit := self.limits.get(meter))
        }

    def wait_s(self, now: float) -> float:
        return max(0, self.closed_until - now, *(self.clocks.get(meter, 0) - now for meter in self.limits))

    def slots(self, now: float) -> int | None:
        """Return the most concurrent calls, which grows back with time after a 429, or None if there is no limit."""
        if self.width is None:
            return None
        width = math.floor(self.width + _GROWTH_A_SECOND * max(0, now - max(self.refused_at, self.closed_until)))
        return width if width < _WIDEST else None

    def room(self, now: float, in_flight: int) -> float:
        """Return how many calls may start now. A limit on tokens may stop them sooner."""
        if self.wait_s(now):
            return 0
        slots, rpm = self.slots(now), self.limits.get("requests")
        paced = 1 + (now - self._paid_until("requests", now)) * rpm * _HEADROOM // 60 if rpm else math.inf
        return min(paced, math.inf if slots is None else max(0, slots - in_flight))

    def spend(self, now: float, used: Mapping[str, float]) -> None:
        """Count usage against each meter. A negative amount gives back what a call was expected to use and did not."""
        for meter, limit in self.limits.items():
            self.clocks[meter] = self._paid_until(meter, now) + used[meter] * 60 / (limit * _HEADROOM)

    def close(self, now: float, seconds: float) -> None:
        """Let no call start for the given time."""
        self.closed_until = max(self.closed_until, now + min(seconds, LONGEST_WAIT_S))

    def refused(self, now: float, started: float, retry_after_s: float | None, in_flight: int) -> None:
        """Slow down after a 429. Calls that were in flight together count as one round."""
        if started > self.refused_at:
            if not self.configured:
                self.width = max(1, _SHRINK_FACTOR * min(in_flight, self.slots(now) or in_flight))
            self.refused_at, self.refusals = now, self.refusals + 1
            if retry_after_s is None and self.refusals > 1 and (self.configured or self.width == 1):
                retry_after_s = min(_LONGEST_GUESS_S, 2 ** min(10, self.refusals - 2))
        if retry_after_s:
            self.close(now, retry_after_s)

    def accepted(self) -> None:
        self.refusals = 0
        if self.width is not None:
            self.width += _GROWTH_A_ROUND / self.width

    def _paid_until(self, meter: str, now: float) -> float:
        return max(self.clocks.get(meter, now), now - _CATCH_UP_S.get(meter, _TOKENS_CATCH_UP_S))
