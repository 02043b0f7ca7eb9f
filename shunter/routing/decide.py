"""The routing decision, from start to end."""

import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from shunter.routing.features import routing_text, shortened
from shunter.routing.learning.evidence import Sketch
from shunter.routing.learning.pacing import Goal
from shunter.routing.learning.planner import SMALLEST_BATCH, Option, Planner, PlanRequest
from shunter.routing.learning.words import terms_of
from shunter.routing.learning.workload import Workload
from shunter.routing.shortlist import Shortlist
from shunter.routing.situation import Policy
from shunter.routing.weights import weighted_scores
from shunter.tasks.money import Usage, to_usd
from shunter.tasks.plans.attempts import JUDGE_SEES
from shunter.tasks.plans.decision import Candidate, Decision
from shunter.tasks.plans.plan import Basis, Exit, Plan
from shunter.tasks.prompts.prompt import DEFAULT_MAX_TOKENS
from shunter.tasks.text import digest

Workloads = Callable[[str], Workload | None]
"""What has been learned of a kind of work, by its key."""

_ALTERNATIVES = 3
_STREAM = 200
# For lone tasks that look easy, until their kind has this many comparisons.
_FIRST_COMPARISONS = 20
_FIRST_GUESS = Exit(escalation=0.25, loss=0.1, error=0.1, variance=0.1, base=0.5, slope=-0.5)


def decide(policy: Policy, shortlists: Sequence[Shortlist], workloads: Workloads, rng: random.Random) -> list[Decision]:
    decisions: dict[int, Decision] = {}
    groups: dict[tuple[str, int], list[int]] = {}
    for n, task in enumerate(shortlists):
        if plain := _without_learning(policy, task):
            decisions[n] = plain
        else:
            batch_info = task.situation.batch_info
            groups.setdefault((_key(task, _basis(policy, task)), batch_info.batch if batch_info else 0), []).append(n)

    for (key, batch), members in groups.items():
        first = shortlists[members[0]]
        basis, batch_info = _basis(policy, first), first.situation.batch_info
        workload = workloads(key) or Workload(first.reference, basis)
        workload.use(policy.models)
        goal = goal_of(
            policy, workload, first.situation.quality, batch, batch_info and (batch_info.tasks, batch_info.labelled)
        )
        asks = [_ask(policy, shortlists[n], basis) for n in members]
        planner = Planner(workload, batch, goal, asks, pilot=bool(batch_info and batch_info.pilot))
        for place, n in enumerate(members):
            task, plan = (
                shortlists[n],
                replace(
                    planner.plan(place, rng), target=goal.quality, answer_first=shortlists[n].situation.request.stream
                ),
            )
            guessed = (
                not batch_info and workload.tracker(0).quality_estimate.compared < _FIRST_COMPARISONS and task.easy
            )
            if guessed and asks[place].most_calls > 1 and (cheapest := _cheapest(task)) != task.reference:
                exits = {"passed": _FIRST_GUESS}
                plan = replace(plan, stages=(cheapest,), gate="check", exits=exits, draw=rng.random(), shadows=())
                plan = replace(plan, mean_escalation=_FIRST_GUESS.escalation)
            reason = _reason(task, plan, goal, guessed)
            options = [
                _as_guessed(o, task) if guessed and plan.stages and o.name == plan.name else o
                for o in planner.options(place)
            ]
            decisions[n] = _learned(policy, task, plan, options, reason, key, asks[place].sketch)
    return [decisions[n] for n in range(len(shortlists))]


def workload_key(batch_info: str, basis: Basis, reference: str) -> str:
    return digest(batch_info, basis, reference)


def goal_of(
    policy: Policy, workload: Workload, quality: float | None, batch: int, size: tuple[float, float] | None
) -> Goal:
    """`size` is the batch's tasks and its labelled tasks. Lone tasks are a batch that is always half done."""
    target = policy.target(quality, workload.basis)
    if size is None:
        done = workload.tracker(batch).quality_estimate.tasks
        return Goal(target, done + max(_STREAM, done))
    return Goal(target, size[0], size[0] - size[1] if workload.basis == "labels" else 0)


