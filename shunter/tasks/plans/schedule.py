"""When the rows of a batch with a deadline may wait for a provider's batch API, and how many at a time."""

import math
from typing import NamedTuple

_SAMPLE_ROWS = 200
_FIRST_WAVE_ROWS = 64
# The learning sample's plans may have several successive calls, and each needs its own provider batch.
_SAMPLE_TIME_S = 6 * 3600
_NEGLIGIBLE_SHARE = 0.02
_LONGEST_CANCEL_S = 600


class Schedule(NamedTuple):
    """A batch's progress towards its deadline. Times are on the database's clock."""

    now: float
    started: float
    deadline: float
    gone_live: bool
    """Whether the time has come to run the rest live."""
    routed: bool
    passed_early_check: bool
    task_count: int
    learned: int
    """How many of the tasks the learner has seen."""

    @property
    def span_s(self) -> float:
        return max(1e-3, self.deadline - self.started)

    @property
    def waits(self) -> bool:
        """Whether there is still time to wait for a provider batch."""
        return not self.gone_live and self.now < self.deadline

    @property
    def uses_batch_api(self) -> bool:
        """Whether to use the batch API. The learning sample runs live if time is short or its discount is tiny."""
        if not self.waits:
            return False
        worth_the_wait = self.span_s >= _SAMPLE_TIME_S and self.task_count * _NEGLIGIBLE_SHARE < _SAMPLE_ROWS
        return not self._sampling or (worth_the_wait and self._elapsed < 1 / 4)

    @property
    def wave(self) -> float:
        """The most rows that may be under way at once.

        It grows with the rows learned from, and with time, so that all rows have begun half way to the deadline. A
        quick provider thus gets many small waves, each planned with the results of the last, and a slow one gets a few
        large ones.
        """
        if not self.routed:
            # A large batch first sends only a sample, for the early failure check.
            needs_check = not self.passed_early_check and self.task_count > 5 * _SAMPLE_ROWS
            is_early = self.learned < _SAMPLE_ROWS and self._elapsed < 1 / 8
            return _SAMPLE_ROWS - self.learned if needs_check and is_early else math.inf
        due = (
            0
            if self._sampling
            else _FIRST_WAVE_ROWS * (self.task_count / _FIRST_WAVE_ROWS) ** min(1, 2 * self._elapsed)
        )
        return max(_FIRST_WAVE_ROWS + self.learned // 8, due - self.learned)

    @property
    def cancel_s(self) -> float:
        """How long a provider is given to stop a batch and hand over what it has finished."""
        return min(_LONGEST_CANCEL_S, self.span_s / 6)

    def must_go_live(self, seconds_per_call: float) -> bool:
        """Whether the remaining rows must now run live to meet the deadline.

        This reserves time for three calls a row, or as few as 1.5 if the provider would otherwise get under half of the
        time. If live calls cannot finish in time anyway, the rows stay at the provider until near the deadline.
        """
        least_s, left_s = max(0, self.task_count - self.learned) * seconds_per_call, self.deadline - self.now
        live_s = min(3 * least_s, max(1.5 * least_s, self.span_s / 2)) if least_s < left_s else 0
        return left_s <= max(self.span_s / 10, live_s) + self.cancel_s

    @property
    def _elapsed(self) -> float:
        return (self.now - self.started) / self.span_s

    @property
    def _sampling(self) -> bool:
        return self.routed and self.learned < min(_SAMPLE_ROWS, self.task_count // 10)
