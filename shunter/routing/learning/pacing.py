"""Setting the penalties for loss and variance, so that a batch ends just above its quality target."""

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

# A model is shadowed while an optimistic forecast of its saving is this many times what shadowing it has cost.
_SHADOW_PAYBACK = 8
_PENALTY_RANGE = (0.5, 500)
"""The range of the penalty for one lost task, in calls to the reference."""
_EARLY_AUDITS = 6
_FEW_COMPARISONS = 10


class Goal(NamedTuple):
    quality: float
    tasks: float
    """The number of tasks in the whole batch."""
    unmeasurable: float = 0
    """How many of them have no label, in a batch that is measured by labels."""


@dataclass(frozen=True, slots=True)
class Pace:
    """The learner's current settings for planning one batch's tasks."""

    penalties: Penalties | None = None
    """None when every task must go to the reference."""
    shadows: Mapping[str, float] = field(default_factory=dict)
    """For each model, the chance that it is also asked when a task escalates."""


class Outlook(NamedTuple):
    """The mean expected cost and calls of a remaining task, under some penalties."""

    penalties: Penalties | None
    cost: float
    calls: Floats
    """By model."""


def cautious_losses(forecast: Forecast) -> Floats:
    """Return the losses by which plans are chosen. Adding half the error favours the better known of two plans."""
    return forecast.loss + forecast.error / 2


def set_penalties(forecaster: Forecaster, sample: Forecast, tracker: LossTracker, goal: Goal) -> Outlook:
    """Find, by bisection, the lowest loss penalty at which the batch is expected to end safely above its target."""
    quality_estimate, reference_cost = tracker.quality_estimate, float(sample.model_costs[:, 0].mean())
    best = Outlook(None, reference_cost, np.eye(len(forecaster.model_arms))[0])
    if not forecaster.head_arms.size:
        return best
    unlabelled = max(0, goal.unmeasurable - tracker.unmeasurable)
    left = max(1, goal.tasks - quality_estimate.tasks - unlabelled)
    slack = (1 - goal.quality) * quality_estimate.reference_mean * max(goal.tasks, quality_estimate.tasks)
    # The quality estimate is noisier than the loss tracker, but the tracker is optimistic. Their mean works best.
    tracked = tracker.project(forecaster, tracker.activity)[0]
    allowance = slack + tracked - max((quality_estimate.loss + tracked) / 2, quality_estimate.faulted or -math.inf)
    # Favour audits near the start. They narrow the final estimate as much as late ones, and can still steer the batch.
    early = min(_EARLY_AUDITS, max(1, goal.tasks / (quality_estimate.tasks + 1)))

    low, high = map(math.log, _PENALTY_RANGE)
    for _ in range(10):
        middle = (low + high) / 2
        penalty, error = math.exp(middle) * reference_cost, slack / 4
        for _ in range(2):
            # The margin is SAFETY * error, so a unit of variance adds SAFETY / (2 * error) to it.
            penalties = Penalties(penalty, penalty * SAFETY / (2 * max(1, error)))
            scored, scored_activity = _outlook(forecaster, sample, penalties, measurable=True)
            unscored, unscored_activity = scored, scored_activity
            if unlabelled:
                unscored, unscored_activity = _outlook(forecaster, sample, penalties, measurable=False)
            total = tracker.activity.plus(scored_activity, left).plus(unscored_activity, unlabelled)
            loss, error = tracker.project(forecaster, total)
        if loss + _safety(tracker, middle) * error > allowance:
            low = middle
            continue
        high, share = middle, unlabelled / (left + unlabelled)
        cost = scored.cost + share * (unscored.cost - scored.cost)
        calls = scored.calls + share * (unscored.calls - scored.calls)
        best = Outlook(Penalties(penalty, penalties.variance * early), cost, calls)
    return best


def note_penalty(tracker: LossTracker, goal: Goal, penalties: Penalties | None, reference_cost: float) -> None:
    """Update the batch's mean log penalty. The first tenth of the batch is left out, since little is known then."""
    tasks = tracker.quality_estimate.tasks - goal.tasks / 10 - tracker.log_penalties[0]
    if tasks > 0:
        penalty = penalties.loss / reference_cost if penalties else _PENALTY_RANGE[1]
        tracker.log_penalties += (tasks, tasks * math.log(penalty))


