"""The cheap layers of routing: a named model, the rules and the constraints. They leave a shortlist."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from shunter.routing import features as extraction
from shunter.routing.constraints import NoModelFitsError, may_leave, objection
from shunter.routing.estimates import ModelEstimate, estimate
from shunter.routing.profiles import Snapshot
from shunter.routing.situation import Policy, Situation
from shunter.routing.strategy import choose
from shunter.tasks.messages import Image, Message
from shunter.tasks.model import TOOLS, Model, most_expensive
from shunter.tasks.plans.approach import Approach
from shunter.tasks.plans.decision import Features
from shunter.tasks.prompts.prompt import output_room
from shunter.tasks.prompts.tokens import with_margin

_UNREAD = Features("analysis", 0, 0, False, False, 0, (), (), 1, 0, 0, 0)


@dataclass(frozen=True, slots=True)
class Shortlist:
    situation: Situation
    features: Features
    fitting: dict[str, ModelEstimate]
    ruled_out: dict[str, str]
    reference: str
    """The reference or, where the task may not go there, the dearest model that fits."""
    sent: str | None
    """Why the task is held to one model or group, if it is."""
    route: str | None
    avoided: tuple[str, ...]
    """Models that would fit, but are down."""
    approach: Approach | None = None

    @property
    def is_one_call(self) -> bool:
        """Only then can models be compared on it: a loop would run its tools twice."""
        return not (
            self.situation.request.granted or self.situation.subtask or (self.approach and self.approach.fans_out)
        )

    def may_show(self, classifier: Model) -> bool:
        """Whether the classifying model may see the task, and could change its fate."""
        limits = self.situation.request.constraints
        allowed = self.route in (None, *classifier.groups) and classifier.name not in limits.exclude_models
        unconstrained = limits.max_cost is None and classifier.capabilities.issuperset(limits.capabilities)
        settled = self.situation.subtask or self.situation.request.loop or (self.approach and self.approach.fans_out)
        choice = len(self.fitting) > 1 and not self.situation.failed_models and not settled
        return (
            allowed
            and unconstrained
            and choice
            and classifier.name not in (*self.situation.outages, *self.situation.drained)
        )

    @property
    def easy(self) -> bool:
        if subtask := self.situation.subtask:
            return not subtask.hard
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
        match := policy.rules.match(request.preamble, (*situation.history, *request.turn, *request.steps), features)
    ):
        route, sent = match.route, f"A rule sends it to {match.route}, as {match.why}"
    names = [
        m.name
        for m in policy.models.values()
        if route in (None, m.name) or (route not in policy.models and route in m.groups)
    ]
    if not names:
        raise NoModelFitsError({route or "": "is not in the router's config"})

    approach = situation.approach or _approach(policy, situation, names, route)
    asked, fans_out = situation, approach is not None and approach.fans_out
    if fans_out:
        asked = _left_to_ask(situation)
    elif approach and _none_has_tools(policy, situation, names):
        asked = replace(situation, request=replace(request.without_files(), documents=request.documents))
    estimates = {
        name: estimate(policy.models[name], request, features, snapshot, situation.cached_prefix, situation.tenant)
        for name in names
    }
    ruled_out = {name: why for name in names if (why := objection(asked, policy.reference, estimates[name]))}
    fitting = {name: option for name, option in estimates.items() if name not in ruled_out}
    if not fitting:
        raise NoModelFitsError(ruled_out)
    if (loop := request.loop) and loop.sealed and loop.model in fitting:
        fitting, sent = {loop.model: fitting[loop.model]}, f"Its tool loop holds signed thinking of {loop.model}"
    if drained := situation.drained & fitting.keys():
        # Where no other model is left, the task waits for the best of these.
        leaving = drained - {policy.reference_among(fitting)} if len(drained) == len(fitting) else drained
        fitting = {name: option for name, option in fitting.items() if name not in leaving}
        ruled_out |= dict.fromkeys(sorted(leaving), "is drained")
    reference, down = policy.reference_among(fitting), situation.outages
    avoided = tuple(
        name for name in fitting if name in down and may_leave(name, fitting, reference, down, waited=down[name])
    )
    ruled_out |= dict.fromkeys(avoided, "is down")
    if not fans_out:
        ruled_out |= _costlier_than_cached(
            {name: option for name, option in fitting.items() if name not in down}, reference
        )
    fitting = {name: option for name, option in fitting.items() if name not in ruled_out}
    return Shortlist(
        situation, features, fitting, ruled_out, policy.reference_among(fitting), sent, route, avoided, approach
    )


def _approach(policy: Policy, situation: Situation, names: Sequence[str], route: str | None) -> Approach | None:
    request = situation.request
    if request.strategy is None:
        return None
    models = (policy.models[name] for name in names if name not in request.constraints.exclude_models)
    tokens = with_margin(request.cautious_tokens)
    fits = any(not m.context_window or tokens + output_room(request, m) <= m.context_window for m in models)
    return replace(
        choose(
            request,
            situation.history,
            policy.sensitivity + situation.sensitivity_shift,
            fits=fits,
            without_tools=_none_has_tools(policy, situation, names),
        ),
        route=route,
    )


def _none_has_tools(policy: Policy, situation: Situation, names: Sequence[str]) -> bool:
    allowed = set(names).difference(situation.request.constraints.exclude_models)
    return not any(TOOLS in policy.models[name].capabilities for name in allowed)


def _left_to_ask(situation: Situation) -> Situation:
    """Children get the text in parts, so its length rules no model out."""
    images = tuple(part for message in situation.request.messages for part in message.parts if isinstance(part, Image))
    request = replace(situation.request.without_files(), messages=(Message("user", images),))
    return replace(situation, request=request, history=())


def _costlier_than_cached(fitting: Mapping[str, ModelEstimate], reference: str) -> dict[str, str]:
    """The lesser models whose lower price would not make up for a cache that is lost."""
    cached_prefix = next((option for option in fitting.values() if option.cached_tokens), None)
    if cached_prefix is None:
        return {}
    why = (
        f"would cost no less than {cached_prefix.model.name}, "
        f"which has {cached_prefix.cached_tokens:,} tokens of this in its cache"
    )
    lesser = (
        o
        for o in fitting.values()
        if o.model.name != reference and most_expensive([o.model, cached_prefix.model]) is not o.model
    )
    return {option.model.name: why for option in lesser if option.cost >= cached_prefix.cost}
