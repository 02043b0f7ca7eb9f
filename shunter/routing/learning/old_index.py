"""The FAISS index of past tasks, with what each model lost on them.

A task is stored as a 256-bit SimHash of its words, in which texts that share rare words differ in few
bits. At 32 bytes a task, the index is small enough to be stored in SQL with each snapshot.
"""

import hashlib
from collections.abc import Collection

import faiss
import numpy as np
import numpy.typing as npt

from shunter.routing.learning.words import BUCKETS, Floats, Terms

Signatures = npt.NDArray[np.uint8]

CAPACITY = 100_000
BITS = 256

_NEIGHBOURS = 16
# The search is exhaustive, so it covers only the newest measured tasks. That also forgets stale ones.
_SEARCHED = 10_000
# Unrelated texts differ in 128 bits, give or take 8.
_NEAR = 100
_PLANES = np.frombuffer(hashlib.shake_128(b"shunter").digest(BUCKETS * BITS // 8), np.uint8).reshape(BUCKETS, -1)


def signature(terms: Terms, vector: Floats) -> Signatures:
    """Return the SimHash of a prompt's weighted words."""
    votes = vector.astype(np.float32) @ np.unpackbits(_PLANES[terms], axis=1).astype(np.float32)
    return np.packbits(votes * 2 > vector.sum())


class TaskIndex:
    def __init__(self) -> None:
        self.tasks = np.zeros(0, np.int64)
        self.signatures = np.zeros((0, BITS // 8), np.uint8)
        self.losses = np.zeros((0, 0), np.float16)
        """A column for each model, with NaN where it was not measured."""
        self._searcher: tuple[faiss.IndexBinaryFlat, Floats, Floats] | None = None

    def __len__(self) -> int:
        return len(self.tasks)

    def widen(self, columns: int) -> None:
        self.losses = np.pad(self.losses, ((0, 0), (0, columns)), constant_values=np.nan)
        self._searcher = None

    def add(self, tasks: list[int], signatures: Signatures, losses: Floats) -> None:
        self.tasks = np.concatenate([self.tasks, tasks])[-CAPACITY:]
        self.signatures = np.concatenate([self.signatures, signatures])[-CAPACITY:]
        self.losses = np.concatenate([self.losses, losses.astype(np.float16)])[-CAPACITY:]
        self._searcher = None

    def revise(self, task: int, losses: Floats) -> None:
        self.losses[self.tasks == task] = losses
        self._searcher = None

    def keep(self, tasks: Collection[int]) -> None:
        kept = np.isin(self.tasks, list(tasks))
        self.tasks, self.signatures, self.losses = self.tasks[kept], self.signatures[kept], self.losses[kept]
        self._searcher = None

    def forget(self, column: int) -> None:
        self.losses[:, column] = np.nan
        self._searcher = None

    def nearby_losses(self, signatures: Signatures) -> Floats:
        """Return, for each task and model, how much more than usual the model lost on the task's neighbours."""
        searcher, excess, known = self._searcher or self._build()
        if not searcher.ntotal:
            return np.zeros((len(signatures), self.losses.shape[1]))
        # For searches this small, FAISS's threads cost more than they save. The setting is for this thread.
        faiss.omp_set_num_threads(1)
        distances, neighbours = searcher.search(signatures, min(_NEIGHBOURS, searcher.ntotal))
        closeness = np.maximum(0, 1 - distances / _NEAR)[:, None, :]
        nearby: Floats = (closeness @ excess[neighbours] / (closeness @ known[neighbours] + 1))[:, 0]
        return nearby

    def _build(self) -> tuple[faiss.IndexBinaryFlat, Floats, Floats]:
        # Newest first, since of equally near entries FAISS keeps the first.
        measured = np.flatnonzero(~np.isnan(self.losses).all(axis=1))[::-1][:_SEARCHED]
        losses = self.losses[measured].astype(np.float64)
        searcher = faiss.IndexBinaryFlat(BITS)
        searcher.add(self.signatures[measured])
        known = 1.0 - np.isnan(losses)
        excess = losses - np.nansum(losses, axis=0) / np.maximum(1, known.sum(axis=0))
        self._searcher = searcher, np.nan_to_num(excess), known
        return self._searcher
