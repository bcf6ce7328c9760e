"""The Mamba block, as one cell whose parameters carry the names that Mamba checkpoints use."""

from typing import Any

import torch

from gatewise.cells.state_space import log_rates, mamba_block, step_bias
from gatewise.nn._torch.hooks import has_other_hooks, refresh_weights
from gatewise.nn.initialisation import fill
from gatewise.nn.layer import Layer
from gatewise.nn.recurrent import check_sizes


class Mamba(Layer):
    """The Mamba block: projection, causal convolution, selective recurrence, gate and output projection.

    It follows Gu and Dao (2023), and is called like `Recurrent`, with `lengths=`, `resets=` and a state to go
    on from: (1, batch, expand * d_model, d_state) and the convolution's last inputs.

    Args:
        d_model: The features of the input and of the output.
        d_state: The states of each channel.
        d_conv: The taps of the convolution.
        expand: The channels for each feature.
        dt_rank: The rank of the time step's projection; by default a 16th of `d_model`.
        bias: Whether the two outer projections add one.
        batch_first: Whether sequences are (batch, time, features).
        device, dtype: Those of the weights.

    Example:
        output, state = nn.Mamba(64)(torch.randn(4, 100, 64))
    """

    num_layers, dropout, bidirectional, proj_size = 1, 0.0, False, 0

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: int = 2,
        dt_rank: int | None = None,
        bias: bool = False,
        batch_first: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_sizes(d_model=d_model, d_state=d_state, d_conv=d_conv, expand=expand)
        channels, rank = expand * d_model, -(-d_model // 16) if dt_rank is None else dt_rank
        check_sizes(dt_rank=rank)
        self.input_size, self.hidden_size, self.bias, self.batch_first = d_model, channels, bias, batch_first
        self._config = self._configure(mamba_block, {"state_size": d_state, "dt_rank": rank, "taps": d_conv})
        self._all_weights = [[spec.name for spec in self.traced_layers()[0].parameters]]
        made: dict[str, Any] = {"device": device, "dtype": dtype}
        self.in_proj = torch.nn.Linear(d_model, 2 * channels, bias, **made)
        self.conv1d = torch.nn.Conv1d(channels, channels, d_conv, groups=channels, padding=d_conv - 1, **made)
        self.x_proj = torch.nn.Linear(channels, rank + 2 * d_state, False, **made)
        self.dt_proj = torch.nn.Linear(rank, channels, **made)
        self.A_log = torch.nn.Parameter(torch.empty(channels, d_state, **made))
        self.D = torch.nn.Parameter(torch.empty(channels, **made))
        self.out_proj = torch.nn.Linear(channels, d_model, bias, **made)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for part in (self.in_proj, self.conv1d, self.x_proj, self.dt_proj, self.out_proj):
            part.reset_parameters()
        fill(self.dt_proj.bias, step_bias)
        fill(self.A_log, log_rates)
        fill(self.D, 1.0)

    def _weights(self) -> list[list[Any]]:
        convolution = self._part("conv1d", torch.nn.Conv1d)
        found = {"A_log": self.A_log, "D": self.D, "conv_bias": convolution.bias}
        found["conv_weight"] = convolution.weight.squeeze(1).T.flatten()
        for name in ("in", "x", "dt", "out"):
            linear = self._part(f"{name}_proj", torch.nn.Linear)
            if linear.bias is not None and f"bias_{name}" not in self._all_weights[0]:
                raise RuntimeError(f"this Mamba block was built without a bias in {name}_proj")
            found |= {f"weight_{name}": linear.weight, f"bias_{name}": linear.bias}
        return [[found[name] for name in self._all_weights[0]]]

    def _part(self, name: str, kind: type[torch.nn.Module]) -> Any:
        """A submodule, which only holds weights: the cell does its work, so it is never called."""
        part = getattr(self, name)
        if type(part).forward is not kind.forward:
            raise TypeError(
                f"Mamba reads the weights of {name} and never calls it, so it cannot be a "
                f"{type(part).__name__}; change its weight with torch.nn.utils.parametrize"
            )
        if has_other_hooks(part):
            raise RuntimeError(f"Mamba never calls {name}, so its hooks would not run; hook the block itself")
        refresh_weights(part)
        return part
