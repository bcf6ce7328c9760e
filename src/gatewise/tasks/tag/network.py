"""The tagger's network. Axes: those of `TagBatch`."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.tasks.layers import dropout, recurrent, within
from gatewise.tasks.settings import TaggerSettings
from gatewise.tasks.tag.features import UNSEEN_TAG, TagBatch, TagSchema
from gatewise.tasks.word_vectors import WordVectors
from gatewise.training.objective import Loss, Network

_WORD_SIZE, _LETTER_SIZE, _SPELLING_SIZE = 128, 32, 48
# Vectors start small, so that rare ones add little noise, and are scaled up so that they learn fast.
_WORD_GAIN = 3.0


class TagNetwork(Network):
    """Bidirectional layers over words, each a vector and a reading of its letters (Plank et al. 2016)."""

    rarity: Tensor

    def __init__(self, schema: TagSchema, settings: TaggerSettings) -> None:
        super().__init__()
        self.noise = settings.dropout
        self.embedding = nn.Embedding(len(schema["features"]) + 1, _WORD_SIZE, sparse=True)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.register_buffer("rarity", torch.zeros(len(self.embedding.weight)))
        self.pretrained = WordVectors(schema["vectors"], _WORD_SIZE) if schema["vectors"] else None
        self.letters = nn.Embedding(len(schema["letters"]["tokens"]) + 2, _LETTER_SIZE)
        self.speller = recurrent(
            settings, _LETTER_SIZE, hidden_size=_SPELLING_SIZE, num_layers=1, bidirectional=True
        )
        size = _WORD_SIZE + self.speller.output_size
        self.layers = nn.ModuleList()
        for _ in range(settings.layers):
            self.layers.append(layer := recurrent(settings, size, num_layers=1, bidirectional=True))
            size = layer.output_size
        self.output = nn.Linear(size, len(schema["tags"]))

    def forward(self, batch: TagBatch) -> Tensor:
        """The scores of each word's tags, (T, B, tags)."""
        x = torch.cat(
            [self._word_vectors(batch), functional.embedding(batch.words, self._spellings(batch))], dim=2
        )
        for layer in self.layers:
            x, _ = layer(dropout(x, self.noise, self.training), lengths=batch.lengths)
        return self.output(dropout(x, self.noise, self.training))

    def loss(self, batch: TagBatch) -> Loss:
        tags = batch.tags.where(within(batch.lengths, len(batch.tags)), UNSEEN_TAG).flatten()
        total = functional.cross_entropy(
            self(batch).flatten(0, 1), tags, reduction="sum", ignore_index=UNSEEN_TAG
        )
        return Loss(total, (tags != UNSEEN_TAG).sum().item())

    def example_calls(self, steps: int, rows: int) -> dict[str, tuple]:
        spellings = steps + rows
        words = np.arange(steps * rows).reshape(steps, rows) % spellings
        letters, counts = np.ones((steps, spellings), np.int64), steps - np.arange(spellings) % steps
        features, places = np.arange(rows) % 2, np.arange(spellings * rows).reshape(-1, rows) % rows
        return {
            "forward": (TagBatch(words, counts[:rows], None, letters, counts, features, places, 0 * counts),)
        }

    def _spellings(self, batch: TagBatch) -> Tensor:
        letters = dropout(self.letters(batch.letters), self.noise / 3, self.training)
        states, _ = self.speller(letters, lengths=batch.letter_counts)
        half = states.shape[2] // 2
        last = states[(batch.letter_counts - 1).clamp(min=0), torch.arange(states.shape[1]), :half]
        return torch.cat([last, states[0, :, half:]], dim=1)

    def _word_vectors(self, batch: TagBatch) -> Tensor:
        """The sum of a vector for the word and one for each of its other features."""
        used, places = batch.features, batch.word_features
        vectors = self.embedding(used) * (_WORD_GAIN * (used > 0))[:, None]
        whole, parts = (
            functional.embedding(places[:, 0], vectors),
            functional.embedding_bag(places[:, 1:], vectors, mode="sum"),
        )
        if self.pretrained is not None:
            parts = parts + self.pretrained(batch.vector_rows)
        whole = functional.embedding(batch.words, whole)
        if self.training and self.noise:
            # Rare words often pass for unknown ones, so the network learns to tag those by their letters.
            whole = (
                whole
                * (torch.rand(batch.words.shape) >= self.rarity[used[places[:, 0]]][batch.words])[..., None]
            )
        return whole + functional.embedding(batch.words, parts) / 2
