"""Streams of ONNX graphs that other programs wrote."""

import numpy as np
import onnx.parser
import pytest
import torch
from onnx import helper
from streaming import assert_close, frames, onnx_file, run_onnx, stepped, whole
from torch import nn

from gatewise import Stream, from_onnx

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def fed_back(path, x, **states):
    """The first output at each step, when the caller passes the other outputs in again."""
    found = []
    for frame in x:
        y, *after = run_onnx(path, x=frame, **states)
        states = dict(zip(states, after, strict=True))
        found.append(y.reshape(1, -1))
    return np.stack(found)


class Denoiser(nn.Module):
    """All state in one tensor: a convolution's past, an LSTM's two states and a GRU's."""

    def __init__(self):
        super().__init__()
        self.conv, self.lstm, self.gru = nn.Conv1d(4, 4, 3), nn.LSTM(4, 6), nn.GRU(6, 4)
        self.norm = nn.LayerNorm(4)

    def forward(self, x, state):
        past, h, c, g = state.split([8, 6, 6, 4], 1)
        window = torch.cat([past.reshape(1, 4, 2), x[..., None]], 2)
        y, (h, c) = self.lstm(self.conv(window).permute(2, 0, 1), (h[None], c[None]))
        y, g = self.gru(y, g[None])
        return x * self.norm(y[0]).sigmoid(), torch.cat([window[..., 1:].flatten(1), h[0], c[0], g[0]], 1)


def test_a_state_that_is_sliced_and_joined_around_the_nodes(path):
    x, state = frames(9, 1, 4), np.zeros((1, 24), np.float32)
    examples = torch.from_numpy(x[0]), torch.from_numpy(state)
    torch.onnx.export(Denoiser(), examples, path, dynamo=False, input_names=["x", "state"])
    stream = Stream(path, batch=2)
    assert stream.state.shape == (2, 24)
    expected = np.concatenate([fed_back(path, rows, state=state) for rows in (x, -x)], 1)
    assert_close(stepped(stream, np.concatenate([x, -x], 1)), expected)


@pytest.mark.parametrize(
    "names", [("h0", "c0", "hn", "cn"), ("state_h_in", "state_c_in", "state_h_out", "state_c_out")]
)
@pytest.mark.parametrize("swapped", [False, True])
def test_states_are_paired_by_name_where_a_cell_is_written_out(names, swapped, path):
    class Cell(nn.LSTMCell):
        def forward(self, x, h, c):
            h, c = super().forward(x, (h, c))
            return 2 * h, *(h, c)[:: -1 if swapped else 1]

    cell, x, zeros = Cell(4, 6), frames(9, 1, 4), torch.zeros(1, 6)
    labels = {"input_names": ["x", *names[:2]], "output_names": ["y", *names[2:][:: -1 if swapped else 1]]}
    torch.onnx.export(cell, (torch.zeros(1, 4), zeros, zeros.clone()), path, dynamo=False, **labels)
    stream, state = Stream(path), (zeros, zeros)
    for frame in x:
        state = nn.LSTMCell.forward(cell, torch.from_numpy(frame), state)
        assert_close(stream.step(frame), 2 * state[0].detach().numpy())


def test_a_second_signal_is_not_taken_for_a_state(path):
    nodes = [helper.make_node("Sub", ["x", "echo"], ["y"]), helper.make_node("Tanh", ["y"], ["clean"])]
    onnx_file(path, nodes, {"x": [1, 4], "echo": [1, 4]}, ["clean"])
    x, echo = frames(2, 5, 1, 4)
    assert_close(Stream(path).run(x, echo=echo), np.tanh(x - echo))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_language_model_for_whole_sequences(dynamic, path):
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = nn.Embedding(9, 4), nn.Linear(6, 9)
            self.lstm = nn.LSTM(4, 6, 2, batch_first=True)

        def forward(self, x):
            return self.head(nn.functional.gelu(self.lstm(self.embedding(x))[0])).log_softmax(-1)

    model, tokens = Words(), torch.arange(14).reshape(2, 7) % 9
    axes = {"x": {0: "batch", 1: "time"}} if dynamic else None
    torch.onnx.export(model, (tokens[:1, :4],), path, dynamo=False, input_names=["x"], dynamic_axes=axes)
    assert_close(stepped(Stream(path, 2), tokens.numpy().T), model(tokens).transpose(0, 1).detach().numpy())


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "message"),
    [
        ("Det", [], {}, "Det 'it': a stream has no such operation"),
        ("Softmax", [], {"axis": 0}, "Softmax 'it': it is not causal"),
        ("Slice", ["zero", "hundred"], {}, "Slice 'it': it cuts the sequence"),
        ("Tile", ["huge"], {}, "Tile 'it'.*limit"),
        ("Div", ["shape"], {}, "depends on the length"),
    ],
)
def test_what_cannot_be_streamed_is_named(op, inputs, attributes, message, path):
    nodes = [
        helper.make_node("Shape", ["x"], ["sizes"]),
        helper.make_node("Cast", ["sizes"], ["shape"], to=1),
        helper.make_node(op, ["x", *inputs], ["y"], "it", **attributes),
    ]
    constants = {"zero": [0], "hundred": [100], "huge": [1 << 20] * 3}
    onnx_file(path, nodes, {"x": ["time", "batch", 3]}, ["y"], constants)
    with pytest.raises(ValueError, match=message):
        Stream(path)


