"""ONNX's recurrent nodes as layers, against ONNX's own test cases and ONNX Runtime, and the way back."""

import importlib

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnx.backend.test.case import node as node_cases
from streaming import assert_close, frames, onnx_file, run_onnx, run_saved, stepped

import gatewise

for _name in ("lstm", "gru", "rnn"):
    importlib.import_module(f"{node_cases.__name__}.{_name}")
# collect_testcases would build the cases of every operator, which takes half a minute.
CASES = [
    case for case in node_cases._NodeTestCases if case.model.graph.node[0].op_type in ("LSTM", "GRU", "RNN")
]
STEPS, ROWS, INPUT, HIDDEN = 6, 4, 3, 5
LENGTHS = np.array([2, 6, 0, 5], np.int32)
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}


def as_onnx_gives(layer, x, states=None, lengths=None):
    """Y, Y_h and Y_c of the node that became `layer`."""
    hx = states and tuple(torch.from_numpy(state).transpose(0, int(layer.batch_first)) for state in states)
    with torch.no_grad():
        y, finals = layer(torch.from_numpy(x), hx[0] if hx and len(hx) == 1 else hx, lengths=lengths)
    y, finals = y.unflatten(-1, (-1, layer.hidden_size)), finals if isinstance(finals, tuple) else [finals]
    results = [y, *(s.transpose(0, 1) for s in finals)] if layer.batch_first else [y.transpose(1, 2), *finals]
    return [result.numpy() for result in results]


def test_all_of_onnxs_cases_are_found():
    assert len(CASES) >= 18


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_onnxs_own_cases(case, tmp_path):
    model, ((x, *constants), expected) = (
        onnx.ModelProto.FromString(case.model.SerializeToString()),
        case.data_sets[0],
    )
    for value, array in zip(model.graph.input[1:], constants, strict=True):
        model.graph.initializer.append(numpy_helper.from_array(array, value.name))
    del model.graph.input[1:]
    onnx.save(model, tmp_path / "case.onnx")
    (layer,) = gatewise.from_onnx(tmp_path / "case.onnx")
    found = dict(zip(model.graph.node[0].output, as_onnx_gives(layer, x), strict=False))
    for value, array in zip(model.graph.output, expected, strict=True):
        assert_close(found[value.name], array)


def node_file(path, op, *, bias=True, peepholes=False, fed=True, **attributes):
    """One node with random weights; if `fed`, lengths and states are inputs. Returns random states too."""
    sides, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[op] * HIDDEN
    shapes = {"W": (rows, INPUT), "R": (rows, HIDDEN), "B": (2 * rows,), "P": (3 * HIDDEN,)}
    weights = {name: frames(sides, *shape, seed=ord(name)) / 2 for name, shape in shapes.items()}
    states = {name: frames(sides, ROWS, HIDDEN, seed=ord(name)) for name in "hc"[: 1 + (op == "LSTM")]}
    inputs = ["X", "W", "R", "B" * bias, *(name * fed for name in ("lengths", *states)), *["P"] * peepholes]
    outputs = ["Y", *(f"Y_{name}" for name in states)]
    node = helper.make_node(op, inputs, outputs, "cell", hidden_size=HIDDEN, **attributes)
    given = {"X": ["time", "batch", INPUT]}
    given |= {"lengths": ["batch"], **{name: [sides, "batch", HIDDEN] for name in states}} if fed else {}
    onnx_file(path, [node], given, outputs, {name: weights[name] for name in inputs if name in weights})
    return states


def activations(*names, **values):
    return {"activations": list(names), **{f"activation_{key}": value for key, value in values.items()}}


NODES = [
    *((op, {"direction": way}) for op in GATES for way in ("forward", "reverse", "bidirectional")),
    *((op, {"clip": 0.4}) for op in GATES),
    *((op, {"bias": False}) for op in GATES),
    ("GRU", {"linear_before_reset": 1, "direction": "bidirectional"}),
    ("GRU", {"linear_before_reset": 1, "clip": 0.4}),
    ("GRU", activations("HardSigmoid", "Softsign", alpha=[0.3], beta=[0.4])),
    ("LSTM", {"peepholes": True, "direction": "bidirectional"}),
    ("LSTM", {"peepholes": True, "clip": 0.4}),
    ("LSTM", {"input_forget": 1}),
    ("LSTM", {"input_forget": 1, "peepholes": True}),
    ("LSTM", activations("HardSigmoid", "ScaledTanh", "LeakyRelu", alpha=[0.3, 0.9, 0.1], beta=[0.4, 0.7])),
    ("LSTM", activations("Sigmoid", "Elu", "Softplus", alpha=[0.8])),
    ("GRU", activations("Sigmoid", "ThresholdedRelu", alpha=[0.3])),
    ("RNN", activations("Relu")),
    ("RNN", activations("Affine", alpha=[0.3], beta=[0.1])),
    ("RNN", {"direction": "bidirectional", **activations("Relu", "Sigmoid")}),
]
each_node = pytest.mark.parametrize(("op", "attributes"), NODES, ids=str)


