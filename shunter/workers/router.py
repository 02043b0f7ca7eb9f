"""The worker on `classify`: draws a plan for each task, and sends the task to the plan's first model."""

import collections
import random
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from shunter import tracing
from shunter.config.loading import Config
from shunter.logs import describe, log
from shunter.routing.constraints import NoModelFitsError
from shunter.routing.decide import decide, fixed
from shunter.routing.shortlist import Shortlist, shortlist
from shunter.routing.situation import Policy, Situation
from shunter.routing.snapshot import Snapshot
from shunter.routing.work import Work
from shunter.storage import lifecycle, pools, queues
from shunter.storage.database import Database
from shunter.tasks.decision import Decision
from shunter.tasks.errors import ConfigError
from shunter.tasks.ids import task_id
from shunter.tasks.outcome import Failure
from shunter.tasks.states import CLASSIFY, TaskRef, model_queue
from shunter.workers.broker import TASKS_A_MESSAGE, Publisher
from shunter.workers.classifier import Classifier, wants_classifying
from shunter.workers.hydration import Hydrated, hydrate
from shunter.workers.live_config import LiveConfig
from shunter.workers.model.breaker import down
from shunter.workers.quarantine import CRASHED, GUILTY, SUSPECT
from shunter.workers.runtime.ticker import Lookout, Ticker
from shunter.workers.snapshots import LatestSnapshot, LatestWorks, leaning

_OVERLOOKED_AFTER_S = 0.25
_INTERACTIVE_WORKS = 8


class Router:
    def __init__(
        self, database: Database, config: LiveConfig, publisher: Publisher, wake_conductor: Callable[[], None]
    ) -> None:
        self._wake_conductor = wake_conductor
        self._database, self._config, self._publisher = database, config, publisher
        self._latest, self._works = LatestSnapshot(), LatestWorks()
        self._rng, self._routing, self._lookout = random.Random(), threading.Lock(), Lookout()
        self._interactive_works, self._refreshed_at = collections.deque[str](maxlen=_INTERACTIVE_WORKS), 0
        self._handed, self._look_at = collections.deque[TaskRef](), 0.0
        self.ticker = Ticker("the router", self._tick)
        self._staffed = set(config.first.models)
        self._classifier = Classifier(database, config.first.classifier) if config.first.classifier else None

    def handle(self, refs: Sequence[TaskRef]) -> None:
        with self._routing:
            with self._database.read() as connection:
                tasks = queues.named(connection, CLASSIFY, refs)
            if len(tasks) < len(refs):
                self._wake_conductor()
            self._take(tasks)

    def hand(self, refs: Sequence[TaskRef]) -> None:
        """In place of a message, from the dispatcher in the same process."""
        self._handed.extend(refs)
        self.ticker.wake()

    def _tick(self) -> float:
        """Route the tasks that were handed over, or else those whose message has not come."""
        if self._handed:
            self.handle([self._handed.popleft() for _ in range(len(self._handed))])
            if time.monotonic() < self._look_at:
                return self._look_at - time.monotonic()
        with self._routing:
            with self._database.read() as connection:
                tasks = queues.overlooked(connection, CLASSIFY, TASKS_A_MESSAGE, _OVERLOOKED_AFTER_S)
            self._take(tasks)
            self._refresh_interactive_works()
        pause_s = 0.001 if tasks else self._lookout.pause_s
        self._look_at = time.monotonic() + pause_s
        return pause_s

    def _refresh_interactive_works(self) -> None:
        """Between tasks, since reading and fitting a kind of work takes longer than all the rest of a decision."""
        if not self._interactive_works:
            return
        with self._database.read() as connection:
            self._latest.refresh(connection)
            if self._latest.newest_version == self._refreshed_at:
                return
            version, works = (
                self._latest.newest_version,
                {k: self._works.get(connection, k) for k in self._interactive_works},
            )
        for work in filter(None, works.values()):
            work.use(self._policy().models)
            work.forecaster  # noqa: B018
        self._refreshed_at = version

    def _take(self, tasks: Sequence[queues.Task]) -> None:
        if tasks:
            self._lookout.saw_work()
        for can_wait in (False, True):
            if trusted := [task for task in tasks if task.crashes < SUSPECT and task.can_wait == can_wait]:
                self._route(trusted)
        for task in (task for task in tasks if task.crashes >= SUSPECT):
            with self._database.write() as connection:
                if task.crashes >= GUILTY:
                    lifecycle.fail(connection, task.ref, CRASHED)
                    continue
                lifecycle.expect_crash(connection, task.ref)
            self._route([task])

    def _route(self, tasks: Sequence[queues.Task]) -> None:
        config, policy, started = self._config.current, self._policy(), time.monotonic()
        can_wait = all(task.can_wait for task in tasks)
        policy = policy.overnight() if can_wait else policy
        patient = {model_queue(name) for name, model in policy.models.items() if can_wait and model.batch_api}
        with self._database.read() as connection:
            snapshot, shared = self._latest.refresh(connection), pools.by_model(connection)
            hydrated = [hydrate(connection, config, task) for task in tasks]
            lean = leaning(connection) if any(task.request.strategy == "auto" for task in tasks) else 0
        drained = frozenset(model for model, pool in shared.items() if pool.control.mode == "draining")
        verdicts: dict[TaskRef, Decision | Failure] = {}
        lists: dict[TaskRef, Shortlist] = {}
        for task, whole in zip(tasks, hydrated, strict=True):
            if isinstance(whole, Failure):
                verdicts[task.ref] = whole
                continue
            try:
                situation = _situation(task, whole, _outages(config, shared, task), lean)
                situation = replace(situation, drained=drained) if drained else situation
                listed = _shortlist((policy, config.policy), task.ref, situation, snapshot)
            except NoModelFitsError as error:
                failure = verdicts[task.ref] = task.last_failure or Failure("no_model_fits", str(error))
                log.info("failed", task=task_id(task.ref.task), code=failure.code)
            else:
                if isinstance(listed, Shortlist):
                    lists[task.ref] = listed
                else:
                    verdicts[task.ref] = listed
        lists |= self._classified(policy, lists, snapshot, {task.ref: task for task in tasks})
        for ref, decision in zip(lists, self._decide(policy, lists), strict=True):
            verdicts[ref] = decision
            log.info("routed", task=task_id(ref.task), plan=decision.plan.name, category=decision.features.category)
        if verdicts:
            spans = {task.ref: _trace(task, verdicts[task.ref], time.monotonic() - started) for task in tasks}
            with self._database.write() as connection:
                routed = lifecycle.route(connection, verdicts, spans)
                lifecycle.hold(connection, [ref for queue, ref in routed if queue in patient])
            # A bell is quicker than a message, which matters to whoever waits for an interactive task.
            interactive = {task.ref.task for task in tasks if task.interactive}
            self._database.bells.ring(*{queue for queue, ref in routed if ref.task in interactive})
            self._publisher.send([(queue, ref) for queue, ref in routed if queue not in patient])

    def _policy(self) -> Policy:
        """A model that was added since the start is left out until it has had a worker."""
        policy = self._config.current.policy
        if new := policy.models.keys() - self._staffed - {policy.reference}:
            with self._database.read() as connection:
                staffed = pools.staffed(connection)
            self._staffed |= {name for name in new if model_queue(name) in staffed}
            return replace(policy, models={n: m for n, m in policy.models.items() if n not in new - self._staffed})
        return policy

    def _classified(
        self, policy: Policy, lists: dict[TaskRef, Shortlist], snapshot: Snapshot, tasks: Mapping[TaskRef, queues.Task]
    ) -> dict[TaskRef, Shortlist]:
        if (wanted := self._config.current.classifier) is None:
            return {}
        if self._classifier is None or self._classifier.model != wanted:
            try:
                self._classifier = Classifier(self._database, wanted)
            except ConfigError:
                return {}  # `doctor` says why.
        classifier = self._classifier

        def classify(ref: TaskRef) -> Shortlist:
            situation = lists[ref].situation
            classified = classifier.classify(
                tasks[ref], (*situation.history, *situation.request.messages), self._config.current.daily_budget
            )
            return shortlist(policy, replace(situation, classified=classified), snapshot)

        unsure = [ref for ref, task in lists.items() if wants_classifying(task, classifier.model)]
        with ThreadPoolExecutor(classifier.model.concurrency) as pool:
            return dict(zip(unsure, pool.map(classify, unsure), strict=True))

    def _decide(self, policy: Policy, lists: dict[TaskRef, Shortlist]) -> list[Decision]:
        interactive = all(task.situation.kind is None for task in lists.values())

        def work(key: str) -> Work | None:
            if interactive and key in self._interactive_works and (held := self._works.held(key)):
                return held
            if interactive and key not in self._interactive_works:
                self._interactive_works.append(key)
            with self._database.read() as connection:
                return self._works.get(connection, key)

        try:
            return decide(policy, list(lists.values()), work, self._rng)
        except Exception as error:
            return [_blind(policy, ref, task, error) for ref, task in lists.items()]


