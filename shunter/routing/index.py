"""The FAISS index of past tasks: which model took each, and how its reply was scored.

A task is remembered as a 256-bit SimHash of its words, where texts that share words differ in few
bits. At 32 bytes a task, the whole index is small enough to travel through SQL in each snapshot.
"""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import faiss
import numpy as np
import numpy.typing as npt

from shunter.routing.signals import Words
from shunter.tasks.outcome import Outcome

CAPACITY = 100_000
BITS = 256

ENTRY = np.dtype([("task", "<i8"), ("model", "<u2"), ("score", "<f4"), ("signature", "u1", BITS // 8)])

_NEIGHBOURS = 32
# Unrelated texts differ in 128 bits, give or take 8.
_NEAR = 96


def signature(text: str) -> bytes:
    terms = Words(text).terms or {""}
    hashes = b"".join(hashlib.blake2s(term.encode(errors="replace")).digest() for term in terms)
    bits = np.unpackbits(np.frombuffer(hashes, np.uint8)).reshape(-1, BITS)
    return np.packbits(bits.sum(axis=0, dtype=np.int32) * 2 > len(terms)).tobytes()


@dataclass(frozen=True, slots=True)
class Neighbour:
    model: str
    score: float


class TaskIndex:
    """Immutable, so routers search it from many threads without a lock."""

    def __init__(self, models: Sequence[str] = (), entries: npt.NDArray[np.void] | None = None) -> None:
        self.models = tuple(models)
        self.entries = np.empty(0, ENTRY) if entries is None else entries

    def __len__(self) -> int:
        return len(self.entries)

    def neighbours(self, signature: bytes) -> list[Neighbour]:
        """The scored replies to the most similar tasks."""
        scored, searcher = self._scored
        if not len(scored):
            return []
        query = np.frombuffer(signature, np.uint8)[None]
        distances, places = searcher.search(query, min(_NEIGHBOURS, len(scored)))
        near = scored[places[0][distances[0] <= _NEAR]]
        return [
            Neighbour(self.models[model], score)
            for model, score in zip(near["model"].tolist(), near["score"].tolist(), strict=True)
        ]

    def with_outcomes(self, outcomes: Sequence[Outcome]) -> "TaskIndex":
        """A new index with these replies added or scored anew. Past its capacity, the oldest go."""
        numbers = {name: number for number, name in enumerate(self.models)}
        replies = [outcome for outcome in outcomes if outcome.output_tokens is not None]
        added = np.empty(len(replies), ENTRY)
        for place, reply in enumerate(replies):
            number = numbers.setdefault(reply.model, len(numbers))
            score = np.nan if reply.score is None else reply.score
            added[place] = (reply.task, number, score, np.frombuffer(reply.signature, np.uint8))
        entries = np.concatenate([self.entries, added])[-CAPACITY:]
        for late in outcomes:
            if late.succeeded is None:
                same = (entries["task"] == late.task) & (entries["model"] == numbers.get(late.model, -1))
                entries["score"][same] = np.nan if late.score is None else late.score
        return TaskIndex(list(numbers), entries)

    @functools.cached_property
    def _scored(self) -> tuple[npt.NDArray[np.void], faiss.IndexBinaryFlat]:
        # Newest first, since of equally near entries FAISS keeps the first.
        scored = self.entries[~np.isnan(self.entries["score"])][::-1]
        searcher = faiss.IndexBinaryFlat(BITS)
        searcher.add(np.ascontiguousarray(scored["signature"]))
        return scored, searcher
