"""The models' profiles, as one immutable value that the learner hands to the routers."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

from shunter.routing.profiles import Mean, Profile
from shunter.tasks.outcome import Outcome
from shunter.tasks.text import Json

_FORMAT = 1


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
