"""Predictions from a prompt's words, learned one task at a time.

Words are hashed into a fixed number of buckets and weighted by their rarity within the workload, so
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
    """Return the sorted hash buckets of a text's words."""
    buckets = {zlib.crc32(word.encode(errors="replace")) % BUCKETS for word in set(split(text))}
    return np.array(sorted(buckets), np.uint16)


class WordModel:
    """A Bayesian linear model for each column, with the weights' errors taken as independent."""

    def __init__(self) -> None:
        self.prompts = np.zeros(1)
        self.counts = np.zeros(BUCKETS, np.float32)
        self.weights = np.zeros((BUCKETS, 0), np.float32)
        self.variances = np.zeros((BUCKETS, 0), np.float32)
        self.sums = np.zeros((2, 0))

    def widen(self, columns: int) -> None:
        self.weights = np.pad(self.weights, ((0, 0), (0, columns)))
        self.variances = np.pad(self.variances, ((0, 0), (0, columns)), constant_values=_PRIOR)
        self.sums = np.pad(self.sums, ((0, 0), (0, columns)))

    def vector(self, terms: Terms) -> Floats:
        """Return a unit vector of the terms' rarities."""
        # Rarity is capped: a word that is in fewer than one prompt in twenty tells no more for being rarer.
        rarity = np.log(np.minimum(20, (self.prompts[0] + 2) / (self.counts[terms] + 1)))
        unit: Floats = rarity / (np.sqrt(rarity @ rarity) + 1e-9)
        return unit

    def predict(self, terms: Terms, vector: Floats) -> Floats:
        """Return, for each column, how far above its mean the prompt is expected to lie."""
        return vector @ self.weights[terms]

    def learn(self, terms: Terms, targets: Floats) -> None:
        """Learn from one prompt. `targets` has NaN in the columns that its task says nothing about."""
        vector = self.vector(terms)
        self.prompts += 1
        self.counts[terms] += 1
        known = ~np.isnan(targets)
        targets = np.where(known, targets, 0)
        self.sums += (known, targets)
        weights, variances = self.weights[terms], self.variances[terms]
        residual = targets - self.sums[1] / np.maximum(self.sums[0], 1) - vector @ weights
        pull = variances * vector[:, None]
        gain = pull * (known / (1 + vector @ pull))
        self.weights[terms] = weights + gain * residual
        self.variances[terms] = variances - gain * pull

    def forget(self, columns: slice) -> None:
        self.weights[:, columns], self.variances[:, columns], self.sums[:, columns] = 0, _PRIOR, 0
