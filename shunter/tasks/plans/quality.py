"""The quality that tasks lost against the reference, estimated without trusting the router's predictions.

A task that stayed cheap counts at its predicted loss. One that went up lost nothing, and shows how wrong
the prediction was; that error is weighted by the odds against its going up, so that it stands for the
like tasks that did not. The sum is unbiased however poor the predictions are, and tighter the better.
"""

import math
from typing import NamedTuple

from shunter.tasks.plans.plan import Plan, Summaries, exit_of

_Z95 = 1.96


class QualityEstimate(NamedTuple):
    """For one task, or summed over many."""

    tasks: float = 0
    loss: float = 0
    variance: float = 0
    """Of `loss`, as the router predicted it."""
    seen_variance: float = 0
    """The same, from the errors that the audit found."""
    shared_error: float = 0
    """Of tasks that no audit could check. Their predictions err together, so this adds up unsquared."""
    compared: float = 0
    reference_score: float = 0
    reference_weight: float = 0
    faulted: float = 0
    """The loss that feedback has shown for certain. The audits already stand for it in `loss`."""

    def plus(self, other: "QualityEstimate", times: float = 1) -> "QualityEstimate":
        return QualityEstimate(*(mine + times * theirs for mine, theirs in zip(self, other, strict=True)))

    @property
    def reference_mean(self) -> float:
        """The reference's mean score. Under agreement it is 1."""
        return max(0.05, (self.reference_score + 1) / (self.reference_weight + 1))

    @property
    def total_variance(self) -> float:
        return max(0, self.variance, self.seen_variance)

    @property
    def lost(self) -> float:
        return max(self.loss, self.faulted) if self.faulted else self.loss

    @property
    def is_evidence(self) -> bool:
        """Not if cheap replies were served with none compared, or if the reference itself is never right."""
        unchecked = not self.compared and (self.variance > 0 or self.shared_error > 0)
        return not unchecked and (not self.reference_weight or self.reference_score > 0)

    def quality(self) -> tuple[float, float, float]:
        """The estimate relative to the reference, and the ends of its 95% interval."""
        scale = self.tasks * self.reference_mean
        margin = _Z95 * math.sqrt(self.total_variance + self.shared_error**2) / scale
        estimate, most = 1 - self.lost / scale, 1 - self.faulted / scale if self.faulted else math.inf
        return max(0, estimate), max(0, estimate - margin), max(0, min(most, estimate + margin))


def loss_of(plan: Plan, summaries: Summaries, model: str) -> float | None:
    """How much worse the model's reply was than the top's, if that is known."""
    own, reference = summaries.get(model), summaries.get(plan.reference)
    if not own or not reference or own.output_tokens is None or reference.output_tokens is None:
        return None
    if own.answer is not None and own.answer == reference.answer and plan.basis != "labels":
        return 0
    if reference.score is not None and own.score is not None:
        return reference.score - own.score
    if plan.basis == "labels" or reference.answer is None:
        return None
    if own.answer is not None and reference.free_text:
        return None if own.judged is None or own.judged < 0 else 1 - own.judged
    # A different answer counts as wrong. It loses nothing where feedback says that the top's was wrong too.
    return 1 if reference.score is None else reference.score


def unanswered(plan: Plan, summaries: Summaries) -> bool:
    """Whether the task failed. It may run again, and counts when it does."""
    return plan.reference in summaries and summaries[plan.reference].answer is None and not plan.audits(summaries)


def estimate_quality(plan: Plan, summaries: Summaries) -> QualityEstimate:
    if plan.basis == "unmeasured" or unanswered(plan, summaries):
        return QualityEstimate()
    taken = plan.exits.get(exit_of(plan.stages, plan.gate, summaries) or "")
    escalation = taken.escalation if taken else 1
    reference = summaries.get(plan.reference)
    reference_score, reference_weight = 0.0, 0.0
    if plan.basis == "labels" and reference and reference.score is not None:
        reference_score, reference_weight = reference.score / max(escalation, 0.01), 1 / max(escalation, 0.01)
    known = QualityEstimate(tasks=1, reference_score=reference_score, reference_weight=reference_weight)
    if reference and reference.answer is None and taken:  # The audit failed, and the cheap reply was served.
        return known._replace(loss=taken.loss, shared_error=taken.error, variance=taken.variance)
    if not taken:
        compared = any(loss_of(plan, summaries, model) is not None for model in summaries if model != plan.reference)
        return known._replace(compared=float(compared))
    if not plan.measurable:
        return (
            known if reference else known._replace(loss=taken.loss, variance=taken.variance, shared_error=taken.error)
        )

    score = summaries[plan.stages[-1]].score
    expected = taken.base + taken.slope * score if plan.basis == "labels" and score is not None else taken.loss
    odds = (1 - escalation) / escalation
    known = known._replace(variance=odds * taken.variance)
    if not reference:
        # Under agreement a score is feedback, and a reply that someone has faulted is a loss for certain.
        faulted = 1 - score if plan.basis == "agreement" and score is not None else 0
        return known._replace(loss=expected, faulted=faulted)
    loss = loss_of(plan, summaries, plan.stages[-1])
    if loss is None:
        return known._replace(shared_error=odds * taken.error)
    surprise = loss - expected
    return known._replace(loss=odds * surprise, seen_variance=odds / escalation * surprise**2, compared=1)
