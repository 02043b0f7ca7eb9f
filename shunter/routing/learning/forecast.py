"""From evidence to a forecast for some tasks, and from a forecast and two prices to each plan's worth."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shunter.routing.learning.evidence import FEATURES, KINDS, Evidence
from shunter.routing.learning.words import Floats
from shunter.tasks.model import Model
from shunter.tasks.plans.plan import Plan
from shunter.tasks.prompts.prompt import USUAL_OUTPUT_TOKENS

LEAST_AUDIT = 0.02

_STIFFNESS = np.array([2.0, *[np.nan] * (FEATURES - 1)])
_STIFFNESS_WITH_SCORE = np.append(_STIFFNESS, 1.0)
# The loss and its square before any evidence: a cheap model is taken to lose a quarter of the tasks,
# and few of those on which it is sure or has another model's agreement.
_DOUBTFUL, _REASSURING = (0.25, 0.3), (0.05, 0.1)
_PRIORS = {"agree": _REASSURING, "sure": _REASSURING}


class Penalties(NamedTuple):
    """What the batch would pay, in nanodollars, to avoid a unit of each."""

    loss: float
    variance: float


@dataclass(frozen=True, slots=True)
class Forecast:
    """Arrays by task and then by head, which is one exit of one arm, unless their names say otherwise."""

    model_lengths: Floats
    model_costs: Floats
    """The top is the first model."""
    arm_costs: Floats
    share: Floats
    loss: Floats
    error: Floats
    variance: Floats
    raw_variance: Floats
    """Where the served reply's score will not be known."""
    reference_costs: Floats
    base: Floats
    features: Floats
    """By head, task and feature."""


class Valuation(NamedTuple):
    worth: Floats
    """By task and arm: the expected cost, with loss and variance at their prices."""
    escalation: Floats
    """By task and head."""


