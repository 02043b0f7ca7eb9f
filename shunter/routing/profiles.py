"""What has been measured of each model."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from shunter.tasks.outcome import Outcome

_RECENT = 200


@dataclass(frozen=True, slots=True)
class Mean:
    count: int = 0
    total: float = 0.0

    @property
    def value(self) -> float | None:
        return self.total / self.count if self.count else None

    def plus(self, value: float | None, replacing: float | None = None) -> "Mean":
        count = self.count + (value is not None) - (replacing is not None)
        return Mean(count, self.total + (value or 0) - (replacing or 0))


@dataclass(frozen=True, slots=True)
class Profile:
    calls: int = 0
    successes: tuple[bool, ...] = ()
    """Of the most recent calls, as is `latencies`."""
    latencies: tuple[float, ...] = ()
    median_latency_s: float | None = None
    p95_latency_s: float | None = None
    quality: Mapping[str, Mean] = field(default_factory=dict)
    """By category, as is `output_tokens`. Only scores count: a call that returned is not yet a good answer."""
    output_tokens: Mapping[str, Mean] = field(default_factory=dict)
    agreement: Mapping[str, Mean] = field(default_factory=dict)
    tenants_quality: Mapping[str, Mean] = field(default_factory=dict)
    """The scores that count for one API key only, by key and category."""

    def scores(self, category: str, tenant: int | None) -> Mean:
        shared, own = self.quality.get(category, Mean()), self.tenants_quality.get(f"{tenant} {category}", Mean())
        return Mean(shared.count + own.count, shared.total + own.total)

    @property
    def success_rate(self) -> float | None:
        return sum(self.successes) / len(self.successes) if self.successes else None

    def with_outcomes(self, outcomes: Sequence[Outcome]) -> "Profile":
        quality, output_tokens, agreement = dict(self.quality), dict(self.output_tokens), dict(self.agreement)
        tenants_quality = dict(self.tenants_quality)
        for outcome in outcomes:
            category = outcome.category
            if (outcome.score, outcome.previous_score) != (None, None):
                means, key = (
                    (tenants_quality, f"{outcome.tenant} {category}") if outcome.tenant else (quality, category)
                )
                means[key] = means.get(key, Mean()).plus(outcome.score, outcome.previous_score)
            if outcome.output_tokens is not None:
                output_tokens[category] = output_tokens.get(category, Mean()).plus(outcome.output_tokens)
            if outcome.agreed is not None:
                agreement[category] = agreement.get(category, Mean()).plus(outcome.agreed)
        successes = [outcome.succeeded for outcome in outcomes if outcome.succeeded is not None]
        latencies = (*self.latencies, *(o.latency_s for o in outcomes if o.latency_s is not None))[-_RECENT:]
        return Profile(
            calls=self.calls + len(successes),
            successes=(*self.successes, *successes)[-_RECENT:],
            latencies=latencies,
            median_latency_s=statistics.median(latencies) if latencies else None,
            p95_latency_s=sorted(latencies)[(len(latencies) * 95 - 1) // 100] if latencies else None,
            quality=quality,
            output_tokens=output_tokens,
            agreement=agreement,
            tenants_quality=tenants_quality,
        )
