"""Sums of table rows, with a gradient that costs no more than the sum."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gatewise.data.ragged import Ragged


def sum_bags(table: Tensor, bags: Ragged, sparse_rows: np.ndarray | None = None) -> Tensor:
    """For each bag of row numbers, the sum of those rows of `table`.

    With `sparse_rows`, which must ascend, the bags hold indices into it and the gradient is sparse.
    """
    return _SumBags.apply(table, bags, sparse_rows)


def _summed(table: Tensor, members: np.ndarray, starts: np.ndarray) -> Tensor:
    indices, offsets = (torch.as_tensor(each, device=table.device) for each in (members, starts))
    return functional.embedding_bag(indices, table, offsets, mode="sum")


class _SumBags(torch.autograd.Function):
    """The gradient is another sum of bags. torch's own backward sorts and scatters, and is slower."""

    @staticmethod
    def forward(context: Any, table: Tensor, bags: Ragged, sparse_rows: np.ndarray | None) -> Tensor:
        context.saved = table.shape, bags, sparse_rows
        members = bags.values if sparse_rows is None else sparse_rows[bags.values]
        return _summed(table.detach(), members, bags.starts)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        shape, bags, sparse_rows = context.saved
        users = bags.transposed(shape[0] if sparse_rows is None else len(sparse_rows))
        summed = _summed(gradient.contiguous(), users.values, users.starts)
        if sparse_rows is not None:
            rows = torch.as_tensor(sparse_rows, device=summed.device)[None]
            summed = torch.sparse_coo_tensor(rows, summed, shape, is_coalesced=True, check_invariants=False)
        return summed, None, None
