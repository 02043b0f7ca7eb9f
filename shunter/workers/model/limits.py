"""A model's breaker, rate limit and count of tokens, locked for one transaction."""

from collections.abc import Sequence
from dataclasses import asdict

import sqlalchemy as sa

from shunter.config.loading import Config
from shunter.logs import log
from shunter.providers.base import Remedy
from shunter.storage.queue import pools
from shunter.storage.writes import Writes
from shunter.tasks.model import Model
from shunter.workers.model import tokens
from shunter.workers.model.breaker import Breaker, strikes_for
from shunter.workers.model.calls import Call, Report
from shunter.workers.model.throttle import Throttle, amounts


def limit_group(config: Config, model: Model) -> list[Model]:
    """Return the models that share a model's rate limit, including itself."""
    others = (other for other in config.models.values() if other.name != model.name)
    same_upstream = (other for other in others if other.upstream == model.upstream)
    return [model, *(other for other in same_upstream if other.limit_key == model.limit_key)]


class ModelLimits:
    def __init__(self, connection: sa.Connection, config: Config, model: Model) -> None:
        self._connection, self._model, self._group = connection, model, limit_group(config, model)
        self.pool = pool = pools.lock(connection, model.name, with_limit=True)
        self.now, self.breaker, self._throttle = pool.now, Breaker(**pool.breaker), Throttle(**pool.throttle)
        rpms, tpms = [m.rpm for m in self._group if m.rpm], [m.tpm for m in self._group if m.tpm]
        configured = {"requests": rpms, "tokens": tpms}
        self._throttle.set_limits(self.now, {meter: min(limits) for meter, limits in configured.items() if limits}, {})

    @property
    def down(self) -> bool:
        return self.breaker.down_since is not None

    @property
    def wait_s(self) -> float:
        """The time until the rate limit lets another call start."""
        return self._throttle.wait_s(self.now)

    def room(self) -> float:
        """Return how many calls the breaker and the rate limit allow to start now."""
        in_flight = self._in_flight() if self._throttle.width else 0
        return min(self._throttle.room(self.now, in_flight), self.breaker.room(self.now))

    def note_start(self, call: Call) -> None:
        self._throttle.spend(self.now, amounts(1, call.prompt.input_tokens, call.expected_output))
        if call.probe:
            self.breaker.probing(self.now)

    def note_ends(self, reports: Sequence[Report]) -> None:
        refused = any(report.fault and report.fault.remedy is Remedy.WAIT for report in reports)
        in_flight = self._in_flight() + len(reports) if refused else 0
        for report in reports:
            self._update_throttle(report, in_flight)
            self._update_breaker(report)

    def save(self, writes: Writes, *, used: int = 0, unused: int = 0, issue: bool = True) -> int:
        """Store what has changed, including the tokens that were spent. Return how many new tokens to send."""
        before = self.pool
        demand = pools.Demand()
        if issue or unused:
            writes.flush()
            demand = pools.demand(self._connection, before)
        wasted = before.wasted_tokens - used + (unused if demand.waiting.any else 0)
        pool = before._replace(
            breaker=asdict(self.breaker),
            throttle=asdict(self._throttle),
            tokens=max(0, before.tokens - used - unused),
            wasted_tokens=max(0, min(wasted, tokens.size_of(before))),
        )
        new_tokens = tokens.missing(pool, demand) if issue else 0
        columns = {"breaker": pool.breaker, "tokens": pool.tokens + new_tokens, "wasted_tokens": pool.wasted_tokens}
        if any(value != getattr(before, name) for name, value in columns.items()):
            writes.update(pools.SAVE, {"name": pool.model, **columns})
        if pool.throttle != before.throttle:
            writes.update(pools.SAVE_THROTTLE, {"name": pool.throttle_key, "state": pool.throttle})
        return new_tokens

    def log_outage(self) -> None:
        """Log the start or the end of an outage. Call this after the commit."""
        was_down, model = self.pool.breaker.get("confirmed"), self._model.name
        if self.breaker.confirmed and not was_down:
            event = "the account is paused" if self.breaker.account else "the model is down"
            log.warning(f"{event}; its tasks wait or move, and it is probed", model=model, code=self.breaker.code)
        elif was_down and not self.breaker.confirmed:
            log.warning("the model is back", model=model)

    def _in_flight(self) -> int:
        return pools.in_flight(self._connection, [model.name for model in self._group])

    def _update_throttle(self, report: Report, in_flight: int) -> None:
        now, call, fault, throttle = self.now, report.call, report.fault, self._throttle
        throttle.set_limits(now, throttle.configured, report.allowance.limits)
        if report.allowance.wait_s and not (fault and fault.wait_s):
            throttle.close(now, report.allowance.wait_s)
        if not (fault and fault.maybe_billed):
            surplus = report.usage.input - call.prompt.input_tokens, report.usage.output - call.expected_output
            throttle.spend(now, amounts(0, *surplus))
        if fault is None:
            throttle.accepted()
        elif fault.remedy is Remedy.WAIT:
            throttle.refused(now, call.started, fault.wait_s, in_flight)

    def _update_breaker(self, report: Report) -> None:
        call, fault = report.call, report.fault
        if fault is None or fault.remedy not in (Remedy.RETRY, Remedy.ACCOUNT):
            self.breaker.responded(self.now, call.started, answered=fault is None)
        # A task's own short deadline says nothing about the model.
        elif fault.code != "timeout" or call.prompt.timeout_s >= self._model.timeout_s:
            self.breaker.failed(self.now, call.started, fault, strikes_for(fault, call.task.retries))
            if call.probe and fault.wait_s:
                self.breaker.hold_off(self.now, fault.wait_s)
