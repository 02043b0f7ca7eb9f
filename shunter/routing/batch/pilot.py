"""The pilot: the first rows go to the reference and to the cheap models, to choose the model that answers first."""

import itertools

import numpy as np

from shunter.routing.batch.state import Ask, Batch
from shunter.routing.batch.value import Opinion, outlook, usable_allowance
from shunter.routing.learning.risk import Assessment
from shunter.routing.learning.rows import NO_ANSWER, REFERENCE, Floats, Rows

SMALLEST_BATCH = 20
"""A smaller batch runs on the reference, since it could not save enough to pay for measuring."""

_FIRST_ROWS = 16
_EXPLORATION, _SHARE_OF_SAVING = 0.03, 0.1
_NEARLY_FREE = 0.08
_PRIOR_ROWS = 3
_SIZE = 1.3
_GO = 1.0
_CAUTION = 1.2
_PAIR_PRIOR = 25
_SPREAD = (0.6, 1, 1.4)
_DEAR = 0.3


def next_asks(batch: Batch, done: int, waves: int) -> Ask | None:
    """Return the pilot's next wave, or None if it is over. Its first `done` rows have gone to the reference."""
    count, costs = len(batch.rows), batch.mean_costs()
    costs, judging = costs / costs[REFERENCE], batch.judge_cost / costs[REFERENCE]
    known = measured(batch, done)
    losses, errors = _losses(known, costs)
    best = _first_choice(batch, known)[1] if waves else 1
    hopeful = [m for m in range(1, len(costs)) if costs[m] < 0.95 and batch.rows.usable[:, m].any()]
    if waves or batch.past:
        hopeful = [m for m in hopeful if _is_hopeful(m, hopeful, costs, losses, errors, best)]
    elif any(costs[m] < _DEAR for m in hopeful):
        hopeful = [m for m in hopeful if costs[m] < _DEAR]
    goal = int(np.clip(_SIZE * count**0.5, _FIRST_ROWS, 400))
    size = min(count // 2, _FIRST_ROWS if not waves else goal if waves > 1 or batch.hurried else (_FIRST_ROWS + goal) // 2)
    is_settled = len(hopeful) == 1 and (losses + errors)[hopeful[0]] < 1 - batch.quality + 0.1 and not (judging and waves < 2)
    if batch.closed and not hopeful and not batch.past and waves < 2:
        return Ask(np.arange(min(count // 2, goal)), (REFERENCE,), "pilot")
    if waves > 2 or not hopeful or (waves and (is_settled or (batch.past and not judging))):
        return None

    asked = batch.rows.asked[:done]
    spent = asked[:, 1:].sum(axis=0) @ costs[1:] + judging * (~np.isnan(batch.rows.merit[:done, 1:])).sum()
    left = count * max(_EXPLORATION, _SHARE_OF_SAVING * (1 - best)) - spent
    if not waves:
        left /= 2
    chosen: list[int] = []
    hope = _alone(batch, costs, losses - errors) if judging else costs
    for model in sorted(hopeful, key=lambda model: (hope[model], costs[model])):
        missing = np.isnan(batch.rows.merit[:size, model]) | ~batch.rows.has_reference[:size]
        price = missing.sum() * (costs[model] + judging)
        if price <= left or (not chosen and left > 0 and waves <= bool(judging)):
            chosen.append(model)
            left -= price
    return Ask(np.arange(size), (*chosen, REFERENCE), "pilot", tuple(chosen) if waves else ()) if chosen else None


def measured(batch: Batch, done: int) -> Rows:
    """Return the rows that are a fair sample and have the reference's answer."""
    rows = batch.rows.take(slice(done))
    if batch.past:
        rows = rows.plus(batch.past[0].take(batch.past[0].piloted))
    return rows.take(rows.has_reference)


def first_model(batch: Batch, done: int) -> int | None:
    """Return the cheap model that should answer first, or None if none would save anything."""
    model, cost = _first_choice(batch, measured(batch, done))
    return model if cost < _GO else ()


def _losses(known: Rows, costs: Floats) -> tuple[Floats, Floats]:
    """Return each model's mean loss and its standard error. Before any evidence, a dearer model is taken to be better."""
    losses = np.nan_to_num(known.merit[:, [REFERENCE]], nan=1) - known.merit
    counts = (~np.isnan(losses)).sum(axis=0) + _PRIOR_ROWS
    prior = 0.12 - 0.07 * np.log10(costs.clip(0.001, 1))
    means = (np.nansum(losses, axis=0) + _PRIOR_ROWS * prior) / counts
    squares = (np.nansum(losses**2, axis=0) + _PRIOR_ROWS * 0.25) / counts
    return means, np.sqrt(np.maximum(0.01, squares - means**2) / counts)


def _is_hopeful(model: int, hopeful: list[int], costs: Floats, losses: Floats, errors: Floats, best: float) -> bool:
    """Whether a model may yet be worth its price. A dear one must be able to beat every cheaper one."""
    if costs[model] < _NEARLY_FREE:
        return bool(losses[model] - errors[model] < 0.75)
    cheaper = [losses[other] for other in hopeful if costs[other] < costs[model]]
    return bool(costs[model] < best - 0.3 * (best < 0.9) and losses[model] - errors[model] < min([0.75, *cheaper]))


def _allowed_share(batch: Batch) -> float:
    count = float(batch.copies.sum())
    return usable_allowance((1 - batch.quality) * count, count) / count


def _alone(batch: Batch, costs: Floats, losses: Floats) -> Floats:
    """Return the relative cost of each model alone, with as many repairs at random as the target needs."""
    mixed: Floats = costs + np.maximum(0, 1 - _allowed_share(batch) / np.maximum(losses, 1e-6))
    return mixed


def _first_choice(batch: Batch, known: Rows) -> tuple[tuple[int, ...], float]:
    """Return the best cascade of one or two cheap models, and its cost relative to the reference's."""
    costs = batch.mean_costs()
    costs = costs / costs[REFERENCE]
    losses, _ = _losses(known, costs)
    tried = [m for m in np.argsort(costs).tolist() if m and costs[m] < 0.95 and (~np.isnan(known.merit[:, m])).any()]
    plans = [(_repairs(batch, [1], [losses[m]]) + _CAUTION * costs[m], (m,)) for m in tried]
    for pair in itertools.combinations(tried if not batch.judge_cost else (), 2):
        both = known.take(~np.isnan(known.merit[:, list(pair)]).any(axis=1))
        agree = (both.answer[:, pair[0]] == both.answer[:, pair[1]]) & (both.answer[:, pair[0]] != NO_ANSWER)
        best = min(pair, key=lambda model: losses[model])
        lost = np.nan_to_num(both.merit[:, REFERENCE], nan=1) - both.merit[:, best]
        share = (agree.sum() + 0.5) / (len(both) + 1)
        if_agreed = min(losses[best], (lost[agree].sum() + _PAIR_PRIOR * 0.55 * losses[best]) / (agree.sum() + _PAIR_PRIOR))
        if_not = (losses[best] - share * if_agreed) / (1 - share)
        cost = _repairs(batch, [share, 1 - share], [if_agreed, if_not]) + _CAUTION * costs[list(pair)].sum()
        plans.append((cost, pair))
    cost, cascade = min(plans, default=(1.01, ()))
    return cascade, min(1.01, cost)


def _repairs(batch: Batch, shares: list[float], losses: list[float]) -> float:
    """Return the share of rows to repair, if they fall in groups with these shares and mean losses."""
    # Rows of a group differ in risk, and the risk model will find some of that.
    risks = np.outer(np.clip(losses, 1e-4, 1), _SPREAD).ravel()
    order = np.argsort(risks)
    weights = np.repeat(shares, len(_SPREAD))[order] / len(_SPREAD)
    return 1 - float(np.interp(_allowed_share(batch), np.append(0, (weights * risks[order]).cumsum()), np.append(0, weights.cumsum())))