class Forecaster:
    """The evidence, fitted once for many forecasts."""

    def __init__(self, evidence: Evidence, models: Mapping[str, Model], *, labelled: bool) -> None:
        names, arms, heads = evidence.models, evidence.arms, list(evidence.heads)
        self.owner = np.eye(len(arms))[[arms.index(arm) for arm, _ in heads]]
        """By head and arm: 1 where the head is an exit of the arm."""
        self.kinds = np.eye(len(KINDS))[[KINDS.index(name) for _, name in heads]]
        self.uses = np.array([[name in arm.stages for arm in arms] for name in names], float)
        self.measured: list[int] = (evidence.losses.counts @ self.owner).round().astype(int).tolist()
        """By arm: the comparisons with the top."""
        self.names = [Plan(evidence.reference, *arm).name for arm in arms]
        self._served = np.array([names.index(arm.stages[-1]) for arm, _ in heads], int)

        usual_loss, usual_square = np.array([_PRIORS.get(name, _DOUBTFUL) for _, name in heads]).reshape(-1, 2).T
        prior = np.zeros((len(heads), FEATURES + 1, 3))
        prior[:, 0, 0], prior[:, 0, 1], prior[:, 0, 2] = usual_loss, usual_square, 1
        if labelled:
            # The first feature then gives the loss of a right reply, and a wrong one loses about half.
            prior[:, 0, :2], prior[:, FEATURES, :2] = (-0.05, 0.05), -0.5
        noise = usual_square - usual_loss**2
        self._losses = evidence.losses.fit(_STIFFNESS_WITH_SCORE, prior, noise)
        self.slope = self._losses.coefficients[:, FEATURES, 0]
        self._mean_square = (evidence.losses.yy + 2 * usual_square) / (evidence.losses.xx[:, 0, 0] + 2)
        self._scores = evidence.scores.fit(_STIFFNESS, _constant(-2 * usual_loss * labelled), noise * labelled)
        even = self.owner @ (1 / np.maximum(1, self.owner.sum(axis=0)))
        self._shares = evidence.shares.fit(_STIFFNESS, _constant(even)).coefficients

        # A model that has not replied yet is taken to write as much as the others.
        counts, totals = evidence.lengths.xx[:, 0, 0], evidence.lengths.xy[:, 0, 0]
        overall = totals.sum() / counts.sum() if counts.sum() else USUAL_OUTPUT_TOKENS
        self._mean_length = np.where(counts > 0, totals / np.maximum(counts, 1e-9), overall)
        self._lengths = evidence.lengths.fit(_STIFFNESS, _constant(self._mean_length)).coefficients[:, :, 0]
        # One that has left the config is priced out.
        prices = [models[name].prices if name in models else None for name in names]
        self._rates = np.array([(p.input * 1000, p.output * 1000) if p else (1e12, 1e12) for p in prices], float).T

    def forecast(self, features: Floats, tokens: Floats) -> Forecast:
        lengths = np.maximum(np.einsum("tmf,mf->tm", features, self._lengths), self._mean_length / 5)
        costs = tokens[:, None] * self._rates[0] + lengths * self._rates[1] + 1
        costs[:, 0] += 10  # Among free models, the top is taken to be the heaviest.
        x = features[:, self._served].transpose(1, 0, 2)
        wrong = (x @ self._scores.coefficients).clip(-1, 0)
        x_wrong = np.concatenate([x, wrong], axis=2)
        loss, square, relative_cost = (x_wrong @ self._losses.coefficients).T
        noise, score_noise = self._losses.noise, self._scores.noise * self.slope**2
        # Easy tasks vary less than hard ones, but are never taken to be certain.
        relative = (square / self._mean_square).clip(0.5, 2)
        share = (x @ self._shares)[:, :, 0].T.clip(0.02, 1)
        share /= np.maximum(1, share @ self.owner) @ self.owner.T
        # The top's cost differs between exits, but over all of an arm's exits it is the top's usual cost.
        relative_cost = relative_cost.clip(0.5, 2)
        relative_cost /= ((share * relative_cost) @ self.owner / (share @ self.owner)) @ self.owner.T
        return Forecast(
            model_lengths=lengths,
            model_costs=costs,
            arm_costs=costs @ self.uses,
            share=share,
            loss=loss,
            error=np.sqrt(
                ((x_wrong @ self._losses.spread) * x_wrong).sum(axis=2).T * noise
                + ((x @ self._scores.spread) * x).sum(axis=2).T * score_noise
            ),
            variance=relative * noise,
            raw_variance=relative * (noise + score_noise),
            reference_costs=costs[:, :1] * relative_cost,
            base=loss - self.slope * (wrong[:, :, 0].T + 1),
            features=x_wrong,
        )

    def value(self, forecast: Forecast, penalties: Penalties, measurable: Floats | bool, losses: Floats) -> Valuation:
        """The chance of going up that minimises cost plus priced loss plus priced variance, and that minimum.

        A task that goes up with chance p costs p * top, loses (1 - p) * loss, and adds variance * (1 - p) / p
        to the uncertainty of the batch's loss.
        """
        saving = forecast.reference_costs - penalties.loss * losses
        doubt = penalties.variance * forecast.variance * measurable
        escalation = np.sqrt(doubt / np.maximum(saving, 1e-9)).clip(LEAST_AUDIT * measurable, 1)
        escalation[saving <= 0] = 1
        staying = (1 - escalation) * (doubt / np.maximum(escalation, 1e-9) - saving)
        # The top is paid for unless the task stays.
        worth = forecast.arm_costs + forecast.model_costs[:, :1] + (forecast.share * staying) @ self.owner
        return Valuation(worth, escalation)

    def fitted_losses(self, sums: Floats) -> Floats:
        """By head: the total loss of some tasks, given the sums of their features."""
        losses: Floats = (sums * self._losses.coefficients[:, :, 0]).sum(axis=1)
        return losses

    def fit_variances(self, sums: Floats) -> Floats:
        """Of those totals, by kind of exit. Heads of one kind are fitted on the same tasks, and err together."""
        variances = np.einsum("hf,hfg,hg->h", sums, self._losses.spread, sums) * self._losses.noise
        by_kind: Floats = (np.sqrt(np.maximum(0, variances)) @ self.kinds) ** 2
        return by_kind


def _constant(values: Floats) -> Floats:
    prior = np.zeros((len(values), FEATURES, 1))
    prior[:, 0, 0] = values
    return prior
