"""What a batch has lost so far, estimated for steering it.

The receipt's tally weights each audit by the odds at its time, so no later audit can firm up an early,
thinly audited stretch; steering by it overreacts to luck. Here all of a batch's audits of one kind of exit
speak for all of its tasks that left by that exit. The fitted losses give the estimate, and the audits
correct it, since a router that picks plans by their fitted losses picks those that are fitted too low.
"""

from typing import NamedTuple

import numpy as np

from shunter.routing.learning.evidence import FEATURES, KINDS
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
    """By kind of exit: the variance of those tasks' losses."""
    weight: Floats
    """By kind of exit: the weights of the audits."""
    weighted_noise: Floats

    def plus(self, other: "Activity", times: float) -> "Activity":
        return Activity(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))


class LossTracker:
    def __init__(self, heads: int = 0) -> None:
        self.quality_estimate = QualityEstimate()
        self.unmeasurable = 0.0
        self.saved = 0.0
        """Against sending every task to the top, net of shadows and judges."""
        self.banked = 0.0
        """The loss up to the last time that a model was forgotten."""
        self.log_prices = np.zeros(2)
        """A number of tasks, and the sum of the log price of loss at which they were planned."""
        self.stayed = np.zeros((heads, FEATURES + 1))
        self.audited = np.zeros((heads, FEATURES + 2))
        """By head: the weighted features of the audits, and then their weighted loss."""
        self.kinds = np.zeros((5, len(KINDS)))
        """By kind of exit: the last three fields of `Activity`, then the recent chances of staying and going."""

    @property
    def activity(self) -> Activity:
        return Activity(self.stayed, *self.kinds[:3])

    def widen(self, heads: int) -> None:
        more = ((0, heads - len(self.stayed)), (0, 0))
        self.stayed, self.audited = np.pad(self.stayed, more), np.pad(self.audited, more)

    def note(self, head: int, name: str, taken: Exit, features: Floats, *, stayed: bool, loss: float | None) -> None:
        noise, weight, weighted_noise, staying, going = self.kinds[:, KINDS.index(name)].tolist()
        if 0 < taken.escalation < 1:
            staying, going = _MEMORY * staying + 1 - taken.escalation, _MEMORY * going + taken.escalation
        if stayed:
            self.stayed[head] += features
            noise += taken.variance
        elif loss is not None and 0 < taken.escalation < 1:
            # Among the tasks of its own time, an audit counts by the odds against it.
            odds = (1 - taken.escalation) / taken.escalation * going / staying
            self.audited[head] += odds * np.append(features, loss)
            weight, weighted_noise = weight + odds, weighted_noise + odds**2 * taken.variance
        self.kinds[:, KINDS.index(name)] = noise, weight, weighted_noise, staying, going

    def revise(self, head: int, name: str, taken: Exit, change: float) -> None:
        """An audit's loss has changed, as when its replies are labelled afterwards."""
        staying, going = self.kinds[3:, KINDS.index(name)]
        if 0 < taken.escalation < 1 and staying:
            self.audited[head, -1] += (1 - taken.escalation) / taken.escalation * going / staying * change

    def project(self, forecaster: Forecaster, total: Activity) -> tuple[float, float]:
        """The loss of the whole batch and its standard error, if `total` is all that will have happened."""
        tasks = total.stayed[:, 0] @ forecaster.kinds
        missed = (self.audited[:, -1] - forecaster.fitted_losses(self.audited[:, :-1])) @ forecaster.kinds
        correction = tasks @ (missed / (self.activity.weight + _TRUSTED_AUDITS))
        by_audits = tasks**2 * (total.weighted_noise + 1e-3) / (total.weight**2 + 1e-9)
        # With few audits or none, all rests on the fit, whose own error understates the risk.
        by_fit = 2 * forecaster.fit_variances(total.stayed)
        error = float(np.sqrt(np.minimum(by_audits, by_fit).sum() + total.noise.sum()))
        return self.banked + float(forecaster.fitted_losses(total.stayed).sum() + correction), error

    def start_afresh(self, forecaster: Forecaster) -> None:
        """A model has changed, so earlier audits no longer speak for later tasks."""
        self.banked = max(self.quality_estimate.loss, self.project(forecaster, self.activity)[0])
        self.stayed[:], self.audited[:], self.kinds[1:] = 0, 0, 0
        self.kinds[0] = self.quality_estimate.total_variance / len(KINDS)
