"""The learned router: it makes a plan for each task from its workload's evidence and its batch's pace."""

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
from shunter.routing.learning.judges import JudgeRecord, choose_judges
from shunter.routing.learning.pacing import Goal, Pace
from shunter.routing.learning.workload import Workload
from shunter.tasks.checks.comparison import Measure
from shunter.tasks.plans.plan import EXITS, Exit, Plan

CALIBRATION = 400
"""Where most rows have no label, this many labelled rows go to the reference, to measure the models for all."""
SMALLEST_BATCH = 20
"""A batch with fewer tasks gets no shadows, since it could not save enough to pay for them."""

_FIRST_TASKS = 64
_CLEARLY_CHEAP = 0.25


class PlanRequest(NamedTuple):
    """What the planner needs to know about a task."""

    sketch: Sketch
    measurable: bool = True
    usable: frozenset[str] | None = None
    """The models that may be asked besides the reference, or None for all."""
    max_calls: float = math.inf
    judge: str | None = None
    measure: Measure = "rows"


class Option(NamedTuple):
    """A plan as the router saw it for one task."""

    name: str
    model: str
    penalised_cost: float
    """Its cost plus the penalties for loss and variance, relative to asking only the reference."""
    cost: float
    loss: float
    error: float
    measured: int


class Planner:
    """Plans several tasks of one batch. Forecasting them together is much quicker than one by one."""

    def __init__(
        self, workload: Workload, batch: int, goal: Goal, requests: Sequence[PlanRequest], *, pilot: bool = False
    ) -> None:
        self._workload, self._requests = workload, requests
        evidence, forecaster = workload.evidence, workload.forecaster
        features, _ = evidence.describe([request.sketch for request in requests])
        self._forecast = forecast = forecaster.forecast(
            features, np.array([request.sketch.tokens for request in requests], float)
        )
        if pilot:
            self._pace = _pilot_pace(workload, forecast)
        else:
            self._pace = workload.paces.get(batch) or _first_pace(workload, forecast, goal)
        tracker = workload.tracker(batch)
        few_labels = goal.unmeasurable > goal.tasks / 2
        self._calibrating = few_labels and tracker.quality_estimate.tasks - tracker.unmeasurable < CALIBRATION
        if self._calibrating and pacing.may_explore(tracker, goal, forecast.model_costs[:, 0].mean()):
            # The few labelled rows are the only evidence there will be, so keep shadowing on them.
            shadows = {**self._pace.shadows, **_first_pace(workload, forecast, goal).shadows}
            self._pace = replace(self._pace, shadows=shadows)
        penalties = self._pace.penalties or Penalties(500 * forecast.model_costs[:, 0].mean(), 0)
        measurable = np.array([[request.measurable] for request in requests], float)
        self._penalised_cost, self._escalation = forecaster.value(
            forecast, penalties, measurable, pacing.cautious_losses(forecast)
        )
        for n, request in enumerate(requests):
            usable, max_calls = request.usable, request.max_calls
            if usable is not None and not (math.isinf(max_calls) and usable.issuperset(evidence.models)):
                ruled_out = [not usable.issuperset(arm.stages) or len(arm.stages) >= max_calls for arm in evidence.arms]
                self._penalised_cost[n, ruled_out] = np.inf

    def plan(self, n: int, rng: random.Random) -> Plan:
        request, forecast, workload = self._requests[n], self._forecast, self._workload
        chances = self._pace.shadows.items() if request.measurable else ()
        shadows = [
            m for m, chance in chances if rng.random() < chance and (request.usable is None or m in request.usable)
        ]
        reference, reference_tokens = workload.evidence.reference, float(forecast.model_lengths[n, 0])
        rng.shuffle(shadows)  # Only the first is judged.
        record = workload.judge_records.get(request.judge or "", JudgeRecord())
        judge, trial_judge = choose_judges(request.judge, reference, record, rng)
        alone = Plan(
            reference,
            judge=judge,
            trial_judge=trial_judge,
            measure=request.measure,
            basis=workload.basis,
            measurable=request.measurable,
        )
        paced = self._pace.penalties is not None
        cheap = paced and workload.evidence.arms and not (self._calibrating and request.measurable)
        best = int(self._penalised_cost[n].argmin()) if cheap else None
        if best is None or self._penalised_cost[n, best] >= forecast.model_costs[n, 0]:
            return replace(alone, shadows=_shadows_that_fit(request, (), shadows))

        arm = workload.evidence.arms[best]
        heads = {name: workload.evidence.heads[arm, name] for name in EXITS[arm.gate]}
        variance = forecast.variance if request.measurable else forecast.raw_variance
        columns = (self._escalation, forecast.loss, forecast.error, variance, forecast.base)
        exits = {
            name: Exit._make([*(column.item(n, h) for column in columns), workload.forecaster.slope.item(h)])
            for name, h in heads.items()
        }
        stays = sum(forecast.share.item(n, h) * (1 - exits[name].escalation) for name, h in heads.items())
        return replace(
            alone,
            stages=arm.stages,
            gate=arm.gate,
            exits=exits,
            draw=rng.random(),
            mean_escalation=1 - stays,
            shadows=_shadows_that_fit(request, arm.stages, shadows),
            reference_tokens=reference_tokens,
        )

    def options(self, n: int) -> list[Option]:
        """Return task `n`'s options: the reference alone, and then the cheap plans that it may use."""
        evidence, forecaster = self._workload.evidence, self._workload.forecaster
        arms = zip(evidence.arms, forecaster.names, forecaster.measured, self._figures[n], strict=True)
        cheap = [
            Option(name, arm.stages[-1], penalised_cost, cost, loss, error, count)
            for arm, name, count, (penalised_cost, cost, loss, error) in arms
            if math.isfinite(penalised_cost)
        ]
        reference_cost = self._forecast.model_costs.item(n, 0)
        return [Option(evidence.reference, evidence.reference, 1, reference_cost, 0, 0, 0), *cheap]

    @functools.cached_property
    def _figures(self) -> list[list[list[float]]]:
        """By task and arm: the penalised cost, the cost, the loss and its error."""
        forecast, head_arms = self._forecast, self._workload.forecaster.head_arms
        reference_costs, stays = forecast.model_costs[:, :1], forecast.share * (1 - self._escalation)
        costs = reference_costs + forecast.arm_costs - (stays * forecast.reference_costs) @ head_arms
        losses, errors = (stays * forecast.loss) @ head_arms, (stays * forecast.error) @ head_arms
        columns = (self._penalised_cost / reference_costs, costs, losses, errors)
        figures: list[list[list[float]]] = np.stack(columns, axis=2).tolist()
        return figures


