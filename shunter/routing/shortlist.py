"""The cheap layers of routing: a named model, the rules and the constraints. They leave a shortlist."""

from dataclasses import dataclass, replace

from shunter.routing import features as extraction
from shunter.routing.constraints import NoModelFitsError, objection
from shunter.routing.estimates import Estimate, estimate
from shunter.routing.outages import may_leave
from shunter.routing.situation import Policy, Situation
from shunter.routing.snapshot import Snapshot
from shunter.tasks.decision import Features
from shunter.tasks.model import Model

_UNREAD = Features("analysis", 0, 0, False, False, 0, (), (), 1, 0, 0, 0)


@dataclass(frozen=True, slots=True)
class Shortlist:
    situation: Situation
    features: Features
    fitting: dict[str, Estimate]
    ruled_out: dict[str, str]
    top: str
    """The reference or, where the task may not go there, the dearest model that fits."""
    sent: str | None
    """Why the task is held to one model or group, if it is."""
    route: str | None
    avoided: tuple[str, ...]
    """Models that would fit, but are down."""

    def may_show(self, classifier: Model) -> bool:
        """Whether the classifying model may see the task, and could change its fate."""
        limits = self.situation.request.constraints
        allowed = self.route in (None, *classifier.groups) and classifier.name not in limits.exclude_models
        unconstrained = limits.max_cost is None and classifier.capabilities.issuperset(limits.capabilities)
        choice = len(self.fitting) > 1 and not self.situation.failed_models
        return allowed and unconstrained and choice and classifier.name not in self.situation.outages

    @property
    def easy(self) -> bool:
        if classified := self.situation.classified:
            return not classified.hard
        features = self.features
        return features.category in ("simple", "conversation") and features.depth < 0.3 and not features.images


def shortlist(policy: Policy, situation: Situation, snapshot: Snapshot, *, read: bool = True) -> Shortlist:
    """Raises `NoModelFitsError`. Without `read`, the text is left alone, but for the rules."""
    request = situation.request
    features = replace(_UNREAD, tokens=request.tokens)
    if read:
        features = extraction.extract(request, situation.history, len(situation.failed_models))
    if situation.classified and situation.classified.category:
        features = replace(features, category=situation.classified.category, category_confidence=1)

    route, sent = request.model, f"The task asked for {request.model}" if request.model else None
    if route is None and (
        match := policy.rules.match(request.preamble, (*situation.history, *request.messages), features)
    ):
        route, sent = match.route, f"A rule sends it to {match.route}, as {match.why}"
    names = [
        m.name
        for m in policy.models.values()
        if route in (None, m.name) or (route not in policy.models and route in m.groups)
    ]
    if not names:
        raise NoModelFitsError({route or "": "is not in the router's config"})

    estimates = {name: estimate(policy.models[name], request, features, snapshot) for name in names}
    ruled_out = {name: why for name in names if (why := objection(situation, policy.reference, estimates[name]))}
    fitting = {name: option for name, option in estimates.items() if name not in ruled_out}
    if not fitting:
        raise NoModelFitsError(ruled_out)
    top, down = policy.top(fitting), situation.outages
    avoided = tuple(name for name in fitting if name in down and may_leave(name, fitting, top, down, waited=down[name]))
    fitting = {name: option for name, option in fitting.items() if name not in avoided}
    ruled_out |= dict.fromkeys(avoided, "is down")
    return Shortlist(situation, features, fitting, ruled_out, policy.top(fitting), sent, route, avoided)
