"""Many small linear regressions side by side, each with a prior, weights and fading memory."""

from dataclasses import dataclass

import numpy as np

from shunter.routing.learning.words import Floats

_HALF_LIFE = 3000
"""An observation's weight halves after this many more observations of the same regression."""
_PRIOR_COUNT = 5
_STIFFNESSES = 8.0 ** np.arange(4)


@dataclass(frozen=True, slots=True)
class Fit:
    coefficients: Floats
    """By regression, feature and target."""
    spread: Floats
    """By regression: the coefficients' covariance matrix, in units of `noise`."""
    noise: Floats
    """By regression: the variance of the first target that the features leave unexplained."""


class Regressions:
    """The sufficient statistics of several regressions. The first feature of each is the constant 1."""

    def __init__(self, features: int, targets: int) -> None:
        self.xx = np.zeros((0, features, features))
        self.xy = np.zeros((0, features, targets))
        self.yy = np.zeros(0)
        self.squared_weights = np.zeros(0)

    @property
    def counts(self) -> Floats:
        """The effective number of observations in each regression."""
        return self.xx[:, 0, 0] ** 2 / np.maximum(self.squared_weights, 1e-9)

    def widen(self, more: int) -> None:
        for name, array in list(vars(self).items()):
            setattr(self, name, np.concatenate([array, np.zeros((more, *array.shape[1:]))]))

    def add(self, rows: list[tuple[int, Floats, tuple[float, ...], float]]) -> None:
        """Add rows of a regression's index, features, targets and weight. A negative weight retracts an earlier row."""
        if not rows:
            return
        which, x, y, weights = (np.array(column) for column in zip(*rows, strict=True))
        self.fade(0.5 ** (np.bincount(which[weights > 0], minlength=len(self.yy)) / _HALF_LIFE))
        weighted = x * weights[:, None]
        np.add.at(self.xx, which, weighted[:, :, None] * x[:, None, :])
        np.add.at(self.xy, which, weighted[:, :, None] * y[:, None, :])
        np.add.at(self.yy, which, weights * y[:, 0] ** 2)
        np.add.at(self.squared_weights, which, weights * np.abs(weights))
        # A retraction of what has since faded must not leave negative evidence behind.
        if (weights < 0).any():
            self.fade(np.where((np.linalg.eigvalsh(self.xx)[:, 0] > -0.5) & (self.squared_weights > 0), 1.0, 0.0))

    def fade(self, kept: Floats) -> None:
        self.xx *= kept[:, None, None]
        self.xy *= kept[:, None, None]
        self.yy *= kept
        self.squared_weights *= kept

    def fit(self, stiffness: Floats, prior: Floats, prior_noise: Floats | float = 0.25) -> Fit:
        """Fit every regression, with each coefficient pulled towards `prior` as if by `stiffness` observations.

        A stiffness of NaN marks a feature that may not help. Such features are fitted with a range of stiffnesses, and
        the fits are averaged by how well they explain the data, so that useless features add little noise.
        """
        scale = self.xx[:, 0, 0] / np.maximum(self.squared_weights, 1e-9)
        xx, xy = self.xx * scale[:, None, None], self.xy * scale[:, None, None]
        count = np.maximum(xx[:, 0, 0], 0)
        stiff = np.where(np.isnan(stiffness), _STIFFNESSES[:, None], stiffness)[:, None, :, None]
        precision = xx + stiff * np.eye(len(stiffness))
        spreads = np.linalg.inv(precision)
        pull = xy + stiff * prior
        fits = spreads @ pull
        residual = self.yy * scale + ((stiff * prior**2) - fits * pull)[..., 0].sum(axis=2)
        noises = (np.maximum(residual, 0) + _PRIOR_COUNT * prior_noise + 1e-9) / (count + _PRIOR_COUNT)
        evidence = (
            np.log(stiff).sum(axis=(2, 3)) - np.linalg.slogdet(precision)[1] - (count + _PRIOR_COUNT) * np.log(noises)
        )
        posterior = np.exp((evidence - evidence.max(axis=0)) / 2)
        posterior /= posterior.sum(axis=0)
        weights = posterior[:, :, None, None]
        return Fit((weights * fits).sum(axis=0), (weights * spreads).sum(axis=0), (posterior * noises).sum(axis=0))
