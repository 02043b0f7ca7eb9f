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


@dataclass(frozen=True, slots=True)
class Try:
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
    wordy: bool = False
    """Free text, which two good replies would not have word for word."""
    judged: float | None = None
    """The judge's finding: 1 if it is as good as the top model's reply, else 0. -1 if the judge failed."""


Tries: TypeAlias = Mapping[str, Try]


class Exit(NamedTuple):
    """What the router expected of an exit when it drew the plan. A loss is the top's score less ours."""

    up: float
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
    top: str
    rungs: tuple[str, ...] = ()
    """The last one's reply is served if the task does not go up."""
    gate: Gate = "check"
    exits: Mapping[str, Exit] = field(default_factory=dict)
    draw: float = 0
    """The task goes up if this is under its exit's chance."""
    mean_up: float = 1
    shadows: tuple[str, ...] = ()
    """Also asked if the task goes up, only to be measured."""
    judge: str | None = None
    basis: Basis = "unmeasured"
    target: float | None = None
    measurable: bool = False
    """Whether going up reveals the loss. Under labels, that takes an expected answer."""
    top_tokens: float | None = None
    """How much the top is expected to write, for the estimate of what it would have cost."""
    hurried: bool = False
    """Whether someone waits for the first word, so that calls which only measure come after the answer."""

    @property
    def certain(self) -> str | None:
        """The model whose reply will be served if it is sound, where the draw settles that beforehand."""
        ups = {self.draw < taken.up for taken in self.exits.values()}
        return self.top if not self.rungs or ups == {True} else self.rungs[-1] if ups == {False} else None

    @property
    def first(self) -> str:
        return self.next({}).model

    @property
    def name(self) -> str:
        if self.gate == "check":
            return self.rungs[0] if self.rungs else self.top
        return f"{' + '.join(self.rungs)} if {'they agree' if self.gate == 'agreement' else 'sure'}"

    def goes_up(self, tries: Tries) -> bool:
        taken = exit_of(self.rungs, self.gate, tries) or FAILED
        return taken not in self.exits or self.draw < self.exits[taken].up

    def audits(self, tries: Tries) -> bool:
        """Whether the cheap reply was good enough to keep, so that going up is only a check."""
        taken = self.exits.get(exit_of(self.rungs, self.gate, tries) or FAILED)
        return taken is not None and taken.up < 1

    def next(self, tries: Tries) -> Step:
        if self.hurried and self.top not in tries and self.certain == self.top:
            return Step("ask", self.top)
        for model in self.rungs:
            if model not in tries:
                return Step("ask", model)
            if tries[model].answer is None:
                break
        if self.rungs and not self.goes_up(tries):
            return Step("serve", self.rungs[-1])
        for model in (*self.shadows, self.top):
            if model not in tries:
                return Step("ask", model)
        top = tries[self.top]
        if top.answer is None:
            # An audit that could not be made takes nothing from the cheap reply. A doubtful one stays refused.
            return Step("serve", self.rungs[-1] if self.audits(tries) else self.top)
        for other in tries.values() if self.judge and top.wordy and top.score is None else ():
            if other.answer not in (None, top.answer) and other.judged is None:
                return Step("judge", other.model)
        return Step("serve", self.top)

    def purpose(self, model: str, tries: Tries) -> str:
        """Why the model is asked, for the ledger."""
        if model in self.shadows:
            return "exploration"
        if self.top in tries and tries[self.top].answer is not None:
            return "audit"
        return "audit" if model == self.top and self.audits(tries) else "answer"

    def to_json(self) -> Json:
        return fields_of(self) | {"exits": {name: taken._asdict() for name, taken in self.exits.items()}}

    @classmethod
    def from_json(cls, data: Json) -> "Plan":
        exits = {name: Exit(**taken) for name, taken in data["exits"].items()}
        return cls(**data | {"rungs": tuple(data["rungs"]), "shadows": tuple(data["shadows"]), "exits": exits})


def exit_of(rungs: tuple[str, ...], gate: Gate, tries: Tries) -> str | None:
    """None if the rungs did not all reply, so that nothing can be said."""
    for model in rungs:
        if model not in tries or tries[model].output_tokens is None:
            return None
        if tries[model].answer is None:
            return FAILED
    if not rungs:
        return None
    last = tries[rungs[-1]]
    if gate == "agreement":
        return "agree" if tries[rungs[0]].answer == last.answer else "differ"
    if gate == "confidence":
        confidence = last.confidence or 0
        return "sure" if confidence >= _SURE else "likely" if confidence >= _LIKELY else "unsure"
    return "passed"
