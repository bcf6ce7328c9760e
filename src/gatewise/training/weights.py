"""Weights that a network takes from a model file, or from an earlier network."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from gatewise.errors import InputError
from gatewise.training.devices import find_device, seeded

Module = TypeVar("Module", bound=nn.Module)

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


def restored(build: Callable[[], Module], weights: Mapping[str, np.ndarray], device: str) -> Module:
    """The network that `build` makes, with these weights and in eval mode."""
    with seeded(0), AllocationLimit(weights.values()):
        network = build()
    network.load_state_dict({name: torch.tensor(weights[name]) for name in network.state_dict()})
    return network.to(find_device(device)).eval()


def inherit(network: nn.Module, earlier: Mapping[str, torch.Tensor]) -> None:
    """Copies each of the `earlier` weights by its name. One that has grown keeps the rest as it is."""
    for name, weight in network.state_dict().items():
        if (old := earlier.get(name)) is None:
            continue
        if old.dim() != weight.dim() or any(
            was > now for was, now in zip(old.shape, weight.shape, strict=True)
        ):
            raise InputError(
                f"this data needs another network than the model to start from has: {name} would be "
                f"{tuple(weight.shape)} and is {tuple(old.shape)}"
            )
        weight[tuple(map(slice, old.shape))] = old.to(weight.device)