def fixed(
    policy: Policy,
    task: Shortlist,
    model: str,
    reason: str,
    confidence: float = 1,
    scores: dict[str, float] | None = None,
) -> Decision:
    """One model, with nothing to compare it with."""
    scores = scores or {model: 1}
    candidates = [
        Candidate(
            name,
            name,
            round(scores.get(name, 0), 4),
            o.quality,
            o.scored,
            to_usd(o.cost),
            o.median_latency_s,
            o.success_rate,
        )
        for name, o in task.fitting.items()
    ]
    return _decision(
        policy, task, Plan(model), candidates, reason, confidence, _key(task, "unmeasured", model), _sketch(task)
    )


def _without_learning(policy: Policy, task: Shortlist) -> Decision | None:
    situation, reference = task.situation, task.reference
    if task.approach and task.approach.fans_out:
        return fixed(
            policy,
            task,
            reference,
            f"{task.sent}. Its children stay there." if task.sent else "Each child is routed by itself.",
        )
    if (loop := situation.request.loop) and loop.model in task.fitting and len(task.fitting) > 1:
        return fixed(policy, task, loop.model, f"Its tool loop is under way on {loop.model}.")
    if situation.failed_models:
        return fixed(
            policy, task, reference, f"{situation.failed_models[-1]} failed, and {reference} is the best model left."
        )
    if len(task.fitting) == 1:
        return fixed(
            policy, task, reference, f"{task.sent}." if task.sent else f"{reference} is the only model that fits."
        )
    if situation.classified and not situation.classified.category:
        return fixed(
            policy, task, reference, f"The classifying model gave no usable answer in time, so {reference} takes it.", 0
        )
    if policy.weights:
        scores = dict(
            zip(task.fitting, weighted_scores(list(task.fitting.values()), reference, policy.weights), strict=True)
        )
        best = max(scores, key=scores.__getitem__)
        return fixed(policy, task, best, f"{best} has the highest weighted score.", scores[best], scores)
    if subtask := situation.subtask:
        model, need = (reference, "the best") if subtask.hard else (_cheapest(task), "only the cheapest")
        return fixed(policy, task, model, f"This {subtask.role} needs {need} model that fits, {model}.")
    if task.is_one_call and _basis(policy, task) != "unmeasured":
        return None
    confidence = task.features.category_confidence
    if task.easy:
        reason = f"It looks easy, and {_cheapest(task)} is the cheapest model that fits; its quality is unmeasured."
        return fixed(policy, task, _cheapest(task), reason, confidence)
    return fixed(
        policy,
        task,
        reference,
        f"It does not look easy and nothing measures quality, so {reference} takes it.",
        confidence,
    )


def _basis(policy: Policy, task: Shortlist) -> Basis:
    batch_info = task.situation.batch_info
    return (
        policy.basis(batch_info.tasks, batch_info.labelled)
        if batch_info
        else policy.basis(1, task.situation.will_be_scored)
    )


def _key(task: Shortlist, basis: Basis, reference: str | None = None) -> str:
    request, batch_info = task.situation.request, task.situation.batch_info
    if batch_info:
        key = workload_key(batch_info.name, basis, reference or task.reference)
    else:
        shared = {name: value for name, value in request.to_json().items() if name in ("preamble", "format", "labels")}
        key = digest(shared, task.features.category, basis, reference or task.reference)
    return f"{key}/{tenant}" if (tenant := task.situation.tenant) else key


def _sketch(task: Shortlist) -> Sketch:
    situation = task.situation
    text = shortened(situation.subject) if situation.subject else routing_text(situation.request, situation.history)
    if situation.classified:
        text += f" _{situation.classified.category} _{situation.classified.hard}"
    return Sketch(terms_of(text), task.features.tokens)


