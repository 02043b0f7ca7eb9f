"""The audit's tests, against losses that are placed to fool them. Every run is seeded."""

import numpy as np
import pytest

from shunter.routing.batch import betting, counting
from shunter.routing.batch.betting import Findings, Frame

ROWS, ALLOWED = 1000, 50


def misplaced_losses(rng):
    """More losses than are allowed, and most of them among the rows that are ranked as safest."""
    return (rng.random(ROWS) < np.linspace(0.14, 0.02, ROWS)).astype(float)


def test_counting_keeps_too_many_wrong_answers_at_most_as_often_as_it_may():
    rng, misses = np.random.default_rng(0), 0
    for _ in range(4000):
        loss, drawn = misplaced_losses(rng), rng.random(ROWS) < 0.2
        cut = counting.largest_safe_cut(np.flatnonzero(loss * drawn), ROWS, ALLOWED, 0.2, 0.05)
        misses += (loss * ~drawn)[:cut].sum() > ALLOWED
    assert 80 < misses <= 200


def test_an_audit_that_is_too_small_proves_nothing_even_if_it_finds_nothing():
    assert counting.largest_safe_cut(np.array([], int), ROWS, ALLOWED, 0.05, 0.05) == 0
    assert counting.largest_safe_cut(np.array([], int), ROWS, ALLOWED, 0.06, 0.05) == ROWS


def test_the_bound_on_what_was_missed_agrees_with_what_is_tolerated():
    most = counting.tolerated(ALLOWED, 0.2, 0.05)
    assert counting.most_missed(most, ROWS, 0.2, 0.05) <= ALLOWED < counting.most_missed(most + 1, ROWS, 0.2, 0.05)


@pytest.mark.slow
def test_betting_holds_with_wrong_predictions_gains_and_copies_and_still_keeps_rows():
    rng, misses, cuts = np.random.default_rng(0), 0, []
    copies, nothing = np.where(np.arange(ROWS) % 50, 1.0, 4.0), np.zeros(ROWS)
    frame = Frame(copies, 0.01 * copies, copies, 0.05 * copies**2, nothing, nothing)
    for _ in range(100):
        loss = copies * (2 * misplaced_losses(rng).clip(0, rng.random(ROWS)).clip(0, 0.5) - (rng.random(ROWS) < 0.005))
        drawn = np.argsort(rng.exponential(size=ROWS) / copies)[:250]
        findings = Findings(drawn, loss[drawn], nothing[drawn])
        cuts.append(betting.largest_safe_cut(frame, findings, findings[:2], 250, 30, 0.05))
        loss[drawn] = 0
        misses += loss[: cuts[-1]].sum() > 30
    assert (misses <= 5, np.median(cuts) > 100) == (True, True), (misses, np.median(cuts))
