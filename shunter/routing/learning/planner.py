"""The learned router: a plan for each task, from a kind of work and its batch's pace."""

import functools
import math
import random
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from shunter.routing.learning import pacing
from shunter.routing.learning.evidence import Sketch
from shunter.routing.learning.forecast import Forecast, Penalties
from shunter.routing.learning.pacing import Goal, Pace
from shunter.routing.learning.workload import Workload
from shunter.tasks.plans.plan import EXITS, Exit, Plan

CALIBRATION = 400
"""Where most rows lack a label, this many of the others go to the top, to be measured for all."""
SMALLEST_BATCH = 20
"""A smaller batch cannot repay a shadow call."""

_FIRST_TASKS = 64
_CLEARLY_CHEAP = 0.25


class PlanRequest(NamedTuple):
    """A task that wants a plan."""

    sketch: Sketch
    measurable: bool = True
    usable: frozenset[str] | None = None
    """The models that may be asked besides the top. None for all."""
    most_calls: float = math.inf
    judge: str | None = None


class Option(NamedTuple):
    """A plan as the router saw it for one task."""

    name: str
    model: str
    worth: float
    """Its cost, with its loss and uncertainty at the batch's prices, relative to asking the top alone."""
    cost: float
    loss: float
    error: float
    measured: int


class Planner:
    """For some tasks of one batch. Their forecasts are made together, which is much quicker."""

    def __init__(
        self, workload: Workload, batch: int, goal: Goal, asks: Sequence[PlanRequest], *, pilot: bool = False
    ) -> None:
        self._workload, self._asks = workload, asks
        evidence, forecaster = workload.evidence, workload.forecaster
        features, _ = evidence.describe([ask.sketch for ask in asks])
        self._forecast = forecast = forecaster.forecast(features, np.array([ask.sketch.tokens for ask in asks], float))
        self._pace = (
            _pilot_pace(workload, forecast)
            if pilot
            else workload.paces.get(batch) or _first_pace(workload, forecast, goal)
        )
        tracker = workload.tracker(batch)
        scarce = goal.unmeasurable > goal.tasks / 2
        self._calibrating = scarce and tracker.quality_estimate.tasks - tracker.unmeasurable < CALIBRATION
        if self._calibrating and pacing.may_explore(tracker, goal, forecast.model_costs[:, 0].mean()):
            # Each of the few labels is all there will be to go by.
            self._pace = replace(
                self._pace, shadows={**self._pace.shadows, **_first_pace(workload, forecast, goal).shadows}
            )
        penalties = self._pace.penalties or Penalties(500 * forecast.model_costs[:, 0].mean(), 0)
        measurable = np.array([[ask.measurable] for ask in asks], float)
        self._worth, self._escalation = forecaster.value(forecast, penalties, measurable, pacing.cautious(forecast))
        for n, ask in enumerate(asks):
            if ask.usable is not None and not (math.isinf(ask.most_calls) and ask.usable.issuperset(evidence.models)):
                self._worth[
                    n, [not ask.usable.issuperset(a.stages) or len(a.stages) >= ask.most_calls for a in evidence.arms]
                ] = np.inf

    @property
    def paced(self) -> bool:
        return self._pace.penalties is not None

    def plan(self, n: int, rng: random.Random) -> Plan:
        ask, forecast, workload = self._asks[n], self._forecast, self._workload
        chances = self._pace.shadows.items() if ask.measurable else ()
        shadows = [m for m, chance in chances if rng.random() < chance and (ask.usable is None or m in ask.usable)]
        reference, reference_tokens = workload.evidence.reference, float(forecast.model_lengths[n, 0])
        cheap = self.paced and workload.evidence.arms and not (self._calibrating and ask.measurable)
        best = int(self._worth[n].argmin()) if cheap else None
        if best is None or self._worth[n, best] >= forecast.model_costs[n, 0]:
            return Plan(
                reference,
                shadows=_within(ask, (), shadows),
                judge=ask.judge,
                basis=workload.basis,
                measurable=ask.measurable,
            )

        arm = workload.evidence.arms[best]
        heads = {name: workload.evidence.heads[arm, name] for name in EXITS[arm.gate]}
        variance = forecast.variance if ask.measurable else forecast.raw_variance
        columns = (self._escalation, forecast.loss, forecast.error, variance, forecast.base)
        exits = {
            name: Exit._make([*(column.item(n, h) for column in columns), workload.forecaster.slope.item(h)])
            for name, h in heads.items()
        }
        return Plan(
            reference=reference,
            stages=arm.stages,
            gate=arm.gate,
            exits=exits,
            draw=rng.random(),
            mean_escalation=1
            - sum(forecast.share.item(n, h) * (1 - exits[name].escalation) for name, h in heads.items()),
            shadows=_within(ask, arm.stages, shadows),
            judge=ask.judge,
            basis=workload.basis,
            measurable=ask.measurable,
            reference_tokens=reference_tokens,
        )

    def options(self, n: int) -> list[Option]:
        """The top alone, and then the cheap plans that the task may use."""
        evidence, forecaster = self._workload.evidence, self._workload.forecaster
        arms = zip(evidence.arms, forecaster.names, forecaster.measured, self._figures[n], strict=True)
        cheap = [
            Option(name, arm.stages[-1], worth, cost, loss, error, count)
            for arm, name, count, (worth, cost, loss, error) in arms
            if math.isfinite(worth)
        ]
        return [
            Option(evidence.reference, evidence.reference, 1, self._forecast.model_costs.item(n, 0), 0, 0, 0),
            *cheap,
        ]

    @functools.cached_property
    def _figures(self) -> list[list[list[float]]]:
        """By task and arm: the worth, cost, loss and error."""
        forecast, owner = self._forecast, self._workload.forecaster.owner
        reference_costs, stays = forecast.model_costs[:, :1], forecast.share * (1 - self._escalation)
        costs = reference_costs + forecast.arm_costs - (stays * forecast.reference_costs) @ owner
        columns = (
            self._worth / reference_costs,
            costs,
            (stays * forecast.loss) @ owner,
            (stays * forecast.error) @ owner,
        )
        figures: list[list[list[float]]] = np.stack(columns, axis=2).tolist()
        return figures


def _within(ask: PlanRequest, stages: tuple[str, ...], shadows: Sequence[str]) -> tuple[str, ...]:
    room = int(min(len(shadows), ask.most_calls - 1 - len(stages)))
    return tuple(model for model in shadows if model not in stages)[:room]


def _relative_costs(workload: Workload, forecast: Forecast) -> dict[str, float]:
    costs = forecast.model_costs.mean(axis=0)
    return dict(zip(workload.evidence.models[1:], (costs[1:] / costs[0]).tolist(), strict=True))


def _pilot_pace(workload: Workload, forecast: Forecast) -> Pace:
    return Pace(
        None, {model: 1 for model, cost in _relative_costs(workload, forecast).items() if cost <= 1 + pacing.SAME_PRICE}
    )


def _first_pace(workload: Workload, forecast: Forecast, goal: Goal) -> Pace:
    """Until the learner has seen the batch, all goes to the top, and the clearly cheap models shadow it."""
    if goal.tasks < SMALLEST_BATCH:
        return Pace()
    costs = _relative_costs(workload, forecast)
    limit = max(_CLEARLY_CHEAP, min([*costs.values(), 0.9]))
    cheap = {model: cost for model, cost in costs.items() if cost <= limit}
    affordable = pacing.EXPLORATION * goal.tasks / (min(goal.tasks, _FIRST_TASKS) * sum(cheap.values()) + 1e-9)
    return Pace(None, dict.fromkeys(cheap, min(1, affordable)))
