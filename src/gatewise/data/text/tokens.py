"""Texts as token numbers and back: words, characters or subwords."""

import base64
import io
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, repeat
from typing import Any
from unicodedata import normalize

import numpy as np
import sentencepiece

from gatewise.data.ragged import Ragged
from gatewise.errors import InputError

#: Ends a line or a sequence, starts the next one, and is CTC's blank.
END = 0
UNKNOWN = 1
UNKNOWN_WORD = "<unk>"
_USUAL_SIZES = {"word": 30_000, "char": 30_000, "subword": 4000}
_SUBWORD_SAMPLE_CHARACTERS = 10_000_000
_LONGEST_SUBWORD_LINE = 1000


class Vocabulary:
    """Words, which white space separates, or characters. `description` is its whole state, as JSON."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.description, self.unit = description, description["unit"]
        self.tokens: list[str] = [
            "\n",
            UNKNOWN_WORD if self.unit == "word" else "\ufffd",
            *description["tokens"],
        ]
        self._numbers = {token: number for number, token in enumerate(self.tokens) if number != END}
        if description.get("any_case"):
            for token, number in list(self._numbers.items()):
                for spelling in (token.lower(), token.upper(), token.title()):
                    self._numbers.setdefault(spelling, number)

    def __len__(self) -> int:
        return len(self.tokens)

    def encode(self, texts: Sequence[str]) -> Ragged:
        pieces = [split_tokens(text, self.unit) for text in texts]
        numbers = map(self._numbers.get, chain.from_iterable(pieces), repeat(UNKNOWN))
        return Ragged(np.fromiter(numbers, np.int64), np.fromiter(map(len, pieces), np.int64))

    def decode(self, numbers: Iterable[int]) -> str:
        """`END` becomes a line feed."""
        tokens = [self.tokens[number] for number in numbers]
        if self.unit == "word":
            return " ".join(tokens).replace(" \n", "\n").replace("\n ", "\n")
        return "".join(tokens)


class Subwords(Vocabulary):
    """Byte-pair encoding with a fallback to bytes, so no text is unknown."""

    def __init__(self, description: Mapping[str, Any]) -> None:
        self.description, self.unit = description, "subword"
        self._model = sentencepiece.SentencePieceProcessor(model_proto=base64.b64decode(description["model"]))
        pieces = self._model.id_to_piece(list(range(1, len(self._model))))
        self.tokens = ["\n", *(piece.replace("▁", " ") for piece in pieces)]

    def encode(self, texts: Sequence[str]) -> Ragged:
        return Ragged.of(self._model.encode([_encodable(text) for text in texts], num_threads=1))

    def decode(self, numbers: Iterable[int]) -> str:
        lines: list[list[int]] = [[]]
        for number in numbers:
            if number == END:
                lines.append([])
            else:
                lines[-1].append(int(number))
        return "\n".join(self._model.decode(line) for line in lines)


def vocabulary_of(description: Mapping[str, Any]) -> Vocabulary:
    return Subwords(description) if description["unit"] == "subword" else Vocabulary(description)


def split_tokens(text: str, unit: str) -> Sequence[str]:
    text = normalize("NFC", text)
    return text if unit == "char" else text.split()


def count_tokens(texts: Iterable[str], unit: str) -> Counter[str]:
    return Counter(chain.from_iterable(split_tokens(text, unit) for text in texts))


def learn_vocabulary(
    texts: Sequence[str], unit: str, size: int | None = None, drop_rare: bool = False
) -> dict[str, Any]:
    """A description of the `size` commonest tokens.

    With `drop_rare`, words that occur once are unknown, so that a model learns to expect new words. That is
    left out where the text already marks them, or is too small to spare them.
    """
    size = size or _USUAL_SIZES[unit]
    if unit == "subword":
        return {"unit": unit, "model": base64.b64encode(_subword_model(texts, size)).decode()}
    counts = count_tokens(texts, unit)
    fewest = 2 if drop_rare and unit == "word" and UNKNOWN_WORD not in counts and len(counts) > 1000 else 1
    for special in (UNKNOWN_WORD, "\ufffd" if unit == "char" else ""):
        counts.pop(special, None)
    return {
        "unit": unit,
        "tokens": [token for token, count in counts.most_common(size - 2) if count >= fewest],
    }


def _encodable(text: str) -> str:
    return normalize("NFC", text).encode(errors="replace").decode()


def _subword_model(texts: Sequence[str], size: int) -> bytes:
    every = sum(map(len, texts)) // _SUBWORD_SAMPLE_CHARACTERS + 1
    lines = (line for text in texts[::every] for line in _encodable(text).split("\n"))
    cut = _LONGEST_SUBWORD_LINE
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line[at : at + cut] for line in lines for at in range(0, len(line), cut)),
            model_writer=model,
            model_type="bpe",
            vocab_size=size,
            hard_vocab_limit=False,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            eos_id=END,
            unk_id=UNKNOWN,
            bos_id=-1,
            num_threads=1,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise InputError(
            f"cannot learn {size:,} subwords from this text: they must include the 256 bytes and its common "
            "characters; raise --vocabulary or use --unit char"
        ) from error
    return model.getvalue()


def extended_vocabulary(earlier: Mapping[str, Any] | None, learnt: dict[str, Any]) -> dict[str, Any]:
    """The `earlier` tokens under their numbers, and then the new ones. Subwords spell any text already."""
    if earlier is None:
        return learnt
    if earlier["unit"] == "subword":
        return dict(earlier)
    return {**earlier, "tokens": list(dict.fromkeys([*earlier["tokens"], *learnt["tokens"]]))}
