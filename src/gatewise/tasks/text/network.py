"""The networks for texts. Axes: T words, B texts, E embedding, S sources, K classes of the evidence."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.data.ragged import Ragged
from gatewise.data.text.lexicon import EVIDENCE_SOURCES, Lexicon
from gatewise.data.text.vectors import VectorSchema
from gatewise.tasks.layers import dropout_mask, locked_dropout, maximum_over_time, recurrent, within
from gatewise.tasks.settings import Settings
from gatewise.tasks.supervised.heads import Head, Numbers
from gatewise.tasks.text.bags import sum_bags
from gatewise.tasks.text.features import TextBatch
from gatewise.tasks.word_vectors import WordVectors
from gatewise.training.objective import Loss, Network

EMBEDDING_SIZE = 64
# With torch's initial bias near zero, a word is forgotten too soon for a long lag ever to be learnt.
_FORGET_BIAS = 2.0


class TextNetwork(Network):
    """A bidirectional recurrent layer reads each word's vector and its naive Bayes evidence.

    The class scores add two terms: one from the pooled states, and the evidence itself, weighted word by
    word by the states. The second needs no weights for each class, so it serves rare classes too.
    """

    def __init__(
        self, lexicon: Lexicon, answers: Head, settings: Settings, vectors: VectorSchema | None
    ) -> None:
        super().__init__()
        self.dropout, self.class_count = settings.dropout or 0.0, lexicon.class_count
        self.embedding = nn.Embedding(lexicon.embedded, EMBEDDING_SIZE, sparse=True)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.pretrained = WordVectors(vectors, EMBEDDING_SIZE) if vectors else None
        self.recurrent = recurrent(
            settings,
            EMBEDDING_SIZE + EVIDENCE_SOURCES * self.class_count,
            _FORGET_BIAS,
            dropout=0.0 if settings.layers == 1 else self.dropout / 2,
            bidirectional=True,
        )
        self.trust = nn.Linear(self.recurrent.output_size, EVIDENCE_SOURCES)
        nn.init.constant_(self.trust.bias, 0.5)
        self.output = nn.Linear(2 * self.recurrent.output_size, answers.size)
        self.answers = answers

    def forward(self, batch: TextBatch) -> Tensor:
        """(B, outputs)."""
        pooled, evidence = self._summary(batch)
        return pooled + evidence

    def loss(self, batch: TextBatch) -> Loss:
        return self.answers.loss(self(batch), batch.answers, batch.weights)

    def example_calls(self, steps: int, rows: int) -> dict[str, tuple]:
        return {"forward": (TextBatch.example(steps, rows, self.class_count, len(self.embedding.weight)),)}

    def widened(self, earlier: "TextNetwork") -> Mapping[str, Tensor]:
        """The weights of `earlier`, with zeros for the classes that are new here."""
        weights, size = earlier.state_dict(), self.recurrent.input_size
        sources = EMBEDDING_SIZE + self.class_count * torch.arange(EVIDENCE_SOURCES)[:, None]
        places = torch.cat(
            [torch.arange(EMBEDDING_SIZE), (sources + torch.arange(earlier.class_count)).ravel()]
        )
        for name, own in self.state_dict().items():
            if name.startswith("recurrent.") and own.shape[-1] == size != weights[name].shape[-1]:
                old = weights[name].to(own.device)
                weights[name] = old.new_zeros((*old.shape[:-1], size)).index_copy_(-1, places, old)
        return weights

    def _states(self, batch: TextBatch, evidence: Tensor) -> Tensor:
        inputs = torch.cat([self._word_vectors(batch), evidence.flatten(2)], dim=2)
        return self.recurrent(inputs, lengths=batch.lengths)[0]

    def _summary(self, batch: TextBatch) -> tuple[Tensor, Tensor]:
        """The outputs from the pooled states, and the weighted sum of the evidence (B, K)."""
        states = self._states(batch, batch.evidence)
        scale = batch.lengths.clamp(min=1)[:, None].float().rsqrt()
        pooled = torch.cat([states.sum(0) * scale, maximum_over_time(states)], dim=1)
        if self.training:
            pooled = pooled * dropout_mask(pooled.shape, 0.6 * self.dropout)
        weighed = (self.trust(states)[..., None] * batch.evidence).sum(0).sum(1) * scale
        return self.output(pooled), weighed

    def _word_vectors(self, batch: TextBatch) -> Tensor:
        """(T, B, E)."""
        sizes, table = batch.bag_sizes, self.embedding.weight
        scale = sizes.clamp(min=1)[:, None].float().rsqrt()
        if self.training:
            features, members, counts, words = (part.numpy(force=True) for part in batch[:4])
            sums = sum_bags(sum_bags(table, Ragged(members, counts), features), Ragged.singles(words.ravel()))
            vectors = sums.view(*words.shape, -1) * scale[batch.words]
        else:
            sums = functional.embedding_bag(
                batch.features[batch.bags], table, sizes.cumsum(0) - sizes, mode="sum"
            )
            vectors = (sums * scale)[batch.words]
        if self.pretrained is not None:
            vectors = vectors + 0.3 * self.pretrained(batch.vector_rows)
        if self.training:
            # Some texts lose all their vectors, or the network would memorise them and ignore the evidence.
            steps, texts = batch.words.shape
            channels = dropout_mask((texts, EMBEDDING_SIZE), 0.8 * self.dropout)
            channels *= torch.rand(texts, 1) >= self.dropout
            vectors = vectors * (dropout_mask((steps, texts, 1), 0.6 * self.dropout) * channels)
        return vectors


class MultilabelTextNetwork(TextNetwork):
    """Each label is scored at each word, and takes its highest score: one phrase is enough to show it."""

    def __init__(
        self, lexicon: Lexicon, answers: Head, settings: Settings, vectors: VectorSchema | None
    ) -> None:
        super().__init__(lexicon, answers, settings, vectors)
        self.output = nn.Linear(self.recurrent.output_size, answers.size)
        self.at_word = nn.Linear(self.recurrent.output_size, answers.size)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.at_word.bias)

    def measure(self, answers: np.ndarray) -> None:
        """Starts each label a little below its share of the texts, since the best word will lift it."""
        shares = (answers.sum(axis=0) + 1) / (len(answers) + 2)
        self.output.bias.data.copy_(torch.as_tensor(np.log(shares) - 1))

    def forward(self, batch: TextBatch) -> Tensor:
        """Once trained, it takes the mean with a linear model, which makes other mistakes."""
        own = self._own_scores(batch)
        return own if batch.linear_scores is None else (own + batch.linear_scores) / 2

    def loss(self, batch: TextBatch) -> Loss:
        return self.answers.loss(self._own_scores(batch), batch.answers, batch.weights)

    def _own_scores(self, batch: TextBatch) -> Tensor:
        states = locked_dropout(self._states(batch, 0.3 * batch.evidence), 0.6 * self.dropout, self.training)
        scores = self.at_word(states) + (self.trust(states)[..., None] * batch.evidence).sum(2)
        lengths = batch.lengths.clamp(min=1)
        best = scores.masked_fill(~within(lengths, scores.shape[0])[..., None], -1e4).amax(0)
        return best + self.output(states.sum(0) * lengths[:, None].float().rsqrt())


class TextRegressor(TextNetwork):
    """The evidence is for lying above each quartile of each target."""

    answers: Numbers
    lowest: Tensor
    highest: Tensor

    def __init__(
        self, lexicon: Lexicon, answers: Numbers, settings: Settings, vectors: VectorSchema | None
    ) -> None:
        super().__init__(lexicon, answers, settings, vectors)
        for name in ("lowest", "highest"):
            self.register_buffer(name, torch.zeros(answers.size))

    def measure(self, answers: np.ndarray) -> None:
        self.answers.measure(answers)
        self.lowest.copy_(torch.as_tensor(np.fmin.reduce(answers)))
        self.highest.copy_(torch.as_tensor(np.fmax.reduce(answers)))

    def widened(self, earlier: TextNetwork) -> Mapping[str, Tensor]:
        weights = super().widened(earlier)
        lowest, highest = (weights[name].to(self.lowest.device) for name in ("lowest", "highest"))
        return {**weights, "lowest": self.lowest.fmin(lowest), "highest": self.highest.fmax(highest)}

    def forward(self, batch: TextBatch) -> Tensor:
        """A text that training has counted has far more evidence than a new one, and would overshoot."""
        return self._unbounded(batch).clamp(self.lowest, self.highest)

    def loss(self, batch: TextBatch) -> Loss:
        return self.answers.loss(self._unbounded(batch), batch.answers, batch.weights)

    def _unbounded(self, batch: TextBatch) -> Tensor:
        pooled, evidence = self._summary(batch)
        return self.answers(pooled + 0.2 * evidence.unflatten(1, (self.answers.size, -1)).mean(2))
