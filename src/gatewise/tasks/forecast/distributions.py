"""A forecast's distribution at each step. Axes: H steps ahead, B windows, P sample paths."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

QUANTILES = np.arange(1, 10) / 10
MEDIAN = 4


class Estimate(NamedTuple):
    """A forecast's place and width, each (H, B), in the series' own units.

    For a Student t they are the median and its distances to the ends of the 80% interval. For amounts they
    are the mean and, twice, the standard deviation.
    """

    centre: np.ndarray
    below: np.ndarray
    above: np.ndarray


class Distribution(Protocol):
    @property
    def quantiles(self) -> np.ndarray:
        """(9, H, B), at `QUANTILES`."""

    @property
    def mean(self) -> np.ndarray:
        """(H, B)."""

    @property
    def paths(self) -> np.ndarray:
        """(H, B, P)."""

    def share_below(self, values: np.ndarray) -> np.ndarray:
        """(H, B): the chance of less than each value, and half the chance of just as much."""


def _t_quantile(level: np.ndarray) -> np.ndarray:
    """Of Student's t with 4 degrees of freedom, which has closed forms (Shaw 2006)."""
    root = np.sqrt(4 * level * (1 - level))
    return 2 * np.sign(level - 0.5) * np.sqrt(np.maximum(np.cos(np.arccos(root) / 3) / root - 1, 0))


def _t_share_below(t: np.ndarray) -> np.ndarray:
    x = t / np.hypot(2, t)
    return 0.5 + x * (3 - x * x) / 4


_T_QUANTILES = _t_quantile(QUANTILES)


@dataclass(frozen=True)
class Dependence:
    """How a path's errors hang together: a random walk that widens as the forecast does, plus noise."""

    #: (H, B): the share of each step's variance that is noise.
    noise: np.ndarray
    paths: int
    seed: tuple[int, ...]

    def normals(self, estimate: Estimate, rng: np.random.Generator) -> np.ndarray:
        """(H, B, P), each a standard normal."""
        width = estimate.below + estimate.above
        width = width / np.where(width[0] > 0, width[0], 1)
        lasting = np.maximum.accumulate((1 - self.noise) * width**2 + 1e-12)[..., None]
        moves, noise = rng.standard_normal((2, *width.shape, self.paths), np.float32)
        walk = (np.sqrt(np.diff(lasting, axis=0, prepend=0)) * moves).cumsum(0) / np.sqrt(lasting)
        return np.sqrt(1 - self.noise[..., None]) * walk + np.sqrt(self.noise[..., None]) * noise


@dataclass(frozen=True)
class SplitStudentT:
    """A Student t with 4 degrees of freedom and a scale for each side. Values under `floor` become it."""

    estimate: Estimate
    floor: np.ndarray  # (B,)
    dependence: Dependence

    @cached_property
    def _parameters(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        centre, below, above = self.estimate
        return np.maximum(centre, self.floor), below / _T_QUANTILES[-1], above / _T_QUANTILES[-1]

    def _values(self, t: np.ndarray) -> np.ndarray:
        median, below, above = self._parameters
        return np.maximum(median + t * np.where(t < 0, below, above), self.floor)

    @property
    def quantiles(self) -> np.ndarray:
        return self._values(_T_QUANTILES[:, None, None])

    @property
    def mean(self) -> np.ndarray:
        median, below, above = self._parameters
        t = np.maximum((self.floor - median) / np.where(below > 0, below, 1), -1e4)
        cut_off = t * _t_share_below(t) + (1 + t * t / 4) ** -1.5 / 2
        return median + (above - below) / 2 + below * cut_off

    @property
    def paths(self) -> np.ndarray:
        rng = np.random.default_rng(self.dependence.seed)
        normals = self.dependence.normals(self.estimate, rng)
        t = normals / np.sqrt(rng.chisquare(4, normals.shape[1:]) / 4)
        return np.moveaxis(self._values(np.moveaxis(t, 2, 0)), 0, 2)

    def share_below(self, values: np.ndarray) -> np.ndarray:
        median, below, above = self._parameters
        with np.errstate(invalid="ignore", divide="ignore"):
            t = np.where(values == median, 0, (values - median) / np.where(values < median, below, above))
        share = _t_share_below(t.clip(-1e9, 1e9))
        is_certain = (below == 0) & (above == 0)
        return np.where(
            values < self.floor, 0, np.where((values == self.floor) & ~is_certain, share / 2, share)
        )


class Sampled:
    """A distribution that is known by its `draws`, (H, B, P)."""

    def __init__(self, draws: np.ndarray, are_counts: bool) -> None:
        self.draws, self.are_counts = draws, are_counts

    @property
    def quantiles(self) -> np.ndarray:
        # Each quantile is where a further path would fall below it that often.
        count = self.draws.shape[2]
        places = (QUANTILES * (count + 1) - 1).clip(0, count - 1)
        places, ordered = places.round() if self.are_counts else places, np.sort(self.draws, axis=2)
        below, above = (ordered[..., own(places).astype(int)] for own in (np.floor, np.ceil))
        return np.moveaxis(below + (above - below) * (places % 1), 2, 0)

    @property
    def mean(self) -> np.ndarray:
        return self.draws.mean(axis=2)

    @property
    def paths(self) -> np.ndarray:
        return self.draws

    def share_below(self, values: np.ndarray) -> np.ndarray:
        return (1 + np.sign(values[..., None] - self.draws).mean(axis=2)) / 2


class Amounts(Sampled):
    """Of a given mean and variance: a negative binomial for counts, and else a Tweedie of power 1.5.

    That is the sum of a Poisson number of exponential amounts, and so is often exactly 0.
    """

    def __init__(self, estimate: Estimate, are_counts: bool, dependence: Dependence) -> None:
        self._estimate, self._dependence = estimate, dependence
        self._rng = rng = np.random.default_rng(dependence.seed)
        mean, deviation = (own[..., None] for own in estimate[:2])
        shape, safe = (*estimate.centre.shape, dependence.paths), np.maximum(mean, 1e-100)
        if are_counts:
            excess = np.clip(deviation**2 / safe - 1, 1e-6, 100 * (1 + safe))
            draws = rng.poisson(rng.gamma(safe / excess, excess, shape)).astype(np.float64)
        else:
            rate = np.clip(2 * (safe / np.maximum(deviation, 1e-100)) ** 2, 1e-4, 1e9)
            draws = rng.gamma(rng.poisson(rate, shape), safe / rate)
        super().__init__(np.where((deviation > 0) & (mean > 0), draws, mean), are_counts)

    @property
    def mean(self) -> np.ndarray:
        return self._estimate.centre

    @property
    def paths(self) -> np.ndarray:
        """Each step's draws, in the order of correlated normals (Iman and Conover 1982)."""
        ranks = self._dependence.normals(self._estimate, self._rng).argsort(2).argsort(2)
        return np.take_along_axis(np.sort(self.draws, axis=2), ranks, axis=2)
