"""Keeping a process on one core for as long as it uses all of one.

Only one of its threads runs Python at a time. Spread over several cores, they then spend a third of their time
on waking one another. Only Linux lets a process choose.
"""

import contextlib
import os
import random
import time
from pathlib import Path

from shunter.config.loading import Config
from shunter.workers.live_config import LiveConfig

_EVERY_S = 0.5
# As shares of a core. A process that gets less is idle, or shares its core, and is left to the system again.
_GATHER_AT, _SCATTER_AT = 0.9, 0.7


class Affinity:
    def __init__(self, config: LiveConfig) -> None:
        self._config, self._gathered = config, False
        self._cores = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
        self._mark = time.monotonic(), time.process_time()

    def tick(self) -> float:
        (then, used_then), self._mark = self._mark, (time.monotonic(), time.process_time())
        self.note((self._mark[1] - used_then) / max(_EVERY_S, self._mark[0] - then))
        return _EVERY_S if self._gathered else 2 * _EVERY_S

    def note(self, share_of_a_core: float) -> None:
        busy = share_of_a_core >= (_SCATTER_AT if self._gathered else _GATHER_AT)
        gather = busy and len(self._cores) > 1 and _runs_only_python(self._config.current)
        if gather != self._gathered:
            self._gathered, cores = gather, {random.choice(sorted(self._cores))} if gather else self._cores
            for thread in Path("/proc/self/task").glob("*"):
                with contextlib.suppress(OSError):  # It has just ended.
                    os.sched_setaffinity(int(thread.name), cores)


def _runs_only_python(config: Config) -> bool:
    """A user's function or a local model may want every core, and what it starts would inherit the one."""
    return not (config.checks or config.tools or any(model.provider == "local" for model in config.models.values()))
