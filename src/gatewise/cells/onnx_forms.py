"""The built-in cells that ONNX's LSTM, GRU and RNN nodes express, and the order of their weights there."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gatewise import cells
from gatewise.graph.cell import Cell

# In the order of the node's input P.
PEEPHOLES = ("weight_ci", "weight_co", "weight_cf")


class Form(NamedTuple):
    """`gates` has, for each of ONNX's gates in turn, the cell's gate that it is and its sign."""

    cell: Cell
    op: str
    gates: tuple[tuple[int, int], ...]
    attributes: Mapping[str, Any]

    def to_onnx(self, weights: Mapping[str, Any], hidden_size: int, arrays: Any = np) -> dict[str, Any]:
        """The node's inputs W, R, B and P for one direction, made with `arrays`: NumPy or torch."""

        def arranged(values: Any) -> Any:
            parts = [
                (values[gate * hidden_size : (gate + 1) * hidden_size], sign) for gate, sign in self.gates
            ]
            return arrays.concatenate([part if sign > 0 else -part for part, sign in parts])

        recurrent = weights["weight_hh"]
        found = {
            "W": arranged(weights["weight_ih"]),
            "R": arranged(arrays.diag(recurrent) if recurrent.ndim == 1 else recurrent),
        }
        if "bias_ih" in weights:
            biases = weights["bias_ih"], weights.get("bias_hh", arrays.zeros_like(weights["bias_ih"]))
            found["B"] = arrays.concatenate([arranged(bias) for bias in biases])
        if PEEPHOLES[0] in weights:
            found["P"] = arrays.concatenate([weights[name] for name in PEEPHOLES])
        return found

    def from_onnx(self, values: np.ndarray) -> np.ndarray:
        """One matrix or bias, from ONNX's order of gates."""
        parts = list(zip(self.gates, np.split(values, len(self.gates)), strict=True))
        # Where ONNX has a gate twice, its first is the one that counts.
        own = {gate: sign * part for (gate, sign), part in reversed(parts)}
        return np.concatenate([own[gate] for gate in sorted(own)])


_IOFC = ((0, 1), (3, 1), (1, 1), (2, 1))
# 1 - sigmoid(x) is sigmoid(-x), so these need nothing of a runtime but the plain node.
FORMS = (
    Form(cells.lstm, "LSTM", _IOFC, {}),
    Form(cells.peephole, "LSTM", _IOFC, {}),
    Form(cells.cifg, "LSTM", ((0, 1), (2, 1), (0, -1), (1, 1)), {}),
    Form(cells.gru, "GRU", ((1, 1), (0, 1), (2, 1)), {"linear_before_reset": 1}),
    Form(cells.gru_cho, "GRU", ((1, -1), (0, 1), (2, 1)), {"linear_before_reset": 0}),
    Form(cells.rnn, "RNN", ((0, 1),), {"activations": ["Tanh"]}),
    Form(cells.rnn_relu, "RNN", ((0, 1),), {"activations": ["Relu"]}),
    Form(cells.indrnn, "RNN", ((0, 1),), {"activations": ["Relu"]}),
)
FORM_OF = {form.cell: form for form in FORMS}
