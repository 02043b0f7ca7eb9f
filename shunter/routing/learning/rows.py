"""Tasks as columns of numbers: what each model replied, and how good that was. All learning works on these."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

Floats: TypeAlias = npt.NDArray[np.floating]
Ints: TypeAlias = npt.NDArray[np.integer]
Flags: TypeAlias = npt.NDArray[np.bool_]

REFERENCE = 0
"""The reference's column. The cheap models follow it."""
NO_ANSWER = 0


@dataclass(frozen=True, slots=True)
class Rows:
    """The arrays are indexed by row, and those from `usable` on also by model."""

    models: tuple[str, ...]
    tokens: Floats
    weight: Floats
    """How much a row counts in learning. Rows of earlier batches count less."""
    truth: Ints
    """The right answer: the expected one under labels, and otherwise the reference's."""
    repaired: Flags
    """Whether the row went to the reference because it looked risky, rather than by chance."""
    usable: Flags
    asked: Flags
    answer: Ints
    """A number that is equal for replies which agree, or `NO_ANSWER`."""
    length: Floats
    """Output tokens, or NaN where no reply came."""
    confidence: Floats
    merit: Floats
    """The reply's score, by labels or by agreement with the reference. NaN where it is unknown."""

    @classmethod
    def blank(cls, models: Sequence[str], count: int) -> "Rows":
        shape = count, len(models)
        return cls(
            models=tuple(models),
            tokens=np.zeros(count, np.float32),
            weight=np.ones(count, np.float32),
            truth=np.zeros(count, np.int64),
            repaired=np.zeros(count, bool),
            usable=np.ones(shape, bool),
            asked=np.zeros(shape, bool),
            answer=np.zeros(shape, np.int64),
            length=np.full(shape, np.nan, np.float32),
            confidence=np.full(shape, np.nan, np.float32),
            merit=np.full(shape, np.nan, np.float32),
        )

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def arrays(self) -> dict[str, npt.NDArray[np.generic]]:
        return {field.name: getattr(self, field.name) for field in fields(self)[1:]}

    @property
    def has_reference(self) -> Flags:
        answered: Flags = self.answer[:, REFERENCE] != NO_ANSWER
        return answered

    def take(self, which: Ints | Flags | slice) -> "Rows":
        return replace(self, **{name: array[which] for name, array in self.arrays.items()})  # type: ignore[arg-type]

    def plus(self, other: "Rows") -> "Rows":
        """Append other rows. Their columns are matched by the models' names, and any for other models are dropped."""
        more = Rows.blank(self.models, len(other))
        shared = [name for name in self.models[1:] if name in other.models[1:]]
        mine, theirs = ([REFERENCE, *(rows.models.index(name, 1) for name in shared)] for rows in (self, other))
        for name, array in more.arrays.items():
            if array.ndim == 1:
                array[:] = other.arrays[name]
            else:
                array[:, mine] = other.arrays[name][:, theirs]
        joined = {name: np.concatenate([array, more.arrays[name]]) for name, array in self.arrays.items()}
        return replace(self, **joined)  # type: ignore[arg-type]


Texts: TypeAlias = Callable[[Ints], Sequence[str]]
"""Fetches the prompts of some rows. They are too large to keep in memory for a whole batch."""
