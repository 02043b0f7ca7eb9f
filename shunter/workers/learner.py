"""The worker on `learn`: folds outcomes into the profiles and the index, and publishes the snapshot."""

import collections
import threading
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from shunter import tracing
from shunter.config.live import LiveConfig
from shunter.logs import describe, log
from shunter.routing.decide import goal_of
from shunter.routing.learning.evidence import Sketch, Trace
from shunter.routing.learning.serialization import pack
from shunter.routing.learning.workload import Work
from shunter.routing.situation import Policy
from shunter.storage.database import Database
from shunter.storage.queue import schedules
from shunter.storage.records import learning
from shunter.storage.records.learning import StoredTrace
from shunter.storage.sql import Row
from shunter.tasks.ids import task_id
from shunter.workers.snapshots import LatestSnapshot, LatestWorks

_OUTCOMES_AT_ONCE = 2000
# A step's features are those from before the step, so a long one would learn less.
_TRACES_A_STEP = 64
_INTERACTIVE_REST_S = 1


class Learner:
    def __init__(self, database: Database, config: LiveConfig, lease_s: float) -> None:
        self._database, self._config, self._lease_s = database, config, lease_s
        self._works = LatestWorks()
        self._name = uuid.uuid4().hex
        self._latest = LatestSnapshot()
        self._lock = threading.Lock()
        self._rest_until, self._resting = 0.0, threading.Lock()

    def learn_after_rest(self, stopping: threading.Event) -> None:
        """Learn all that is new in SQL. Of the callbacks that come during a rest, one waits for its end."""
        if not self._resting.acquire(blocking=False):
            return
        try:
            with self._lock:
                rest_s = self._rest_until - time.monotonic()
            stopping.wait(max(0, rest_s))
        finally:
            self._resting.release()
        if not stopping.is_set():
            self.learn()

    def learn(self) -> None:
        with self._lock:
            try:
                while self._learn_some() >= _OUTCOMES_AT_ONCE:
                    pass
            except BaseException:
                self._works.clear()  # They hold what was not published.
                raise

    def finish(self) -> None:
        self.learn()
        with self._database.write() as connection:
            learning.drop_lease(connection, self._name)

    def _learn_some(self) -> int:
        with self._database.read() as connection:
            # The snapshot is read first: if another learner publishes after it, the version shows that.
            before = self._latest.refresh(connection)
            outcomes, traces = learning.unconsumed(connection, _OUTCOMES_AT_ONCE)
            if not outcomes and not traces:
                return 0
            known = {key: self._works.get(connection, key) for key in {trace.work for trace in traces.values()}}
            sizes = learning.batch_sizes(connection, {trace.batch for trace in traces.values()})
        version = self._latest.newest_version + 1
        snapshot = replace(before.learn(list(outcomes.values())), version=version)
        learned = collections.Counter(trace.batch for trace in traces.values() if trace.before is None)
        works = self._learn_works(known, list(traces.values()), sizes, learned)
        packed = {key: (pack(work), len(work.evidence.index)) for key, work in works.items()}
        with self._database.write() as connection:
            ours = learning.hold_lease(connection, self._name, self._lease_s)
            if not ours or max(learning.versions(connection), default=0) != version - 1:
                self._works.clear()
                self._rest_until = time.monotonic() + (0 if ours else self._lease_s / 5)
                return 0
            learning.publish(connection, version, snapshot.to_bytes(), list(outcomes))
            learning.publish_works(connection, version, packed, list(traces), learned)
        self._latest.snapshot, self._latest.newest_version = snapshot, version
        for key, work in works.items():
            self._works.put(key, version, work)
        rest_s = _rest_s(sum(entries for _, entries in packed.values()))
        # No window waits for what interactive tasks teach, and their callers should seldom find the process busy.
        self._rest_until = time.monotonic() + (rest_s if sizes or not traces else max(rest_s, _INTERACTIVE_REST_S))
        for trace in traces.values():
            if trace.span:
                tracing.record("learn", trace.span, 0, task=task_id(trace.task), snapshot=version)
            log.debug("learned", task=task_id(trace.task), snapshot=version)
        return max(len(outcomes), len(traces))

    def _learn_works(
        self,
        known: Mapping[str, Work | None],
        traces: Sequence[StoredTrace],
        sizes: Mapping[int, Row],
        learned: Mapping[int, int],
    ) -> dict[str, Work]:
        policy = self._config.current.policy
        groups: dict[tuple[str, int], list[StoredTrace]] = {}
        for trace in traces:
            groups.setdefault((trace.work, trace.batch), []).append(trace)
        works = {key: work for key, work in known.items() if work}
        for (key, batch), group in groups.items():
            work = works.pop(key, None) or Work(group[0].plan.top, group[0].plan.basis)
            try:
                _teach(work, policy, batch, group, sizes.get(batch), learned[batch])
                works[key] = work
            except Exception as error:
                # Left to escape, one bad trace would stop all learning for good.
                self._works.clear()
                log.error("some results cannot be learned from", task=task_id(group[0].task), cause=describe(error))
        return works


def _rest_s(entries: int) -> float:
    """A kind of work is published whole, and the more it holds, the less a few tasks add. When full, it is 6 s."""
    return 0.1 + min(1, max(0, entries - 3000) / 2000) + entries / 20_000


def _teach(work: Work, policy: Policy, batch: int, traces: Sequence[StoredTrace], row: Row | None, new: int) -> None:
    schedule = schedules.of(row) if row else None
    work.use((policy.overnight() if schedule and schedule.ships else policy).models)
    for start in range(0, len(traces), _TRACES_A_STEP):
        work.learn(batch, [_trace(stored) for stored in traces[start : start + _TRACES_A_STEP]])
    if work.basis == "unmeasured":
        return
    size, quality = None, None
    if row is not None:
        # Rules, names and constraints take some of a batch's tasks out of this work's hands.
        share = min(1, work.account(batch).tally.tasks / max(1, row.learned + new))
        size, quality = (row.made * share, row.labelled * share), row.quality
    work.repace(batch, goal_of(policy, work, quality, batch, size))


def _trace(stored: StoredTrace) -> Trace:
    sketch = Sketch(np.frombuffer(stored.terms, np.uint16), stored.tokens)
    return Trace(stored.task, sketch, stored.plan, stored.tries, stored.before)
