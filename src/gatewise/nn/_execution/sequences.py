"""A layer's input in any of torch's layouts, and the other arguments that must be laid out like it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gatewise.backends.batch import Batch
from gatewise.capture.torch.tracer import is_tracing
from gatewise.compat import is_placeholder, is_vmapped


def _integers(values: Any, name: str, size: int | str = "n") -> list[int]:
    """A vector of integers, or one alone."""
    # tolist also works under torch.func, where a tensor has no storage to show NumPy.
    if isinstance(values, Tensor) and values.dtype is torch.int64 and values.dim() == 1:
        return values.tolist()
    table = np.atleast_1d(values.tolist() if isinstance(values, Tensor) else values)
    if table.dtype.kind not in "iu" and table.size:
        raise TypeError(f"{name} must be integers, not {table.dtype}")
    if table.ndim > 1:
        raise ValueError(f"{name} must have shape ({size},), not {table.shape}")
    return table.tolist()


def padded_batch(x: Tensor, batch_first: bool, lengths: Any) -> Batch:
    sizes = x.shape
    shape = (int(sizes[0]), int(sizes[1]))
    if lengths is not None:
        return Batch.padded(shape, batch_first, _integers(lengths, "lengths", shape[not batch_first]))
    if shape[batch_first] == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    return Batch.dense(shape, batch_first)


def length_tensor(lengths: Any, rows: int) -> Tensor:
    """`lengths` as (rows,), checked as far as that is possible without their values."""
    tensor = torch.atleast_1d(torch.as_tensor(lengths))
    if tensor.is_floating_point() or tensor.dtype is torch.bool:
        raise TypeError(f"lengths must be integers, not {tensor.dtype}")
    if not torch.jit.is_tracing() and tensor.shape != (rows,):
        raise ValueError(f"lengths must have shape ({rows},), one for each row, not {tuple(tensor.shape)}")
    return tensor.long()


def packed_batch(input: PackedSequence, lengths: Any) -> Batch:
    data, sizes, order, _ = input
    if lengths is not None:
        raise ValueError("a packed sequence has its lengths already; leave out lengths=")
    if is_placeholder(sizes):
        raise RuntimeError("a packed sequence cannot be exported; pass the padded tensor and lengths=")
    if data.dim() != 2:
        raise RuntimeError(f"input must have 2 dimensions, got {data.dim()}")
    rows = None if order is None else _integers(order, "sorted_indices")
    return Batch.packed(data.shape[0], _integers(sizes, "batch_sizes"), rows)


class SymbolicBatch(NamedTuple):
    """A padded batch in a graph that is being compiled or exported: its sizes may be symbols."""

    shape: tuple[int, ...]
    batch_first: bool
    lengths: Tensor | None

    @property
    def rows(self) -> int:
        return self.shape[not self.batch_first]


class Sequences:
    """`data` is (*batch.shape, features): a padded batch, a batch of one, or a packed sequence's data."""

    batch: Any
    # Flags for the real steps, where the batch has to run over its padding because the lengths are hidden.
    unpadded: Tensor | None = None

    def __init__(
        self,
        input: Tensor | PackedSequence,
        lengths: Any,
        batch_first: bool,
        layer: str,
        *,
        defer: bool = False,
    ) -> None:
        """With `defer`, a placeholder gets a `SymbolicBatch` in place of a `Batch`."""
        self.packing = input if isinstance(input, PackedSequence) else None
        self.unbatched, self.row_axis, self.lengths = False, int(not batch_first), lengths
        if isinstance(input, PackedSequence):
            self.data, self.batch = input.data, packed_batch(input, lengths)
            return
        if not isinstance(input, Tensor):
            raise TypeError(f"{layer} takes a tensor or a PackedSequence, not a {type(input).__name__}")
        if input.is_nested or input.layout is not torch.strided:
            raise TypeError(f"{layer} takes dense tensors; pad a nested one and pass lengths=")
        if input.dim() not in (2, 3):
            raise ValueError(f"{layer}: Expected input to be 2D or 3D, got {input.dim()}D instead")
        self.unbatched = input.dim() == 2
        x = self.data = input.unsqueeze(self.row_axis) if self.unbatched else input
        if is_tracing() or (defer and is_placeholder(x) and x.device.type == "cpu"):
            known = None if lengths is None else length_tensor(lengths, x.shape[self.row_axis])
            self.batch = SymbolicBatch(tuple(x.shape[:2]), batch_first, known)
        elif lengths is not None and (is_vmapped(lengths) or is_placeholder(lengths)):
            self.batch = padded_batch(x, batch_first, None)
            steps = torch.arange(x.shape[batch_first] + 1, device=x.device)
            # Looking the lengths up raises for one that is out of range.
            ends = torch.embedding(steps[:, None], self.grid()[2])[:, 0]
            self.unpadded = self.ungrid(steps[:-1, None] < ends)
        else:
            self.batch = padded_batch(x, batch_first, lengths)

    @property
    def shape(self) -> tuple[int, ...]:
        """The axes before the features, as the caller gave them."""
        return (self.batch.shape[1 - self.row_axis],) if self.unbatched else self.batch.shape

    def grid(self) -> tuple[Tensor, Tensor, Tensor]:
        """The row-steps' positions as (steps, rows); and for each of its columns, the row and its length."""
        batch, device = self.batch, self.data.device
        if self.packing is not None:
            table = batch.position(np.arange(batch.steps)[:, None], np.arange(batch.rows)).clip(
                max=batch.slots - 1
            )
            positions, rows, lengths = (
                torch.tensor(t, device=device) for t in (table, batch.order, batch.lengths)
            )
            return positions, rows, lengths
        positions = torch.arange(batch.shape[0] * batch.shape[1], device=device).reshape(batch.shape)
        positions, rows = positions.transpose(1, self.row_axis), torch.arange(batch.rows, device=device)
        if self.lengths is None:
            return positions, rows, torch.full_like(rows, positions.shape[0])
        return positions, rows, length_tensor(self.lengths, batch.rows).to(device)

    def ungrid(self, values: Tensor) -> Tensor:
        """Values laid out like `grid`, as (row-steps,)."""
        if self.packing is not None:
            steps, rows = self.batch.grid
            return values[steps, rows]
        return values.transpose(1, self.row_axis).flatten()

    def per_step(self, value: Any, name: str, size: int) -> Tensor:
        """An argument with `size` numbers a step, as (*batch.shape, size). One number serves all steps."""
        if isinstance(value, PackedSequence):
            if self.packing is None or not _same_packing(value, self.packing):
                raise RuntimeError(f"{name} must be packed with the same lengths and order as the input")
            value = value.data
        tensor = torch.as_tensor(value, dtype=self.data.dtype, device=self.data.device)
        if tensor.dim() == 0:
            return tensor.expand(*self.batch.shape, size)
        if tensor.shape != (
            self.shape if size == 1 and tensor.dim() == len(self.shape) else (*self.shape, size)
        ):
            expected = self.shape if size == 1 else (*self.shape, size)
            raise RuntimeError(
                f"{name} must have shape {expected}, like the input, not {tuple(tensor.shape)}"
            )
        return tensor.reshape(*self.batch.shape, size)

    def states(
        self, given: Any, shapes: Sequence[tuple[int, ...]], count: int, name: str = "hidden"
    ) -> list[Any]:
        """States as (count, rows, ...), where `count` is layers times directions; each None if not given."""
        if given is None:
            return [None] * len(shapes)
        states = state_list(given, len(shapes), name)
        for index, (state, shape) in enumerate(zip(states, shapes, strict=True)):
            expected = (count, *shape) if self.unbatched else (count, self.batch.rows, *shape)
            if state.shape != expected:
                which = f"{name}[{index}]" if len(shapes) > 1 else name
                raise RuntimeError(f"Expected {which} size {expected}, got {list(state.shape)}")
        return [state.unsqueeze(1) for state in states] if self.unbatched else states

    def like_input(self, output: Tensor) -> Any:
        if self.packing is not None:
            return self.packing._replace(data=output)
        return output.squeeze(self.row_axis) if self.unbatched else output

    def like_state(self, states: Sequence[Tensor]) -> Any:
        return as_state([state.squeeze(1) for state in states] if self.unbatched else states)


def as_state(states: Sequence[Any]) -> Any:
    """States as layers return them: a lone one as it is, and several as a tuple."""
    return tuple(states) if len(states) > 1 else states[0]


def state_parts(state: Any) -> tuple[Any, ...]:
    """The inverse of `as_state`."""
    return tuple(state) if isinstance(state, tuple | list) else (state,)


def state_list(given: Any, count: int, name: str) -> list[Tensor]:
    """A lone state is a tensor; several are a tuple, or stacked in one tensor as torch allows."""
    states = [given] if count == 1 and isinstance(given, Tensor) else list(given)
    if len(states) != count:
        raise RuntimeError(f"{name} must hold {count} state tensors, not {len(states)}")
    for state in states:
        if not isinstance(state, Tensor):
            raise TypeError(f"{name} must hold tensors, not a {type(state).__name__}")
    return states


def _same_packing(a: Any, b: Any) -> bool:
    pairs = zip(a[1:3], b[1:3], strict=True)
    return all(x is y or (x is not None and y is not None and torch.equal(x, y)) for x, y in pairs)
