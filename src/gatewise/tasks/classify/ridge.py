"""A ridge classifier for many features and few examples. Axes: N examples, F features, K classes.

Its leave-one-out predictions have a closed form, so every choice is validated on all the examples.
"""

from typing import NamedTuple

import numpy as np

from gatewise.tasks.classify.scores import log_softmax

# Which of the three groups of features each candidate reads.
_CANDIDATES = ((1, 0, 0), (0, 1, 0), (1, 1, 0), (1, 0, 1), (0, 1, 1), (1, 1, 1))
_PENALTIES = (0.01, 0.1, 0.5)
# A constant feature of this squared size is an intercept that the penalty hardly touches.
_INTERCEPT = 1e4
_SCALES = np.geomspace(0.1, 40, 40)


class Ridge(NamedTuple):
    weight: np.ndarray  # (K, groups * F)
    bias: np.ndarray  # (K,)
    left_out: np.ndarray  # (N, K): each example's prediction by a fit to the others


def fit_ridge(features: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> Ridge:
    """A mean of ridge regressions on groups of `features` (N, 3, F), weighted by their likelihood."""
    mean, deviation = features.mean(axis=0), features.std(axis=0)
    # A feature that hardly varies is mostly rounding noise, and is not blown up.
    deviation += 0.05 * np.median(deviation, axis=1, keepdims=True) + 1e-5
    deviation *= np.sqrt(features.shape[2])
    groups = np.ascontiguousarray(((features - mean) / deviation).transpose(1, 0, 2))
    grams = np.stack([group @ group.T for group in groups]).astype(np.float64)
    mixes = np.array(_CANDIDATES) / np.sum(_CANDIDATES, axis=1, keepdims=True)
    fits = [dual_fit(np.tensordot(mix, grams, 1), targets, weights) for mix in mixes]
    errors, duals, left_out = map(np.array, zip(*fits, strict=True))
    shares = (errors.min() / errors) ** (len(targets) / 2)
    shares /= shares.sum()
    by_group = np.einsum("c,cg,cnk->gkn", shares, mixes, duals).astype(np.float32)
    weight = (by_group @ groups / deviation[:, None]).transpose(1, 0, 2).reshape(targets.shape[1], -1)
    bias = _INTERCEPT * np.einsum("c,cnk->k", shares, duals) - weight @ mean.ravel().astype(np.float64)
    return Ridge(weight, bias, np.tensordot(shares, left_out, 1))


def dual_fit(
    gram: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """At the best penalty: the leave-one-out error, the dual coefficients and the left-out predictions."""
    roots = np.sqrt(weights, dtype=np.float64)[:, None]
    values, vectors = np.linalg.eigh(roots * (gram + _INTERCEPT) * roots.T)
    projected, fits = vectors.T @ (roots * targets), []
    for penalty in _PENALTIES:
        inverses = 1 / (values[:, None].clip(min=0) + penalty)
        dual = vectors @ (projected * inverses)
        residuals = dual / (np.square(vectors) @ inverses)
        fits.append((float(np.square(residuals).sum()) + 1e-12, roots * dual, targets - residuals / roots))
    return min(fits, key=lambda fit: fit[0])


def calibrated_scale(scores: np.ndarray, classes: np.ndarray, weights: np.ndarray) -> float:
    """The factor that best turns left-out `scores` into log-probabilities. It allows for one more error."""
    doubt = 1 / (len(classes) + 2)
    truth = np.eye(scores.shape[1])[classes] * (1 - doubt) + doubt / scores.shape[1]
    return float(max(_SCALES, key=lambda scale: weights @ (truth * log_softmax(scale * scores)).sum(axis=1)))
