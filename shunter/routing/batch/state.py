"""What the batch router is given, what it asks for, and what it keeps between two waves."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from shunter.routing.batch.betting import Frame
from shunter.routing.learning.rows import REFERENCE, Flags, Floats, Ints, Rows, Texts
from shunter.routing.learning.text import Prompts


@dataclass(frozen=True, slots=True)
class Batch:
    """A batch's routed rows, in random order."""

    rows: Rows
    texts: Texts
    copies: Floats
    """How many rows of the file share the row's answer."""
    rates: Floats
    """By model: the price of an input token and of an output token."""
    quality: float
    labelled: bool = False
    """Whether `rows.merit` is by expected answers. If not, it is agreement with the reference."""
    closed: bool = False
    """Whether a student may answer."""
    judge_cost: float = 0
    """The mean cost of judging one reply, which is zero without free text."""
    past: tuple[Rows, Prompts] | None = None
    """Examples from the job's earlier batches."""
    hurried: bool = False
    """Whether a wave takes hours, so that there is time for only a few."""

    @property
    def open(self) -> Flags:
        """The rows that the reference may still be asked about."""
        unasked: Flags = ~self.rows.asked[:, REFERENCE]
        return unasked

    def mean_costs(self) -> Floats:
        """Return each model's mean cost of a row. One that has not replied yet is taken to write as much as the others."""
        lengths = self.rows.length[:SAMPLE_ROWS]
        if self.past:
            lengths = self.rows.take(slice(SAMPLE_ROWS)).plus(self.past[0]).length
        totals, counts = np.nansum(lengths, axis=0), (~np.isnan(lengths)).sum(axis=0)
        means = np.where(counts > 0, totals / np.maximum(1, counts), (totals[1:].sum() + 100) / (counts[1:].sum() + 1))
        costs: Floats = self.rates[:, 0] * self.rows.tokens.mean() + self.rates[:, 1] * means + 1
        costs[REFERENCE] += 10  # Among free models, the reference counts as the most expensive.
        return costs


SAMPLE_ROWS = 20_000
"""The router learns from this many of a batch's rows at most, so that its work grows slowly with the batch."""


class Ask(NamedTuple):
    """Calls to make for some rows. A reply that a row already has is not asked for again."""

    rows: Ints
    models: tuple[int, ...]
    purpose: Literal["pilot", "answer", "repair", "audit"]
    judged: tuple[int, ...] = ()
    """The models whose free text is then judged against the reference's."""


@dataclass(slots=True)
class Audit:
    """All that was fixed before the audit was drawn, and the draw."""

    rows: Ints
    """The rows of the frame, safest first."""
    source: Ints
    answer: Ints
    """Their answers, and whose those are."""
    frame: Frame
    allowed: float
    """The loss that the rows outside the frame allow."""
    cost: Floats
    rate: float
    keys: Floats
    """A row is audited at any rate above its key."""
    looks: int = 1


@dataclass(slots=True)
class Progress:
    stage: Literal["pilot", "answers", "audit", "repairs", "closed"] = "pilot"
    waves: int = 0
    """The waves of this stage so far."""
    pilot_rows: int = 0
    cascade: tuple[int, ...] = ()
    repair_waves: int = 0
    audit: Audit | None = None
