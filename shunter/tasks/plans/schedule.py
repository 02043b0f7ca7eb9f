"""When the rows of a batch with a deadline may wait for a provider's batch API, and how many at a time."""

import math
from typing import NamedTuple

_SAMPLE = 200
_FIRST_WAVE = 64
# A sample's plans may have many calls, one after another, and each takes a provider's batch of its own.
_TIME_FOR_A_SAMPLE_S = 6 * 3600
_TOO_SMALL_TO_MATTER = 0.02
_LONGEST_CANCEL_S = 600


class Schedule(NamedTuple):
    """Times are on the database's clock."""

    now: float
    started: float
    deadline: float
    gone_live: bool
    """Whether the time has come to run the rest live."""
    routed: bool
    passed_early_check: bool
    made: int
    learned: int

    @property
    def span_s(self) -> float:
        return max(1e-3, self.deadline - self.started)

    @property
    def waits(self) -> bool:
        """Whether there is still time for what is at a provider."""
        return not self.gone_live and self.now < self.deadline

    @property
    def uses_batch_api(self) -> bool:
        """The learning sample runs live where time is short, or where its discount would be too small to wait for."""
        if not self.waits:
            return False
        worth_the_wait = self.span_s >= _TIME_FOR_A_SAMPLE_S and self.made * _TOO_SMALL_TO_MATTER < _SAMPLE
        return not self._sampling or (worth_the_wait and self._elapsed < 1 / 4)

    @property
    def wave(self) -> float:
        """The most rows under way. It grows with the evidence, and with time, so that all have begun half way.

        So a quick provider gets many small waves, each planned on the last, and a slow one gets a few large ones.
        """
        if not self.routed:
            first_look = (
                not self.passed_early_check
                and self.made > 5 * _SAMPLE
                and self.learned < _SAMPLE
                and self._elapsed < 1 / 8
            )
            return _SAMPLE - self.learned if first_look else math.inf
        due = 0 if self._sampling else _FIRST_WAVE * (self.made / _FIRST_WAVE) ** min(1, 2 * self._elapsed)
        return max(_FIRST_WAVE + self.learned // 8, due - self.learned)

    @property
    def cancel_s(self) -> float:
        """How long a provider is given to stop a batch and hand over what it has finished."""
        return min(_LONGEST_CANCEL_S, self.span_s / 6)

    def must_go_live(self, seconds_a_call: float) -> bool:
        """With room for three calls a row, or down to half that if the provider would get under half of the time.

        Where live calls cannot finish in time anyway, the provider is the better hope.
        """
        least_s, left_s = max(0, self.made - self.learned) * seconds_a_call, self.deadline - self.now
        live_s = min(3 * least_s, max(1.5 * least_s, self.span_s / 2)) if least_s < left_s else 0
        return left_s <= max(self.span_s / 10, live_s) + self.cancel_s

    @property
    def _elapsed(self) -> float:
        return (self.now - self.started) / self.span_s

    @property
    def _sampling(self) -> bool:
        return self.routed and self.learned < min(_SAMPLE, self.made // 10)
