"""Writing with a language model on the streaming runtime, without torch."""

import heapq
import math
from collections import defaultdict

import numpy as np

from gatewise.data.text.corpus import encode_lines
from gatewise.data.text.tokens import END, UNKNOWN, Vocabulary, vocabulary_of
from gatewise.errors import InputError
from gatewise.outputs import StrPath
from gatewise.runtime.model import Model
from gatewise.runtime.modelfile import ModelFile, interpreting

MAX_LENGTH = 10_000_000
_MOST_SEARCH_STEPS = 2000
_BRANCHES = 24
# A block shares each pass over the weights, and holds scores for all its tokens.
_PROMPT_BLOCK = 64


class Writer:
    """Writer.load("model.safetensors").generate("Once upon")"""

    def __init__(self, network: Model, vocabulary: Vocabulary) -> None:
        from gatewise.runtime.stream import ModelStream

        if network.vocabulary != len(vocabulary) or network.output_size != len(vocabulary):
            raise ValueError("its vocabulary and its network differ in size")
        self._stream, self._vocabulary = ModelStream(network), vocabulary

    @classmethod
    def load(cls, path: StrPath) -> "Writer":
        stored = ModelFile.read(path, "language_model")
        with interpreting(path):
            return cls(Model.from_file(stored, path), vocabulary_of(stored.config["schema"]["vocabulary"]))

    def generate(
        self,
        prompt: str = "",
        length: int = 200,
        *,
        temperature: float = 1.0,
        top_k: int | None = None,
        seed: int | None = None,
    ) -> str:
        """`prompt` and then `length` more tokens, of which none is the unknown one."""
        if not (0 <= length <= MAX_LENGTH and 0 <= temperature < math.inf):
            raise InputError(f"length must be from 0 to {MAX_LENGTH:,}, and temperature at least 0")
        if (top_k is not None and top_k < 1) or (seed is not None and seed < 0):
            raise InputError("top_k must be at least 1, and seed at least 0")
        # Words and subwords bring their own space.
        prompt = prompt if self._vocabulary.unit == "char" else prompt.rstrip(" ")
        rng, scores, written = np.random.default_rng(seed), self._read(prompt), []
        for draw in rng.random(length):
            scores[UNKNOWN] = -np.inf
            written.append(_drawn(scores, temperature, top_k, draw))
            scores = self._step(written[-1])
        text = self._vocabulary.decode(written)
        needs_space = self._vocabulary.unit == "word" and prompt[-1:].strip() and text[:1].strip()
        return f"{prompt} {text}" if needs_space else prompt + text

    def suggest(self, prompt: str, count: int = 3) -> list[tuple[str, float]]:
        """The likeliest words to follow the words of `prompt`, each with its probability."""
        if count < 1:
            raise InputError("the number of suggestions must be at least 1")
        prompt = prompt.rstrip(" ")
        chances = _softmax(self._read(prompt))
        if self._vocabulary.unit != "word":
            return self._spelt_words(chances, count, starts_line=prompt[-1:] in ("", "\n"))
        return _likeliest_words(chances, self._vocabulary, count)

    def _spelt_words(self, chances: np.ndarray, count: int, starts_line: bool) -> list[tuple[str, float]]:
        """A best-first search for runs of tokens that end at white space."""
        breaks = np.array([token[:1].isspace() for token in self._vocabulary.tokens])
        if not starts_line:
            chances = chances * breaks / (chances @ breaks)
        found: dict[str, float] = defaultdict(float)
        frontier: list[tuple[float, tuple[int, ...], np.ndarray]] = []
        reached, tokens = 1.0, ()
        for _ in range(_MOST_SEARCH_STEPS):
            if word := self._vocabulary.decode(tokens).strip():
                found[word] += reached * float(chances @ breaks)
                chances = chances * ~breaks
            chances[[END, UNKNOWN]] = 0
            state = self._stream.state
            for token in np.argsort(-chances)[:_BRANCHES].tolist():
                if chances[token] > 0:
                    heapq.heappush(frontier, (-reached * float(chances[token]), (*tokens, token), state))
            best = heapq.nlargest(count, found.items(), key=lambda pair: pair[1])
            if not frontier or (len(best) == count and best[-1][1] >= -frontier[0][0]):
                break
            cost, tokens, self._stream.state = heapq.heappop(frontier)  # type: ignore[assignment]
            reached, chances = -cost, _softmax(self._step(tokens[-1]))  # type: ignore[misc]
        return best

    def _read(self, prompt: str) -> np.ndarray:
        """The scores of the token after `prompt`."""
        self._stream.reset()
        tokens = prompt_tokens(prompt, self._vocabulary)[:, None]
        for start in range(0, len(tokens), _PROMPT_BLOCK):
            scores = self._stream.run(tokens[start : start + _PROMPT_BLOCK])
        return scores[-1, 0]

    def _step(self, token: int) -> np.ndarray:
        return self._stream.step(np.array([token]))[0]


def prompt_tokens(prompt: str, vocabulary: Vocabulary) -> np.ndarray:
    """A prompt starts a line."""
    return encode_lines(f"\n{prompt}", vocabulary)


def _likeliest_words(chances: np.ndarray, vocabulary: Vocabulary, count: int) -> list[tuple[str, float]]:
    """For a vocabulary of words. Neither the line's end nor the unknown word is one."""
    words = chances[UNKNOWN + 1 :]
    best = np.argsort(-words, kind="stable")[:count]
    return [(vocabulary.tokens[UNKNOWN + 1 + place], float(words[place])) for place in best]


def _softmax(scores: np.ndarray) -> np.ndarray:
    weights = np.exp(scores - scores.max(), dtype=np.float64)
    return weights / weights.sum()


def _drawn(scores: np.ndarray, temperature: float, top_k: int | None, draw: float) -> int:
    """The token at which the cumulative probability passes `draw`."""
    if temperature < 1e-6 or top_k == 1:
        return int(scores.argmax())
    kept = np.argpartition(scores, -top_k)[-top_k:] if top_k and top_k < len(scores) else None
    scores = scores if kept is None else scores[kept]
    totals = np.cumsum(np.exp((scores - scores.max()) / temperature), dtype=np.float64)
    place = int(totals.searchsorted(draw * totals[-1], "right"))
    return place if kept is None else int(kept[place])