def _safety(tracker: LossTracker, log_penalty: float) -> float:
    """Return the safety margin, in standard errors, that is worth having at a given penalty.

    The margin is smaller when quality costs more than its average so far in this batch, and larger when it costs less.
    A fixed one would make up for every unlucky audit at any cost, and late in a batch that cost is steep. The formula
    keeps the normal density at the margin proportional to the penalty, which makes a miss equally bad throughout.
    """
    tasks, total = tracker.log_penalties.tolist()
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
    """Return each model's chance of being a shadow: high while it might save much more than measuring it has cost."""
    costs = sample.model_costs.mean(axis=0)
    if not forecaster.head_arms.size or not may_explore(tracker, goal, costs[0]):
        return {}
    penalties = penalties or Penalties(5 * costs[0], 0)
    cheap_plans = forecaster.value(sample, penalties, True, sample.loss).penalised_cost
    current = np.minimum(cheap_plans.min(axis=1), sample.model_costs[:, 0])
    # No model is assumed to be much better than the reference, so that expensive ones are not tried in vain.
    optimistic_loss = np.maximum(sample.loss - sample.error, np.minimum(sample.loss, -0.02))
    left = max(0, goal.tasks - tracker.quality_estimate.tasks)
    chances = {}
    for number, model in enumerate(evidence.models[1:], 1):
        alone = Arm((model,), "check")
        measured = evidence.losses.counts[evidence.heads[alone, "passed"]]
        if measured < _FEW_COMPARISONS:
            # A model with few comparisons may be as good as the reference, whatever the prior says.
            by_arm = forecaster.value(sample, penalties, False, np.minimum(optimistic_loss, 0)).penalised_cost
            optimistic = by_arm[:, evidence.arms.index(alone)]
        else:
            by_arm = forecaster.value(sample, penalties, True, optimistic_loss).penalised_cost
            optimistic = by_arm[:, forecaster.model_arms[number] > 0].min(axis=1)
        saving = left * np.maximum(0, current - optimistic).mean()
        payoff = saving / (_SHADOW_PAYBACK * (measured + _FEW_COMPARISONS) * costs[number])
        # A model at the reference's price saves nothing, but labels can show that it is better at some tasks.
        same_price = abs(costs[number] / costs[0] - 1) <= SAME_PRICE
        rival = labelled and same_price and current.mean() > (1 - SAME_PRICE) * costs[0]
        if rival and measured < EXPLORATION * goal.tasks / 2:
            chances[model] = 0.5
        elif payoff > 0.2:
            chances[model] = float(min(1, payoff**2))
    return chances


def _outlook(
    forecaster: Forecaster, sample: Forecast, penalties: Penalties, *, measurable: bool
) -> tuple[Outlook, Activity]:
    penalised_cost, escalation = forecaster.value(sample, penalties, measurable, cautious_losses(sample))
    best, count = penalised_cost.argmin(axis=1), len(penalised_cost)
    used = penalised_cost.min(axis=1) < sample.model_costs[:, 0]
    share = sample.share * forecaster.head_arms.T[best] * used[:, None] / count
    stays = share * (1 - escalation)
    arm_cost = sample.arm_costs[np.arange(count), best] @ used / count
    calls = forecaster.model_arms[:, best] @ used / count
    calls[0] = 1 - stays.sum()
    cost = sample.model_costs[:, 0].mean() + arm_cost - (stays * sample.reference_costs).sum()

    stayed = (stays.T[:, None, :] @ sample.features)[:, 0]
    noise = stays * (sample.variance if measurable else sample.raw_variance)
    audits = (share * escalation * (escalation < 1)).sum(axis=0) @ forecaster.head_exits
    usual_odds = stays.sum(axis=0) @ forecaster.head_exits / (audits + 1e-12) + 1e-12
    weighted = np.zeros_like(audits)
    if measurable:
        weighted = (noise * (1 - escalation) / escalation).sum(axis=0) @ forecaster.head_exits / usual_odds**2
    return Outlook(penalties, cost, calls), Activity(
        stayed, noise.sum(axis=0) @ forecaster.head_exits, audits, weighted
    )
