"""The tensors that a step is given in place of real ones, and the examples that torch computes with."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatewise.capture.torch.tracer import without_kernels
from gatewise.compat import has_storage, hint_of, plain_functions, plain_operators, private
from gatewise.graph.symbol import CellError

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_nested", "is_sparse", "is_cpu", "is_cuda")
_METHODS = (
    "size",
    "dim",
    "ndimension",
    "numel",
    "stride",
    "is_contiguous",
    "is_floating_point",
    "is_complex",
)
# What only describes a tensor. Whatever a step makes of it shows in its other calls.
DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in (*_METHODS, "__len__")),
}
# Turns a size that may be a symbol of torch's compiler into a number.
Concrete = Callable[[Any], int]


class StandIn(Tensor):
    """A value inside a step. It has a shape and a type, and no numbers.

    `slot` counts the values of its step, and `depth` the scans around it.
    """

    slot: int
    depth: int
    home: torch.device
    sizes: torch.Size
    element: torch.dtype

    @classmethod
    def like(cls, example: Tensor, slot: int, depth: int) -> "StandIn":
        blank = torch.empty_strided(example.shape, example.stride(), dtype=example.dtype, device="meta")
        made = blank.as_subclass(cls)
        made.slot, made.depth, made.home, made.sizes = slot, depth, example.device, example.shape
        made.element = example.dtype
        return made

    dtype: Any = property(lambda self: self.element)
    shape: Any = property(lambda self: self.sizes)
    device: Any = property(lambda self: self.home)
    is_cpu: Any = property(lambda self: self.home.type == "cpu")
    is_cuda: Any = property(lambda self: self.home.type == "cuda")
    is_meta: Any = property(lambda self: self.home.type == "meta")

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<a value of shape {tuple(self.shape)} inside a step of gatewise.scan>"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func in DESCRIPTIONS:
            if private.without_functions is None:
                return super().__torch_function__(func, types, args, kwargs)
            with plain_functions():
                return func(*args, **kwargs or {})
        raise CellError(KEPT_OUTSIDE)


KEPT_OUTSIDE = (
    "a value from inside a step of gatewise.scan has been kept; return it in the carry or the output"
)


class Layout(NamedTuple):
    """A tensor without its values. `order` has the axes along which it varies, by falling stride."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    order: tuple[int, ...] | None

    @classmethod
    def of(cls, tensor: Tensor, concrete: Concrete | None) -> "Layout":
        shape, order = tuple(map(concrete, tensor.shape)) if concrete else tensor.shape, None
        if not tensor.is_contiguous():
            strides = list(map(hint_of, tensor.stride()))
            varying = (axis for axis, stride in enumerate(strides) if stride)
            order = tuple(sorted(varying, key=lambda axis: -strides[axis]))
        return cls(shape, tensor.dtype, tensor.device, order)

    def _axes(self) -> list[int]:
        varying = self.order or ()
        return [*(axis for axis in range(len(self.shape)) if axis not in varying), *varying]

    def stored(self, tensor: Tensor) -> Tensor:
        """`tensor` as it lies in memory, so that a transposed or expanded weight is never copied."""
        if self.order is None:
            return tensor
        first = tuple(slice(None if axis in self.order else 1) for axis in range(len(self.shape)))
        return tensor[first].permute(self._axes())

    def restored(self, stored: Tensor) -> Tensor:
        if self.order is None:
            return stored
        return stored.permute(list(map(self._axes().index, range(len(self.shape))))).expand(self.shape)

    def example(self, tensor: Tensor | None) -> Tensor:
        """A copy of `tensor`; or if its values are not to be had, values that every operator accepts."""
        if tensor is not None and has_storage(tensor):
            return tensor.detach().resolve_conj().clone()
        if not (self.dtype.is_floating_point or self.dtype.is_complex):
            return torch.full(self.shape, self.dtype is torch.bool, dtype=self.dtype, device=self.device)
        values = torch.rand(self.shape, generator=torch.Generator().manual_seed(0), device="cpu") / 4 + 0.25
        if len(self.shape) > 1 and self.shape[-1] == self.shape[-2]:
            values = (values + values.mT) / self.shape[-1] + torch.eye(self.shape[-1], device="cpu")
        return values.to(self.device, self.dtype)


@contextmanager
def on_examples(device: torch.device) -> Iterator[None]:
    """torch computes for us alone: nothing sees it, and the generators stay where they were."""
    accelerators = [device] if device.type not in ("cpu", "meta") else []
    with (
        plain_functions(),
        torch.inference_mode(False),
        plain_operators(),
        without_kernels(),
        torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cpu"),
    ):
        yield
