"""What a model is expected to do with a task: its quality, cost and latency."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from shunter.routing.index import Neighbour
from shunter.routing.profiles import Mean, Profile
from shunter.tasks.decision import Features
from shunter.tasks.model import Model
from shunter.tasks.money import Nanos, Usage
from shunter.tasks.prompt import USUAL_OUTPUT_TOKENS
from shunter.tasks.request import Request

ENOUGH_SCORES = 10
ENOUGH_LATENCIES = 5

_LABEL_TOKENS = 8
# The category's mean weighs as much as this many neighbours.
_CATEGORY_WEIGHT = 10


@dataclass(frozen=True, slots=True)
class Estimate:
    model: Model
    quality: float | None
    scored: int
    neighbours: int
    output_tokens: int
    cost: Nanos
    median_latency_s: float | None
    p95_latency_s: float | None
    success_rate: float

    @property
    def variance(self) -> float:
        """Of `quality`. A pretended success and failure keep a perfect short record from looking certain."""
        share = ((self.quality or 0) * self.scored + 1) / (self.scored + 2)
        return share * (1 - share) / (self.scored + 2)


def estimate(
    model: Model, request: Request, features: Features, profile: Profile, neighbours: Sequence[Neighbour]
) -> Estimate:
    scores = profile.quality.get(features.category, Mean())
    near = [neighbour.score for neighbour in neighbours if neighbour.model == model.name]
    quality = None
    if scores.count >= ENOUGH_SCORES:
        quality = (sum(near) + _CATEGORY_WEIGHT * scores.total / scores.count) / (len(near) + _CATEGORY_WEIGHT)

    seen = profile.output_tokens.get(features.category, Mean()).value
    usual = seen or (_LABEL_TOKENS if request.labels else USUAL_OUTPUT_TOKENS)
    output = math.ceil(min(usual, request.max_tokens or usual, model.max_output_tokens or usual))
    return Estimate(
        model=model,
        quality=quality,
        scored=scores.count,
        neighbours=len(near),
        output_tokens=output,
        cost=model.prices.cost(Usage(features.tokens, output)),
        median_latency_s=profile.median_latency_s,
        p95_latency_s=profile.p95_latency_s if len(profile.latencies) >= ENOUGH_LATENCIES else None,
        success_rate=(sum(profile.successes) + 1) / (len(profile.successes) + 1),
    )
