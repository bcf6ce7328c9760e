"""Whether a trained model does better than a guess that ignores its input."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

log = logging.getLogger("gatewise")

_MOST_TRAINING_EXAMPLES = 500
_SMALLEST_GAIN = 0.02
_STANDARD_ERRORS = 2
_RARE_SHARE = 0.3


class Comparison(NamedTuple):
    """The errors of a model and of a guess, for each of the same examples, tokens or steps."""

    #: What their mean is called, such as "error rate".
    measure: str
    errors: np.ndarray
    #: Such as "always answering 'yes'".
    guess: str
    guess_errors: np.ndarray
    #: Whether the errors come from cross-validation, although the examples are those of training.
    is_cross_validated: bool = False

    @property
    def beats_guess(self) -> bool:
        """By half of the guess's error, or by more than chance explains."""
        guessed = np.asarray(self.guess_errors, np.float64)
        gains = guessed - self.errors
        chance = _STANDARD_ERRORS * gains.std() / np.sqrt(gains.size)
        return bool(gains.mean() >= min(guessed.mean() / 2, max(chance, _SMALLEST_GAIN * guessed.mean())))


def commonest_answer(actual: np.ndarray, predicted: np.ndarray, names: Any) -> Comparison:
    """For class numbers, which index `names`. A negative one is an answer that the model does not know."""
    usual = np.bincount(actual[actual >= 0], minlength=1).argmax()
    errors, is_other, guess = actual != predicted, actual != usual, f"always answering {names[usual]!r}"
    if not 0 < (share := is_other.mean()) < _RARE_SHARE:
        return Comparison("error rate", errors, guess, is_other)
    # A model that finds some of the rare answers is of use, even if it errs more often than the guess.
    weights = 0.5 / np.where(is_other, share, 1 - share)
    return Comparison("balanced error rate", errors * weights, guess, is_other * weights)


def warn_if_guessing(compare: Callable[[Any], Comparison | None], training: Any, validation: Any) -> None:
    """Without validation data, some of the training examples serve, so only a failure to fit them shows."""
    is_unseen = validation is not None and len(validation.lengths) > 0
    examples = validation if is_unseen else training
    if not is_unseen and hasattr(training, "lengths") and len(training.lengths) > _MOST_TRAINING_EXAMPLES:
        rows = np.random.default_rng(0).choice(len(training.lengths), _MOST_TRAINING_EXAMPLES, replace=False)
        examples = training.take(np.sort(rows)) if hasattr(training, "take") else training
    found = compare(examples)
    if found is None or not found.errors.size or found.beats_guess:
        return
    log.warning(
        "the model is no better than guessing: its %s %s is %.3g, and that of %s is %.3g. "
        "Check that the inputs hold the answers, or train on more data or for longer",
        found.measure,
        "in validation" if is_unseen or found.is_cross_validated else "on its training data",
        found.errors.mean(),
        found.guess,
        found.guess_errors.mean(),
    )
