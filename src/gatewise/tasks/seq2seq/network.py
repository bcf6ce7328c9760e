"""The encoder and decoder of `Seq2Seq`. Axes: S source steps, T target steps, B rows, K beams."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.data.text.tokens import END
from gatewise.nn.scan import scan
from gatewise.tasks.layers import apply_linear, as_hx, as_states, dropout, recurrent, within
from gatewise.tasks.seq2seq.features import Memory, PairBatch
from gatewise.tasks.signal.network import Scaling
from gatewise.training.objective import Loss, Network, as_tensors

_ATTENTION_SIZE = 64
_BLOCK_ENERGIES = 1 << 22
# With fewer sums than this, a call of `scan` costs more than it saves.
_FEWEST_FUSED = 1 << 17


class AttentionNetwork(Network):
    """Additive attention (Bahdanau et al. 2015) between two recurrent layers of the decoder.

    The lower layer reads the output so far and asks; the upper one reads what attention returns. No context
    feeds back into the lower layer, so in training each runs over the whole sequence as one kernel.
    """

    def __init__(
        self, source_size: int, target_size: int, reads_vectors: bool, settings: Any, size: int | None = None
    ) -> None:
        super().__init__()
        self.noise, hidden = settings.dropout, settings.hidden_size
        size = size or (hidden if max(source_size, target_size) > 1000 else min(hidden, 64))
        if reads_vectors:
            self.scaling, self.encoder, width = Scaling(source_size), None, 2 * hidden
            self.source: nn.Module = nn.Linear(source_size, width)
        else:
            self.source = nn.Embedding(source_size, size)
            self.encoder = recurrent(settings, size, bidirectional=True)
            width = self.encoder.output_size
        self.values = nn.Linear(width, hidden)
        self.summary = nn.Linear(hidden, size)
        self.target = nn.Embedding(target_size, size)
        self.lower = recurrent(settings, size, num_layers=1)
        self.keys = nn.Linear(hidden, _ATTENTION_SIZE)
        self.query = nn.Linear(self.lower.output_size, _ATTENTION_SIZE, bias=False)
        self.energy = nn.Parameter(torch.randn(_ATTENTION_SIZE) / 4)
        self.upper = recurrent(settings, self.lower.output_size + hidden, num_layers=1)
        self.output = nn.Linear(self.upper.output_size + hidden, target_size)

    def encode(self, sources: Tensor, lengths: Tensor) -> Memory:
        if self.encoder is None:
            states = functional.gelu(self.source(self.scaling(sources).nan_to_num().clamp(-10, 10)))
        else:
            states, _ = self.encoder(self._dropped(self.source(sources)), lengths=lengths)
        values = apply_linear(self.values, self._dropped(states)).transpose(0, 1).contiguous()
        bias = torch.where(within(lengths, sources.shape[0]).T, 0.0, -torch.inf)[:, None]
        return Memory(values, apply_linear(self.keys, values), bias, self.summary(values[:, 0]))

    def decode(
        self, memory: Memory, previous: Tensor, state: Sequence[Tensor] = (), lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """For tokens (T, B * K): what the output layer takes, attention (B, T * K, S) and the state."""
        steps, rows, half = previous.shape[0], memory.values.shape[0], len(state) // 2
        x = self._dropped(self.target(previous)).unflatten(1, (rows, -1)) + memory.summary[:, None]
        asking, lower = self.lower(x.flatten(1, 2), as_hx(state[:half]), lengths=lengths)
        queries = (
            apply_linear(self.query, asking)
            .view(steps, rows, -1, _ATTENTION_SIZE)
            .transpose(0, 1)
            .flatten(1, 2)
        )
        weights = self._attention(memory, queries)
        context = (weights @ memory.values).unflatten(1, (steps, -1)).transpose(0, 1).flatten(1, 2)
        x = self._dropped(torch.cat([asking, context.to(asking.dtype)], dim=2))
        states, upper = self.upper(x, as_hx(state[half:]), lengths=lengths)
        features = self._dropped(torch.cat([states, context.to(states.dtype)], dim=2))
        return features, weights, [*as_states(lower), *as_states(upper)]

    def forward(self, batch: PairBatch) -> Tensor:
        """The scores of each target token given those before it, (T, B, vocabulary)."""
        return self.output(self._forced(batch)[0])

    def step(self, memory: Memory, previous: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
        """After the tokens (B * K,): the log-probabilities of the next, (B * K, vocabulary), and the
        state."""
        features, _, state = self.decode(memory, previous[None], state)
        return [apply_linear(self.output, features[0]).log_softmax(1), *state]

    def first_step(self, memory: Memory) -> list[Tensor]:
        return self.step(memory, torch.full((memory.values.shape[0],), END), ())

    def example_calls(self, steps: int, rows: int) -> dict[str, tuple]:
        tokens, lengths = np.arange(steps * rows).reshape(steps, rows) % 2, steps - np.arange(rows)
        batch = PairBatch(tokens, lengths, tokens, lengths)
        if isinstance(self.source, nn.Linear):
            vectors = np.ones((1, rows, self.source.in_features), np.float32)
            batch = PairBatch(vectors, np.ones_like(lengths), tokens, lengths)
        with torch.no_grad():
            memory = self.encode(*as_tensors(batch[:2]))
            state = [part.repeat(1, steps, *[1] * (part.dim() - 2)) for part in self.first_step(memory)[1:]]
        arrays = Memory(*(part.numpy(force=True) for part in memory))
        return {
            "forward": (batch,),
            "encode": batch[:2],
            "first_step": (arrays,),
            "step": (arrays, tokens.ravel(), [part.numpy(force=True) for part in state]),
        }

    def alignment(self, batch: PairBatch) -> Tensor:
        """How much each target token attends to each source token, (B, T, S)."""
        return self._forced(batch)[1]

    def loss(self, batch: PairBatch) -> Loss:
        is_token = within(batch.target_lengths, len(batch.targets))
        scores = apply_linear(self.output, self._forced(batch)[0][is_token])
        smoothing = 0.1 if self.training else 0.0
        total = functional.cross_entropy(
            scores, batch.targets[is_token], reduction="sum", label_smoothing=smoothing
        )
        return Loss(total, len(scores))

    def _forced(self, batch: PairBatch) -> tuple[Tensor, Tensor, list[Tensor]]:
        previous = functional.pad(batch.targets[:-1], (0, 0, 1, 0), value=END)
        return self.decode(
            self.encode(batch.sources, batch.source_lengths), previous, lengths=batch.target_lengths
        )

    def _attention(self, memory: Memory, queries: Tensor) -> Tensor:
        """For queries (B, Q, attention size), the weights (B, Q, S)."""
        keys, count = memory.keys, queries.shape[1]
        if self.training and keys.is_cpu and count * keys.numel() >= _FEWEST_FUSED:
            # A fused loop over the queries never holds the (B, Q, S, attention size) sums, or their gradient.
            fused = scan(self._step_energies, None, queries.transpose(0, 1).float(), static=keys.float())[1]
            energies = fused.transpose(0, 1)
        else:
            most = max(1, _BLOCK_ENERGIES // keys.numel())
            blocks = [queries] if count <= most else queries.split(most, dim=1)
            parts = [(block[:, :, None] + keys[:, None]).tanh_() @ self.energy for block in blocks]
            energies = torch.cat(parts, dim=1)
        return (energies + memory.bias).softmax(2)

    def _step_energies(self, carry: None, query: Tensor, keys: Tensor) -> tuple[None, Tensor]:
        return carry, ((query[:, None] + keys).tanh() * self.energy).sum(2)

    def _dropped(self, x: Tensor) -> Tensor:
        return dropout(x, self.noise, self.training)
