"""What has been learned of one kind of work: for any prompt, what each cheap plan would lose and cost.

Predictions come in two layers. The words and the neighbours give a few numbers about a prompt. Small
regressions turn those into predictions; since they see each prompt's numbers as they were before the
prompt was learned from, they find out how far those deserve to be trusted.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shunter.routing.learning.index import Signatures, TaskIndex, signature
from shunter.routing.learning.regression import Regressions
from shunter.routing.learning.words import Floats, Terms, WordModel
from shunter.tasks.plans.plan import EXITS, FAILED, Gate, Plan, Summaries, exit_of
from shunter.tasks.plans.quality import loss_of

FEATURES = 7
"""1; the prompt's length; from its words, the model's loss, score and length; the top's score; neighbours."""
KINDS = tuple(name for names in EXITS.values() for name in names)
_LOSS, _SCORE, _LENGTH = range(3)
_COLUMNS = 3
# For audits, and for the models' own scores, which come so much oftener that chance gets more tries.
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
    """Set when this revises what was learned earlier, as feedback does."""


class Evidence:
    def __init__(self, reference: str) -> None:
        self.reference = reference
        self.models: list[str] = []
        self.arms: list[Arm] = []
        self.heads: dict[tuple[Arm, str], int] = {}
        """The number of the regressions for each exit of each arm."""
        self.words = WordModel()
        self.index = TaskIndex()
        self.losses = Regressions(FEATURES + 1, 3)
        """Loss, its square, and the top's cost. The extra feature is the served reply's own score."""
        self.shares = Regressions(FEATURES, 1)
        self.scores = Regressions(FEATURES, 1)
        """The served reply's own score, less 1. Labels give it for every task, audited or not."""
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
        """The features of each task for each model, and each task's place in the index."""
        vectors = [self.words.vector(sketch.terms) for sketch in sketches]
        pairs = list(zip((sketch.terms for sketch in sketches), vectors, strict=True))
        said = np.array([self.words.predict(*pair) for pair in pairs]).reshape(len(sketches), -1, _COLUMNS)
        signatures = np.array([signature(*pair) for pair in pairs])
        length = np.log([sketch.tokens + 1 for sketch in sketches])
        features = np.ones((len(sketches), len(self.models), FEATURES))
        count, total = self.log_tokens
        features[:, :, 1] = np.clip(length - total / count, -2, 2)[:, None] / 10 if count else 0
        features[:, :, 2:5] = said
        features[:, :, 5] = said[:, :1, _SCORE]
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
            if observation.before is None:
                self._learn_words(observation, features[n], losses[n], rows)
                self._share_rows(observation, features[n], rows)
            else:
                self._loss_rows(
                    observation.plan, observation.before, features[n], expected_reference_costs[n], -1, rows
                )
                self.index.revise(observation.task, losses[n])
            self._loss_rows(observation.plan, observation.summaries, features[n], expected_reference_costs[n], 1, rows)
        self.losses.add(rows.losses)
        self.shares.add(rows.shares)
        self.scores.add(rows.scores)
        self.lengths.add(rows.lengths)
        if new := [n for n, observation in enumerate(observations) if observation.before is None]:
            self.index.add([observations[n].task for n in new], signatures[new], losses[new])

    def _losses(self, plan: Plan, summaries: Summaries) -> dict[str, float]:
        if self.reference not in summaries:
            # Feedback on a cheap answer that no audit saw: the top is taken to have been right.
            scored = (own for own in summaries.values() if own.score is not None and plan.basis == "agreement")
            return {own.model: 1 - (own.score or 0) for own in scored}
        found = ((model, loss_of(plan, summaries, model)) for model in summaries if model != self.reference)
        return {model: loss for model, loss in found if loss is not None}

    def _learn_words(self, observation: Observation, features: Floats, losses: Floats, rows: "_Rows") -> None:
        self.log_tokens += (1, math.log(observation.sketch.tokens + 1))
        targets = np.full((len(self.models), _COLUMNS), np.nan)
        targets[:, _LOSS] = losses
        cheap = [own.answer for own in observation.summaries.values() if own.model in observation.plan.stages]
        for own in observation.summaries.values():
            if own.output_tokens is not None and own.model in self.models:
                number = self.models.index(own.model)
                targets[number, _LENGTH] = math.log(own.output_tokens + 10) / 3
                rows.lengths.append((number, features[number], (own.output_tokens,), 1))
                if observation.plan.basis == "labels":
                    targets[number, _SCORE] = np.nan if own.score is None else own.score
                elif len(cheap) == 2 and own.model in observation.plan.stages:
                    # With no labels, agreement among the cheap models is the plentiful sign of an easy task.
                    targets[number, _SCORE] = cheap[0] == cheap[1]
        self.words.learn(observation.sketch.terms, targets.ravel())

    def _share_rows(self, observation: Observation, features: Floats, rows: "_Rows") -> None:
        for arm in self.arms:
            if all(model in observation.summaries for model in arm.stages) and (
                taken := exit_of(*arm, observation.summaries)
            ):
                weight = (
                    1
                    if set(arm.stages) <= set(observation.plan.stages)
                    else _fairness(observation.plan, observation.summaries)
                )
                x = features[self.models.index(arm.stages[-1])]
                rows.shares.extend((self.heads[arm, name], x, (name == taken,), weight) for name in EXITS[arm.gate])
                score = observation.summaries[arm.stages[-1]].score
                if observation.plan.basis == "labels" and score is not None and taken != FAILED:
                    rows.scores.append((self.heads[arm, taken], x, (score - 1,), weight))

    def _loss_rows(
        self, plan: Plan, summaries: Summaries, features: Floats, reference_cost: float, sign: int, rows: "_Rows"
    ) -> None:
        if not (losses := self._losses(plan, summaries)):
            return
        fairness = _fairness(plan, summaries) if self.reference in summaries else 1
        relative_cost = (
            min(4, (summaries[self.reference].cost + 1) / (reference_cost + 1)) if self.reference in summaries else 1
        )
        for arm in self.arms:
            served = arm.stages[-1]
            if served in losses and (head := self.heads.get((arm, exit_of(*arm, summaries) or ""))) is not None:
                own_exit = set(arm.stages) == set(plan.stages) and arm.gate == plan.gate
                score = summaries[served].score if plan.basis == "labels" else None
                x = np.append(features[self.models.index(served)], 0 if score is None else score - 1)
                loss = losses[served]
                rows.losses.append((head, x, (loss, loss**2, relative_cost), sign * (1 if own_exit else fairness)))

    def drifted(self, observation: Observation) -> Iterator[str]:
        """The served model, if its losses or its own scores have lately been too bad to be chance (CUSUM)."""
        losses = self._losses(observation.plan, observation.summaries)
        taken = observation.plan.exits.get(
            exit_of(observation.plan.stages, observation.plan.gate, observation.summaries) or ""
        )
        for model in observation.plan.stages[-1:] if observation.before is None else ():
            own, number = observation.summaries.get(model), self.models.index(model)
            signs = (
                losses[model] - taken.loss if taken and model in losses else None,
                # Against what was expected of this task, so that a change in the mix of tasks is no alarm.
                taken.base + taken.slope * own.score - taken.loss
                if taken and own and own.score is not None and observation.plan.basis == "labels"
                else None,
            )
            for state, value, alarm in zip(self.drift[number], signs, _DRIFT_ALARMS, strict=True):
                if value is not None and _rise(state, value) > alarm:
                    yield model

    def forget(self, model: str) -> None:
        number = self.models.index(model)
        kept = np.array([model not in arm.stages for arm, _ in self.heads], float)
        self.losses.fade(kept)
        self.shares.fade(kept)
        self.scores.fade(kept)
        self.words.forget(slice(number * _COLUMNS, number * _COLUMNS + _LENGTH))
        self.index.forget(number)
        self.drift[number] = 0

    def pair_up(self, models: Sequence[str]) -> None:
        for pair in itertools.permutations(models, 2):
            self.add_arm(Arm(pair, "agreement"))


class _Rows(NamedTuple):
    losses: list[tuple[int, Floats, tuple[float, ...], float]]
    shares: list[tuple[int, Floats, tuple[float, ...], float]]
    scores: list[tuple[int, Floats, tuple[float, ...], float]]
    lengths: list[tuple[int, Floats, tuple[float, ...], float]]


def _fairness(plan: Plan, summaries: Summaries) -> float:
    """Tasks that went up are mostly those whose cheap replies looked bad. This weight undoes that."""
    taken = plan.exits.get(exit_of(plan.stages, plan.gate, summaries) or "")
    return plan.mean_escalation / (taken.escalation if taken else 1)


def _rise(state: Floats, value: float) -> float:
    """`state` is a count, a mean, a variance, and the evidence so far for a rise of one deviation."""
    count, mean, variance, evidence = state.tolist()
    if count >= 20:
        evidence = max(0, evidence + min(2.5, (value - mean) / math.sqrt(variance + 0.02)) - 0.5)
    rate = 1 / min(count + 1, 500)
    state[:] = (
        count + 1,
        mean + rate * (value - mean),
        variance + rate * ((value - mean) ** 2 * (count > 0) - variance),
        evidence,
    )
    return float(evidence)
