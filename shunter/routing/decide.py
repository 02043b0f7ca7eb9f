"""The routing decision, from start to end."""

import random

from shunter.routing import features as feature_extraction
from shunter.routing.choice import choose
from shunter.routing.constraints import NoModelFitsError, objection
from shunter.routing.estimates import Estimate, estimate
from shunter.routing.index import signature
from shunter.routing.situation import Situation
from shunter.routing.snapshot import Snapshot
from shunter.tasks.decision import Candidate, Decision, Features
from shunter.tasks.money import to_usd

_ALTERNATIVES = 3


def decide(situation: Situation, snapshot: Snapshot, rng: random.Random) -> Decision:
    """Raises `NoModelFitsError` when the constraints leave no model."""
    request = situation.request
    features = feature_extraction.extract(request, situation.history, len(situation.failed_models))
    text_signature = signature(feature_extraction.routing_text(request, situation.history))
    neighbours = snapshot.index.neighbours(text_signature)
    estimates = {
        name: estimate(model, request, features, snapshot.profile(name), neighbours)
        for name, model in situation.models.items()
    }
    fitting, ruled_out = _sort_out(situation, estimates)
    choice = choose(situation, features, fitting, estimates[situation.reference], rng)
    others = [_candidate(o, choice.scores[o.model.name]) for o in fitting if o is not choice.estimate]
    return Decision(
        chosen=_candidate(choice.estimate, choice.scores[choice.estimate.model.name]),
        reason=choice.reason,
        confidence=round(choice.confidence, 3),
        probability=choice.probability,
        reference=situation.reference,
        alternatives=tuple(sorted(others, key=lambda other: -other.score)[:_ALTERNATIVES]),
        ruled_out=tuple(ruled_out.items()),
        features=features,
        signature=text_signature,
        snapshot=snapshot.version,
    )


def decide_blind(situation: Situation) -> Decision:
    """For when `decide` itself fails: the reference, without reading the text, if the constraints allow."""
    request, blank = situation.request, Snapshot()
    features = Features("analysis", 0, request.tokens, False, False, 0, (), (), 1, 0, 0, 0)
    estimates = {
        name: estimate(model, request, features, blank.profile(name), ()) for name, model in situation.models.items()
    }
    fitting, ruled_out = _sort_out(situation, estimates)
    best = max(fitting, key=lambda option: (option.model.name == situation.reference, option.cost))
    return Decision(
        chosen=_candidate(best, 0),
        reason=f"Routing failed, so the task goes to the best model that fits, {best.model.name}.",
        confidence=0,
        probability=1,
        reference=situation.reference,
        alternatives=(),
        ruled_out=tuple(ruled_out.items()),
        features=features,
        signature=signature(""),
        snapshot=0,
    )


def _sort_out(situation: Situation, estimates: dict[str, Estimate]) -> tuple[list[Estimate], dict[str, str]]:
    asked = situation.request.model
    if asked and asked not in estimates:
        raise NoModelFitsError({asked: "is not in the router's config"})
    objections = {name: objection(situation, estimates[name]) for name in ([asked] if asked else estimates)}
    ruled_out = {name: why for name, why in objections.items() if why}
    fitting = [estimates[name] for name in objections if name not in ruled_out]
    if not fitting:
        raise NoModelFitsError(ruled_out)
    return fitting, ruled_out


def _candidate(option: Estimate, score: float) -> Candidate:
    return Candidate(
        model=option.model.name,
        score=round(score, 4),
        quality=option.quality and round(option.quality, 4),
        scored_replies=option.scored,
        neighbours=option.neighbours,
        cost_usd=to_usd(option.cost),
        latency_s=option.median_latency_s,
        success_rate=round(option.success_rate, 4),
    )
