"""A model file only declares its sizes, so nothing is allocated for them that its arrays do not bear out."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.full, torch.rand, torch.randn}
# Initial values are drawn in temporary arrays of the weights' size.
_ALLOCATIONS_A_WEIGHT = 4


class AllocationLimit(TorchFunctionMode):
    """Inside, torch refuses to make many more values than `arrays` hold."""

    def __init__(self, arrays: Iterable[np.ndarray]) -> None:
        super().__init__()
        self._left = _ALLOCATIONS_A_WEIGHT * sum(array.size for array in arrays)

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in _FACTORIES:
            self._left -= function(*args, **{**kwargs, "device": "meta"}).numel()
            if self._left < 0:
                raise ValueError("it declares larger weights than it holds")
        return function(*args, **kwargs)


def check_within(name: str, value: Any, low: int, high: int) -> None:
    """For a size that no weight's shape depends on."""
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"its {name} is {str(value)[:40]}, and not a whole number from {low:,} to {high:,}")
