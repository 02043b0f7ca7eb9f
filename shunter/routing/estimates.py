"""What a model's profile says of a task. Constraints and the simple policies go by this."""

import math
from dataclasses import dataclass

from shunter.routing.profiles import Snapshot
from shunter.routing.situation import CachedPrefix
from shunter.tasks.model import Model
from shunter.tasks.money import Nanos, Usage
from shunter.tasks.plans.decision import Features
from shunter.tasks.prompts.prompt import SHORTEST_CACHED_TOKENS, USUAL_OUTPUT_TOKENS
from shunter.tasks.prompts.tokens import with_margin
from shunter.tasks.request import Request

_ENOUGH_SCORES = 10
_ENOUGH_LATENCIES = 5
_LABEL_TOKENS = 8


@dataclass(frozen=True, slots=True)
class ModelEstimate:
    model: Model
    quality: float | None
    scored: int
    output_tokens: int
    cost: Nanos
    median_latency_s: float | None
    p95_latency_s: float | None
    success_rate: float
    cached_tokens: int = 0


def estimate(
    model: Model,
    request: Request,
    features: Features,
    snapshot: Snapshot,
    cached_prefix: CachedPrefix | None = None,
    tenant: int | None = None,
) -> ModelEstimate:
    profile = snapshot.profile(model.name)
    scores = profile.scores(features.category, tenant)
    seen = snapshot.output_tokens(model.name, features.category)
    usual = seen or (_LABEL_TOKENS if request.labels else USUAL_OUTPUT_TOKENS)
    output = math.ceil(min(usual, request.max_tokens or usual, model.max_output_tokens or usual))
    tokens = min(features.tokens, model.context_window or features.tokens)
    # A history that is cut to the window starts differently each time.
    fits = not model.context_window or with_margin(tokens) + output <= model.context_window
    cached = (
        cached_prefix.tokens
        if cached_prefix
        and cached_prefix.model == model.name
        and cached_prefix.tokens >= SHORTEST_CACHED_TOKENS
        and fits
        else 0
    )
    return ModelEstimate(
        model=model,
        quality=scores.value if scores.count >= _ENOUGH_SCORES else None,
        scored=scores.count,
        output_tokens=output,
        cost=model.prices.cost(Usage(tokens, output, cache_read=cached)),
        cached_tokens=cached,
        median_latency_s=profile.median_latency_s,
        p95_latency_s=profile.p95_latency_s if len(profile.latencies) >= _ENOUGH_LATENCIES else None,
        success_rate=(sum(profile.successes) + 1) / (len(profile.successes) + 1),
    )
