"""A text as the language model reads it. Axes: T steps, B stretches."""

from dataclasses import dataclass
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.text.tokens import END

UNSCORED = -1
# A long text is scored in stretches side by side, each after reading the tokens just before it.
_STRETCH, _WARM_UP = 2048, 256
_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_HELD_OUT = 0.02, 100_000, 100


class LanguageSchema(TypedDict):
    vocabulary: dict[str, Any]
    #: That of the model which this one started from. Otherwise it follows from the vocabulary.
    embedding_size: NotRequired[int]


class TokenBatch(NamedTuple):
    """NumPy arrays, or the same as tensors."""

    tokens: Any  # (T, B)
    targets: Any  # (T, B), the token after each; negative where it is not scored


@dataclass(frozen=True)
class Stretches:
    """Parts of a text. Each reads `lengths` tokens from its start; the first `unscored` only warm up."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    unscored: np.ndarray

    @classmethod
    def covering(cls, tokens: np.ndarray) -> "Stretches":
        cuts = np.arange(0, len(tokens) - 1, _STRETCH)
        warm_up = cuts.clip(max=_WARM_UP)
        return cls(tokens, cuts - warm_up, warm_up + (len(tokens) - 1 - cuts).clip(max=_STRETCH), warm_up)

    @classmethod
    def of_lines(cls, lines: Ragged) -> "Stretches":
        """Each line from a fresh state, up to and with its end."""
        tokens = Ragged(np.append(np.insert(lines.values, lines.starts, END), END), lines.lengths + 1)
        return cls(tokens.values, tokens.starts, tokens.lengths, np.zeros_like(tokens.lengths))

    @property
    def scored(self) -> np.ndarray:
        """The places of the tokens that are predicted."""
        counts = self.lengths - self.unscored
        return (
            np.repeat(self.starts + self.unscored + 1, counts) + Ragged(np.empty(counts.sum()), counts).steps
        )

    def batch(self, rows: np.ndarray) -> TokenBatch:
        lengths = self.lengths[rows]
        steps = np.arange(lengths.max())[:, None]
        places = self.starts[rows] + np.minimum(steps, lengths - 1)
        targets = np.where(
            (steps >= self.unscored[rows]) & (steps < lengths), self.tokens[places + 1], UNSCORED
        )
        return TokenBatch(self.tokens[places].astype(np.int64), targets.astype(np.int64))


def hold_out_passages(tokens: np.ndarray) -> tuple[np.ndarray, Stretches | None]:
    """Holds out passages from all over the text, as its parts may differ."""
    spared = min(int(_HELD_OUT_SHARE * len(tokens)), _MOST_HELD_OUT)
    if spared < _FEWEST_HELD_OUT:
        return tokens, None
    count = -(-spared // _STRETCH)
    lengths, warm_up = np.full(count, spared // count), np.full(count, _WARM_UP)
    starts = (2 * np.arange(count) + 1) * len(tokens) // (2 * count)
    training = np.delete(tokens, (starts[:, None] + 1 + np.arange(lengths[0])).ravel())
    return training, Stretches(tokens, starts - warm_up, lengths + warm_up, warm_up)
