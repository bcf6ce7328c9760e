"""torch's three layers on our kernels. They subclass torch's, so `isinstance` and its attributes hold."""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from gatewise.compat import untraced
from gatewise.nn._execution.config import CellConfig, torch_config
from gatewise.nn._execution.options import Options
from gatewise.nn._execution.sequences import as_state, length_tensor, state_list
from gatewise.nn._execution.stack import Call
from gatewise.nn.layer import Layer


def _is_for_torch(x: Any) -> bool:
    """Other devices have kernels of torch's own, and a trace should load without gatewise."""
    return isinstance(x, Tensor) and (not x.is_cpu or torch.jit.is_tracing())


class Stock(Layer, torch.nn.RNNBase):
    torch_class: type[torch.nn.RNNBase]
    _identity = attrgetter(
        "mode", "input_size", "hidden_size", "num_layers", "bidirectional", "bias", "proj_size"
    )

    def __init__(self, *args: Any, **keywords: Any) -> None:
        options = Options.take(keywords)
        if options != self.options:
            # Before torch's constructor, which ends by drawing the parameters.
            object.__setattr__(self, "options", options)
        super().__init__(*args, **keywords)

    @property
    def _config(self) -> CellConfig:  # type: ignore[override]
        # Not stored: one of torch's layers becomes ours by a change of class alone.
        return torch_config(self.mode, *self._sizes())

    def _config_key(self) -> tuple:
        return self.mode, *self._sizes()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.options.changed():
            self._initialise_by_options()

    @untraced
    def _general_forward(self, call: Call, weights: list[list[Tensor]] | None = None) -> tuple[Any, Any]:
        x = call.input
        is_packed = isinstance(x, PackedSequence)
        only_ours = call.resets is not None or call.reset_state is not None or bool(call.inputs)
        only_ours = only_ours or self.options.backend == "triton"
        if _is_for_torch(x.data if is_packed else x) and not (
            only_ours or self.options.beyond_torch(self.training)
        ):
            if call.lengths is None:
                return self.torch_class.forward(self, x, call.hx)
            if not is_packed and x.dim() == 3 and not x.is_meta:
                return self._through_packing(x, call.hx, call.lengths)
        return super()._general_forward(call, weights)

    def _through_packing(self, x: Tensor, hx: Any, given: Any) -> tuple[Tensor, Any]:
        """`lengths=` on torch's layer. It cannot pack an empty row, so that gets a step which is undone."""
        time, count = int(self.batch_first), len(self.cell.states)
        lengths = length_tensor(given, x.size(1 - time)).cpu()
        # Looking the lengths up raises for one that is out of range, in a saved trace too.
        lengths = torch.arange(x.size(time) + 1).index_select(0, lengths)
        real = (lengths > 0).to(x.device).unsqueeze(-1)
        rows = real.unsqueeze(time)
        packed = pack_padded_sequence(torch.where(rows, x, 0), lengths.clamp(min=1), self.batch_first, False)
        output, state = self.torch_class.forward(self, packed, hx)
        output, _ = pad_packed_sequence(output, self.batch_first, total_length=x.size(time))
        before: list[Any] = [0] * count if hx is None else state_list(hx, count, "hidden")
        after = [
            torch.where(real, *pair) for pair in zip(state_list(state, count, "state"), before, strict=True)
        ]
        return torch.where(rows, output, 0), as_state(after)

    def extra_repr(self) -> str:
        return super().extra_repr() + "".join(
            f", {name}={value!r}" for name, value in self.options.changed().items()
        )


class RNN(Stock, torch.nn.RNN):
    """A drop-in for torch's Elman layer, on fused kernels. By keyword it also takes the options of
    `Recurrent`.

    Args:
        input_size, hidden_size: The features of a step of the input, and the units.
        num_layers: How many layers are stacked.
        bias: Whether products add one.
        batch_first: Whether sequences are (batch, time, features), and not (time, batch, features).
        dropout: The rate between the layers.
        bidirectional: Whether a second set of weights reads each row from its end.
        nonlinearity: "tanh" or "relu".
        device, dtype: Those of the weights.

    Example:
        output, h = nn.RNN(32, 64, nonlinearity="relu")(x)
    """

    torch_class = torch.nn.RNN


class LSTM(Stock, torch.nn.LSTM):
    """A drop-in for torch's long short-term memory layer, on fused kernels. By keyword it also takes the
    options of `Recurrent`.

    Args:
        input_size, hidden_size: The features of a step of the input, and the units.
        num_layers: How many layers are stacked.
        bias: Whether products add one.
        batch_first: Whether sequences are (batch, time, features), and not (time, batch, features).
        dropout: The rate between the layers.
        bidirectional: Whether a second set of weights reads each row from its end.
        proj_size: The size that the output is projected to, or 0.
        device, dtype: Those of the weights.

    Example:
        layer = nn.LSTM(32, 64, num_layers=2, recurrent_dropout=0.25)
        output, (h, c) = layer(x, lengths=lengths)
    """

    torch_class = torch.nn.LSTM


class GRU(Stock, torch.nn.GRU):
    """A drop-in for torch's layer of gated recurrent units, on fused kernels. By keyword it also takes the
    options of `Recurrent`.

    Args:
        input_size, hidden_size: The features of a step of the input, and the units.
        num_layers: How many layers are stacked.
        bias: Whether products add one.
        batch_first: Whether sequences are (batch, time, features), and not (time, batch, features).
        dropout: The rate between the layers.
        bidirectional: Whether a second set of weights reads each row from its end.
        device, dtype: Those of the weights.

    Example:
        output, h = nn.GRU(32, 64, bidirectional=True)(x, resets=starts)
    """

    torch_class, _follows_autocast = torch.nn.GRU, False
