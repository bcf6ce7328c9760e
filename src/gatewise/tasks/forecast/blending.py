"""How the network's forecast joins the statistical one, and how wide the result is. Validation settles both.

Axes: H steps ahead, B windows.
"""

from itertools import product
from typing import NamedTuple

import numpy as np

from gatewise.tasks.forecast.distributions import Estimate
from gatewise.tasks.forecast.schema import Blend

_SHARES = np.array([(a, 20 - a - b, b) for a, b in product(range(21), range(0, 21, 2)) if a + b <= 20]) / 20
# How far the shares are expected to lie from the prior's.
_SHARE_DEVIATION = 0.25
# Series are held out at the same time and share their surprises, so many prove little more than this many.
_MOST_EVIDENCE = 60
# So many errors move the intervals half of the way to what they show.
_ERRORS_TO_TRUST = 25
_KNOTS, _MOST_WIDENING, _LARGEST_ERROR = 8, 4, 30


class Parts(NamedTuple):
    network: Estimate
    statistical: Estimate
    seasonal_naive: np.ndarray
    #: The share of the variance that is noise, which later steps do not share.
    noise: np.ndarray


def prior_blend(values: int, has_covariates: bool) -> Blend:
    """A network needs many values to learn what smoothing knows, but only it can read covariates."""
    share = 0.6 if has_covariates else 0.6 * values / (values + 2000)
    return {"network": share, "statistical": 1 - share, "seasonal_naive": 0.0, "widening": [1.0]}


def blended(parts: Parts, blend: Blend) -> Estimate:
    network, statistical = np.array(parts.network), np.array(parts.statistical)
    statistical = np.where(np.isfinite(statistical), statistical, network)
    centre = statistical[0] + blend["network"] * (network[0] - statistical[0])
    centre += blend["seasonal_naive"] * (parts.seasonal_naive - statistical[0])
    horizon, widening = len(centre), blend["widening"]
    factors = np.interp(np.log(np.arange(1, horizon + 1)), _knots(horizon, len(widening)), widening)
    widths = statistical[1:] + blend["network"] * (network[1:] - statistical[1:])
    return Estimate(centre, *(widths * factors[:, None]))


def fitted_blend(
    prior: Blend, parts: Parts, truth: np.ndarray, scale: np.ndarray, steps: int, is_amount: bool
) -> Blend:
    """The likeliest after validation on `steps` distinct values. `scale`, (B,), evens out the windows."""
    centres = np.stack([parts.network.centre, parts.statistical.centre, parts.seasonal_naive])
    is_usable = np.isfinite(centres - truth).all(0)
    if not is_usable.any():
        return prior
    errors = ((centres - truth) / scale)[:, is_usable]
    sizes = (np.abs(shares @ errors).clip(max=_LARGEST_ERROR) for shares in _SHARES)
    losses = np.array([np.sqrt(np.mean(own**2)) if is_amount else own.mean() for own in sizes])
    evidence = min(steps / np.sqrt(len(truth)), _MOST_EVIDENCE)
    distances = np.square(_SHARES[:, ::2] - [prior["network"], 0]).sum(1) / (2 * _SHARE_DEVIATION**2)
    network, statistical, naive = _SHARES[np.argmin(evidence * np.log(losses + 1e-9) + distances)].tolist()
    blend: Blend = {
        "network": network,
        "statistical": statistical,
        "seasonal_naive": naive,
        "widening": [1.0],
    }
    if not is_amount:
        blend["widening"] = widening(blended(parts, blend), truth, steps)
    return blend


def _knots(horizon: int, count: int) -> np.ndarray:
    return np.linspace(0, np.log(horizon), count)


def widening(estimate: Estimate, truth: np.ndarray, steps: int) -> list[float]:
    """What the 80% intervals must be multiplied by to hold that share, from the first step to the last."""
    misses = truth - estimate.centre
    reach = np.where(misses < 0, estimate.below, estimate.above)
    is_usable = np.isfinite(misses) & (reach > 0)
    if not is_usable.any():
        return [1.0]
    ratios, ahead = np.abs(misses[is_usable]) / reach[is_usable], np.log1p(np.nonzero(is_usable)[0])
    # The fewer the windows, the more each step borrows from its neighbours.
    factors, bandwidth = [], 0.1 + 2 / np.sqrt(truth.shape[1])
    for knot in _knots(len(truth), min(_KNOTS, len(truth))):
        distances = np.square((ahead - knot) / bandwidth) / 2
        needed = np.quantile(ratios, 0.8, weights=np.exp(distances.min() - distances), method="inverted_cdf")
        independent = min(truth.shape[1], steps / np.exp(knot))
        trust = independent / (independent + _ERRORS_TO_TRUST)
        factors.append(float(np.clip(needed, 1 / _MOST_WIDENING, _MOST_WIDENING) ** trust))
    return factors
