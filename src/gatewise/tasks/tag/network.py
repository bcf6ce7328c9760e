"""The tagger's network. Axes: those of `TagBatch`."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.tasks.layers import dropout, dropout_mask, recurrent, within
from gatewise.tasks.settings import TaggerSettings
from gatewise.tasks.tag.features import UNSEEN_TAG, TagBatch, TagSchema
from gatewise.tasks.word_vectors import WordVectors
from gatewise.training.objective import Loss, Network

_WORD_SIZE, _LETTER_SIZE, _SPELLING_SIZE = 128, 32, 48
# Vectors start small, so that rare ones add little noise, and are scaled up so that they learn fast.
_WORD_GAIN = 3.0
# As shares of the dropout rate: how often a feature, a word's own vector, and all of a word are hidden.
_FEATURE_DROPOUT, _WORD_DROPOUT, _TOKEN_DROPOUT = 0.375, 0.5, 0.125
_NEIGHBOURS_WEIGHT = 0.2


class TagNetwork(Network):
    """Bidirectional layers over words, each a vector and a reading of its letters (Plank et al. 2016)."""

    rarity: Tensor

    def __init__(self, schema: TagSchema, settings: TaggerSettings) -> None:
        super().__init__()
        self.noise, self.smoothing = settings.dropout, schema.get("smoothing", 0.0)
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
        count = len(schema["tags"])
        self.output = nn.Linear(size, count)
        self.direct: nn.Linear | None = None
        if schema.get("shortcuts"):
            self.direct = nn.Linear(_WORD_SIZE + self.speller.output_size, count, bias=False)
            nn.init.zeros_(self.direct.weight)
            self.next_tag, self.previous_tag = nn.Linear(size // 2, count), nn.Linear(size // 2, count)

    def forward(self, batch: TagBatch) -> Tensor:
        """The scores of each word's tags, (T, B, tags)."""
        return self._scores_and_first_states(batch)[0]

    def loss(self, batch: TagBatch) -> Loss:
        tags = batch.tags.where(within(batch.lengths, len(batch.tags)), UNSEEN_TAG)
        scores, states = self._scores_and_first_states(batch)
        total = _cross_entropy(scores, tags, self.smoothing * self.training)
        if self.direct is not None:
            # Each direction also foretells the tag that it reads next, so that it learns what a context
            # expects.
            forwards, backwards = states.chunk(2, dim=2)
            previous = tags[:-1].where(tags[1:] != UNSEEN_TAG, UNSEEN_TAG)
            total = total + _NEIGHBOURS_WEIGHT * (
                _cross_entropy(self.next_tag(forwards[:-1]), tags[1:])
                + _cross_entropy(self.previous_tag(backwards[1:]), previous)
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

    def _scores_and_first_states(self, batch: TagBatch) -> tuple[Tensor, Tensor]:
        spellings = functional.embedding(batch.words, self._spellings(batch))
        words = dropout(torch.cat([self._word_vectors(batch), spellings], dim=2), self.noise, self.training)
        x = words
        if self.training and self.noise:
            x = x * (torch.rand(*x.shape[:2], 1) >= _TOKEN_DROPOUT * self.noise)
        x = first = self._states(self.layers[0], x, batch)
        for layer in list(self.layers)[1:]:
            states = self._states(layer, x, batch)
            x = states if self.direct is None else x + states
        return self.output(x) if self.direct is None else self.output(x) + self.direct(words), first

    def _states(self, layer: nn.Module, x: Tensor, batch: TagBatch) -> Tensor:
        return dropout(layer(x, lengths=batch.lengths)[0], self.noise, self.training)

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
        if self.training and self.noise:
            vectors = vectors * dropout_mask((len(vectors), 1), _FEATURE_DROPOUT * self.noise)
        whole, parts = (
            functional.embedding(places[:, 0], vectors),
            functional.embedding_bag(places[:, 1:], vectors, mode="sum"),
        )
        if self.pretrained is not None:
            parts = parts + self.pretrained(batch.vector_rows)
        whole = functional.embedding(batch.words, whole)
        if self.training and self.noise:
            # Rare words often pass for unknown ones, so the network learns to tag those by their letters.
            chances = _WORD_DROPOUT * self.noise + self.rarity[used[places[:, 0]]]
            whole = whole * (torch.rand(batch.words.shape) >= chances[batch.words])[..., None]
        return whole + functional.embedding(batch.words, parts) / 2


def _cross_entropy(scores: Tensor, tags: Tensor, smoothing: float = 0.0) -> Tensor:
    return functional.cross_entropy(
        scores.flatten(0, 1),
        tags.flatten(),
        reduction="sum",
        ignore_index=UNSEEN_TAG,
        label_smoothing=smoothing,
    )
