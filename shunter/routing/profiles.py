"""What has been measured of each model."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from shunter.tasks.outcome import Outcome
from shunter.tasks.text import Json

_RECENT = 200
_FORMAT = 1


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


@dataclass(frozen=True, slots=True)
class Snapshot:
    version: int = 0
    profiles: Mapping[str, Profile] = field(default_factory=dict)

    def profile(self, model: str) -> Profile:
        return self.profiles.get(model) or Profile()

    def output_tokens(self, model: str, category: str) -> float | None:
        """A model that has not replied yet is taken to write as much as the others, or it could look the dearest."""
        if own := self.profile(model).output_tokens.get(category):
            return own.value
        others = [mean for profile in self.profiles.values() if (mean := profile.output_tokens.get(category))]
        return Mean(sum(mean.count for mean in others), sum(mean.total for mean in others)).value

    def learn(self, outcomes: Sequence[Outcome]) -> "Snapshot":
        profiles = dict(self.profiles)
        for model in {outcome.model for outcome in outcomes}:
            profiles[model] = self.profile(model).with_outcomes([o for o in outcomes if o.model == model])
        return Snapshot(self.version + 1, profiles)

    def to_bytes(self) -> bytes:
        profiles = {model: asdict(profile) for model, profile in self.profiles.items()}
        return json.dumps({"format": _FORMAT, "profiles": profiles}).encode()

    @classmethod
    def from_bytes(cls, version: int, data: bytes) -> "Snapshot":
        """Raises `ValueError` if the data is damaged or of another format."""
        try:
            head = json.loads(data)
            if head["format"] != _FORMAT:
                raise ValueError(f"snapshot {version} has the unknown format {head['format']}")
            return cls(version, {model: _profile(fields) for model, fields in head["profiles"].items()})
        except (KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"snapshot {version} is damaged") from error


def _profile(fields: Json) -> Profile:
    for name in ("successes", "latencies"):
        fields[name] = tuple(fields[name])
    for name in ("quality", "output_tokens", "agreement", "tenants_quality"):
        fields[name] = {category: Mean(**mean) for category, mean in fields.get(name, {}).items()}
    return Profile(**fields)
