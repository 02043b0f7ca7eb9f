"""A plan: the models that a task may visit, and when it stops. The router draws it, and workers follow it.

A plan asks its rungs first. What they reply picks an exit, and each exit has a chance of going on to the
top model. Where cheap replies are doubtful that chance is 1, which is a cascade. Elsewhere it is small,
which is the audit. Either way the task then gets the top model's answer, and the cheap ones are measured.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from shunter.tasks.text import Json, fields_of

Gate: TypeAlias = Literal["check", "agreement", "confidence"]
Basis: TypeAlias = Literal["labels", "agreement", "unmeasured"]

FAILED = "failed"
"""The exit for a rung that failed its check. It always goes up."""
EXITS: dict[Gate, tuple[str, ...]] = {
    "check": ("passed",),
    "agreement": ("agree", "differ"),
    "confidence": ("sure", "likely", "unsure"),
}
_SURE, _LIKELY = 0.99, 0.8
# The stored JSON keeps the keys that it was released with.
_STORED_NAMES = {
    "reference": "top",
    "reference_tokens": "top_tokens",
    "stages": "rungs",
    "escalation": "up",
    "mean_escalation": "mean_up",
    "answer_first": "hurried",
    "free_text": "wordy",
}
_FIELD_NAMES = {stored: name for name, stored in _STORED_NAMES.items()}


@dataclass(frozen=True, slots=True)
class AttemptSummary:
    """What one model replied, as far as routing needs to know."""

    model: str
    answer: str | None
    """Equal for replies that give the same answer. None if the reply failed its check, or never came."""
    output_tokens: int | None = None
    """None if no reply came, which says nothing about the model's quality."""
    cost: int = 0
    confidence: float | None = None
    score: float | None = None
    """From an expected answer or from feedback."""
    free_text: bool = False
    """Free text, which two good replies would not have word for word."""
    judged: float | None = None
    """The judge's finding: 1 if it is as good as the top model's reply, else 0. -1 if the judge failed."""

    def to_json(self) -> Json:
        return _as_stored(fields_of(self))

    @classmethod
    def from_json(cls, data: Json) -> "AttemptSummary":
        return cls(**_from_stored(data))


Summaries: TypeAlias = Mapping[str, AttemptSummary]


class Exit(NamedTuple):
    """What the router expected of an exit when it drew the plan. A loss is the top's score less ours."""

    escalation: float
    loss: float
    error: float
    """The standard error of `loss`."""
    variance: float
    base: float
    slope: float
    """Once the served reply's own score is known, the loss is expected to be base + slope * score."""


class Step(NamedTuple):
    action: Literal["ask", "judge", "serve"]
    model: str


@dataclass(frozen=True, slots=True)
class Plan:
    reference: str
    stages: tuple[str, ...] = ()
    """The last one's reply is served if the task does not go up."""
    gate: Gate = "check"
    exits: Mapping[str, Exit] = field(default_factory=dict)
    draw: float = 0
    """The task goes up if this is under its exit's chance."""
    mean_escalation: float = 1
    shadows: tuple[str, ...] = ()
    """Also asked if the task goes up, only to be measured."""
    judge: str | None = None
    basis: Basis = "unmeasured"
    target: float | None = None
    measurable: bool = False
    """Whether going up reveals the loss. Under labels, that takes an expected answer."""
    reference_tokens: float | None = None
    """How much the top is expected to write, for the estimate of what it would have cost."""
    answer_first: bool = False
    """Whether someone waits for the first word, so that calls which only measure come after the answer."""

    @property
    def certain(self) -> str | None:
        """The model whose reply will be served if it is sound, where the draw settles that beforehand."""
        escalated = {self.draw < taken.escalation for taken in self.exits.values()}
        return (
            self.reference
            if not self.stages or escalated == {True}
            else self.stages[-1]
            if escalated == {False}
            else None
        )

    @property
    def first(self) -> str:
        return self.next({}).model

    @property
    def name(self) -> str:
        if self.gate == "check":
            return self.stages[0] if self.stages else self.reference
        return f"{' + '.join(self.stages)} if {'they agree' if self.gate == 'agreement' else 'sure'}"

    def escalates(self, summaries: Summaries) -> bool:
        taken = exit_of(self.stages, self.gate, summaries) or FAILED
        return taken not in self.exits or self.draw < self.exits[taken].escalation

    def audits(self, summaries: Summaries) -> bool:
        """Whether the cheap reply was good enough to keep, so that going up is only a check."""
        taken = self.exits.get(exit_of(self.stages, self.gate, summaries) or FAILED)
        return taken is not None and taken.escalation < 1

    def next(self, summaries: Summaries) -> Step:
        if self.answer_first and self.reference not in summaries and self.certain == self.reference:
            return Step("ask", self.reference)
        for model in self.stages:
            if model not in summaries:
                return Step("ask", model)
            if summaries[model].answer is None:
                break
        if self.stages and not self.escalates(summaries):
            return Step("serve", self.stages[-1])
        for model in (*self.shadows, self.reference):
            if model not in summaries:
                return Step("ask", model)
        reference = summaries[self.reference]
        if reference.answer is None:
            # An audit that could not be made takes nothing from the cheap reply. A doubtful one stays refused.
            return Step("serve", self.stages[-1] if self.audits(summaries) else self.reference)
        for other in summaries.values() if self.judge and reference.free_text and reference.score is None else ():
            if other.answer not in (None, reference.answer) and other.judged is None:
                return Step("judge", other.model)
        return Step("serve", self.reference)

    def purpose(self, model: str, summaries: Summaries) -> str:
        """Why the model is asked, for the ledger."""
        if model in self.shadows:
            return "exploration"
        if self.reference in summaries and summaries[self.reference].answer is not None:
            return "audit"
        return "audit" if model == self.reference and self.audits(summaries) else "answer"

    def to_json(self) -> Json:
        exits = {name: _as_stored(taken._asdict()) for name, taken in self.exits.items()}
        return _as_stored(fields_of(self)) | {"exits": exits}

    @classmethod
    def from_json(cls, data: Json) -> "Plan":
        fields = _from_stored(data)
        fields["exits"] = {name: Exit(**_from_stored(taken)) for name, taken in fields["exits"].items()}
        fields["stages"], fields["shadows"] = tuple(fields["stages"]), tuple(fields["shadows"])
        return cls(**fields)


def _as_stored(fields: Mapping[str, Json]) -> dict[str, Json]:
    return {_STORED_NAMES.get(name, name): value for name, value in fields.items()}


def _from_stored(data: Mapping[str, Json]) -> dict[str, Json]:
    return {_FIELD_NAMES.get(name, name): value for name, value in data.items()}


def exit_of(stages: tuple[str, ...], gate: Gate, summaries: Summaries) -> str | None:
    """None if the rungs did not all reply, so that nothing can be said."""
    for model in stages:
        if model not in summaries or summaries[model].output_tokens is None:
            return None
        if summaries[model].answer is None:
            return FAILED
    if not stages:
        return None
    last = summaries[stages[-1]]
    if gate == "agreement":
        return "agree" if summaries[stages[0]].answer == last.answer else "differ"
    if gate == "confidence":
        confidence = last.confidence or 0
        return "sure" if confidence >= _SURE else "likely" if confidence >= _LIKELY else "unsure"
    return "passed"
