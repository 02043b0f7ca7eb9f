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
from shunter.routing.learning.evidence import Observation, Sketch
from shunter.routing.learning.serialization import pack
from shunter.routing.learning.workload import Workload
from shunter.routing.situation import Policy
from shunter.storage.database import Database
from shunter.storage.queue import schedules
from shunter.storage.records import learning
from shunter.storage.records.learning import StoredObservation
from shunter.storage.sql import Row
from shunter.tasks.ids import task_id
from shunter.workers.snapshots import LatestSnapshot, LatestWorkloads

_OUTCOMES_AT_ONCE = 2000
# A step's features are those from before the step, so a long one would learn less.
_OBSERVATIONS_A_STEP = 64
_INTERACTIVE_REST_S = 1


class Learner:
    def __init__(self, database: Database, config: LiveConfig, lease_s: float) -> None:
        self._database, self._config, self._lease_s = database, config, lease_s
        self._workloads = LatestWorkloads()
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
                self._workloads.clear()  # They hold what was not published.
                raise

    def finish(self) -> None:
        self.learn()
        with self._database.write() as connection:
            learning.drop_lease(connection, self._name)

    def _learn_some(self) -> int:
        with self._database.read() as connection:
            # The snapshot is read first: if another learner publishes after it, the version shows that.
            before = self._latest.refresh(connection)
            outcomes, observations = learning.unconsumed(connection, _OUTCOMES_AT_ONCE)
            if not outcomes and not observations:
                return 0
            known = {
                key: self._workloads.get(connection, key)
                for key in {observation.workload for observation in observations.values()}
            }
            sizes = learning.batch_sizes(connection, {observation.batch for observation in observations.values()})
        version = self._latest.newest_version + 1
        snapshot = replace(before.learn(list(outcomes.values())), version=version)
        learned = collections.Counter(
            observation.batch for observation in observations.values() if observation.before is None
        )
        workloads = self._learn_workloads(known, list(observations.values()), sizes, learned)
        packed = {key: (pack(workload), len(workload.evidence.index)) for key, workload in workloads.items()}
        with self._database.write() as connection:
            ours = learning.hold_lease(connection, self._name, self._lease_s)
            if not ours or max(learning.versions(connection), default=0) != version - 1:
                self._workloads.clear()
                self._rest_until = time.monotonic() + (0 if ours else self._lease_s / 5)
                return 0
            learning.publish(connection, version, snapshot.to_bytes(), list(outcomes))
            learning.publish_workloads(connection, version, packed, list(observations), learned)
        self._latest.snapshot, self._latest.newest_version = snapshot, version
        for key, workload in workloads.items():
            self._workloads.put(key, version, workload)
        rest_s = _rest_s(sum(entries for _, entries in packed.values()))
        # No window waits for what interactive tasks teach, and their callers should seldom find the process busy.
        self._rest_until = time.monotonic() + (
            rest_s if sizes or not observations else max(rest_s, _INTERACTIVE_REST_S)
        )
        for observation in observations.values():
            if observation.span:
                tracing.record("learn", observation.span, 0, task=task_id(observation.task), snapshot=version)
            log.debug("learned", task=task_id(observation.task), snapshot=version)
        return max(len(outcomes), len(observations))

    def _learn_workloads(
        self,
        known: Mapping[str, Workload | None],
        observations: Sequence[StoredObservation],
        sizes: Mapping[int, Row],
        learned: Mapping[int, int],
    ) -> dict[str, Workload]:
        policy = self._config.current.policy
        groups: dict[tuple[str, int], list[StoredObservation]] = {}
        for observation in observations:
            groups.setdefault((observation.workload, observation.batch), []).append(observation)
        workloads = {key: workload for key, workload in known.items() if workload}
        for (key, batch), group in groups.items():
            workload = workloads.pop(key, None) or Workload(group[0].plan.reference, group[0].plan.basis)
            try:
                _teach(workload, policy, batch, group, sizes.get(batch), learned[batch])
                workloads[key] = workload
            except Exception as error:
                # Left to escape, one bad trace would stop all learning for good.
                self._workloads.clear()
                log.error("some results cannot be learned from", task=task_id(group[0].task), cause=describe(error))
        return workloads


def _rest_s(entries: int) -> float:
    """A kind of work is published whole, and the more it holds, the less a few tasks add. When full, it is 6 s."""
    return 0.1 + min(1, max(0, entries - 3000) / 2000) + entries / 20_000


def _teach(
    workload: Workload, policy: Policy, batch: int, observations: Sequence[StoredObservation], row: Row | None, new: int
) -> None:
    schedule = schedules.of(row) if row else None
    workload.use((policy.overnight() if schedule and schedule.uses_batch_api else policy).models)
    for start in range(0, len(observations), _OBSERVATIONS_A_STEP):
        workload.learn(batch, [_observation(stored) for stored in observations[start : start + _OBSERVATIONS_A_STEP]])
    if workload.basis == "unmeasured":
        return
    size, quality = None, None
    if row is not None:
        # Rules, names and constraints take some of a batch's tasks out of this work's hands.
        share = min(1, workload.tracker(batch).quality_estimate.tasks / max(1, row.learned + new))
        size, quality = (row.made * share, row.labelled * share), row.quality
    workload.repace(batch, goal_of(policy, workload, quality, batch, size))


def _observation(stored: StoredObservation) -> Observation:
    sketch = Sketch(np.frombuffer(stored.terms, np.uint16), stored.tokens)
    return Observation(stored.task, sketch, stored.plan, stored.summaries, stored.before)
