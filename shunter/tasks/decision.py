"""The router's choice for a task, with its grounds."""

from dataclasses import asdict, dataclass

from shunter.tasks.text import Json


@dataclass(frozen=True, slots=True)
class Features:
    category: str
    category_confidence: float
    tokens: int
    code: bool
    maths: bool
    images: int
    languages: tuple[str, ...]
    """Programming languages."""
    scripts: tuple[str, ...]
    """Writing systems, most used first."""
    turns: int
    failures: int
    depth: float
    """How many steps of thought the task seems to take, from 0 to 1."""
    ambiguity: float


@dataclass(frozen=True, slots=True)
class Candidate:
    """A model that fits the task, with its score and the parts of that score."""

    model: str
    score: float
    quality: float | None
    """None until enough replies have been scored."""
    scored_replies: int
    neighbours: int
    """How many of the scored replies were to similar tasks in the index."""
    cost_usd: float
    latency_s: float | None
    success_rate: float


@dataclass(frozen=True, slots=True)
class Decision:
    chosen: Candidate
    reason: str
    confidence: float
    probability: float
    """The chance that the router had of making this choice."""
    reference: str
    alternatives: tuple[Candidate, ...]
    ruled_out: tuple[tuple[str, str], ...]
    features: Features
    signature: bytes
    """Where the task lies in the index."""
    snapshot: int
    strategy: str = "direct"

    @property
    def model(self) -> str:
        return self.chosen.model

    def to_json(self) -> Json:
        return {
            "model": self.model,
            **asdict(self),
            "ruled_out": dict(self.ruled_out),
            "signature": self.signature.hex(),
        }

    @classmethod
    def from_json(cls, data: Json) -> "Decision":
        features: Json = {k: tuple(v) if isinstance(v, list) else v for k, v in data["features"].items()}
        return cls(
            chosen=Candidate(**data["chosen"]),
            reason=data["reason"],
            confidence=data["confidence"],
            probability=data["probability"],
            reference=data["reference"],
            alternatives=tuple(Candidate(**other) for other in data["alternatives"]),
            ruled_out=tuple(data["ruled_out"].items()),
            features=Features(**features),
            signature=bytes.fromhex(data["signature"]),
            snapshot=data["snapshot"],
            strategy=data["strategy"],
        )