def _shadows_that_fit(request: PlanRequest, stages: tuple[str, ...], shadows: Sequence[str]) -> tuple[str, ...]:
    room = int(min(len(shadows), request.max_calls - 1 - len(stages)))
    return tuple(model for model in shadows if model not in stages)[:room]


def _relative_costs(workload: Workload, forecast: Forecast) -> dict[str, float]:
    costs = forecast.model_costs.mean(axis=0)
    return dict(zip(workload.evidence.models[1:], (costs[1:] / costs[0]).tolist(), strict=True))


def _pilot_pace(workload: Workload, forecast: Forecast) -> Pace:
    """Return a pilot's pace: every task goes to the reference, and to each model that costs no more."""
    costs = _relative_costs(workload, forecast)
    return Pace(None, {model: 1 for model, cost in costs.items() if cost <= 1 + pacing.SAME_PRICE})


def _first_pace(workload: Workload, forecast: Forecast, goal: Goal) -> Pace:
    """Return the pace of a batch that the learner has not seen: the reference answers, and cheap models shadow it."""
    if goal.tasks < SMALLEST_BATCH:
        return Pace()
    costs = _relative_costs(workload, forecast)
    limit = max(_CLEARLY_CHEAP, min([*costs.values(), 0.9]))
    cheap = {model: cost for model, cost in costs.items() if cost <= limit}
    affordable = pacing.EXPLORATION * goal.tasks / (min(goal.tasks, _FIRST_TASKS) * sum(cheap.values()) + 1e-9)
    return Pace(None, dict.fromkeys(cheap, min(1, affordable)))
