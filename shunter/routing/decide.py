"""The routing decision: a fixed model where there is nothing to learn, and otherwise a plan from the learned router."""

import functools
import math
import random
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from shunter.routing.estimates import weighted_scores
from shunter.routing.features import routing_text, shortened
from shunter.routing.learning.evidence import Sketch
from shunter.routing.learning.pacing import Goal
from shunter.routing.learning.planner import SMALLEST_BATCH, Option, Planner, PlanRequest
from shunter.routing.learning.words import terms_of
from shunter.routing.learning.workload import Workload
from shunter.routing.shortlist import Shortlist
from shunter.routing.situation import Policy
from shunter.tasks.checks.judging import JUDGE_TEXT_CHARS
from shunter.tasks.money import Usage, to_usd
from shunter.tasks.plans.decision import Candidate, Decision, workload_key
from shunter.tasks.plans.plan import Basis, Exit, Plan
from shunter.tasks.prompts.prompt import ASSUMED_OUTPUT_TOKENS
from shunter.tasks.text import digest

Workloads = Callable[[str], Workload | None]
"""Looks up what has been learned about a workload, by its key."""

_ALTERNATIVES = 3
_INTERACTIVE_HORIZON = 200
# An interactive task that looks easy gets `_FIRST_GUESS`, until its workload has this many comparisons.
_FIRST_COMPARISONS = 20
_FIRST_GUESS = Exit(escalation=0.25, loss=0.1, error=0.1, variance=0.1, base=0.5, slope=-0.5)


def decide(policy: Policy, shortlists: Sequence[Shortlist], workloads: Workloads, rng: random.Random) -> list[Decision]:
    """Return a decision for each task. Tasks of the same workload and batch are planned together."""
    decisions: dict[int, Decision] = {}
    groups: dict[tuple[str, int], list[int]] = {}
    for n, task in enumerate(shortlists):
        if decision := _without_learning(policy, task):
            decisions[n] = decision
        else:
            key, batch_info = _task_workload_key(task, _basis(policy, task)), task.situation.batch_info
            groups.setdefault((key, batch_info.batch if batch_info else 0), []).append(n)

    for (key, batch), members in groups.items():
        first = shortlists[members[0]]
        basis, batch_info = _basis(policy, first), first.situation.batch_info
        workload = workloads(key) or Workload(first.reference, basis)
        workload.use(policy.models)
        size = (batch_info.tasks, batch_info.labelled) if batch_info else None
        goal = goal_of(policy, workload, first.situation.quality, batch, size)
        requests = [_plan_request(policy, shortlists[n], basis) for n in members]
        planner = Planner(workload, batch, goal, requests, pilot=bool(batch_info and batch_info.pilot))
        cold_start = not batch_info and workload.tracker(0).quality_estimate.compared < _FIRST_COMPARISONS
        for index, n in enumerate(members):
            task = shortlists[n]
            plan = replace(planner.plan(index, rng), target=goal.quality, answer_first=task.situation.request.stream)
            guessed = cold_start and task.easy
            if guessed and requests[index].max_calls > 1 and (cheapest := _cheapest(task)) != task.reference:
                exits = {"passed": _FIRST_GUESS}
                plan = replace(plan, stages=(cheapest,), gate="check", exits=exits, draw=rng.random(), shadows=())
                plan = replace(plan, mean_escalation=_FIRST_GUESS.escalation)
            options = planner.options(index)
            if guessed and plan.stages:
                options = [_as_guessed(option, task) if option.name == plan.name else option for option in options]
            reason = _reason(task, plan, goal, guessed)
            decisions[n] = _learned_decision(policy, task, plan, options, reason, key, requests[index].sketch)
    return [decisions[n] for n in range(len(shortlists))]


def goal_of(
    policy: Policy, workload: Workload, quality: float | None, batch: int, size: tuple[float, float] | None
) -> Goal:
    """Return a batch's goal. `size` is (tasks, labelled tasks).

    Interactive tasks have no size, so assume that at least as many more will come as have been seen.
    """
    target = policy.target(quality, workload.basis)
    if size is None:
        done = workload.tracker(batch).quality_estimate.tasks
        return Goal(target, done + max(_INTERACTIVE_HORIZON, done))
    return Goal(target, size[0], size[0] - size[1] if workload.basis == "labels" else 0)


def fixed(
    policy: Policy,
    task: Shortlist,
    model: str,
    reason: str,
    confidence: float = 1,
    scores: dict[str, float] | None = None,
) -> Decision:
    """Return the decision to ask one model, with no audit or escalation."""
    scores = scores or {model: 1}
    candidates = []
    for name, estimate in task.fitting.items():
        score, cost = round(scores.get(name, 0), 4), to_usd(estimate.cost)
        latency, success = estimate.median_latency_s, estimate.success_rate
        candidates.append(Candidate(name, name, score, estimate.quality, estimate.scored, cost, latency, success))
    key = _task_workload_key(task, "unmeasured", model)
    return _decision(policy, task, Plan(model), candidates, reason, confidence, key, _sketch(task))