def test_a_second_signal_beside_a_state_keeps_its_output(path):
    class Echo(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.head = nn.GRU(8, 6), nn.Linear(6, 8)

        def forward(self, mic, far, h):
            y, h = self.gru(torch.cat([mic, far], -1), h)
            return *self.head(y).chunk(2, -1), h

    module, (mic, far) = Echo(), frames(2, 7, 1, 4)
    names = {"input_names": ["mic", "far", "memory"], "output_names": ["speech", "echo", "last"]}
    examples = torch.ones(1, 1, 4), torch.ones(1, 1, 4), torch.zeros(1, 1, 6)
    torch.onnx.export(module, examples, path, dynamo=False, **names)
    expected = torch.cat(module(torch.from_numpy(mic), torch.from_numpy(far), None)[:2], -1)
    assert_close(Stream(path).run(mic, far=far), expected.detach().numpy())


def test_shape_and_order_alone_pair_nothing(path):
    nodes = [helper.make_node("Sub", ["x", "other"], ["y"]), helper.make_node("Add", ["x", "other"], ["z"])]
    onnx_file(path, nodes, {"x": [1, 4], "other": [1, 4]}, ["y", "z"])
    with pytest.raises(ValueError, match="whether its input 'other' is a second signal"):
        Stream(path)


def test_a_signal_that_the_example_forgets_is_not_fed_from_the_only_output(path):
    nodes = [helper.make_node("Sub", ["x", "far"], ["y"]), helper.make_node("Add", ["x", "h"], ["next_h"])]
    onnx_file(path, nodes, {"x": [1, 4], "far": [1, 4], "h": [1, 4]}, ["y", "next_h"])
    with pytest.raises(ValueError, match="'far' needs a role"):
        Stream(path, example={"x": frames(1, 4)})


KERAS_LOOP = """
<ir_version: 8, opset_import: ["" : 17]>
keras (float[batch, time, 3] x) => (float[batch, time, 2] y)
<float[3, 2] w = {1, -2, 0.5, 0.3, -1, 2}, float[2, 2] u = {0.5, -0.7, 0.2, 0.9}, int64 zero = {0},
 int64 one = {1}, int64[1] size = {2}, bool yes = {1}> {
    frames = Transpose<perm = [1, 0, 2]>(x)
    sizes = Shape(frames)
    steps = Gather(sizes, zero)
    rows = Shape<end = 1>(x)
    shape = Concat<axis = 0>(rows, size)
    start = ConstantOfShape(shape)
    count, last, all = Loop(steps, yes, zero, start) <body = step (int64 i, bool go, int64 t, float[b, 2] h)
        => (bool more, int64 following, float[b, 2] new, float[b, 2] shown) {
        frame = Gather(frames, t)
        a = MatMul(frame, w)
        b = MatMul(h, u)
        sum = Add(a, b)
        new = Tanh(sum)
        shown = Identity(new)
        following = Add(t, one)
        more = Less(following, steps)
    }>
    y = Transpose<perm = [1, 0, 2]>(all)
}
"""


def test_a_loop_as_keras_writes_it_streams_and_imports(path):
    onnx.save(onnx.parser.parse_model(KERAS_LOOP), path)
    (expected,) = run_onnx(path, x=(x := frames(2, 70, 3)))
    assert_close(Stream(path, 2, example={"x": x[:, :1]}, time_axis=1).run(x), expected)
    assert_close(stepped(Stream(path, 2), x.swapaxes(0, 1)), expected.swapaxes(0, 1))
    (layer,) = from_onnx(path)
    assert_close(whole(layer, x.swapaxes(0, 1)), expected.swapaxes(0, 1))


def test_the_last_steps_are_not_taken_for_all_at_an_old_opset(path):
    node = helper.make_node("Slice", ["x"], ["y"], starts=[-60], ends=[2**31], axes=[0])
    onnx_file(path, [node], {"x": ["time", "batch", 3]}, ["y"], opset=9)
    with pytest.raises(ValueError, match="it cuts the sequence"):
        Stream(path)


def test_unsorted_axes_of_an_old_unsqueeze(path):
    nodes = [
        helper.make_node("Unsqueeze", ["scale"], ["column"], axes=[1, 0]),
        helper.make_node("Mul", ["x", "column"], ["y"]),
    ]
    onnx_file(path, nodes, {"x": [1, 3, 3]}, ["y"], {"scale": np.float32([1, 2, 3])}, opset=11)
    x = frames(3, 1, 3)
    assert_close(Stream(path).run(x), x * np.float32([1, 2, 3]))


def test_integers_are_divided_towards_zero(path):
    nodes = [
        helper.make_node("Div", ["top", "bottom"], ["whole"]),
        helper.make_node("Cast", ["whole"], ["scale"], to=1),
        helper.make_node("Mul", ["x", "scale"], ["y"]),
    ]
    onnx_file(path, nodes, {"x": [1, 3]}, ["y"], {"top": [7, -7, 1], "bottom": [2, 2, -3]})
    assert_close(Stream(path).step(np.ones((1, 3), np.float32)), np.float32([[3, -3, 0]]))