def _trace(task: queues.Task, verdict: Decision | Failure, seconds: float) -> str | None:
    name = task_id(task.ref.task)
    if isinstance(verdict, Failure):
        return tracing.record("route", task.trace, seconds, str(verdict.code), task=name)
    return tracing.record("route", task.trace, seconds, task=name, model=verdict.model, strategy=verdict.strategy)


def _outages(config: Config, shared: Mapping[str, pools.Shared], task: queues.Task) -> dict[str, bool]:
    """A model whose probe is due counts as up, or with no task on its queue it would never be tried again."""
    return {
        model: breaker.waited_out(shared[model].now, task.batch_size, task.deadline, config.outage_wait_s)
        for model, breaker in down(shared).items()
        if shared[model].now < breaker.probe_at
    }


def _situation(task: queues.Task, hydrated: Hydrated, outages: Mapping[str, bool], lean: float) -> Situation:
    return Situation(
        request=hydrated.request,
        kind=task.kind,
        subject=task.subject,
        history=hydrated.history,
        failed_models=task.failed_models,
        spent=task.spent,
        will_be_scored=task.expected is not None,
        quality=task.quality,
        outages=outages,
        warm=hydrated.warm,
        errand=task.errand,
        approach=task.approach,
        lean=lean,
    )


def _shortlist(
    policies: Sequence[Policy], ref: TaskRef, situation: Situation, snapshot: Snapshot
) -> Shortlist | Decision:
    """A task that only a new model can take goes by the second policy, and waits for that model's worker."""
    policy, *others = policies
    try:
        return shortlist(policy, situation, snapshot)
    except NoModelFitsError:
        if others and others[0] is not policy:
            return _shortlist(others, ref, situation, snapshot)
        raise
    except Exception as error:
        return _blind(policy, ref, shortlist(policy, situation, Snapshot(), read=False), error)


def _blind(policy: Policy, ref: TaskRef, task: Shortlist, error: Exception) -> Decision:
    log.error("routing failed", task=task_id(ref.task), cause=describe(error))
    return fixed(
        policy, task, task.top, f"Routing failed, so the task goes to the best model that fits, {task.top}.", 0
    )
