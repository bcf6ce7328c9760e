"""A module, or a list of modules that run in order, as one `Model`."""

from collections.abc import Iterator, Sequence
from itertools import combinations_with_replacement

import numpy as np
import torch
from torch import nn

from gatewise.capture import calls
from gatewise.capture.assembly import Assembly
from gatewise.capture.roles import Roles
from gatewise.capture.torch.caller import is_recurrent
from gatewise.capture.torch.modules import capture
from gatewise.errors import InputError
from gatewise.runtime.model import Model, UnsupportedError

_SIZE_ATTRIBUTES = ("input_size", "in_features", "in_channels", "num_features", "normalized_shape")


def _sizes(modules: Sequence[nn.Module]) -> list[int]:
    """Likely sizes of the frame: those that layers take, and their sums for a `forward` that slices it."""
    parts = [part for module in modules for part in module.modules()]
    found = [
        int(np.prod(vars(p)[name]))
        for p in parts
        for name in _SIZE_ATTRIBUTES
        if isinstance(vars(p).get(name), int | tuple)
    ]
    found += [
        w.shape[1]
        for p in parts
        if isinstance(p, torch.jit.ScriptModule)
        for w in p.parameters(False)
        if w.dim() > 1
    ]
    taken = [size for size in dict.fromkeys(found) if size > 0]
    sums = sorted(a + b for a, b in combinations_with_replacement(taken[:6], 2))
    return list(dict.fromkeys([*taken, *sums, *(size + 1 for size in taken[:6])]))


def _reach(convolution: nn.Conv1d) -> int:
    """How many earlier frames it sees."""
    return (convolution.kernel_size[0] - 1) * convolution.dilation[0]


class _Causal(nn.Module):
    """A convolution in a chain, where it runs over time and sees only the past."""

    def __init__(self, convolution: nn.Conv1d) -> None:
        super().__init__()
        self.convolution, self.reach = convolution, _reach(convolution)
        self.is_padded = convolution.padding not in ("valid", (0,))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.convolution(x if self.is_padded else nn.functional.pad(x, (self.reach, 0)))
        return y[..., : x.shape[-1]]


def _links(modules: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """The modules of a chain, with containers opened and each convolution made causal."""
    for module, following in zip(modules, [*modules[1:], None], strict=True):
        # A Sequential with a recurrent layer inside is a chain too: it could not pass on that layer's pair.
        if type(module) is nn.ModuleList or (
            type(module) is nn.Sequential and any(map(is_recurrent, module))
        ):
            yield from _links(list(module))
        elif isinstance(module, nn.Conv1d) and type(module).forward is nn.Conv1d.forward:
            yield _Causal(module)
        elif not (
            isinstance(module, nn.ConstantPad1d)
            and isinstance(following, nn.Conv1d)
            and (module.padding, module.value, following.padding) == ((_reach(following), 0), 0, (0,))
        ):
            yield module


def to_model(
    source: nn.Module | Sequence[nn.Module],
    input_size: int | None = None,
    roles: Roles | None = None,
    batch: int = 1,
) -> Model:
    """The model that a module computes in eval mode, or a list of them run in order."""
    modules, roles = [source] if isinstance(source, nn.Module) else list(source), roles or Roles()
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise TypeError("a chain is a list of one or more torch modules")
    if roles.example is not None and isinstance(source, nn.Module):
        return capture(source, roles, [], batch)
    links = list(_links(modules))
    if roles.are_given and (len(links) > 1 or roles.example is not None):
        raise InputError("example, state and constants are for one module, not for a chain")
    has_embedding = any(isinstance(part, nn.Embedding) for part in links[0].modules())
    sizes: list[int | None] = [input_size] if input_size else [*[None] * has_embedding, *_sizes(modules)]
    if not sizes:
        raise UnsupportedError("no layer says how many features a frame has; pass input_size= or example=")
    # A first link without a size of its own, such as an activation, takes any.
    assembly, failure = Assembly(), None
    for first in [sizes] if _sizes(links[:1]) or has_embedding else [[size] for size in sizes]:
        models: list[Model] = []
        try:
            for index, link in enumerate(links):
                own = [models[-1].output_size] if models else first
                models.append(capture(link, roles, own, 1, assembly.weights, f"{index}." * (len(links) > 1)))
        except UnsupportedError as error:
            failure = failure or error
        else:
            return calls.chained(assembly, models) if len(models) > 1 else models[0]
    raise failure or UnsupportedError("it has no layer")
