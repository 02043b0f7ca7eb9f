"""The progress line: tasks done, spend and time left."""

import collections
import contextlib
import shutil
import sys
import time
from dataclasses import replace

from shunter.tasks.money import format_usd
from shunter.tasks.result import Progress
from shunter.tasks.text import duration

_PACE_OVER_S = 120
_LOG_EVERY_S = 10
_BAR = 20


class ProgressLine:
    """Redrawn in place on a terminal. Elsewhere it is a line now and then, as a log wants it."""

    def __init__(self, sample: int | None = None) -> None:
        self._sample = sample
        self._terminal = sys.stderr.isatty()
        self._marks: collections.deque[tuple[float, int]] = collections.deque()
        self._next_log = time.monotonic() + 2

    def __call__(self, progress: Progress) -> None:
        if self._sample:
            total = min(progress.total, max(self._sample, progress.done))
            progress = replace(
                progress,
                total=total,
                waiting=max(0, total - progress.done - progress.running),
                running=min(progress.running, total - progress.done),
                state="finished" if progress.state == "paused" and not progress.why else progress.state,
            )
        stopped = progress.state == "paused" and bool(progress.why)
        now, finished = time.monotonic(), stopped or progress.state in ("finished", "cancelled", "expired")
        parts = [f"{progress.done:,}/{progress.total:,} done", f"{format_usd(progress.cost_usd)} spent"]
        if progress.failed:
            parts.insert(1, f"{progress.failed:,} failed")
        if progress.at_providers:
            parts.append(f"{progress.at_providers:,} at providers")
        if progress.state not in ("running", "finished"):
            parts.append(progress.state)
        elif not finished and not progress.at_providers and (left := self._seconds_left(now, progress)) is not None:
            parts.append(f"{duration(left)} left")
        line = ", ".join(parts)
        if self._terminal:
            filled = _BAR * progress.done // progress.total
            line = f"[{'#' * filled}{'.' * (_BAR - filled)}] {line}"[: shutil.get_terminal_size().columns - 1]
            self._write(f"\r{line}\x1b[K" + "\n" * finished)
        elif finished or now >= self._next_log:
            self._next_log = now + _LOG_EVERY_S
            self._write(f"{line}\n")

    def _seconds_left(self, now: float, progress: Progress) -> float | None:
        """From the recent pace, which leaves out the start-up and the rows that an earlier run did."""
        if not self._marks or progress.done != self._marks[-1][1]:
            self._marks.append((now, progress.done))
        while len(self._marks) > 3 and self._marks[0][0] < now - _PACE_OVER_S:
            self._marks.popleft()
        if len(self._marks) < 3:
            return None
        since, done_then = self._marks[1]
        return (progress.total - progress.done) * (now - since) / max(1, progress.done - done_then)

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(text)
            sys.stderr.flush()
