"""The recurrent nodes of an ONNX graph as trainable layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise import cells
from gatewise.capture.onnx import files
from gatewise.capture.onnx.loops import LoopCell, read_loops
from gatewise.capture.onnx.recurrent_nodes import Direction, RecurrentNode, read_nodes
from gatewise.graph.cell import Cell
from gatewise.nn import GRU, LSTM, RNN, Recurrent
from gatewise.nn.directions import Directions
from gatewise.nn.layer import Layer
from gatewise.outputs import StrPath
from gatewise.runtime.model import UnsupportedError

_STOCK: dict[Cell, Callable[..., Layer]] = {
    cells.lstm: LSTM,
    cells.gru: GRU,
    cells.rnn: RNN,
    cells.rnn_relu: partial(RNN, nonlinearity="relu"),
}


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(array, np.float64 if array.dtype == np.float64 else np.float32))


def _layer(directions: list[Direction], batch_first: bool) -> Layer:
    first = directions[0]
    kind = _STOCK.get(first.cell, partial(Recurrent, first.cell))
    settings: dict[str, Any] = {
        "bias": "bias_ih" in first.weights,
        "batch_first": batch_first,
        "bidirectional": len(directions) > 1,
    }
    # The constructor's own weights are replaced at once, and should not move the caller's generator on.
    with torch.random.fork_rng([]):
        layer = kind(*first.sizes, **settings, **first.options)
    layer.to(_tensor(first.weights["weight_hh"]).dtype)
    for index, direction in enumerate(directions):
        parameters = layer.cell_parameters(first.traced, 0, index)
        for spec, parameter in zip(first.traced.parameters, parameters, strict=True):
            parameter.detach().copy_(_tensor(direction.weights[spec.name]))
    return layer


def _module(node: RecurrentNode) -> torch.nn.Module:
    first, last = node.directions[0], node.directions[-1]
    initial = [own.swapaxes(0, 1) if node.batch_first and own is not None else own for own in node.initial]
    given = [state for state in initial if np.any(state)]
    is_plain = not first.reverse and (first.cell, first.options) == (last.cell, last.options)
    if is_plain and not given and node.lengths is None:
        return _layer(node.directions, node.batch_first)
    states = [state if np.any(state) else np.zeros_like(given[0]) for state in initial] if given else []
    if all((state == state[:, :1]).all() for state in states):
        states = [state[:, :1] for state in states]
    return Directions(
        [_layer([direction], node.batch_first) for direction in node.directions],
        [direction.reverse for direction in node.directions],
        _tensor(np.stack(states)) if states else None,
        None if node.lengths is None else torch.tensor(node.lengths).long(),
    )


def _loop_layer(loop: LoopCell) -> Layer:
    traced = loop.cell.trace(*loop.sizes)
    layer = Recurrent(loop.cell, *loop.sizes)
    for spec, parameter in zip(traced.parameters, layer.cell_parameters(traced, 0, 0), strict=True):
        parameter.detach().copy_(_tensor(loop.weights[spec.name]).reshape(spec.shape))
    return layer


def from_onnx(path: StrPath) -> list[torch.nn.Module]:
    """Import each LSTM, GRU and RNN node of a graph, and each Loop as Keras writes it, as a trainable layer.

    They come in the file's order, and are called as any layer is: `initial_h` and `initial_c` are `hx`,
    `sequence_lens` is `lengths=`, and `layout=1` is `batch_first`.

    Args:
        path: The ONNX file.

    Example:
        encoder, decoder = gatewise.from_onnx("model.onnx")
    """
    proto, _ = files.load(path)
    nodes = read_nodes(proto, path)
    loops = read_loops(proto) if any(not isinstance(node, RecurrentNode) for node in nodes) else {}
    found = [
        _module(node) if isinstance(node, RecurrentNode) else _loop_layer(loops[node.output[0]])
        for node in nodes
        if isinstance(node, RecurrentNode) or node.output[0] in loops
    ]
    if not found:
        raise UnsupportedError(f"{path} has no LSTM, GRU or RNN node, and no Loop through a sequence")
    return found
