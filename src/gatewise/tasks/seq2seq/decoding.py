"""Beam search, and the scores of what it finds. Axes: B rows, K beams, V target tokens, T steps."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import zip_longest
from unicodedata import normalize

import numpy as np

from gatewise.data.ragged import length_batches
from gatewise.data.text.tokens import END, UNKNOWN, Vocabulary, split_tokens
from gatewise.tasks.inference.runner import Runner
from gatewise.tasks.scores import error_rate
from gatewise.tasks.seq2seq.features import MAX_TOKENS, Memory, PairExamples

# Of a batch: its hypotheses, and the source steps that all of them attend to.
_MOST_HYPOTHESES, _MOST_ATTENDED = 1024, 1 << 16


def search(
    network: Runner, examples: PairExamples, beams: int, vocabulary: Vocabulary, longest: int
) -> tuple[list[str], np.ndarray]:
    """An output and its log-probability for each row. Each distinct source is decoded once."""
    _, firsts, places = np.unique(examples.groups, return_index=True, return_inverse=True)
    sources = examples.sources.take(firsts)
    texts, scores = [""] * len(firsts), np.zeros(len(firsts))

    def decode(rows: np.ndarray) -> None:
        own = sources.take(rows)
        memory = Memory(*network("encode", own.padded(), own.lengths))
        limits = (2 * own.lengths).clip(longest + 2, MAX_TOKENS + 2)
        tokens, scores[rows] = beam_search(network, memory, beams, limits)
        for row, found in zip(rows.tolist(), tokens.tolist(), strict=True):
            texts[row] = vocabulary.decode(found[: found.index(END)])

    network.map(decode, length_batches(sources.lengths, _MOST_HYPOTHESES // beams, _MOST_ATTENDED // beams))
    return [texts[place] for place in places.tolist()], scores[places]


def beam_search(
    network: Runner, memory: Memory, beams: int, limits: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each row, the likeliest output found, (B, T) and padded with END, and its log-probability.

    A row ends by its step in `limits`, or once no open hypothesis can beat its best closed one.
    """
    count = len(limits)
    best_tokens, best_scores = np.full((count, limits.max() + 1), END), np.full(count, -np.inf, np.float32)
    rows, scores = np.arange(count), np.zeros((count, 1), np.float32)
    # (open rows, K, steps so far); K is 1 at first.
    tokens = np.zeros((count, 1, 0), np.int64)
    totals, *state = network("first_step", memory)
    for step in range(limits.max() + 1):
        totals = totals.reshape(*scores.shape, -1)
        totals += scores[..., None]
        closed, origin = totals[..., END].max(1), totals[..., END].argmax(1)
        is_better = closed > best_scores[rows]
        best_scores[rows[is_better]] = closed[is_better]
        best_tokens[rows[is_better], :step] = tokens[is_better, origin[is_better]]

        totals[..., : UNKNOWN + 1] = -np.inf
        scores, picks = _highest(totals.reshape(len(rows), -1), beams)
        (kept,) = np.nonzero((scores[:, 0] > best_scores[rows]) & (step < limits[rows]))
        if not len(kept):
            break
        if len(kept) < len(rows):
            memory = Memory(*(part[kept] for part in memory))
            rows, scores, picks = rows[kept], scores[kept], picks[kept]
        beam, chosen = np.divmod(picks, totals.shape[2])
        tokens = np.concatenate([tokens[kept[:, None], beam], chosen[..., None]], axis=2)
        origins = (kept[:, None] * totals.shape[1] + beam).ravel()
        totals, *state = network("step", memory, chosen.ravel(), [part.take(origins, 1) for part in state])
    return best_tokens, best_scores


def _highest(totals: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The highest of each row, and their places. It overwrites them: a few passes cost less than a sort."""
    each, values, places = np.arange(len(totals)), [], []
    for _ in range(min(count, totals.shape[1])):
        places.append(totals.argmax(1))
        values.append(totals[each, places[-1]])
        totals[each, places[-1]] = -np.inf
    return np.stack(values, 1), np.stack(places, 1)


class Outputs:
    """Outputs beside their references. Rows of one source count once, and any of their targets is right."""

    def __init__(self, groups: np.ndarray, outputs: Sequence[str], targets: Sequence[str], unit: str) -> None:
        self._groups, self._unit = groups.tolist(), unit
        self._outputs = dict(zip(self._groups, outputs, strict=True))
        self._references = defaultdict(list)
        for group, target in zip(self._groups, targets, strict=True):
            self._references[group].append(normalize("NFC", target))

    def are_right(self) -> np.ndarray:
        """For each row."""
        return np.array([self._outputs[group] in self._references[group] for group in self._groups], bool)

    def token_errors(self) -> np.ndarray:
        """For each row."""
        return np.array([self._token_error([group]) for group in self._groups])

    def sequence_error(self) -> float:
        return float(
            np.mean([output not in self._references[group] for group, output in self._outputs.items()])
        )

    def scores(self) -> dict[str, float]:
        from sacrebleu.metrics import BLEU

        bleu = BLEU(tokenize="char" if self._unit == "char" else "13a", force=True)
        references = list(zip_longest(*self._references.values()))
        return {
            "sequence_error": self.sequence_error(),
            "token_error": self._token_error(list(self._outputs)),
            "bleu": min(100.0, bleu.corpus_score(list(self._outputs.values()), references).score),
        }

    def _token_error(self, groups: list[int]) -> float:
        references = [
            [split_tokens(text, self._unit) for text in self._references[group]] for group in groups
        ]
        return error_rate(references, [split_tokens(self._outputs[group], self._unit) for group in groups])
