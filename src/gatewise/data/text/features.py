"""Texts as features: each word, its character n-grams, and the pair that it forms with the word before."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gatewise.data.ragged import Ragged, renumbered
from gatewise.data.text.words import split_words
from gatewise.errors import InputError

MAX_TEXT_CHARACTERS = 1_250_000
MAX_TOTAL_CHARACTERS = 250_000_000
_SUBWORD_SIZES = (3, 4, 5)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class FeaturedTexts:
    """Words and features are stored once and referred to by index, so work on them is not repeated."""

    #: For each text, its words, as rows of `pieces`.
    tokens: Ragged
    #: For each token, the pair that ends there, as an index into `features`.
    pairs: np.ndarray
    #: For each distinct word, the word itself and then its n-grams, as indices into `features`.
    pieces: Ragged
    #: 64-bit hashes, or a lexicon's numbers for them, in ascending order.
    features: np.ndarray

    @classmethod
    def from_texts(
        cls, texts: Sequence[str], where: Callable[[int], str] = "text {}".format
    ) -> "FeaturedTexts":
        """`where` names a text's place, for the message when a limit is passed."""
        for ends, limit, problem in (
            (np.array([len(text) for text in texts]), MAX_TEXT_CHARACTERS, "the text is longer than"),
            (np.cumsum([len(text) for text in texts]), MAX_TOTAL_CHARACTERS, "the texts so far pass"),
        ):
            if (ends > limit).any():
                raise InputError(
                    f"{where(int(np.argmax(ends > limit)))}: {problem} the limit of {limit:,} characters"
                )
        words, tokens = split_words(texts)
        pieces = _piece_hashes(words)
        token_hashes = pieces.values[pieces.starts][tokens.values]
        previous = np.where(tokens.steps > 0, np.roll(token_hashes, 1), np.uint64(1))
        hashes = np.concatenate([_mix(previous, token_hashes), pieces.values])
        return cls._assembled(tokens, pieces.lengths, *np.unique(hashes, return_inverse=True))

    @classmethod
    def _assembled(
        cls, tokens: Ragged, piece_counts: np.ndarray, features: np.ndarray, indices: np.ndarray
    ) -> "FeaturedTexts":
        """`indices` holds the pairs and then the pieces."""
        pair_count = len(tokens.values)
        return cls(tokens, indices[:pair_count], Ragged(indices[pair_count:], piece_counts), features)

    def __len__(self) -> int:
        return len(self.tokens)

    def with_features(self, features: np.ndarray) -> "FeaturedTexts":
        """Replaces each feature with the new one at its index. Those that become equal are merged."""
        distinct, merged = np.unique(features, return_inverse=True)
        indices = merged[np.concatenate([self.pairs, self.pieces.values])]
        return self._assembled(self.tokens, self.pieces.lengths, distinct, indices)

    def take(self, rows: np.ndarray) -> "FeaturedTexts":
        """These texts, with only the words and features that they use."""
        places = self.tokens.places(rows)
        words, tokens = renumbered(self.tokens.values[places], len(self.pieces))
        pieces = self.pieces.take(words)
        used, indices = renumbered(np.concatenate([self.pairs[places], pieces.values]), len(self.features))
        return self._assembled(
            Ragged(tokens, self.tokens.lengths[rows]), pieces.lengths, self.features[used], indices
        )

    def tally(self, classes: Ragged, class_count: int, weights: np.ndarray | None = None) -> np.ndarray:
        """How often each feature occurs in each class, where a text counts a word or a pair once.

        `classes` holds those of each text. With `weights`, a text counts that much.
        """
        rows, size = self.tokens.rows, len(self.features) * class_count

        def once_a_text(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
            keys = np.sort(values * len(self) + rows)
            value, row = np.divmod(keys[np.diff(keys, prepend=-1) != 0], len(self))
            own = classes.take(row)
            cells = np.repeat(value, own.lengths) * class_count + own.values
            return cells, None if weights is None else np.repeat(weights[row], own.lengths)

        cells, amounts = once_a_text(self.tokens.values)
        word_classes, places = np.unique(cells, return_inverse=True)
        pieces = self.pieces.take(word_classes // class_count)
        cells = pieces.values * class_count + np.repeat(word_classes % class_count, pieces.lengths)
        counts = np.bincount(cells, np.repeat(np.bincount(places, amounts), pieces.lengths), size)
        counts = counts.astype(np.int32 if weights is None else np.float32)
        counts += np.bincount(*once_a_text(self.pairs), size)
        return counts.reshape(-1, class_count)


def _piece_hashes(words: list[str]) -> Ragged:
    digests = b"".join(hashlib.blake2b(word.encode(), digest_size=8).digest() for word in words)
    hashes, owners = [np.frombuffer(digests, "<u8")], [np.arange(len(words))]

    # Spaces mark each word's ends, so that a prefix differs from the same letters inside a word.
    codes = np.frombuffer("".join(f" {word} " for word in words).encode("utf-32-le"), "<u4")
    letters = Ragged(codes.astype(np.uint64), np.array([len(word) + 2 for word in words], dtype=np.int64))
    room = np.repeat(letters.lengths, letters.lengths) - letters.steps
    running = np.zeros_like(letters.values)
    for size in range(1, max(_SUBWORD_SIZES) + 1):
        running = _mix(running, np.roll(letters.values, 1 - size))
        if size in _SUBWORD_SIZES:
            hashes.append(running[room >= size])
            owners.append(letters.rows[room >= size])
    owner = np.concatenate(owners)
    return Ragged(np.concatenate(hashes)[np.argsort(owner, kind="stable")], np.bincount(owner))


def _mix(state: np.ndarray, value: np.ndarray) -> np.ndarray:
    mixed = (state * _MULTIPLIER + value) * _MULTIPLIER
    return mixed ^ (mixed >> np.uint64(32))
