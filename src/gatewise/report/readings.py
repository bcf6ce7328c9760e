"""What one layer read of one example, cut out of its batch, so that it can be run again on its own."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence, pad_sequence

from gatewise.nn.accelerate import accelerate
from gatewise.nn.layer import Layer


@dataclass(frozen=True)
class Reading:
    x: Tensor  # (steps, features)
    #: Each (layers * directions, ...), or none for the cell's initial state.
    states: tuple[Tensor, ...] = ()
    #: `resets` and the cell's own inputs, each with steps first.
    per_step: Mapping[str, Tensor] = field(default_factory=dict)
    tokens: Sequence[str] | None = None

    def __len__(self) -> int:
        return len(self.x)

    def latest(self, steps: int) -> "Reading":
        per_step = {name: value[-steps:] for name, value in self.per_step.items()}
        return replace(self, x=self.x[-steps:], per_step=per_step)


def quiet_view(layer: torch.nn.Module) -> Layer:
    """Another module on the same weights: one of ours, in evaluation mode and with steps first."""
    view = object.__new__(type(layer))
    vars(view).update(vars(layer), training=False, batch_first=False)
    if not isinstance(accelerate(view), Layer):
        raise TypeError(f"cannot see into this {type(layer).__name__}: it has a forward of its own")
    return view  # type: ignore[return-value]


def as_call(readings: Sequence[Reading]) -> dict[str, Any]:
    """The arguments of one call to a layer that has steps first, with the input as `x`."""
    states = tuple(torch.stack(parts, 1) for parts in zip(*(each.states for each in readings), strict=True))
    return {
        "x": pad_sequence([each.x for each in readings]),
        "hx": states if len(states) > 1 else next(iter(states), None),
        "lengths": [len(each) for each in readings],
        **{name: pad_sequence([each.per_step[name] for each in readings]) for name in readings[0].per_step},
    }


def by_unit(value: Tensor, *, is_state: bool) -> Tensor:
    """(N, ...) as (N, units) on the CPU. A state with several axes is given by the norms along its first."""
    value = value.abs() if value.is_complex() else value
    if is_state and value.dim() > 2:
        value = torch.linalg.vector_norm(value.flatten(2), dim=2)
    return value.reshape(len(value), -1).float().cpu()


def traces(layer: Layer, reading: Reading) -> list[dict[str, Tensor]]:
    """As `layer.trace`, with every value `by_unit`."""
    call, states = as_call([reading]), layer.cell.states
    with torch.no_grad():
        found = layer.trace(call.pop("x"), **call)
    return [
        {name: by_unit(value[:, 0], is_state=name in states) for name, value in each.items()}
        for each in found
    ]


def split_call(
    layer: Any, input: Any, hx: Any = None, *, lengths: Any = None, **per_step: Any
) -> list[Reading]:
    """Takes what the layer takes, once the layer has accepted it."""
    if per_step.pop("reset_state", None) is not None:
        raise ValueError(
            "a report cannot follow reset_state=; pass each segment as a row, with its state as hx"
        )
    is_packed = isinstance(input, PackedSequence)
    is_lone = not is_packed and input.dim() == 2

    def by_row(value: Any) -> Tensor:
        if isinstance(value, PackedSequence):
            return pad_packed_sequence(value, batch_first=True)[0].detach()
        value = torch.as_tensor(value).detach()
        if value.dim() == 0:
            return value.expand(x.shape[:2])
        if is_packed:
            return by_row(input._replace(data=value))
        return value[None] if is_lone else value if layer.batch_first else value.transpose(0, 1)

    x = by_row(input)
    if is_packed:
        lengths = pad_packed_sequence(input)[1]
    ends = [x.shape[1]] * len(x) if lengths is None else torch.as_tensor(lengths).flatten().tolist()
    extra = {name: by_row(value) for name, value in per_step.items() if value is not None}
    states = [] if hx is None else [hx] if isinstance(hx, Tensor) else hx
    return [
        Reading(
            x[row, :end],
            tuple((state if is_lone else state[:, row]).detach() for state in states),
            {name: value[row, :end] for name, value in extra.items()},
        )
        for row, end in enumerate(ends)
    ]


def recurrent_layers(network: torch.nn.Module) -> dict[str, torch.nn.Module]:
    return {
        name: part for name, part in network.named_modules() if isinstance(part, Layer | torch.nn.RNNBase)
    }


@contextmanager
def recording(network: torch.nn.Module) -> Iterator[dict[str, list[Reading]]]:
    """Yields what each recurrent layer reads in its first call, by the layer's name and in order of use."""
    found: dict[str, list[Reading]] = {}
    names = {layer: name for name, layer in recurrent_layers(network).items()}

    def note(layer: torch.nn.Module, args: tuple, keywords: dict[str, Any], _: Any) -> None:
        if names[layer] not in found:
            found[names[layer]] = split_call(layer, *args, **keywords)

    handles = [layer.register_forward_hook(note, with_kwargs=True) for layer in names]
    try:
        yield found
    finally:
        for handle in handles:
            handle.remove()
