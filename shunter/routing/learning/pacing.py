"""Setting the price of loss, so that a batch ends just above its quality target."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shunter.routing.learning.evidence import Arm, Evidence
from shunter.routing.learning.forecast import Forecast, Forecaster, Penalties
from shunter.routing.learning.loss_tracker import Activity, LossTracker
from shunter.routing.learning.words import Floats

SAFETY = 2
"""The batch aims about this many standard errors above its target."""
EXPLORATION = 0.04
"""Beyond what routing has saved, shadow calls may cost this share of the batch's cost on the reference."""
SAME_PRICE = 0.1

# A shadow is worth its cost while a hopeful view of the model promises this many times what it has cost.
_PAYBACK = 8
_PENALTY_RANGE = (0.5, 500)
"""Of a lost task, in calls to the top."""
_EARLY_AUDITS = 6
_UNKNOWN = 10


class Goal(NamedTuple):
    quality: float
    tasks: float
    """In the whole batch."""
    unmeasurable: float = 0
    """Of those, the ones with no label in a batch that is measured by labels."""


@dataclass(frozen=True, slots=True)
class Pace:
    penalties: Penalties | None = None
    """None when every task must go to the top."""
    shadows: Mapping[str, float] = field(default_factory=dict)
    """For each model, the chance that it is also asked when a task goes up."""


class Outlook(NamedTuple):
    """For one of the remaining tasks, on average."""

    penalties: Penalties | None
    cost: float
    calls: Floats
    """By model."""


def cautious(forecast: Forecast) -> Floats:
    """The losses by which plans are chosen. Of two that look alike, the better known wins."""
    return forecast.loss + forecast.error / 2


def set_penalties(forecaster: Forecaster, sample: Forecast, tracker: LossTracker, goal: Goal) -> Outlook:
    """Find the lowest price of loss at which the batch is expected to end safely."""
    quality_estimate, reference_cost = tracker.quality_estimate, float(sample.model_costs[:, 0].mean())
    best = Outlook(None, reference_cost, np.eye(len(forecaster.uses))[0])
    if not forecaster.owner.size:
        return best
    unlabelled = max(0, goal.unmeasurable - tracker.unmeasurable)
    left = max(1, goal.tasks - quality_estimate.tasks - unlabelled)
    slack = (1 - goal.quality) * quality_estimate.reference_mean * max(goal.tasks, quality_estimate.tasks)
    # The tally is noisier than the account, but the account leans to the hopeful side. Their mean does best.
    tracked = tracker.project(forecaster, tracker.activity)[0]
    allowance = slack + tracked - max((quality_estimate.loss + tracked) / 2, quality_estimate.faulted or -math.inf)
    # An early audit firms up the final estimate as much as a late one, and comes while much can still be changed.
    early = min(_EARLY_AUDITS, max(1, goal.tasks / (quality_estimate.tasks + 1)))

    low, high = map(math.log, _PENALTY_RANGE)
    for _ in range(10):
        middle = (low + high) / 2
        penalty, error = math.exp(middle) * reference_cost, slack / 4
        for _ in range(2):
            # The margin is SAFETY * error, so a unit of variance adds SAFETY / (2 * error) to it.
            penalties = Penalties(penalty, penalty * SAFETY / (2 * max(1, error)))
            seen, seen_activity = _outlook(forecaster, sample, penalties, measurable=True)
            unseen, unseen_activity = (
                _outlook(forecaster, sample, penalties, measurable=False) if unlabelled else (seen, seen_activity)
            )
            loss, error = tracker.project(
                forecaster, tracker.activity.plus(seen_activity, left).plus(unseen_activity, unlabelled)
            )
        if loss + _safety(tracker, middle) * error > allowance:
            low = middle
            continue
        high, share = middle, unlabelled / (left + unlabelled)
        cost, calls = seen.cost + share * (unseen.cost - seen.cost), seen.calls + share * (unseen.calls - seen.calls)
        best = Outlook(Penalties(penalty, penalties.variance * early), cost, calls)
    return best


def note_penalty(tracker: LossTracker, goal: Goal, penalties: Penalties | None, reference_cost: float) -> None:
    """Keep the batch's mean log price. Its first tenth is left out, where little is known."""
    tasks = tracker.quality_estimate.tasks - goal.tasks / 10 - tracker.log_prices[0]
    if tasks > 0:
        tracker.log_prices += (
            tasks,
            tasks * math.log(penalties.loss / reference_cost if penalties else _PENALTY_RANGE[1]),
        )


