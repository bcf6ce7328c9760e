"""The text classifier's network. Axes: T steps, B texts, E embedding, H hidden, S sources, K classes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.data.ragged import Ragged
from gatewise.data.text.features import FeaturedTexts
from gatewise.data.text.lexicon import EVIDENCE_SOURCES, Lexicon
from gatewise.tasks.classify.bags import sum_bags
from gatewise.tasks.layers import dropout_mask, maximum_over_time, recurrent
from gatewise.tasks.word_vectors import WordVectors
from gatewise.training.objective import Loss, Network

EMBEDDING_SIZE = 64
EVERY_ROW = slice(None)
# With torch's initial bias near zero, a word is forgotten too soon for a long lag ever to be learnt.
_FORGET_BIAS = 2.0


class TextBatch(NamedTuple):
    """Each distinct word of the batch is a bag of embedding rows, and is summed once."""

    rows: np.ndarray  # the distinct embedding rows in use
    bags: Ragged  # for each distinct word, indices into `rows`
    words: np.ndarray  # (T, B) indices into `bags`
    evidence: Tensor  # (T, B, S, K), zero past each end
    lengths: Tensor  # (B,)
    vector_rows: Tensor | None  # (T, B), rows of the pretrained table
    classes: Tensor  # (B,)


@dataclass(frozen=True)
class TextExamples:
    """Texts that the lexicon has numbered. If it counted them too, a batch is left out of its evidence."""

    texts: FeaturedTexts
    classes: np.ndarray
    lexicon: Lexicon
    vector_rows: Ragged | None = None
    are_counted: bool = False

    @property
    def lengths(self) -> np.ndarray:
        return self.texts.tokens.lengths

    def take(self, rows: np.ndarray) -> "TextExamples":
        vector_rows = None if self.vector_rows is None else self.vector_rows.take(rows)
        return replace(self, texts=self.texts.take(rows), classes=self.classes[rows], vector_rows=vector_rows)

    def batch(self, rows: np.ndarray, share: slice = EVERY_ROW) -> TextBatch:
        """All of `rows` are left out of the evidence, whichever `share` of them this process takes."""
        taken = self.take(rows)
        evidence = self.lexicon.evidence(taken.texts, taken.classes if self.are_counted else None)
        padded = Ragged(evidence, taken.lengths).padded()
        if len(rows[share]) < len(rows):
            taken = self.take(rows[share])
            padded = padded[: taken.lengths.max(initial=1), share]
        texts = taken.texts
        # Features are sorted and the embedded ones come first.
        embedded = texts.features[: np.searchsorted(texts.features, self.lexicon.embedded)]
        bags = texts.pieces.where(texts.pieces.values < len(embedded))
        return TextBatch(
            embedded,
            # A spare empty bag gives padding something to point at when every text is empty.
            Ragged(bags.values, np.append(bags.lengths, 0)),
            texts.tokens.padded(),
            torch.as_tensor(padded),
            torch.as_tensor(taken.lengths),
            None if taken.vector_rows is None else torch.as_tensor(taken.vector_rows.padded()),
            torch.as_tensor(taken.classes),
        )


class TextNetwork(Network):
    """A bidirectional recurrent layer reads each word's vector and its naive Bayes evidence.

    The class scores add two terms: one from the pooled states, and the evidence itself, weighted word by
    word by the states. The second needs no weights for each class, so it serves rare classes too.
    """

    def __init__(
        self, embedded: int, class_count: int, settings: Any, vectors: Mapping[str, Any] | None
    ) -> None:
        super().__init__()
        self.dropout = settings.dropout
        self.embedding = nn.Embedding(embedded, EMBEDDING_SIZE, sparse=True)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.pretrained = WordVectors(vectors, EMBEDDING_SIZE) if vectors else None
        self.recurrent = recurrent(
            settings,
            EMBEDDING_SIZE + EVIDENCE_SOURCES * class_count,
            _FORGET_BIAS,
            dropout=self.dropout / 2 if settings.layers > 1 else 0.0,
            bidirectional=True,
        )
        self.trust = nn.Linear(self.recurrent.output_size, EVIDENCE_SOURCES)
        nn.init.constant_(self.trust.bias, 0.5)
        self.output = nn.Linear(2 * self.recurrent.output_size, class_count)

    def forward(self, batch: TextBatch) -> Tensor:
        """Class scores, (B, K)."""
        inputs = torch.cat([self._word_vectors(batch), batch.evidence.flatten(2)], dim=2)
        states, _ = self.recurrent(inputs, lengths=batch.lengths)
        scale = batch.lengths.clamp(min=1)[:, None].rsqrt()
        pooled = torch.cat([states.sum(0) * scale, maximum_over_time(states)], dim=1)
        if self.training:
            pooled = pooled * dropout_mask(pooled.shape, 0.6 * self.dropout)
        weighed = (self.trust(states)[..., None] * batch.evidence).sum(0).sum(1) * scale
        return self.output(pooled) + weighed

    def loss(self, batch: TextBatch) -> Loss:
        return Loss(functional.cross_entropy(self(batch), batch.classes, reduction="sum"), len(batch.classes))

    def _word_vectors(self, batch: TextBatch) -> Tensor:
        """(T, B, E)."""
        steps, texts = batch.words.shape
        tokens = Ragged(batch.words.ravel(), np.ones(steps * texts, np.int64))
        sums = sum_bags(sum_bags(self.embedding.weight, batch.bags, batch.rows), tokens)
        scale = torch.as_tensor(batch.bags.lengths[batch.words, None]).clamp(min=1).rsqrt()
        sums = sums.view(steps, texts, -1)
        if self.pretrained is not None:
            sums = sums + 0.3 * self.pretrained(batch.vector_rows) / scale
        if self.training:
            # Some texts lose all their vectors, or the network would memorise them and ignore the evidence.
            channels = dropout_mask((texts, EMBEDDING_SIZE), 0.8 * self.dropout)
            channels *= torch.rand(texts, 1) >= self.dropout
            scale = scale * dropout_mask(scale.shape, 0.6 * self.dropout) * channels
        return sums * scale
