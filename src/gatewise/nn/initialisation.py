"""Initial values of parameters, all drawn from torch's generator."""

from collections.abc import Mapping

import torch
from torch import Tensor

from gatewise.graph.cell import Traced
from gatewise.graph.parameters import Initialiser
from gatewise.graph.passes.options import gate_biases
from gatewise.nn._execution.options import Options, recurrent_matrices


@torch.no_grad()
def fill(tensor: Tensor, init: Initialiser) -> None:
    if isinstance(init, tuple):
        tensor.uniform_(*init)
    elif callable(init):
        tensor.copy_(
            torch.as_tensor(
                init(torch.rand(tensor.shape, dtype=torch.float64, device="cpu").numpy()), device="cpu"
            )
        )
    else:
        tensor.fill_(init)


@torch.no_grad()
def apply_options(traced: Traced, tensors: Mapping[str, Tensor], options: Options, hidden_size: int) -> None:
    """Change one direction's freshly drawn parameters as `options` ask."""
    for name in sorted(recurrent_matrices(traced)) if options.orthogonal else ():
        matrix = tensors[name]
        # Each gate's block on its own, so that each keeps the state's norm.
        for block in matrix.split(hidden_size if len(matrix) % hidden_size == 0 else len(matrix)):
            block.copy_(
                torch.nn.init.orthogonal_(
                    torch.empty_like(block, dtype=torch.promote_types(block.dtype, torch.float32))
                )
            )
    if options.forget_bias is None and options.chrono is None:
        return
    keep, write = traced.cell.keep, traced.cell.write
    size = traced.value(keep or write or "").size
    if options.chrono is None:
        bias = torch.full((size,), options.forget_bias or 0.0, dtype=torch.float64)
        # A cell without a gate of its own for keeping forgets as much as it writes.
        gates = {keep: bias} if keep else {write: -bias}
    else:
        bias = torch.empty(size).uniform_(1, options.chrono - 1).log()
        gates = {keep: bias, write: -bias}
    for gate, value in gates.items():
        if gate is not None:
            places = gate_biases(traced.value(gate))
            if not places:
                raise ValueError(
                    f"forget_bias and chrono need a bias on the gate {gate!r}, and this layer has none"
                )
            for index, (name, offset, sharing) in enumerate(places):
                tensors[name][offset : offset + size // sharing] = 0 if index else value[::sharing]
