"""`resets=` and `reset_state=` as the inputs that each direction's step takes."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from gatewise.graph.cell import Traced
from gatewise.nn._execution.sequences import Sequences, state_list


class Segments:
    """A segment runs from one reset to the next, in both directions as if it were alone.

    It starts from the reset state if a reset opens it, and from `hx` if it opens its row without one.
    """

    def __init__(
        self,
        sequences: Sequences,
        traced: Traced,
        count: int,
        directions: int,
        resets: Any,
        reset_state: Any,
        hx: list[Any],
    ) -> None:
        flags = resets.data if isinstance(resets, PackedSequence) else torch.as_tensor(resets)
        if flags.dtype is not torch.bool or flags.dim() == 0:
            found = f"{flags.dtype} {tuple(flags.shape)}"
            raise TypeError(f"resets must be a bool tensor with a flag for each step, not {found}")
        self.sequences, self.traced, self.hx = sequences, traced, hx
        self.flags = [sequences.per_step(resets, "resets", 1)]
        # Whether segments start from anything but the cell's initial state.
        self.given = reset_state is not None or (directions == 2 and hx[0] is not None)
        self.reset_states = None if reset_state is None else self._by_row_step(reset_state, count)
        if directions == 2:
            self._prepare_reverse()

    @cached_property
    def _grid(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.sequences.grid()

    def _of_rows(self, state: Tensor, size: int) -> Tensor:
        """One direction's (rows, ...) as (row-steps, size)."""
        positions, rows, _ = self._grid
        return state.reshape(-1, size).index_select(0, self.sequences.ungrid(rows.expand_as(positions)))

    def _by_row_step(self, given: Any, count: int) -> list[list[Tensor]]:
        """For each state, and each layer and direction, (row-steps, size)."""
        sequences, shapes = self.sequences, self.traced.state_shapes
        states, sizes = (
            state_list(given, len(shapes), "reset_state"),
            [n.size for n in self.traced.step.states],
        )
        if sequences.packing is None and all(
            state.dim() == 1 + len(sequences.shape) + len(shape)
            and state.shape == (count, *sequences.shape, *shape)
            for state, shape in zip(states, shapes, strict=True)
        ):
            return [list(state.reshape(count, -1, size)) for state, size in zip(states, sizes, strict=True)]
        states = sequences.states(given, shapes, count, "reset_state")
        return [
            [self._of_rows(part, size) for part in state] for state, size in zip(states, sizes, strict=True)
        ]

    def _prepare_reverse(self) -> None:
        """In reverse a segment starts at its last step, from what its first step was given."""
        positions, _, lengths = self._grid
        flags, steps = (
            self.flags[0].flatten()[positions],
            torch.arange(positions.shape[0], device=positions.device)[:, None],
        )
        ends = torch.where(steps == lengths - 1, float(self.given), flags.roll(-1, 0))
        self.flags.append(self.sequences.ungrid(ends).reshape(self.flags[0].shape))
        if self.given:
            self._opening = self.sequences.ungrid(
                positions.gather(0, (steps * flags.bool()).cummax(0).values)
            )

    def inputs(self, index: int, direction: int) -> dict[str, Tensor]:
        """The inputs that `with_resets` adds, for the layer and direction at `index` of the states."""
        found, step, data = {"resets.": self.flags[direction]}, self.traced.step, self.sequences.data
        for position, node in enumerate(step.states if self.given else ()):
            initial, hx = data.new_full((), step.initial[position]), self.hx[position]
            start = initial.expand(self.flags[0].numel(), node.size)
            start = self.reset_states[position][index] if self.reset_states else start
            if direction:
                opened = self.flags[0].reshape(-1, 1)[self._opening].bool()
                first = initial if hx is None else self._of_rows(hx[index], node.size)
                start = torch.where(opened, start.index_select(0, self._opening), first)
            found[f"reset_state.{node.name}"] = start
        return found
