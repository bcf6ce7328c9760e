import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gatewise.data.text import features
from gatewise.data.text.features import FeaturedTexts
from gatewise.data.text.lexicon import Lexicon
from gatewise.data.text.words import split_words
from gatewise.errors import InputError


def words_of(text):
    words, tokens = split_words([text])
    return [words[index] for index in tokens.values]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Don’t GO!", ["don", "'", "t", "go", "!"]),
        ("ｆｉｎｅ cafe\u0301", ["fine", "café"]),
        ("sooooo 10000", ["soo", "10000"]),
        ("مُمْتَـــازٌ", ["ممتاز"]),
        ("أحمد إلى آخر مدرسة", ["احمد", "الي", "اخر", "مدرسه"]),
        ("ﻻ\u200f ٢٥؟", ["لا", "25", "?"]),
        ("बहुत अच्छा", ["बहुत", "अच्छा"]),
        ("很好ok👍", ["很", "好", "ok", "👍"]),
        ("half \ud83d", ["half", "?"]),
        (" \n", []),
    ],
    ids=ascii,
)
def test_words(text, words):
    assert words_of(text) == words


def subwords(word):
    return [f" {word} "[start : start + size] for size in (3, 4, 5) for start in range(len(word) + 3 - size)]


def naive_bayes(counted, texts):
    """The evidence written out with strings and dictionaries, for three classes."""

    def tallies(examples):
        counts = [Counter(), Counter(), Counter()]
        for words, label in examples:
            counts[label].update(set(zip(["", *words], words, strict=False)))
            for word in set(words):
                counts[label].update([(word,), *subwords(word)])
        return counts

    totals = [counts.total() + 1 for counts in tallies(counted)]
    rest = tallies([example for example in counted if not any(example is text for text in texts)])

    def odds(feature):
        values = np.array([math.log(1 + rest[k][feature] * sum(totals) / totals[k] / 2) for k in range(3)])
        return values - values.mean()

    return [
        [odds((word,)), odds((before, word)), sum(map(odds, subwords(word))) / len(subwords(word)) ** 0.75]
        for words, _ in texts
        for before, word in zip(["", *words], words, strict=False)
    ]


WORDS = st.sampled_from(["a", "ab", "abab", "ababab", "bad", "badly", "جيد", "جيدا"])
EXAMPLES = st.lists(st.tuples(st.lists(WORDS, max_size=5), st.integers(0, 2)), min_size=1, max_size=8)


def featured(examples):
    return FeaturedTexts.from_texts([" ".join(words) for words, _ in examples])


@settings(max_examples=60, derandomize=True, deadline=None)
@given(counted=EXAMPLES, new=EXAMPLES)
def test_evidence_is_naive_bayes_without_the_batch_itself(counted, new):
    counted = [*counted, (["bad"], 0)]
    classes = np.array([label for _, label in counted])
    lexicon = Lexicon.for_texts(featured(counted), 3)
    numbered = lexicon.number(featured(counted))
    lexicon.count(numbered, classes)

    batch = np.arange(len(counted))[::-2]
    for evidence, texts in [
        (lexicon.evidence(numbered.take(batch), classes[batch]), [counted[row] for row in batch]),
        (lexicon.evidence(lexicon.number(featured(new))), new),
    ]:
        np.testing.assert_allclose(evidence, np.reshape(naive_bayes(counted, texts), (-1, 3, 3)), atol=1e-5)


def test_limits_name_the_row(monkeypatch):
    with pytest.raises(InputError, match="text 1: the text is longer than the limit"):
        FeaturedTexts.from_texts(["fine", "a" * (features.MAX_TEXT_CHARACTERS + 1)])
    monkeypatch.setattr(features, "MAX_TOTAL_CHARACTERS", 10)
    with pytest.raises(InputError, match="text 2: the texts so far pass the limit"):
        FeaturedTexts.from_texts(["fine"] * 4)
