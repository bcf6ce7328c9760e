"""A layer that is put together from one layer for each direction."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gatewise.nn._execution.sequences import as_state, state_parts
from gatewise.nn.layer import Layer


class Directions(torch.nn.Module):
    """An imported ONNX node that no single layer expresses. It takes padded batches.

    The node runs only in reverse, its directions have different activations, or the file gives it lengths or
    a state.

    Args:
        layers: A one-way layer for each direction.
        reverse: For each, whether it reads rows from their end.
        initial: The default of `hx`: (states, directions, batch, hidden), or None.
        lengths: The default of `lengths=`, or None.

    Example:
        (layer,) = gatewise.from_onnx("reversed.onnx")
        output, state = layer(x, lengths=lengths)
    """

    initial: Tensor | None
    lengths: Tensor | None

    def __init__(
        self, layers: Sequence[Layer], reverse: Sequence[bool], initial: Tensor | None, lengths: Tensor | None
    ) -> None:
        super().__init__()
        self.directions, self.reversed, first = torch.nn.ModuleList(layers), list(reverse), layers[0]
        self.batch_first, self.input_size, self.hidden_size = (
            first.batch_first,
            first.input_size,
            first.hidden_size,
        )
        self.register_buffer("initial", initial)
        self.register_buffer("lengths", lengths)

    def _flipped(self, x: Tensor, lengths: Any) -> Tensor:
        """Each row reversed within its own length."""
        if lengths is None:
            return x.flip(int(self.batch_first))
        x = x.transpose(0, int(self.batch_first))
        steps = torch.arange(x.shape[0], device=x.device)[:, None]
        ends = torch.as_tensor(lengths, device=x.device)
        sources = torch.where(steps < ends, ends - 1 - steps, steps)
        return x.take_along_dim(sources[..., None], 0).transpose(0, int(self.batch_first))

    def forward(self, input: Tensor, hx: Any = None, *, lengths: Any = None) -> tuple[Tensor, Any]:
        if not isinstance(input, Tensor) or input.dim() != 3:
            raise ValueError("this layer takes a padded batch: a tensor with three axes")
        lengths = self.lengths if lengths is None else lengths
        states = [hx] if isinstance(hx, Tensor) else hx
        if hx is None and self.initial is not None:
            states = self.initial.expand(-1, -1, input.shape[1 - self.batch_first], -1)
        outputs, finals = [], []
        for index, (layer, reverse) in enumerate(zip(self.directions, self.reversed, strict=True)):
            own = None if states is None else tuple(state[index : index + 1] for state in states)
            y, final = layer(
                self._flipped(input, lengths) if reverse else input,
                own and as_state(own),
                lengths=lengths,
            )
            outputs.append(self._flipped(y, lengths) if reverse else y)
            finals.append(state_parts(final))
        joined = tuple(torch.cat(sides) for sides in zip(*finals, strict=True))
        return torch.cat(outputs, -1), as_state(joined)