@each_node
def test_every_attribute_on_ragged_rows(op, attributes, tmp_path):
    states, x = node_file(tmp_path / "node.onnx", op, **attributes), frames(STEPS, ROWS, INPUT)
    y, *finals = run_onnx(tmp_path / "node.onnx", X=x, lengths=LENGTHS, **states)
    # ONNX Runtime zeroes the state of an empty row, and a layer keeps it.
    for final, initial in zip(finals, states.values(), strict=True):
        final[:, LENGTHS == 0] = initial[:, LENGTHS == 0]
    (layer,) = gatewise.from_onnx(tmp_path / "node.onnx")
    for pair in zip(as_onnx_gives(layer, x, list(states.values()), LENGTHS), [y, *finals], strict=True):
        assert_close(*pair)

    # It refuses layout=1, so that is checked by transposing.
    node_file(tmp_path / "rows.onnx", op, layout=1, **attributes)
    (layer,) = gatewise.from_onnx(tmp_path / "rows.onnx")
    found = as_onnx_gives(layer, x.swapaxes(0, 1), [s.swapaxes(0, 1) for s in states.values()], LENGTHS)
    for pair in zip(found, [y.transpose(2, 0, 1, 3), *(s.swapaxes(0, 1) for s in finals)], strict=True):
        assert_close(*pair)


@each_node
def test_every_attribute_streams_and_is_written_back(op, attributes, tmp_path):
    node_file(tmp_path / "node.onnx", op, fed=False, **attributes)
    x = frames(STEPS, ROWS, INPUT)
    expected = run_onnx(tmp_path / "node.onnx", X=x)[0].swapaxes(1, 2).reshape(STEPS, ROWS, -1)
    assert_close(gatewise.Stream(tmp_path / "node.onnx", ROWS).run(x), expected)
    for source in (tmp_path / "node.onnx", *gatewise.from_onnx(tmp_path / "node.onnx")):
        gatewise.save(source, tmp_path / "again.onnx")
        assert_close(run_saved(tmp_path / "again.onnx", x)[0], expected)


def test_a_state_in_the_file_is_the_default(tmp_path):
    path, x = tmp_path / "node.onnx", frames(STEPS, 1, INPUT)
    states = node_file(path, "LSTM", direction="bidirectional")
    model = onnx.load(path)
    model.graph.node[0].input[4] = ""
    model.graph.initializer.extend(numpy_helper.from_array(s[:, :1], name) for name, s in states.items())
    del model.graph.input[1:]
    onnx.save(model, path)
    (layer,), expected = gatewise.from_onnx(path), run_onnx(path, X=x)[0]
    assert_close(as_onnx_gives(layer, x)[0], expected)
    for source in (path, layer):
        assert_close(gatewise.Stream(source).run(x), expected.reshape(STEPS, 1, -1))


def test_layout_1_streams_with_time_first(tmp_path):
    for layout in (0, 1):
        node_file(tmp_path / f"{layout}.onnx", "GRU", fed=False, layout=layout)
    x = frames(STEPS, ROWS, INPUT)
    assert_close(
        stepped(gatewise.Stream(tmp_path / "1.onnx", ROWS), x), run_onnx(tmp_path / "0.onnx", X=x)[0][:, 0]
    )


@pytest.mark.parametrize("attributes", [{}, {"direction": "reverse", "clip": 0.4}])
def test_imported_layers_train(attributes, tmp_path):
    node_file(tmp_path / "node.onnx", "LSTM", **attributes)
    (layer,), x = gatewise.from_onnx(tmp_path / "node.onnx"), torch.from_numpy(frames(STEPS, ROWS, INPUT))
    assert isinstance(layer, torch.nn.LSTM) == (not attributes)
    optimiser, losses = torch.optim.Adam(layer.parameters(), 0.05), []
    for _ in range(20):
        optimiser.zero_grad()
        losses.append(layer(x)[0].square().mean())
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        (activations("Swish"), "'Swish' is not supported"),
        ({"beam": 3}, "'beam' is not supported"),
        ({"direction": "sideways"}, "direction"),
    ],
)
@pytest.mark.parametrize("read", [gatewise.from_onnx, gatewise.Stream])
def test_what_is_not_honoured_is_named(attributes, message, read, tmp_path):
    node_file(tmp_path / "node.onnx", "RNN", fed=False, **attributes)
    with pytest.raises(ValueError, match=f"RNN 'cell'.*{message}"):
        read(tmp_path / "node.onnx")


def test_files_without_usable_nodes(tmp_path):
    onnx.save(CASES[0].model, tmp_path / "fed.onnx")
    onnx_file(tmp_path / "other.onnx", [helper.make_node("Relu", ["x"], ["y"])], {"x": [1, 2]}, ["y"])
    (tmp_path / "cut.onnx").write_bytes((tmp_path / "fed.onnx").read_bytes()[:90])
    messages = {"fed": "initializer", "other": "no LSTM", "cut": "truncated", "absent": "cannot read"}
    for name, message in messages.items():
        with pytest.raises(ValueError, match=message):
            gatewise.from_onnx(tmp_path / f"{name}.onnx")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("axes", [None, {"x": {0: "time", 1: "batch"}}])
def test_a_learnt_initial_state_serves_any_batch(axes, tmp_path):
    class Learnt(torch.nn.GRU):
        def forward(self, x):
            return super().forward(x, self.start.expand(1, x.shape[1], 5).contiguous())[0]

    module, path = Learnt(4, 5), tmp_path / "learnt.onnx"
    module.start = torch.nn.Parameter(torch.randn(1, 1, 5))
    torch.onnx.export(
        module, (torch.randn(6, 2, 4),), path, input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    x = torch.randn(7, 3, 4)
    torch.testing.assert_close(gatewise.from_onnx(path)[0](x)[0], module(x))
