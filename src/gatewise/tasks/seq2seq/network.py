"""The encoder and decoder of `Seq2Seq`, and beam search.

Axes: S source steps, T target steps, B rows, K beams.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.data.text.tokens import END, UNKNOWN
from gatewise.tasks.layers import apply_linear, as_hx, as_states, dropout, recurrent, within
from gatewise.tasks.signal.network import Scaling
from gatewise.training.objective import Loss, Network

_ATTENTION_SIZE = 64
_BLOCK_ENERGIES = 1 << 22


class PairBatch(NamedTuple):
    sources: Tensor  # (S, B) tokens, each row closed by END; or (1, B, features)
    source_lengths: Tensor  # (B,)
    targets: Tensor  # (T, B) tokens, each row closed by END
    target_lengths: Tensor  # (B,)


class Memory(NamedTuple):
    """What the decoder attends to."""

    values: Tensor  # (B, S, features)
    keys: Tensor  # (B, S, attention size)
    bias: Tensor  # (B, 1, S), minus infinity past each end
    summary: Tensor  # (B, embedding size), added to each of the decoder's inputs

    def take(self, rows: Tensor) -> "Memory":
        return Memory(*(part[rows] for part in self))


class AttentionNetwork(Network):
    """Additive attention (Bahdanau et al. 2015) between two recurrent layers of the decoder.

    The lower layer reads the output so far and asks; the upper one reads what attention returns. No context
    feeds back into the lower layer, so in training each runs over the whole sequence as one kernel.
    """

    def __init__(self, source_size: int, target_size: int, reads_vectors: bool, settings: Any) -> None:
        super().__init__()
        self.noise, hidden = settings.dropout, settings.hidden_size
        size = hidden if max(source_size, target_size) > 1000 else min(hidden, 64)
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
        bias = torch.where(within(lengths, len(sources)).T, 0.0, -torch.inf)[:, None]
        return Memory(values, apply_linear(self.keys, values), bias, self.summary(values[:, 0]))

    def decode(
        self, memory: Memory, previous: Tensor, state: Sequence[Tensor] = (), lengths: Tensor | None = None
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """For tokens (T, B * K): what the output layer takes, attention (B, T * K, S) and the state."""
        steps, rows, half = len(previous), len(memory.values), len(state) // 2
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
        blocks = queries.split(max(1, _BLOCK_ENERGIES // memory.keys.numel()), dim=1)
        energies = [
            ((block[:, :, None] + memory.keys[:, None]).tanh_() * self.energy.to(block.dtype)).sum(3)
            for block in blocks
        ]
        return (torch.cat(energies, dim=1) + memory.bias).softmax(2)

    def _dropped(self, x: Tensor) -> Tensor:
        return dropout(x, self.noise, self.training)


def beam_search(
    network: AttentionNetwork, memory: Memory, beams: int, limits: Tensor
) -> tuple[Tensor, Tensor]:
    """For each row, the likeliest output found, (B, T) and padded with END, and its log-probability.

    A row ends by its step in `limits`, or once no open hypothesis can beat its best closed one.
    """
    count = len(limits)
    best_tokens, best_scores = (
        torch.full((count, int(limits.max()) + 1), END),
        torch.full((count,), -torch.inf),
    )
    rows, scores = torch.arange(count), torch.zeros(count, 1)
    # (open rows, K, steps so far); K is 1 at first.
    tokens = torch.full((count, 1, 1), END)
    state: list[Tensor] = []
    for step in range(int(limits.max()) + 1):
        features, _, state = network.decode(memory, tokens[..., -1].reshape(1, -1), state)
        totals = (
            apply_linear(network.output, features[0]).log_softmax(1).unflatten(0, scores.shape)
            + scores[..., None]
        )
        closed, origin = totals[..., END].max(1)
        is_better = closed > best_scores[rows]
        best_scores[rows[is_better]] = closed[is_better]
        best_tokens[rows[is_better], :step] = tokens[is_better, origin[is_better], 1:]

        totals[..., : UNKNOWN + 1] = -torch.inf
        scores, picks = totals.flatten(1).topk(min(beams, totals[0].numel()))
        (kept,) = ((scores[:, 0] > best_scores[rows]) & (step < limits[rows])).nonzero(as_tuple=True)
        if not len(kept):
            break
        if len(kept) < len(rows):
            memory, rows, scores, picks = memory.take(kept), rows[kept], scores[kept], picks[kept]
        origins = (kept[:, None] * totals.shape[1] + picks // totals.shape[2]).flatten()
        state = [part.index_select(1, origins) for part in state]
        tokens = torch.cat(
            [tokens.flatten(0, 1)[origins].unflatten(0, picks.shape), picks[..., None] % totals.shape[2]],
            dim=2,
        )
    return best_tokens, best_scores
