"""The language model's network and its training. Axes: T steps, B streams, E embedding, V vocabulary."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gatewise.capture.torch.chains import to_model
from gatewise.runtime.model import Model
from gatewise.tasks.layers import (
    apply_linear,
    as_hx,
    as_states,
    dropout_mask,
    linear,
    locked_dropout,
    recurrent,
)
from gatewise.tasks.lm.cross_entropy import summed_cross_entropy
from gatewise.tasks.lm.features import UNSCORED, TokenBatch
from gatewise.tasks.settings import LanguageModelSettings
from gatewise.training.objective import Loss, Network, Objective


class LanguageNetwork(Network):
    """The output layer's weight is the embedding (Press and Wolf 2017). Dropout is variational throughout."""

    def __init__(
        self, vocabulary_size: int, settings: LanguageModelSettings, size: int | None = None
    ) -> None:
        super().__init__()
        self.noise = settings.dropout or 0.0
        size = size or min(settings.hidden_size or 0, 256 if vocabulary_size > 1000 else 96)
        self.embedding = nn.Embedding(vocabulary_size, size)
        nn.init.normal_(self.embedding.weight, std=0.1)
        between = self.noise if settings.layers > 1 else 0.0
        self.recurrent = recurrent(settings, size, 0.0, dropout=between, recurrent_dropout=0.6 * self.noise)
        self.projection = nn.Linear(self.recurrent.output_size, size)
        self.bias = nn.Parameter(torch.zeros(vocabulary_size))

    def read(self, tokens: Tensor, state: Sequence[Tensor] = ()) -> tuple[Tensor, list[Tensor]]:
        """What the output layer takes, (T, B, E), and the state after the last step."""
        x = self.embedding(tokens)
        if self.training and self.noise and len(self.bias) > 1000:
            # Whole words go missing (Gal and Ghahramani 2016); of an alphabet, only single letters do.
            x = x * dropout_mask(self.bias.shape, self.noise / 4)[tokens, None]
            x = locked_dropout(x, self.noise, True)
        elif self.training and self.noise:
            x = x * dropout_mask((*tokens.shape, 1), self.noise / 15)
        states, last = self.recurrent(x, as_hx(state))
        states = locked_dropout(states, self.noise, self.training)
        return apply_linear(self.projection, states), as_states(last)

    def forward(self, batch: TokenBatch) -> Tensor:
        """The scores of each next token, (T, B, V)."""
        return self.scores(self.read(batch.tokens)[0])

    def scores(self, x: Tensor) -> Tensor:
        return linear(x, self.embedding.weight, self.bias)

    def loss(self, batch: TokenBatch) -> Loss:
        is_scored = batch.targets != UNSCORED
        return self.output_loss(self.read(batch.tokens)[0][is_scored], batch.targets[is_scored])

    def output_loss(self, x: Tensor, targets: Tensor) -> Loss:
        return Loss(summed_cross_entropy(x, self.embedding.weight, self.bias, targets), len(targets))

    def example_calls(self, steps: int, rows: int) -> dict[str, tuple]:
        tokens = np.arange(steps * rows).reshape(steps, rows) % len(self.bias)
        return {"read": (tokens,), "scores": (np.ones((rows, self.embedding.embedding_dim), np.float32),)}

    def causal(self) -> Model:
        output = nn.Linear(1, 1, device="meta")
        output.weight, output.bias = self.embedding.weight, self.bias
        output.out_features, output.in_features = output.weight.shape
        return to_model([self.embedding, self.recurrent, self.projection, output])


@dataclass
class StreamObjective(Objective):
    """Truncated backpropagation: the text is cut into streams, whose states pass from window to window."""

    window: int = 1

    def batches(self, rng: np.random.Generator) -> list[tuple[int, int]]:
        # Each epoch starts somewhere else, so that the windows' edges move.
        shift = int(rng.integers(len(self.training)))
        return [(shift, step) for step in range(0, self._stream_length, self.window)]

    def loss(self, batch: tuple[int, int], share: slice) -> Loss | None:
        shift, step = batch
        starts = shift + self._stream_length * np.arange(self.batch_size)[share]
        if not len(starts):
            return None
        steps = np.arange(step, min(step + self.window, self._stream_length) + 1)
        tokens = torch.as_tensor(self.training.take(starts + steps[:, None], mode="wrap")).long()
        network: Any = self.network
        x, state = network.read(tokens[:-1], self.carried if step else ())
        self.carried[:] = [part.detach().float() for part in state]
        return network.output_loss(x.flatten(0, 1), tokens[1:].flatten())

    @property
    def _stream_length(self) -> int:
        return -(-len(self.training) // self.batch_size)
