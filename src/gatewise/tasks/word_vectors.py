"""A user's pretrained word vectors inside a network."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class WordVectors(nn.Module):
    """A fixed table and a learnt map from it, so that words never seen in training keep their meaning."""

    table: Tensor

    def __init__(self, description: Mapping[str, Any], size: int) -> None:
        super().__init__()
        self.register_buffer(
            "table", torch.zeros(len(description["words"]) + 1, description["size"], dtype=torch.float16)
        )
        self.projection = nn.Linear(description["size"], size, bias=False)

    def forward(self, rows: Tensor) -> Tensor:
        return self.projection(functional.embedding(rows, self.table).float())
