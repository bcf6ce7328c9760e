"""One update for a whole network, at a cost that does not grow with the size of its embedding tables."""

import math
from itertools import compress

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from gatewise.errors import InputError
from gatewise.training.history import MAX_GRADIENT_NORM

_EMBEDDING_RATE_FACTOR = 6.0
_STEPS_BETWEEN_AVERAGES = 8


class Optimiser:
    """Fused AdamW with clipping for dense weights; Adagrad on the rows in use for sparse embeddings."""

    def __init__(self, network: nn.Module, weight_decay: float = 0.0) -> None:
        tables = [each.weight for each in network.modules() if isinstance(each, nn.Embedding) and each.sparse]
        self._row_squares = {table: table.new_zeros(len(table)) for table in tables}
        dense = [each for each in network.parameters() if each not in self._row_squares]
        # Only matrices decay. Checkpoints hold the state in this order.
        self.dense = sorted(dense, key=lambda weight: weight.dim() < 2)
        self.tables = tables
        self._decays = [weight_decay if weight.dim() >= 2 else 0.0 for weight in self.dense]
        self._means = [torch.zeros_like(weight) for weight in self.dense]
        self._squares = [torch.zeros_like(weight) for weight in self.dense]
        self._steps = [weight.new_zeros((), dtype=torch.float32) for weight in self.dense]

    @property
    def state(self) -> list[Tensor]:
        return [*self._means, *self._squares, *self._steps, *self._row_squares.values()]

    def gradients(self, loss: Tensor | None) -> tuple[list[Tensor], list[Tensor | None]]:
        """For the dense weights, and for the tables: None for one that is frozen or was not reached."""
        weights = [weight for weight in (*self.dense, *self.tables) if weight.requires_grad]
        if not weights:
            raise InputError("every parameter of the network is frozen, so there is nothing to train")
        found: dict[Tensor, Tensor | None] = {}
        if loss is not None and loss.requires_grad:
            # backward() would forget that a sparse gradient is coalesced, and it would be sorted again.
            found = dict(zip(weights, torch.autograd.grad(loss, weights, allow_unused=True), strict=True))
        dense = [torch.zeros_like(w) if (g := found.get(w)) is None else g for w in self.dense]
        return dense, [found.get(table) for table in self.tables]

    @torch.no_grad()
    def step(self, dense: list[Tensor], sparse: list[Tensor | None], scale: float, rate: float) -> float:
        """Descends along `scale` times the gradients. Returns their norm; if not finite, nothing changes."""
        norm = scale * nn.utils.get_total_norm(dense, foreach=True).item()
        if not math.isfinite(norm):
            return norm
        shrink = scale * min(1.0, MAX_GRADIENT_NORM / (norm + 1e-6))
        # Two weights may share one gradient tensor, and fused Adam ignores strides.
        clipped = [(gradient * shrink).contiguous() for gradient in dense]
        for decay in set(self._decays):
            # A frozen weight must not move by decay or momentum either.
            moves = [
                w.requires_grad and own == decay for w, own in zip(self.dense, self._decays, strict=True)
            ]
            weights, gradients, means, squares, steps = (
                list(compress(each, moves))
                for each in (self.dense, clipped, self._means, self._squares, self._steps)
            )
            # The function, not the class, which takes a second to import torch's compiler.
            adam(
                weights,
                gradients,
                means,
                squares,
                [],
                steps,
                fused=True,
                decoupled_weight_decay=True,
                amsgrad=False,
                beta1=0.9,
                beta2=0.99,
                lr=rate,
                weight_decay=decay,
                eps=1e-8,
                maximize=False,
            )
        for table, gradient in zip(self.tables, sparse, strict=True):
            if gradient is not None:
                self._update_rows(table, gradient.coalesce(), scale, rate * _EMBEDDING_RATE_FACTOR)
        return norm

    def _update_rows(self, table: Tensor, gradient: Tensor, scale: float, rate: float) -> None:
        """A row moves by at most the rate, in root mean square, so it needs no clipping."""
        rows, values, squares = gradient.indices()[0], gradient.values(), self._row_squares[table]
        mean_squares = torch.linalg.vector_norm(values, dim=1).square_() * (scale**2 / values.shape[1])
        squares.index_add_(0, rows, mean_squares)
        rates = squares.index_select(0, rows).add_(1e-8).rsqrt_().mul_(-rate * scale)
        table.index_add_(0, rows, values.mul_(rates[:, None]))


class WeightAverage:
    """A running mean of a network's weights that favours about the last `1 / recency` of training."""

    def __init__(self, network: nn.Module, recency: int = 3) -> None:
        self.weights = [weight.detach() for weight in network.parameters()]
        self.means = [weight.clone() for weight in self.weights]
        self._recency = recency

    def record(self, step: int) -> None:
        """`step` counts from 0."""
        updates, between = divmod(step, _STEPS_BETWEEN_AVERAGES)
        if not between:
            for mean, weight in zip(self.means, self.weights, strict=True):
                mean.lerp_(weight, self._recency / (updates + self._recency))

    def swap(self) -> None:
        """Puts the means in the network; a second call puts its own weights back."""
        for mean, weight in zip(self.means, self.weights, strict=True):
            own = weight.clone()
            weight.copy_(mean)
            mean.copy_(own)