def _safety(tracker: LossTracker, log_penalty: float) -> float:
    """The margin, in standard errors, that is worth having at a price.

    Holding it fixed would chase every unlucky audit at any cost, and late in a batch that cost is steep. If a
    miss is equally bad all along, the normal density at the margin should be in proportion to the price.
    """
    tasks, total = tracker.log_prices.tolist()
    return SAFETY - min(2, max(-1, log_penalty - total / tasks)) / SAFETY if tasks else SAFETY


def may_explore(tracker: LossTracker, goal: Goal, reference_cost: float) -> bool:
    return tracker.saved >= -EXPLORATION * goal.tasks * reference_cost


def set_shadows(
    evidence: Evidence,
    forecaster: Forecaster,
    sample: Forecast,
    penalties: Penalties | None,
    tracker: LossTracker,
    goal: Goal,
    *,
    labelled: bool,
) -> dict[str, float]:
    """Measure a model for as long as what it might yet save is well above what measuring it has cost."""
    costs = sample.model_costs.mean(axis=0)
    if not forecaster.owner.size or not may_explore(tracker, goal, costs[0]):
        return {}
    penalties = penalties or Penalties(5 * costs[0], 0)
    now = np.minimum(forecaster.value(sample, penalties, True, sample.loss).worth.min(axis=1), sample.model_costs[:, 0])
    # No model is hoped to be much better than the top, which keeps dear ones from being tried in vain.
    hoped = np.maximum(sample.loss - sample.error, np.minimum(sample.loss, -0.02))
    left = max(0, goal.tasks - tracker.quality_estimate.tasks)
    chances = {}
    for number, model in enumerate(evidence.models[1:], 1):
        alone = Arm((model,), "check")
        measured = evidence.losses.counts[evidence.heads[alone, "passed"]]
        if measured < _UNKNOWN:
            # A model that is all but unknown may be as good as the top, whatever the prior says.
            hopeful = forecaster.value(sample, penalties, False, np.minimum(hoped, 0)).worth[
                :, evidence.arms.index(alone)
            ]
        else:
            hopeful = forecaster.value(sample, penalties, True, hoped).worth[:, forecaster.uses[number] > 0].min(axis=1)
        worth = left * np.maximum(0, now - hopeful).mean() / (_PAYBACK * (measured + _UNKNOWN) * costs[number])
        # A model at the top's own price saves nothing, but labels can show that it is better at some tasks.
        rival = (
            labelled and abs(costs[number] / costs[0] - 1) <= SAME_PRICE and now.mean() > (1 - SAME_PRICE) * costs[0]
        )
        if rival and measured < EXPLORATION * goal.tasks / 2:
            chances[model] = 0.5
        elif worth > 0.2:
            chances[model] = float(min(1, worth**2))
    return chances


def _outlook(
    forecaster: Forecaster, sample: Forecast, penalties: Penalties, *, measurable: bool
) -> tuple[Outlook, Activity]:
    worth, escalation = forecaster.value(sample, penalties, measurable, cautious(sample))
    best, count = worth.argmin(axis=1), len(worth)
    used = worth.min(axis=1) < sample.model_costs[:, 0]
    share = sample.share * forecaster.owner.T[best] * used[:, None] / count
    stays = share * (1 - escalation)
    arm_cost = sample.arm_costs[np.arange(count), best] @ used / count
    calls = forecaster.uses[:, best] @ used / count
    calls[0] = 1 - stays.sum()
    outlook = Outlook(
        penalties, sample.model_costs[:, 0].mean() + arm_cost - (stays * sample.reference_costs).sum(), calls
    )

    stayed = (stays.T[:, None, :] @ sample.features)[:, 0]
    noise = stays * (sample.variance if measurable else sample.raw_variance)
    audits = (share * escalation * (escalation < 1)).sum(axis=0) @ forecaster.kinds
    usual_odds = stays.sum(axis=0) @ forecaster.kinds / (audits + 1e-12) + 1e-12
    weighted = (
        (noise * (1 - escalation) / escalation).sum(axis=0) @ forecaster.kinds / usual_odds**2
        if measurable
        else 0 * audits
    )
    return outlook, Activity(stayed, noise.sum(axis=0) @ forecaster.kinds, audits, weighted)
