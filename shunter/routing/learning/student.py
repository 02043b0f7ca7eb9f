"""The student: a linear classifier that learns the reference's labels from the prompts."""

import warnings
from dataclasses import dataclass

import numpy as np
from scipy import sparse

from shunter.routing.learning.rows import Flags, Floats, Ints
from shunter.routing.learning.text import Prompts, rarity, weighted

FEWEST_EXAMPLES = 20
_FOLDS = 4
_MOST_LABELS = 200


@dataclass(frozen=True, slots=True)
class Student:
    labels: Ints
    """The answers that it can give, in ascending order."""
    rarities: tuple[Floats, Floats]
    centre: Floats
    """The mean embedding, which is taken off each prompt's."""
    used: Ints
    """The features that its examples have."""
    weights: Floats

    def scores(self, prompts: Prompts) -> Floats:
        """Return each label's score for each prompt, from about -1 for unlikely to 1 for certain."""
        scores: Floats = (
            _vectors(prompts, self.rarities, self.centre)[:, self.used] @ self.weights[:-1] + self.weights[-1]
        )
        return scores


def train(prompts: Prompts, answers: Ints, taught: Flags) -> tuple[Student, Floats] | None:
    """Learn from the rows that are `taught`, and score all rows. No row's score comes from a fit that has seen it."""
    # Imported late: it takes a second and 60 MB, and most work has no student.
    from sklearn.svm import LinearSVC

    labels, counts = np.unique(answers[taught], return_counts=True)
    labels = np.sort(labels[np.argsort(-counts, kind="stable")[:_MOST_LABELS]])
    examples = np.flatnonzero(taught & np.isin(answers, labels))
    if len(examples) < FEWEST_EXAMPLES:
        return None
    rarities = rarity(prompts.words), rarity(prompts.grams)
    centre = prompts.embeddings.sum(axis=0, dtype=np.float32) / max(1, int(prompts.embeddings.any(axis=1).sum()))
    x, y = _vectors(prompts.take(examples), rarities, centre), np.searchsorted(labels, answers[examples])
    used = np.flatnonzero(np.bincount(x.indices, np.abs(x.data), x.shape[1]) > 0)
    x, fold = x[:, used], np.arange(len(y)) % _FOLDS
    x.indices, x.indptr = x.indices.astype(np.int32), x.indptr.astype(np.int32)
    mean, held_out = np.zeros((len(used) + 1, len(labels)), np.float32), np.zeros((len(y), len(labels)), np.float32)
    for part in range(_FOLDS):
        weights, seen = np.zeros_like(mean), np.unique(y[fold != part])
        weights[-1] = -1
        if len(seen) == 1 or not len(used):
            weights[-1, np.bincount(y[fold != part]).argmax()] = 1
        else:
            with warnings.catch_warnings(action="ignore"):  # It warns of few examples, and of a rough fit.
                svm = LinearSVC(C=1, dual=True, tol=0.1, random_state=0).fit(x[fold != part], y[fold != part])
            fitted = np.vstack([svm.coef_.T, svm.intercept_])
            weights[:, seen] = np.hstack([-fitted, fitted]) if len(seen) == 2 else fitted
        held_out[fold == part] = x[fold == part] @ weights[:-1] + weights[-1]
        mean += weights / _FOLDS
    student = Student(labels, rarities, centre, used, mean)
    scores = student.scores(prompts)
    scores[examples] = held_out
    return student, scores


def _vectors(prompts: Prompts, rarities: tuple[Floats, Floats], centre: Floats) -> sparse.csr_array:
    """Return unit vectors in which words and character sequences count equally, and any embedding as much as both."""
    half = np.float32(0.5**0.5)
    hashed = (
        sparse.hstack([weighted(part, rare) for part, rare in zip(prompts[:2], rarities, strict=True)], "csr") * half
    )
    if not len(centre):
        return hashed
    centred = (prompts.embeddings - centre) * prompts.embeddings.any(axis=1, keepdims=True)
    centred /= np.linalg.norm(centred, axis=1, keepdims=True) + 1e-9
    return sparse.hstack([hashed, sparse.csr_array(centred)], "csr") * half
