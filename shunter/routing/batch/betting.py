"""The audit's test where a row's loss is not just 0 or 1: for labels, and for shares of fields.

A cut keeps the rows before it. Its shortfall is their loss, less what the target allows. Cuts are tested in an order
that is fixed before the audit, from the safest, until one fails. A bad cut can then be chosen only if the first bad one
passes, and its test lets that happen with a chance of at most `alpha`. Predictions only size the bets: wrong ones make
a test weaker, never invalid.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from shunter.routing.learning.rows import Flags, Floats, Ints

_MOST_AT_STAKE = 0.95
_AIM = 1.15
_PRIOR_DRAWS = 200
_CUTS, _HARMS = 200, 40


class Frame(NamedTuple):
    """The rows that an audit is drawn from, safest first, with all that is known of them before it."""

    copies: Floats
    """A row's chance of being drawn is proportional to this. The other arrays count all copies."""
    loss: Floats
    """The predicted loss."""
    most_loss: Floats
    variance: Floats
    allowance: Floats
    """The predicted amount that the row adds to the loss which the target allows."""
    least_allowance: Floats


class Findings(NamedTuple):
    """The audited rows, in the order drawn."""

    place: Ints
    loss: Floats
    allowance: Floats


def before(values: Floats, cuts: Ints) -> Floats:
    """Return the sum of the values before each cut."""
    return np.append(0, values.cumsum(dtype=float))[cuts]


def largest_safe_cut(
    frame: Frame, findings: Findings, replaced: tuple[Ints, Floats], size: int, allowed: float, alpha: float
) -> int:
    """Return how many rows may keep their answers. `allowed` is the loss that rows outside the frame allow.

    Audited rows get the reference's answers: `replaced` has their places and losses. If that made them worse on the
    whole, as it does where a cheap model is the better one, the cut must have passed a test that allows for as much.
    """
    count = len(frame.copies)
    harms = np.geomspace(1, count, _HARMS)
    cuts = np.append(np.unique(np.linspace(0, count, _CUTS).astype(int)), np.full(_HARMS, count))
    harms = np.append(np.zeros(len(cuts) - _HARMS), harms)
    proved = np.logical_and.accumulate(passes(frame, findings, size, cuts, allowed - harms, alpha))
    found = (replaced[0] < cuts[:, None]) @ replaced[1]
    return int(cuts[proved & (found + harms >= 0)].max(initial=0))


def passes(frame: Frame, findings: Findings, size: int, cuts: Ints, limits: Floats, alpha: float) -> Flags:
    """Test, for each cut, the claim that its shortfall is at most its limit. The audit was planned with `size` draws.

    This is a test by betting. Each draw gives an unbiased estimate of the shortfall in the rows not yet drawn, and we
    bet that it will be below what the limit leaves for them. If the claim is false, no such bet is expected to gain, so
    by Ville's inequality a stake of 1 ever grows to 1 / alpha with a chance of at most alpha.
    """
    copies, shortage = frame.copies, frame.allowance - frame.least_allowance
    gap = limits - before(frame.loss, cuts) + frame.allowance.sum()
    worst_kept = np.maximum.accumulate((frame.most_loss - frame.loss + shortage) / copies)
    worst = np.maximum((shortage / copies).max(), np.append(0, worst_kept)[cuts])
    left = float(copies.sum())
    squares = _PRIOR_DRAWS * (before(frame.variance / copies, cuts) + np.abs(gap) / 4 + 1e-6) / left
    wealth, undrawn = np.full(len(cuts), alpha), np.ones(len(copies), bool)
    for step, (place, loss, allowance) in enumerate(zip(*findings, strict=True)):
        surprise = (place < cuts) * (loss - frame.loss[place]) - allowance + frame.allowance[place]
        # `room` is the mean surprise for one copy if the claim is only just false.
        room, seen = gap / left, surprise / copies[place]
        spread = np.sqrt(squares / (_PRIOR_DRAWS + step) * max(1, size - step))
        # This bet gives the best chance of reaching the aim by the last draw, if the estimates are normal.
        share = (wealth / _AIM).clip(1e-9, 1 - 1e-9)
        bet = np.exp(-(ndtri(share) ** 2) / 2) / (np.sqrt(2 * np.pi) * share * spread)
        bet = np.minimum(bet, _MOST_AT_STAKE / np.maximum(worst - room, 1e-12))
        wealth = np.where(wealth >= 1, wealth, wealth * (1 + bet * (room - seen)))
        gap, left, squares, undrawn[place] = gap - surprise, left - copies[place], squares + seen**2, False
    # A claim also holds if it would even with the worst possible result on every row that was not drawn.
    worst_left = before((frame.most_loss - frame.loss) * undrawn, cuts) + shortage @ undrawn
    passed: Flags = (wealth >= 1) | (worst_left <= gap + 1e-9)
    return passed
