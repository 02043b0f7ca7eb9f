"""Estimating what a batch has lost so far, in order to steer it.

The receipt's quality estimate weights each audit by the odds at its own time. Later audits therefore cannot firm up an
early stretch with few audits, and steering by that estimate overreacts to luck. Here, all audits with one exit name
stand for all of the batch's tasks that took such an exit. The fitted losses give the estimate, and the audits correct
it, because a router that picks plans by their fitted losses tends to pick those that are fitted too low.
"""

from typing import NamedTuple

import numpy as np

from shunter.routing.learning.evidence import EXIT_NAMES, FEATURES
from shunter.routing.learning.forecast import Forecaster
from shunter.routing.learning.words import Floats
from shunter.tasks.plans.plan import Exit
from shunter.tasks.plans.quality import QualityEstimate

_MEMORY = 0.99
_TRUSTED_AUDITS = 5


class Activity(NamedTuple):
    """Sums over some tasks, past or expected."""

    stayed: Floats
    """By head: the features of the tasks that kept their cheap reply."""
    noise: Floats
    """By exit name: the variance of those tasks' losses."""
    weight: Floats
    """By exit name: the weights of the audits."""
    weighted_noise: Floats
    """By exit name: the variance of the audits' weighted losses."""

    def plus(self, other: "Activity", times: float) -> "Activity":
        return Activity(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))


class LossTracker:
    def __init__(self, heads: int = 0) -> None:
        self.quality_estimate = QualityEstimate()
        self.unmeasurable = 0.0
        self.saved = 0.0
        """The saving over sending every task to the reference, after paying for shadows and judges."""
        self.banked = 0.0
        """The loss up to the last time that a model was forgotten."""
        self.log_penalties = np.zeros(2)
        """A number of tasks, and the sum of the log loss penalty at which they were planned."""
        self.stayed = np.zeros((heads, FEATURES + 1))
        self.audited = np.zeros((heads, FEATURES + 2))
        """By head: the weighted features of the audits, and then their weighted loss."""
        self.by_exit = np.zeros((5, len(EXIT_NAMES)))
        """By exit name: the last three fields of `Activity`, then the recent chances of staying and escalating."""

    @property
    def activity(self) -> Activity:
        return Activity(self.stayed, *self.by_exit[:3])

    def widen(self, heads: int) -> None:
        more = ((0, heads - len(self.stayed)), (0, 0))
        self.stayed, self.audited = np.pad(self.stayed, more), np.pad(self.audited, more)

    def note(self, head: int, name: str, taken: Exit, features: Floats, *, stayed: bool, loss: float | None) -> None:
        """Record a finished task. `stayed` is whether it kept its cheap reply, and `loss` is set if it was audited."""
        noise, weight, weighted_noise, staying, escalating = self.by_exit[:, EXIT_NAMES.index(name)].tolist()
        if 0 < taken.escalation < 1:
            staying, escalating = _MEMORY * staying + 1 - taken.escalation, _MEMORY * escalating + taken.escalation
        if stayed:
            self.stayed[head] += features
            noise += taken.variance
        elif loss is not None and 0 < taken.escalation < 1:
            # An audit is weighted by the odds against it, relative to the odds of recent tasks.
            odds = (1 - taken.escalation) / taken.escalation * escalating / staying
            self.audited[head] += odds * np.append(features, loss)
            weight, weighted_noise = weight + odds, weighted_noise + odds**2 * taken.variance
        self.by_exit[:, EXIT_NAMES.index(name)] = noise, weight, weighted_noise, staying, escalating

    def revise(self, head: int, name: str, taken: Exit, change: float) -> None:
        """Change an audit's loss, as when feedback scores its replies afterwards."""
        staying, escalating = self.by_exit[3:, EXIT_NAMES.index(name)]
        if 0 < taken.escalation < 1 and staying:
            self.audited[head, -1] += (1 - taken.escalation) / taken.escalation * escalating / staying * change

    def project(self, forecaster: Forecaster, total: Activity) -> tuple[float, float]:
        """Return the batch's loss and its standard error, supposing that `total` is all of its activity."""
        tasks = total.stayed[:, 0] @ forecaster.head_exits
        missed = (self.audited[:, -1] - forecaster.fitted_losses(self.audited[:, :-1])) @ forecaster.head_exits
        correction = tasks @ (missed / (self.activity.weight + _TRUSTED_AUDITS))
        by_audits = tasks**2 * (total.weighted_noise + 1e-3) / (total.weight**2 + 1e-9)
        # With few audits or none, all rests on the fit, whose own error understates the risk.
        by_fit = 2 * forecaster.fit_variances(total.stayed)
        error = float(np.sqrt(np.minimum(by_audits, by_fit).sum() + total.noise.sum()))
        return self.banked + float(forecaster.fitted_losses(total.stayed).sum() + correction), error

    def restart(self, forecaster: Forecaster) -> None:
        """Bank the loss so far and drop the audits. Call this when a model has changed, as they no longer apply."""
        self.banked = max(self.quality_estimate.loss, self.project(forecaster, self.activity)[0])
        self.stayed[:], self.audited[:], self.by_exit[1:] = 0, 0, 0
        self.by_exit[0] = self.quality_estimate.total_variance / len(EXIT_NAMES)
