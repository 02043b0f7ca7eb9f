"""Predictions from a prompt's words, learned one task at a time.

Words are hashed into a fixed number of buckets and weighted by their rarity within the kind of work, so
that a template which every prompt shares counts for nothing.
"""

import zlib

import numpy as np
import numpy.typing as npt

from shunter.routing.signals import split

Floats = npt.NDArray[np.float64]
Terms = npt.NDArray[np.uint16]

BUCKETS = 1 << 14

# The words of a prompt are taken to explain up to half of the variance of an outcome.
_PRIOR = 1.0


def terms_of(text: str) -> Terms:
    buckets = {zlib.crc32(word.encode(errors="replace")) % BUCKETS for word in set(split(text))}
    return np.array(sorted(buckets), np.uint16)


class WordModel:
    """A Bayesian linear model for each column, with the weights' errors taken as independent."""

    def __init__(self) -> None:
        self.prompts = np.zeros(1)
        self.counts = np.zeros(BUCKETS, np.float32)
        self.weights = np.zeros((BUCKETS, 0), np.float32)
        self.doubts = np.zeros((BUCKETS, 0), np.float32)
        self.sums = np.zeros((2, 0))

    def widen(self, columns: int) -> None:
        self.weights = np.pad(self.weights, ((0, 0), (0, columns)))
        self.doubts = np.pad(self.doubts, ((0, 0), (0, columns)), constant_values=_PRIOR)
        self.sums = np.pad(self.sums, ((0, 0), (0, columns)))

    def vector(self, terms: Terms) -> Floats:
        # Past one prompt in twenty, a rarer word is no more telling, only less often seen.
        rarity = np.log(np.minimum(20, (self.prompts[0] + 2) / (self.counts[terms] + 1)))
        unit: Floats = rarity / (np.sqrt(rarity @ rarity) + 1e-9)
        return unit

    def predict(self, terms: Terms, vector: Floats) -> Floats:
        """For each column, how far above its mean the prompt is expected to lie."""
        return vector @ self.weights[terms]

    def learn(self, terms: Terms, targets: Floats) -> None:
        """`targets` has NaN in the columns that this task says nothing about."""
        vector = self.vector(terms)
        self.prompts += 1
        self.counts[terms] += 1
        known = ~np.isnan(targets)
        targets = np.where(known, targets, 0)
        self.sums += (known, targets)
        weights, doubts = self.weights[terms], self.doubts[terms]
        surprise = targets - self.sums[1] / np.maximum(self.sums[0], 1) - vector @ weights
        pull = doubts * vector[:, None]
        gain = pull * (known / (1 + vector @ pull))
        self.weights[terms] = weights + gain * surprise
        self.doubts[terms] = doubts - gain * pull

    def forget(self, columns: slice) -> None:
        self.weights[:, columns], self.doubts[:, columns], self.sums[:, columns] = 0, _PRIOR, 0
