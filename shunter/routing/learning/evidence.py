"""What has been learned about one workload: for any prompt, what each cheap plan would lose and cost.

Predictions have two layers. The word model and the nearest neighbours turn a prompt into a few features, and small
regressions turn those features into predictions. The regressions see each prompt's features as they were before that
prompt was learned from, so they find out how far the features can be trusted.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shunter.routing.learning.old_index import Signatures, TaskIndex, signature
from shunter.routing.learning.regression import Regressions
from shunter.routing.learning.words import Floats, Terms, WordModel
from shunter.tasks.plans.plan import EXITS, FAILED, Gate, Plan, Summaries, exit_of
from shunter.tasks.plans.quality import loss_of

FEATURES = 7
"""In order: 1, the prompt's length, the word model's loss, score and length, its reference score, neighbours' loss."""
EXIT_NAMES = tuple(name for names in EXITS.values() for name in names)
_LOSS, _SCORE, _LENGTH = range(3)
_COLUMNS = 3
# The CUSUM thresholds for audited losses and for a model's own scores. Scores come far more often, so they need a
# higher one to avoid false alarms.
_DRIFT_ALARMS = (12, 30)


class Sketch(NamedTuple):
    """All that learning sees of a prompt."""

    terms: Terms
    tokens: int


class Arm(NamedTuple):
    """The cheap part of a plan."""

    stages: tuple[str, ...]
    gate: Gate


@dataclass(frozen=True, slots=True)
class Observation:
    """A finished task."""

    task: int
    sketch: Sketch
    plan: Plan
    summaries: Summaries
    before: Summaries | None = None
    """The earlier summaries, if this revises a task that was already learned from, as feedback does."""


