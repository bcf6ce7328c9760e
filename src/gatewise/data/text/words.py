"""Normalises texts and splits them into words. A saved model depends on every rule here."""

import re
from collections.abc import Sequence

import numpy as np
import polars as pl

from gatewise.data.ragged import Ragged
from gatewise.data.table.cells import WESTERN_DIGITS, text_series

# Invisible format characters, emoji variation selectors, Arabic diacritics and tatweel.
_IGNORED = r"[\p{Cf}\uFE00-\uFE0F\u0610-\u061A\u064B-\u065F\u0670\u06D6-\u06ED\u0640]"
_ALIKE = {
    **dict.fromkeys("أإآٱ", "ا"),
    **dict.fromkeys("ىی", "ي"),
    "ة": "ه",
    "ک": "ك",
    **WESTERN_DIGITS,
    **dict(zip("،؛؟‘’“”", ",;?''\"\"", strict=True)),
}
# Chinese and Japanese leave no spaces, so each of their characters counts as a word, as punctuation does.
_WORD = r"[\w--[\p{Han}\p{Hiragana}\p{Katakana}]]+|\S"
_STRETCHED_LETTER = re.compile(r"([^\W\d])\1{2,}")


def normalised(texts: Sequence[str]) -> pl.Series:
    plain = text_series(texts).str.normalize("NFKC").str.to_lowercase()
    return plain.str.replace_all(_IGNORED, "").str.replace_many(_ALIKE)


def split_words(texts: Sequence[str]) -> tuple[list[str], Ragged]:
    """The distinct words in order of appearance, and each text as indices into them."""
    split = normalised(texts).str.extract_all(_WORD)
    lengths = split.list.len().to_numpy().astype(np.int64)
    tokens = split.filter(lengths > 0).explode()
    spellings = tokens.unique(maintain_order=True)
    words: dict[str, int] = {}
    # No word holds a space, so one pass serves them all.
    shortened = (
        _STRETCHED_LETTER.sub(r"\1\1", " ".join(spellings.to_list())).split(" ") if len(tokens) else []
    )
    numbers = [words.setdefault(each, len(words)) for each in shortened]
    codes = tokens.cast(pl.Enum(spellings)).to_physical().to_numpy()
    return list(words), Ragged(np.array(numbers, dtype=np.int64)[codes], lengths)