def _ask(policy: Policy, task: Shortlist, basis: Basis) -> PlanRequest:
    """A limit on cost or latency is for the whole plan, so it bounds the number of calls."""
    request, others = task.situation.request, [o for name, o in task.fitting.items() if name != task.reference]
    most_calls, may_judge = math.inf, bool(policy.judge)
    if (budget := request.constraints.max_cost) is not None:
        usage = Usage(request.most_tokens(task.situation.history), request.max_tokens or DEFAULT_MAX_TOKENS)
        left = budget - task.situation.spent - task.fitting[task.reference].model.prices.cost(usage)
        most_calls = 1 + max(0, left) // (max(option.model.prices.cost(usage) for option in others) or 1)
        # Each other model is asked, and the judge then reads the task and two replies.
        judged = Usage(usage.input + 2 * JUDGE_SEES, DEFAULT_MAX_TOKENS)
        may_judge &= left >= 2 * len(others) * max(option.model.prices.cost(judged) for option in task.fitting.values())
    if seconds := request.constraints.max_latency_s:
        # A model that has not been timed is taken to be as slow as the slowest that has.
        slowest = max(
            (option.p95_latency_s for option in task.fitting.values() if option.p95_latency_s), default=seconds
        )
        most_calls = min(most_calls, max(1, seconds // slowest))
    judge = (
        (policy.judge if policy.judge in task.fitting else task.reference)
        if may_judge and most_calls > 2 * len(others)
        else None
    )
    measurable = basis == "agreement" or task.situation.will_be_scored
    return PlanRequest(_sketch(task), measurable, frozenset(task.fitting), most_calls, judge)


def _cheapest(task: Shortlist) -> str:
    return min(
        task.fitting,
        key=lambda name: (task.fitting[name].cost / task.fitting[name].success_rate, name == task.reference),
    )


def _as_guessed(option: Option, task: Shortlist) -> Option:
    reference_cost, stays = task.fitting[task.reference].cost or 1, 1 - _FIRST_GUESS.escalation
    cost = task.fitting[option.model].cost + _FIRST_GUESS.escalation * reference_cost
    return option._replace(
        worth=cost / reference_cost, cost=cost, loss=stays * _FIRST_GUESS.loss, error=stays * _FIRST_GUESS.error
    )


def _reason(task: Shortlist, plan: Plan, goal: Goal, guessed: bool) -> str:
    target, reference = f"quality {goal.quality:g} on {plan.basis}", plan.reference
    if not plan.stages:
        why = (
            "the batch is too small to measure a cheaper plan"
            if goal.tasks < SMALLEST_BATCH
            else f"no cheaper plan is known to hold {target} here"
        )
        reason = f"{reference} takes it, as {why}" + (
            f"; {' and '.join(plan.shadows)} will be measured beside it" if plan.shadows else ""
        )
    elif guessed:
        reason = f"It looks easy, so the cheapest model, {plan.name}, is tried, with {reference} checking a sample"
    else:
        reason = (
            f"Asking {plan.name} is the cheapest way to hold {target}; "
            f"{plan.mean_escalation:.0%} of such tasks go on to {reference}"
        )
    return f"{task.sent}. {reason}." if task.sent else f"{reason}."


def _learned(
    policy: Policy, task: Shortlist, plan: Plan, options: list[Option], reason: str, key: str, sketch: Sketch
) -> Decision:
    chosen = next(option for option in options if option.name == plan.name)
    shown = [chosen, *sorted((o for o in options if o is not chosen), key=lambda option: option.worth)[:_ALTERNATIVES]]
    candidates = [
        Candidate(
            o.model,
            o.name,
            round(1 - o.worth, 4),
            round(1 - o.loss, 4) if o.measured or o.model == plan.reference else None,
            o.measured,
            to_usd(round(o.cost)),
            task.fitting[o.model].median_latency_s,
            task.fitting[o.model].success_rate,
        )
        for o in shown
    ]
    tolerated = 1 - policy.target(task.situation.quality, plan.basis)
    confidence = statistics.NormalDist(chosen.loss, chosen.error + 1e-9).cdf(tolerated + 1e-6)
    return _decision(policy, task, plan, candidates, reason, confidence, key, sketch)


def _decision(
    policy: Policy,
    task: Shortlist,
    plan: Plan,
    candidates: list[Candidate],
    reason: str,
    confidence: float,
    key: str,
    sketch: Sketch,
) -> Decision:
    classified = task.situation.classified
    if classified and classified.reason:
        reason += f" The classifying model says: {classified.reason}"
    if task.approach:
        reason = f"The strategy is {task.approach.strategy}, as {task.approach.why}. {reason}"
    if task.avoided:
        reason = f"{' and '.join(task.avoided)} {'is' if len(task.avoided) == 1 else 'are'} down. {reason}"
    others = sorted((other for other in candidates if other.plan != plan.name), key=lambda other: -other.score)
    return Decision(
        plan=plan,
        chosen=next(candidate for candidate in candidates if candidate.plan == plan.name),
        reason=reason,
        confidence=round(confidence, 3),
        reference=policy.reference,
        alternatives=tuple(others[:_ALTERNATIVES]),
        ruled_out=tuple(task.ruled_out.items()),
        features=task.features,
        workload=key,
        terms=sketch.terms.tobytes(),
        options=(*task.fitting, *task.avoided),
        avoided=task.avoided,
        approach=task.approach,
    )