class Evidence:
    def __init__(self, reference: str) -> None:
        self.reference = reference
        self.models: list[str] = []
        self.arms: list[Arm] = []
        self.heads: dict[tuple[Arm, str], int] = {}
        """For each exit of each arm, its index in `losses`, `shares` and `scores`."""
        self.words = WordModel()
        self.index = TaskIndex()
        self.losses = Regressions(FEATURES + 1, 3)
        """Predicts the loss, its square and the reference's cost. The extra feature is the served reply's score."""
        self.shares = Regressions(FEATURES, 1)
        """Predicts the chance that an arm ends at each of its exits."""
        self.scores = Regressions(FEATURES, 1)
        """Predicts the served reply's score minus 1. Labels give that score for every task, audited or not."""
        self.lengths = Regressions(FEATURES, 1)
        self.log_tokens = np.zeros(2)
        self.drift = np.zeros((0, 2, 4))
        self.admit(reference)

    def admit(self, model: str, *, gives_confidence: bool = False) -> None:
        if model not in self.models:
            self.models.append(model)
            self.words.widen(_COLUMNS)
            self.index.widen(1)
            self.lengths.widen(1)
            self.drift = np.pad(self.drift, ((0, 1), (0, 0), (0, 0)))
            if model != self.reference:
                self.add_arm(Arm((model,), "check"))
        if gives_confidence and model != self.reference:
            self.add_arm(Arm((model,), "confidence"))

    def add_arm(self, arm: Arm) -> None:
        if arm not in self.arms:
            self.arms.append(arm)
            self.heads |= {(arm, name): len(self.heads) + n for n, name in enumerate(EXITS[arm.gate])}
            self.losses.widen(len(EXITS[arm.gate]))
            self.shares.widen(len(EXITS[arm.gate]))
            self.scores.widen(len(EXITS[arm.gate]))

    def describe(self, sketches: Sequence[Sketch]) -> tuple[Floats, Signatures]:
        """Return the features of each task for each model, and each task's signature for the index."""
        vectors = [self.words.vector(sketch.terms) for sketch in sketches]
        pairs = list(zip((sketch.terms for sketch in sketches), vectors, strict=True))
        predicted = np.array([self.words.predict(*pair) for pair in pairs]).reshape(len(sketches), -1, _COLUMNS)
        signatures = np.array([signature(*pair) for pair in pairs])
        length = np.log([sketch.tokens + 1 for sketch in sketches])
        features = np.ones((len(sketches), len(self.models), FEATURES))
        count, total = self.log_tokens
        features[:, :, 1] = np.clip(length - total / count, -2, 2)[:, None] / 10 if count else 0
        features[:, :, 2:5] = predicted
        features[:, :, 5] = predicted[:, :1, _SCORE]
        features[:, :, 6] = self.index.nearby_losses(signatures)
        return features, signatures

    def learn(
        self,
        observations: Sequence[Observation],
        expected_reference_costs: Floats,
        features: Floats,
        signatures: Signatures,
    ) -> None:
        losses = np.full((len(observations), len(self.models)), np.nan)
        rows = _Rows([], [], [], [])
        for n, observation in enumerate(observations):
            known = self._losses(observation.plan, observation.summaries)
            losses[n] = [known.get(model, np.nan) for model in self.models]
            plan, reference_cost = observation.plan, expected_reference_costs[n]
            if observation.before is None:
                self._learn_words(observation, features[n], losses[n], rows)
                self._add_exit_rows(observation, features[n], rows)
            else:
                self._add_loss_rows(plan, observation.before, features[n], reference_cost, -1, rows)
                self.index.revise(observation.task, losses[n])
            self._add_loss_rows(plan, observation.summaries, features[n], reference_cost, 1, rows)
        self.losses.add(rows.losses)
        self.shares.add(rows.shares)
        self.scores.add(rows.scores)
        self.lengths.add(rows.lengths)
        if new := [n for n, observation in enumerate(observations) if observation.before is None]:
            self.index.add([observations[n].task for n in new], signatures[new], losses[new])

    def _losses(self, plan: Plan, summaries: Summaries) -> dict[str, float]:
        if self.reference not in summaries:
            # This is feedback on a cheap answer that was not audited. Assume that the reference would have been right.
            scored = (
                summary for summary in summaries.values() if summary.score is not None and plan.basis == "agreement"
            )
            return {summary.model: 1 - (summary.score or 0) for summary in scored}
        found = ((model, loss_of(plan, summaries, model)) for model in summaries if model != self.reference)
        return {model: loss for model, loss in found if loss is not None}

    def _learn_words(self, observation: Observation, features: Floats, losses: Floats, rows: "_Rows") -> None:
        self.log_tokens += (1, math.log(observation.sketch.tokens + 1))
        targets = np.full((len(self.models), _COLUMNS), np.nan)
        targets[:, _LOSS] = losses
        cheap = [
            summary.answer for summary in observation.summaries.values() if summary.model in observation.plan.stages
        ]
        for summary in observation.summaries.values():
            if summary.output_tokens is not None and summary.model in self.models:
                number = self.models.index(summary.model)
                targets[number, _LENGTH] = math.log(summary.output_tokens + 10) / 3
                rows.lengths.append((number, features[number], (summary.output_tokens,), 1))
                if observation.plan.basis == "labels":
                    targets[number, _SCORE] = np.nan if summary.score is None else summary.score
                elif len(cheap) == 2 and summary.model in observation.plan.stages:
                    # Without labels, agreement between the cheap models is the most common sign of an easy task.
                    targets[number, _SCORE] = cheap[0] == cheap[1]
        self.words.learn(observation.sketch.terms, targets.ravel())

    def _add_exit_rows(self, observation: Observation, features: Floats, rows: "_Rows") -> None:
        plan, summaries = observation.plan, observation.summaries
        for arm in self.arms:
            if all(model in summaries for model in arm.stages) and (taken := exit_of(*arm, summaries)):
                weight = 1 if set(arm.stages) <= set(plan.stages) else _selection_weight(plan, summaries)
                x = features[self.models.index(arm.stages[-1])]
                rows.shares.extend((self.heads[arm, name], x, (name == taken,), weight) for name in EXITS[arm.gate])
                score = summaries[arm.stages[-1]].score
                if plan.basis == "labels" and score is not None and taken != FAILED:
                    rows.scores.append((self.heads[arm, taken], x, (score - 1,), weight))

    def _add_loss_rows(
        self, plan: Plan, summaries: Summaries, features: Floats, reference_cost: float, sign: int, rows: "_Rows"
    ) -> None:
        if not (losses := self._losses(plan, summaries)):
            return
        selection_weight, relative_cost = 1.0, 1.0
        if self.reference in summaries:
            selection_weight = _selection_weight(plan, summaries)
            relative_cost = min(4, (summaries[self.reference].cost + 1) / (reference_cost + 1))
        for arm in self.arms:
            served = arm.stages[-1]
            if served in losses and (head := self.heads.get((arm, exit_of(*arm, summaries) or ""))) is not None:
                own_exit = set(arm.stages) == set(plan.stages) and arm.gate == plan.gate
                score = summaries[served].score if plan.basis == "labels" else None
                x = np.append(features[self.models.index(served)], 0 if score is None else score - 1)
                loss = losses[served]
                rows.losses.append(
                    (head, x, (loss, loss**2, relative_cost), sign * (1 if own_exit else selection_weight))
                )

    def drifted(self, observation: Observation) -> Iterator[str]:
        """Update the CUSUM tests, and yield the served model if its recent results are too bad to be chance."""
        plan, summaries = observation.plan, observation.summaries
        taken = plan.exit_taken(summaries)
        if observation.before is not None or taken is None:
            return
        model = plan.stages[-1]
        loss, score = self._losses(plan, summaries).get(model), summaries[model].score
        # Both are relative to what was expected of this task, so that a change in the mix of tasks raises no alarm.
        audited_excess = None if loss is None else loss - taken.loss
        scored_excess = None
        if score is not None and plan.basis == "labels":
            scored_excess = taken.base + taken.slope * score - taken.loss
        states = self.drift[self.models.index(model)]
        for state, excess, alarm in zip(states, (audited_excess, scored_excess), _DRIFT_ALARMS, strict=True):
            if excess is not None and _update_cusum(state, excess) > alarm:
                yield model

    def loosen(self, comparisons: int) -> None:
        """Make what is known of each plan weigh no more than this many observations."""
        for regressions in (self.losses, self.shares, self.scores):
            regressions.fade(np.minimum(1, comparisons / np.maximum(1, regressions.counts)))

    def forget(self, model: str) -> None:
        number = self.models.index(model)
        kept = np.array([model not in arm.stages for arm, _ in self.heads], float)
        self.losses.fade(kept)
        self.shares.fade(kept)
        self.scores.fade(kept)
        self.words.forget(slice(number * _COLUMNS, number * _COLUMNS + _LENGTH))
        self.index.forget(number)
        self.drift[number] = 0

    def add_pairs(self, models: Sequence[str]) -> None:
        """Add an agreement arm for each ordered pair of the models."""
        for pair in itertools.permutations(models, 2):
            self.add_arm(Arm(pair, "agreement"))


class _Rows(NamedTuple):
    losses: list[tuple[int, Floats, tuple[float, ...], float]]
    shares: list[tuple[int, Floats, tuple[float, ...], float]]
    scores: list[tuple[int, Floats, tuple[float, ...], float]]
    lengths: list[tuple[int, Floats, tuple[float, ...], float]]


def _selection_weight(plan: Plan, summaries: Summaries) -> float:
    """Return the weight that corrects a bias: tasks that escalate are mostly those whose cheap replies looked bad."""
    taken = plan.exit_taken(summaries)
    return plan.mean_escalation / (taken.escalation if taken else 1)


def _update_cusum(state: Floats, value: float) -> float:
    """Add a value to a CUSUM test, and return the evidence that the mean has risen by one standard deviation.

    `state` holds the count, the mean, the variance and that evidence.
    """
    count, mean, variance, evidence = state.tolist()
    if count >= 20:
        evidence = max(0, evidence + min(2.5, (value - mean) / math.sqrt(variance + 0.02)) - 0.5)
    rate = 1 / min(count + 1, 500)
    squared_error = (value - mean) ** 2 if count > 0 else 0
    state[:] = count + 1, mean + rate * (value - mean), variance + rate * (squared_error - variance), evidence
    return float(evidence)
