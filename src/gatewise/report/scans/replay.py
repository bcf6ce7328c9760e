"""A call of `scan` again, as a Python loop whose every value can be looked at."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gatewise.nn._execution.scanning import ScanOptions, flatten, ordered_like, run_scan


def is_continuous(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def real_rows(tensor: Tensor) -> Tensor:
    """(rows, ...) as (rows, numbers) in float64."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.reshape(len(tensor), -1).double()


def _like(flags: Tensor, tensor: Tensor) -> Tensor:
    """With axes of size 1 after its own, up to those of `tensor`."""
    return flags.to(tensor.device).reshape(*flags.shape, *[1] * (tensor.dim() - flags.dim()))


class Replay:
    """The whole batch runs, since a step may close over tensors that have a row for each sequence.

    Rows are lined up at their ends, in the order in which they run: all take their last step at the last
    tick.
    """

    def __init__(
        self, step: Callable[..., Any], init: Any, xs: Any, static: Any, options: ScanOptions
    ) -> None:
        self.step, self._nested_init, self._static, self._options = step, init, static, options
        (self.init, self._carry_tree), (self.xs, self._x_tree) = flatten(init, "init"), flatten(xs, "xs")
        #: The parts of the carry that are no counters or flags.
        self.floats = [at for at, state in enumerate(self.init) if is_continuous(state)]
        rows, steps = len(self.init[0]) if self.init else 0, len(self.xs[0]) if self.xs else options.steps
        self.lengths = torch.as_tensor([steps] * rows if options.lengths is None else options.lengths).cpu()
        self.steps = max(self.lengths.tolist(), default=0)
        self._rows = torch.arange(len(self.lengths))
        done = torch.arange(self.steps)[:, None] - (self.steps - self.lengths)
        #: (ticks, rows): the step that each row is at. A row that has not begun repeats its first.
        self._times = (self.lengths - 1 - done.clamp(min=0) if options.reverse else done).clamp(min=0)
        self._restarts = done <= 0
        if options.resets is not None:
            resets = torch.as_tensor(options.resets).cpu().bool()
            self._restarts |= (resets.roll(-1, 0) if options.reverse else resets)[self._times, self._rows]

    def inputs(self, tick: int) -> list[Tensor]:
        return [x[self._times[tick], self._rows] for x in self.xs]

    def starting(self, carry: Sequence[Tensor], tick: int) -> list[Tensor]:
        """`carry`, with `init` in the rows that begin a sequence or a segment."""
        flags = self._restarts[tick]
        return [
            torch.where(_like(flags, own), first, own) for first, own in zip(self.init, carry, strict=True)
        ]

    def call(self, carry: Sequence[Tensor], inputs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        """The next carry, and the outputs that are continuous."""
        fixed = () if self._static is None else (self._static,)
        new, output = self.step(self._carry_tree.filled(carry), self._x_tree.filled(inputs), *fixed)
        outputs = list(filter(is_continuous, flatten(output, "a step's output")[0]))
        return flatten(ordered_like(new, self._nested_init), "the carry")[0], outputs

    def advance(self, carry: Sequence[Tensor], tick: int) -> tuple[list[Tensor], list[Tensor]]:
        return self.call(self.starting(carry, tick), self.inputs(tick))

    def in_time_order(self, by_tick: Tensor, row: int) -> Tensor:
        own = by_tick[self.steps - int(self.lengths[row]) :]
        return own.flip(0) if self._options.reverse else own

    def last_output(self, presence: Tensor) -> Tensor:
        """(rows, numbers), from the fused scan, with so much of each step's input.

        Without outputs, the carry.
        """
        xs = [x * _like(presence, x).to(x.dtype) if is_continuous(x) else x for x in self.xs]
        carry, ys = run_scan(
            self.step, self._nested_init, self._x_tree.filled(xs), self._static, self._options
        )
        last = [y[self._times[-1], self._rows] for y in flatten(ys, "ys")[0] if is_continuous(y)]
        return torch.cat([real_rows(own) for own in last or flatten(carry, "carry")[0]], 1)
