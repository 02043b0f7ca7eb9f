"""How a model stands with its provider: its breaker and its rate limit, locked for one transaction."""

import math
from collections.abc import Sequence
from dataclasses import asdict

import sqlalchemy as sa

from shunter.logs import log
from shunter.providers.base import Remedy
from shunter.storage import pools
from shunter.tasks.model import Model
from shunter.workers.model.breaker import Breaker, strikes_for
from shunter.workers.model.calls import Call, Report
from shunter.workers.model.throttle import Throttle, amounts


class ModelLimits:
    def __init__(
        self, connection: sa.Connection, model: Model, kin: Sequence[Model], reports: Sequence[Report]
    ) -> None:
        """`kin` are the models that share the limit, and `reports` the calls that have ended since the last time."""
        self._connection, self._model = connection, model
        self._stored = stored = pools.lock(connection, model.name)
        self.now, self.breaker, self._throttle = stored.now, Breaker(**stored.breaker), Throttle(**stored.throttle)
        self.control = stored.control
        given = {"requests": [m.rpm for m in kin if m.rpm], "tokens": [m.tpm for m in kin if m.tpm]}
        self._throttle.set_limits(self.now, {meter: min(limits) for meter, limits in given.items() if limits}, {})
        crowded = self._throttle.width or any(r.fault and r.fault.remedy is Remedy.WAIT for r in reports)
        self._in_flight = pools.in_flight(connection, [m.name for m in kin]) if crowded else 0
        for report in reports:
            self._tell_throttle(report, self._in_flight + len(reports))
            self._tell_breaker(report)

    @property
    def down(self) -> bool:
        return self.breaker.down_since is not None

    @property
    def wait_s(self) -> float:
        """Until the rate limit lets another call start."""
        return self._throttle.wait_s(self.now)

    @property
    def most_calls(self) -> float:
        """That may start now. The rate limit may stop them sooner."""
        slots, rpm = self._throttle.slots(self.now), self._throttle.limits.get("requests")
        return min(
            0 if self.wait_s else 2 + rpm // 300 if rpm else math.inf,
            math.inf if slots is None else max(0, slots - self._in_flight),
            int(self.now >= self.breaker.probe_at) if self.down else math.inf,
        )

    def count(self, call: Call) -> None:
        self._throttle.spend(self.now, amounts(1, call.prompt.input_tokens, call.expected_output))
        if call.probe:
            self.breaker.probing(self.now)

    def save(self) -> None:
        if (state := asdict(self.breaker)) != self._stored.breaker:
            pools.save_breaker(self._connection, self._model.name, state)
        if (state := asdict(self._throttle)) != self._stored.throttle:
            pools.save_throttle(self._connection, self._stored.throttle_key, state)

    def announce(self) -> None:
        """After the commit."""
        was_down, model = self._stored.breaker.get("confirmed"), self._model.name
        if self.breaker.confirmed and not was_down:
            event = "the account is paused" if self.breaker.account else "the model is down"
            log.warning(f"{event}; its tasks wait or move, and it is probed", model=model, code=self.breaker.code)
        elif was_down and not self.breaker.confirmed:
            log.warning("the model is back", model=model)

    def _tell_throttle(self, report: Report, in_flight: int) -> None:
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

    def _tell_breaker(self, report: Report) -> None:
        call, fault = report.call, report.fault
        if fault is None or fault.remedy not in (Remedy.RETRY, Remedy.ACCOUNT):
            self.breaker.responded(self.now, call.started, answered=fault is None)
        # A task's own short deadline says nothing about the model.
        elif fault.code != "timeout" or call.prompt.timeout_s >= self._model.timeout_s:
            self.breaker.failed(self.now, call.started, fault, strikes_for(fault, call.task.attempts))
            if call.probe and fault.wait_s:
                self.breaker.hold_off(self.now, fault.wait_s)
