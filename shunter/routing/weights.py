"""The second policy: a fixed weighted score, for operators who want to foresee every choice."""

from collections.abc import Sequence

from shunter.routing.estimates import ModelEstimate
from shunter.routing.situation import Weights


def weighted_scores(options: Sequence[ModelEstimate], reference: str, weights: Weights) -> list[float]:
    """Cost and latency count relative to the worst option, so that they matter at fractions of a cent too."""
    most_expensive = max(option.cost for option in options) or 1
    slowest = max(option.median_latency_s or 0 for option in options) or 1
    scores = []
    for option in options:
        unmeasured = 1 if option.model.name == reference else 0.5
        parts = (
            unmeasured if option.quality is None else option.quality,
            1 - option.cost / most_expensive,
            1 - (option.median_latency_s or 0) / slowest,
            option.success_rate,
        )
        scores.append(sum(weight * part for weight, part in zip(weights, parts, strict=True)) / sum(weights))
    return scores
