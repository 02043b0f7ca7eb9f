"""Forecasting what each plan would lose and cost on some tasks, and combining that with the batch's penalties."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from shunter.routing.learning.evidence import EXIT_NAMES, FEATURES, Evidence
from shunter.routing.learning.words import Floats
from shunter.tasks.model import Model
from shunter.tasks.plans.plan import Plan
from shunter.tasks.prompts.prompt import USUAL_OUTPUT_TOKENS

MIN_AUDIT_RATE = 0.02

_STIFFNESS = np.array([2.0, *[np.nan] * (FEATURES - 1)])
_STIFFNESS_WITH_SCORE = np.append(_STIFFNESS, 1.0)
# The prior loss and its square. A cheap model is assumed to lose a quarter of all tasks, but few of those on which it
# is sure or agrees with another model.
_DEFAULT_PRIOR, _CONFIDENT_PRIOR = (0.25, 0.3), (0.05, 0.1)
_PRIORS = {"agree": _CONFIDENT_PRIOR, "sure": _CONFIDENT_PRIOR}


class Penalties(NamedTuple):
    """What the batch would pay, in nanodollars, to avoid one unit of loss and one unit of variance."""

    loss: float
    variance: float


@dataclass(frozen=True, slots=True)
class Forecast:
    """Arrays indexed by task and then by head, or by model or arm where the name says so."""

    model_lengths: Floats
    model_costs: Floats
    """The reference is the first model."""
    arm_costs: Floats
    share: Floats
    """The chance that the head's arm ends at the head's exit."""
    loss: Floats
    error: Floats
    variance: Floats
    raw_variance: Floats
    """The variance for a task whose served reply will not be scored."""
    reference_costs: Floats
    base: Floats
    features: Floats
    """By head, task and feature."""


class Valuation(NamedTuple):
    penalised_cost: Floats
    """By task and arm: the expected cost plus the penalties for loss and variance."""
    escalation: Floats
    """By task and head: the chance of asking the reference."""


class Forecaster:
    """Fits the evidence once, and then makes any number of forecasts."""

    def __init__(self, evidence: Evidence, models: Mapping[str, Model], *, labelled: bool) -> None:
        names, arms, heads = evidence.models, evidence.arms, list(evidence.heads)
        self.head_arms = np.eye(len(arms))[[arms.index(arm) for arm, _ in heads]]
        """By head and arm: 1 where the head is an exit of the arm."""
        self.head_exits = np.eye(len(EXIT_NAMES))[[EXIT_NAMES.index(name) for _, name in heads]]
        self.model_arms = np.array([[name in arm.stages for arm in arms] for name in names], float)
        self.measured: list[int] = (evidence.losses.counts @ self.head_arms).round().astype(int).tolist()
        """By arm: the number of comparisons with the reference."""
        self.names = [Plan(evidence.reference, *arm).name for arm in arms]
        self._served = np.array([names.index(arm.stages[-1]) for arm, _ in heads], int)

        usual_loss, usual_square = np.array([_PRIORS.get(name, _DEFAULT_PRIOR) for _, name in heads]).reshape(-1, 2).T
        prior = np.zeros((len(heads), FEATURES + 1, 3))
        prior[:, 0, 0], prior[:, 0, 1], prior[:, 0, 2] = usual_loss, usual_square, 1
        if labelled:
            # The first feature then gives the loss of a right reply, and a wrong one loses about half.
            prior[:, 0, :2], prior[:, FEATURES, :2] = (-0.05, 0.05), -0.5
        noise = usual_square - usual_loss**2
        self._losses = evidence.losses.fit(_STIFFNESS_WITH_SCORE, prior, noise)
        self.slope = self._losses.coefficients[:, FEATURES, 0]
        self._mean_square = (evidence.losses.yy + 2 * usual_square) / (evidence.losses.xx[:, 0, 0] + 2)
        scale = 1 if labelled else 0  # Without labels there are no scores, so their prior is zero.
        self._scores = evidence.scores.fit(_STIFFNESS, _constant(-2 * usual_loss * scale), noise * scale)
        even = self.head_arms @ (1 / np.maximum(1, self.head_arms.sum(axis=0)))
        self._shares = evidence.shares.fit(_STIFFNESS, _constant(even)).coefficients

        # A model that has not replied yet is taken to write as much as the others.
        counts, totals = evidence.lengths.xx[:, 0, 0], evidence.lengths.xy[:, 0, 0]
        overall = totals.sum() / counts.sum() if counts.sum() else USUAL_OUTPUT_TOKENS
        self._mean_length = np.where(counts > 0, totals / np.maximum(counts, 1e-9), overall)
        self._lengths = evidence.lengths.fit(_STIFFNESS, _constant(self._mean_length)).coefficients[:, :, 0]
        # A model that is no longer in the config gets a prohibitive price.
        prices = [models[name].prices if name in models else None for name in names]
        self._rates = np.array([(p.input * 1000, p.output * 1000) if p else (1e12, 1e12) for p in prices], float).T

    def forecast(self, features: Floats, tokens: Floats) -> Forecast:
        lengths = np.maximum(np.einsum("tmf,mf->tm", features, self._lengths), self._mean_length / 5)
        costs = tokens[:, None] * self._rates[0] + lengths * self._rates[1] + 1
        costs[:, 0] += 10  # Among free models, the reference counts as the most expensive.
        x = features[:, self._served].transpose(1, 0, 2)
        shortfall = (x @ self._scores.coefficients).clip(-1, 0)
        x_scored = np.concatenate([x, shortfall], axis=2)
        loss, square, relative_cost = (x_scored @ self._losses.coefficients).T
        noise, score_noise = self._losses.noise, self._scores.noise * self.slope**2
        # Easy tasks vary less than hard ones, but are never taken to be certain.
        relative = (square / self._mean_square).clip(0.5, 2)
        share = (x @ self._shares)[:, :, 0].T.clip(0.02, 1)
        share /= np.maximum(1, share @ self.head_arms) @ self.head_arms.T
        # The reference's cost differs between exits, but its mean over an arm's exits must be its usual cost.
        relative_cost = relative_cost.clip(0.5, 2)
        relative_cost /= ((share * relative_cost) @ self.head_arms / (share @ self.head_arms)) @ self.head_arms.T
        return Forecast(
            model_lengths=lengths,
            model_costs=costs,
            arm_costs=costs @ self.model_arms,
            share=share,
            loss=loss,
            error=np.sqrt(
                ((x_scored @ self._losses.spread) * x_scored).sum(axis=2).T * noise
                + ((x @ self._scores.spread) * x).sum(axis=2).T * score_noise
            ),
            variance=relative * noise,
            raw_variance=relative * (noise + score_noise),
            reference_costs=costs[:, :1] * relative_cost,
            base=loss - self.slope * (shortfall[:, :, 0].T + 1),
            features=x_scored,
        )

    def value(self, forecast: Forecast, penalties: Penalties, measurable: Floats | bool, losses: Floats) -> Valuation:
        """Find the chance of escalating that minimises cost plus penalties, and return it with that minimum.

        A task that escalates with chance p costs p times the reference's cost, loses (1 - p) * loss, and adds variance
        * (1 - p) / p to the variance of the batch's estimated loss.
        """
        saving = forecast.reference_costs - penalties.loss * losses
        variance_penalty = penalties.variance * forecast.variance * measurable
        escalation = np.sqrt(variance_penalty / np.maximum(saving, 1e-9)).clip(MIN_AUDIT_RATE * measurable, 1)
        escalation[saving <= 0] = 1
        staying = (1 - escalation) * (variance_penalty / np.maximum(escalation, 1e-9) - saving)
        # Count the reference's cost in full. `staying` takes off the saving on tasks that do not escalate.
        penalised_cost = forecast.arm_costs + forecast.model_costs[:, :1] + (forecast.share * staying) @ self.head_arms
        return Valuation(penalised_cost, escalation)

    def fitted_losses(self, sums: Floats) -> Floats:
        """Return the total loss of some tasks by head, given the sums of their features."""
        losses: Floats = (sums * self._losses.coefficients[:, :, 0]).sum(axis=1)
        return losses

    def fit_variances(self, sums: Floats) -> Floats:
        """Return the variances of `fitted_losses` by exit name. Heads with one name share tasks, so err together."""
        variances = np.einsum("hf,hfg,hg->h", sums, self._losses.spread, sums) * self._losses.noise
        by_exit: Floats = (np.sqrt(np.maximum(0, variances)) @ self.head_exits) ** 2
        return by_exit


def _constant(values: Floats) -> Floats:
    """Return a prior in which only the constant feature has a coefficient."""
    prior = np.zeros((len(values), FEATURES, 1))
    prior[:, 0, 0] = values
    return prior
