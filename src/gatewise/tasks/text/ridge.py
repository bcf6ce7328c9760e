"""A ridge regression from the TF-IDF of texts to their labels. Axes: N texts, F features, K labels."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gatewise.data.ragged import Ragged
from gatewise.tasks.text.features import TextExamples

_PENALTY, _ITERATIONS = 0.3, 40
# A fit to 0 and 1 shrinks towards 0. It says yes above this threshold, and this factor makes it log-odds.
_THRESHOLD, _FACTOR = 0.4, 10.0
_LABELS_AT_ONCE = 64


def fitted_slopes(examples: TextExamples, earlier: np.ndarray | None) -> np.ndarray:
    """(F + 1, K) for `Lexicon.slopes`: the `earlier` ones, and a fit to what they leave."""
    assert examples.answers is not None
    lexicon, truth = examples.lexicon, examples.answers
    slopes = np.zeros((len(lexicon.counts), lexicon.class_count), np.float32)
    slopes[-1] = -_FACTOR * _THRESHOLD
    if earlier is not None:
        slopes[:, : earlier.shape[1]] = earlier
    rows = np.ones(len(truth)) if examples.counted_weights is None else examples.counted_weights
    matrix = SparseMatrix(*lexicon.tf_idf(examples.texts), len(slopes))
    learnt = np.flatnonzero(truth.any(axis=0))
    for labels in np.array_split(learnt, 1 + len(learnt) // _LABELS_AT_ONCE) if len(learnt) else ():
        left = _FACTOR * torch.as_tensor(truth[:, labels]) - matrix.times(torch.as_tensor(slopes[:, labels]))
        slopes[:, labels] += ridge(matrix, left, torch.as_tensor(rows).float()).numpy(force=True)
    if examples.weights is not None:
        # So close a fit ignores the labels' weights, so they move its threshold.
        own = examples.weights[:, learnt] if examples.weights.shape[1] > 1 else examples.weights
        lift = (own / rows[:, None]).clip(min=1e-6)
        with_label, without = ((lift * side).max(axis=0) for side in (truth[:, learnt], 1 - truth[:, learnt]))
        slopes[-1, learnt] = (
            np.log(with_label / np.where(without, without, with_label)) - _FACTOR * _THRESHOLD
        )
    return slopes


class SparseMatrix:
    """Each row of `columns` names those that have the next of the `values`."""

    def __init__(self, columns: Ragged, values: np.ndarray, width: int) -> None:
        order, counts = np.argsort(columns.values), np.bincount(columns.values, minlength=width)
        self._by_row = tuple(map(torch.as_tensor, (columns.values, columns.starts, values)))
        self._by_column = tuple(
            map(torch.as_tensor, (columns.rows[order], counts.cumsum() - counts, values[order]))
        )

    def times(self, dense: Tensor, transposed: bool = False) -> Tensor:
        members, starts, values = self._by_column if transposed else self._by_row
        return functional.embedding_bag(
            members, dense.contiguous(), starts, mode="sum", per_sample_weights=values
        )


def ridge(matrix: SparseMatrix, targets: Tensor, weights: Tensor) -> Tensor:
    """(F, K), by conjugate gradients on the dual problem."""
    roots = weights.sqrt()[:, None]
    dual, residual = torch.zeros_like(targets), roots * targets
    direction, size = residual, residual.square().sum(0)
    for _ in range(_ITERATIONS):
        image = roots * matrix.times(matrix.times(roots * direction, transposed=True)) + _PENALTY * direction
        step = size / (direction * image).sum(0).clamp(min=1e-20)
        dual, residual = dual + step * direction, residual - step * image
        size, before = residual.square().sum(0), size
        direction = residual + size / before.clamp(min=1e-20) * direction
    return matrix.times(roots * dual, transposed=True)