def _without_learning(policy: Policy, task: Shortlist) -> Decision | None:
    """Return a fixed decision, or None if the learned router should plan the task."""
    situation, reference = task.situation, task.reference
    choose = functools.partial(fixed, policy, task)
    if task.fans_out:
        if task.route_reason:
            return choose(reference, f"{task.route_reason}. Its children stay there.")
        return choose(reference, "Each child is routed by itself.")
    if (loop := situation.request.loop) and loop.model in task.fitting and len(task.fitting) > 1:
        return choose(loop.model, f"Its tool loop is under way on {loop.model}.")
    if situation.failed_models:
        return choose(reference, f"{situation.failed_models[-1]} failed, and {reference} is the best model left.")
    if len(task.fitting) == 1:
        return choose(reference, (task.route_reason or f"{reference} is the only model that fits") + ".")
    if situation.classified and not situation.classified.category:
        return choose(reference, f"The classifying model gave no usable answer in time, so {reference} takes it.", 0)
    if policy.weights:
        weighted = weighted_scores(list(task.fitting.values()), reference, policy.weights)
        scores = dict(zip(task.fitting, weighted, strict=True))
        best = max(scores, key=scores.__getitem__)
        return choose(best, f"{best} has the highest weighted score.", scores[best], scores)
    if subtask := situation.subtask:
        model, need = (reference, "the best") if subtask.hard else (_cheapest(task), "only the cheapest")
        return choose(model, f"This {subtask.role} needs {need} model that fits, {model}.")
    if task.is_one_call and _basis(policy, task) != "unmeasured":
        return None
    if task.easy:
        model = _cheapest(task)
        reason = f"It looks easy, and {model} is the cheapest model that fits; its quality is unmeasured."
    else:
        model, reason = reference, f"It does not look easy and nothing measures quality, so {reference} takes it."
    return choose(model, reason, task.features.category_confidence)


def _basis(policy: Policy, task: Shortlist) -> Basis:
    if batch_info := task.situation.batch_info:
        return policy.basis(batch_info.tasks, batch_info.labelled)
    return policy.basis(1, task.situation.will_be_scored)


def _task_workload_key(task: Shortlist, basis: Basis, reference: str | None = None) -> str:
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


def _plan_request(policy: Policy, task: Shortlist, basis: Basis) -> PlanRequest:
    """Describe a task to the planner. A limit on cost or latency covers the whole plan, so it caps the calls."""
    request, estimates = task.situation.request, task.fitting.values()
    others = [estimate for name, estimate in task.fitting.items() if name != task.reference]
    max_calls, may_judge = math.inf, bool(policy.judge)
    if (budget := request.constraints.max_cost) is not None:
        usage = Usage(request.most_tokens(task.situation.history), request.max_tokens or ASSUMED_OUTPUT_TOKENS)
        left = budget - task.situation.spent - task.fitting[task.reference].model.prices.cost(usage)
        max_calls = 1 + max(0, left) // (max(other.model.prices.cost(usage) for other in others) or 1)
        # At worst every other model is asked, and the judge reads the task and two replies for each of them.
        judge_usage = Usage(usage.input + 2 * JUDGE_TEXT_CHARS, ASSUMED_OUTPUT_TOKENS)
        may_judge &= left >= 2 * len(others) * max(estimate.model.prices.cost(judge_usage) for estimate in estimates)
    if seconds := request.constraints.max_latency_s:
        # A model that has not been timed is assumed to be as slow as the slowest that has.
        slowest = max((estimate.p95_latency_s for estimate in estimates if estimate.p95_latency_s), default=seconds)
        max_calls = min(max_calls, max(1, seconds // slowest))
    judge = None
    if may_judge and max_calls > 2 * len(others):
        judge = policy.judge if policy.judge in task.fitting else task.reference
    measurable = basis == "agreement" or task.situation.will_be_scored
    return PlanRequest(_sketch(task), measurable, frozenset(task.fitting), max_calls, judge, task.situation.measure)


def _cheapest(task: Shortlist) -> str:
    return min(
        task.fitting,
        key=lambda name: (task.fitting[name].cost / task.fitting[name].success_rate, name == task.reference),
    )


def _as_guessed(option: Option, task: Shortlist) -> Option:
    """Replace an option's forecast with the figures of `_FIRST_GUESS`."""
    reference_cost, stays = task.fitting[task.reference].cost or 1, 1 - _FIRST_GUESS.escalation
    cost = task.fitting[option.model].cost + _FIRST_GUESS.escalation * reference_cost
    return option._replace(
        penalised_cost=cost / reference_cost,
        cost=cost,
        loss=stays * _FIRST_GUESS.loss,
        error=stays * _FIRST_GUESS.error,
    )


def _reason(task: Shortlist, plan: Plan, goal: Goal, guessed: bool) -> str:
    target, reference = f"quality {goal.quality:g} on {plan.basis}", plan.reference
    if not plan.stages:
        if goal.tasks < SMALLEST_BATCH:
            reason = f"{reference} takes it, as the batch is too small to measure a cheaper plan"
        else:
            reason = f"{reference} takes it, as no cheaper plan is known to hold {target} here"
        if plan.shadows:
            reason += f"; {' and '.join(plan.shadows)} will be measured beside it"
    elif guessed:
        reason = f"It looks easy, so the cheapest model, {plan.name}, is tried, with {reference} checking a sample"
    else:
        reason = (
            f"Asking {plan.name} is the cheapest way to hold {target}; "
            f"{plan.mean_escalation:.0%} of such tasks go on to {reference}"
        )
    return f"{task.route_reason}. {reason}." if task.route_reason else f"{reason}."


def _learned_decision(
    policy: Policy, task: Shortlist, plan: Plan, options: list[Option], reason: str, key: str, sketch: Sketch
) -> Decision:
    chosen = next(option for option in options if option.name == plan.name)
    others = sorted((option for option in options if option is not chosen), key=lambda option: option.penalised_cost)
    candidates = [
        Candidate(
            option.model,
            option.name,
            round(1 - option.penalised_cost, 4),
            round(1 - option.loss, 4) if option.measured or option.model == plan.reference else None,
            option.measured,
            to_usd(round(option.cost)),
            task.fitting[option.model].median_latency_s,
            task.fitting[option.model].success_rate,
        )
        for option in (chosen, *others[:_ALTERNATIVES])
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
