"""The choice among the models that fit: the cheapest that can be trusted to hold the quality target."""

import math
import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from shunter.routing.estimates import ENOUGH_SCORES, Estimate
from shunter.routing.situation import Situation
from shunter.tasks.decision import Features

_TRUSTED = 0.7
_EXPLORE_EARLY, _EXPLORE_LATER = 0.5, 0.1


@dataclass(frozen=True, slots=True)
class Choice:
    estimate: Estimate
    reason: str
    confidence: float
    probability: float
    scores: Mapping[str, float]


def choose(
    situation: Situation,
    features: Features,
    fitting: Sequence[Estimate],
    reference: Estimate,
    rng: random.Random,
) -> Choice:
    trust = {option.model.name: _trust(situation, features, option, reference) for option in fitting}
    scores = {option.model.name: _score(option, reference, trust[option.model.name]) for option in fitting}

    def chosen(option: Estimate, reason: str, probability: float = 1) -> Choice:
        return Choice(option, reason, trust[option.model.name], probability, scores)

    if situation.request.model:
        return Choice(fitting[0], f"The task asked for {situation.request.model}.", 1, 1, scores)
    if situation.failed_models:
        best = max(fitting, key=lambda option: (option is reference, trust[option.model.name], option.cost))
        return chosen(best, f"{situation.failed_models[-1]} failed, and {best.model.name} is the best model left.")

    best = max(fitting, key=lambda option: (scores[option.model.name], option.cost))
    # Trying a model teaches something only if its reply gets a score.
    trials = [option for option in fitting if option.cost <= reference.cost] if situation.will_be_scored else []
    untested = [option for option in trials if option.scored < 2 * ENOUGH_SCORES]
    trials, rate = (untested, _EXPLORE_EARLY) if untested else (trials, _EXPLORE_LATER)
    if not trials:
        return chosen(best, _reason(situation, features, best, reference, trust[best.model.name]))
    pick = rng.choice(trials) if rng.random() < rate else best
    probability = (1 - rate) * (pick is best) + rate * (pick in trials) / len(trials)
    if pick is not best:
        return chosen(
            pick,
            f"{pick.model.name} is being tried, to measure it on {features.category} tasks.",
            probability,
        )
    return chosen(best, _reason(situation, features, best, reference, trust[best.model.name]), probability)


def _trust(situation: Situation, features: Features, option: Estimate, reference: Estimate) -> float:
    """How likely the model is to hold the target on this task."""
    if option is reference or not situation.quality:
        return 1
    if option.quality is not None:
        bar = situation.quality * (1 if reference.quality is None else reference.quality)
        spread = math.sqrt(option.variance + (0 if reference.quality is None else reference.variance))
        return statistics.NormalDist().cdf((option.quality - bar) / spread)
    easy = features.category in ("simple", "conversation") and features.depth < 0.3 and not features.images
    return max(_TRUSTED, features.category_confidence) if easy else 0.5 * (1 - features.depth)


def _score(option: Estimate, reference: Estimate, trust: float) -> float:
    """Above zero for a trusted model, and the higher the less a successful call costs; else below zero."""
    if trust < _TRUSTED or (option.success_rate < 0.5 and option is not reference):
        return trust * option.success_rate - 1
    # Between two free models, the reference gives way, since the other is taken to be the lighter.
    cost = (option.cost + (option is reference)) / option.success_rate
    return 1 / (1 + cost / (reference.cost + 1))


def _reason(situation: Situation, features: Features, best: Estimate, reference: Estimate, trust: float) -> str:
    name, kind = best.model.name, f"{features.category} tasks"
    if len(situation.models) == 1:
        return f"{name} is the only model."
    if best is reference:
        return (
            f"{name} is the reference, and no cheaper model is known to hold quality {situation.quality:g} on {kind}."
        )
    if trust < _TRUSTED:
        return f"The reference is ruled out, and {name} is the most promising model that fits."
    if best.quality is None:
        return f"It looks like an easy task, and {name} is the cheapest model that fits; its quality is unmeasured."
    return (
        f"{name} is the cheapest model that holds quality {situation.quality:g} on {kind}: "
        f"it scores {best.quality:.2f} over {best.scored:,} replies."
    )
