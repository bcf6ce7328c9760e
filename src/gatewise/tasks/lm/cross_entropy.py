"""An output layer and its cross-entropy in one, for large vocabularies.

The scores are made for a block of rows at a time, and turned into their gradient while they are still in the
cache. The array of all scores, which would be hundreds of megabytes, never exists.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gatewise.tasks.layers import linear

_BLOCK_SCORES = 1 << 22


def summed_cross_entropy(x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """As `cross_entropy(linear(x, weight, bias), targets, reduction="sum")` for `x` of (rows, features)."""
    if torch.is_grad_enabled():
        return _CrossEntropy.apply(x, weight, bias, targets)
    blocks = zip(x.split(rows := _block_rows(weight)), targets.split(rows), strict=True)
    losses = (
        functional.cross_entropy(linear(part, weight, bias), own, reduction="sum") for part, own in blocks
    )
    return sum(losses, x.new_zeros((), dtype=torch.float64))


def _block_rows(weight: Tensor) -> int:
    return max(256, 1 << (_BLOCK_SCORES // len(weight)).bit_length())


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
        device = x.device.type
        kind = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        # As one more feature, the bias and its gradient need no pass over the scores. Pairs suit bfloat16.
        size, rows = x.shape[1], _block_rows(weight)
        table = functional.pad(torch.cat([weight, bias[:, None]], dim=1).to(kind), (0, 1))
        inputs = functional.pad(x.to(kind), (0, 2), value=1)
        total, by_x, by_table = bias.new_zeros(()), [], weight.new_zeros(table.T.shape)
        chances = table.new_empty(min(rows, len(x)), len(table))
        with torch.autocast(device, enabled=False):
            for part, own in zip(inputs.split(rows), targets[:, None].split(rows), strict=True):
                errors = torch.softmax(linear(part, table), 1, out=chances[: len(part)])
                right = errors.gather(1, own)
                total -= right.to(bias.dtype).clamp(min=1e-37).log().sum()
                errors.scatter_(1, own, right - 1)
                by_x.append(linear(errors, table.T)[:, :size])
                by_table += linear(part.T.contiguous(), errors.T)
        context.gradients = torch.cat(by_x).to(x.dtype), by_table[:size].T.contiguous(), by_table[size]
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return *(each * gradient for each in context.gradients), None
