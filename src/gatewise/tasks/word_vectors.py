"""A user's pretrained word vectors inside a network."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.data.text.vectors import read_vectors


class WordVectors(nn.Module):
    """A fixed table and a learnt map from it, so that words never seen in training keep their meaning."""

    table: Tensor

    def __init__(self, description: Mapping[str, Any], size: int) -> None:
        super().__init__()
        self._rows = {word: row for row, word in enumerate(description["words"], 1)}
        self.register_buffer(
            "table", torch.zeros(len(self._rows) + 1, description["size"], dtype=torch.float16)
        )
        self.projection = nn.Linear(description["size"], size, bias=False)

    def rows(self, words: Sequence[str]) -> np.ndarray:
        """For normalised words; 0 for one without a vector."""
        return np.array([self._rows.get(word, 0) for word in words], np.int64)

    def forward(self, rows: Tensor) -> Tensor:
        return self.projection(functional.embedding(rows, self.table).float())


def described_vectors(path: Any, words: Collection[str]) -> tuple[dict[str, Any], Tensor]:
    """What `WordVectors` is built from, and the values of its table."""
    known, table = read_vectors(path, set(words))
    return {"words": known, "size": table.shape[1]}, torch.as_tensor(table)
