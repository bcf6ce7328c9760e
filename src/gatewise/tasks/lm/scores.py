"""How likely a language model finds the tokens of a text, and which it expects."""

import math
from typing import NamedTuple

import numpy as np

from gatewise.data.ragged import length_batches
from gatewise.tasks.inference.runner import Runner
from gatewise.tasks.lm.features import UNSCORED, Stretches

_SCORING_ROWS, _SCORING_STEPS = 256, 20_000
# Scores are made for a block of tokens at a time: all at once would be hundreds of megabytes.
_BLOCK_SCORES, _FEWEST_IN_A_BLOCK = 1 << 20, 512


class Expectations(NamedTuple):
    """For each token of a text, given those before it. Each is 0 for a token that is not scored."""

    #: In nats.
    losses: np.ndarray
    likeliest: np.ndarray
    #: The probability of the likeliest.
    chances: np.ndarray


def expectations(
    network: Runner, stretches: Stretches, vocabulary_size: int, *, first: int = 0, only_last: bool = False
) -> Expectations:
    """The likeliest token is sought from the number `first` on.

    `only_last` skips all but each stretch's end.
    """
    count = len(stretches.tokens)
    found = Expectations(np.zeros(count), np.zeros(count, np.int64), np.zeros(count))
    block = max(_FEWEST_IN_A_BLOCK, _BLOCK_SCORES // vocabulary_size)

    def score(rows: np.ndarray) -> None:
        batch = stretches.batch(rows)
        states = network("read", batch.tokens)[0]
        ends = stretches.lengths[rows] - 1, np.arange(len(rows))
        steps, columns = ends if only_last else np.nonzero(batch.targets != UNSCORED)
        for start in range(0, len(steps), block):
            at = steps[start : start + block], columns[start : start + block]
            scores, places = network("scores", states[at]), stretches.starts[rows[at[1]]] + at[0] + 1
            each, likeliest = np.arange(len(scores)), _likeliest(scores, first)
            right, best = scores[each, batch.targets[at]], scores[each, likeliest]
            totals = _log_sum_exp(scores, np.maximum(best, scores[:, :first].max(1, initial=-np.inf)))
            found.losses[places], found.chances[places] = totals - right, np.exp(best - totals)
            found.likeliest[places] = likeliest

    network.map(score, length_batches(stretches.lengths, _SCORING_ROWS, _SCORING_STEPS))
    return found


def _likeliest(scores: np.ndarray, first: int) -> np.ndarray:
    """As `first + scores[:, first:].argmax(1)`, which would copy the scores."""
    skipped = scores[:, :first].copy()
    scores[:, :first] = -np.inf
    best = scores.argmax(1)
    scores[:, :first] = skipped
    return best


def _log_sum_exp(scores: np.ndarray, highest: np.ndarray) -> np.ndarray:
    """Of each row. It overwrites `scores`, and shifts them only if float32 needs that."""
    shift = np.where(np.abs(highest) > 50, highest, 0)
    if shift.any():
        scores -= shift[:, None]
    return shift + np.log(np.exp(scores, out=scores).sum(1), dtype=np.float64)


def perplexity(losses: np.ndarray, stretches: Stretches) -> dict[str, float]:
    nats = float(losses.sum() / (stretches.lengths - stretches.unscored).sum())
    return {"perplexity": math.exp(min(nats, 700)), "nats_per_token": nats}
