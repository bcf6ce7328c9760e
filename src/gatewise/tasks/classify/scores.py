"""From a network's outputs to probabilities, labels and scores.

The truth is an array of class numbers, or where a row has any number of labels, a matrix of 0 and 1.
"""

from collections.abc import Sequence

import numpy as np

from gatewise.data.table.labels import Label
from gatewise.tasks.guessing import Comparison, commonest_answer
from gatewise.tasks.scores import classification_scores


def log_softmax(outputs: np.ndarray) -> np.ndarray:
    shifted = outputs - outputs.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def probabilities(outputs: np.ndarray, is_multilabel: bool) -> np.ndarray:
    wide = outputs.astype(np.float64)
    return np.exp(-np.logaddexp(0, -wide) if is_multilabel else log_softmax(wide))


def decided(outputs: np.ndarray, is_multilabel: bool) -> np.ndarray:
    """The likeliest class of each row, or each label that is likelier than not."""
    return outputs > 0 if is_multilabel else outputs.argmax(axis=1)


def log_losses(truth: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    """(rows, 1) or (rows, labels). It is infinite for a label that the model lacks."""
    wide = outputs.astype(np.float64)
    if truth.ndim > 1:
        return np.logaddexp(0, _widened(wide, truth.shape[1], -np.inf) * (1 - 2.0 * truth))
    logs = _widened(log_softmax(wide), truth.max(initial=0) + 1, -np.inf)
    return -np.take_along_axis(logs, truth[:, None], axis=1)


def is_correct(truth: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    if truth.ndim == 1:
        return truth == outputs.argmax(axis=1)
    return (_widened(outputs > 0, truth.shape[1], False) == truth).all(axis=1)


def label_scores(truth: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
    """With several labels, `accuracy` is the share of rows that have exactly the right ones."""
    if truth.ndim == 1:
        return classification_scores(truth, outputs.argmax(axis=1))
    predicted = _widened(outputs > 0, truth.shape[1], False)
    hits, occurrences = (predicted & (truth > 0)).sum(axis=0), predicted.sum(axis=0) + (truth > 0).sum(axis=0)
    present = occurrences > 0
    return {
        "micro_f1": float(2 * hits.sum() / occurrences.sum()) if present.any() else 1.0,
        "macro_f1": float(np.mean(2 * hits[present] / occurrences[present])) if present.any() else 1.0,
        "accuracy": float(is_correct(truth, outputs).mean()),
    }


def against_guessing(truth: np.ndarray, outputs: np.ndarray, classes: Sequence[Label]) -> Comparison:
    if truth.ndim == 1:
        return commonest_answer(truth, outputs.argmax(axis=1), classes)
    errors, guessed = ((own != truth).sum(axis=1) for own in (outputs > 0, truth.mean(axis=0) > 0.5))
    return Comparison("mean number of wrong labels", errors, "always giving the usual labels", guessed)


def _widened(matrix: np.ndarray, columns: int, value: float) -> np.ndarray:
    return np.pad(matrix, [(0, 0), (0, max(0, columns - matrix.shape[1]))], constant_values=value)
