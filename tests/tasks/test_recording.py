"""A recorded network gives torch's results, on NumPy and as ONNX, at sizes that it was not recorded with."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional

import gatewise
from gatewise.cells import CELLS
from gatewise.graph.functions import tanh
from gatewise.tasks.inference.graph import Graph, named_arrays
from gatewise.tasks.inference.interpreter import interpreting_short_work
from gatewise.tasks.inference.onnx_export import graph_to_onnx
from gatewise.tasks.inference.recorder import NotRecordableError
from gatewise.tasks.inference.recording import TorchRunner, record
from gatewise.tasks.layers import maximum_over_time, within
from gatewise.training.objective import Network


@gatewise.cell(inputs={"pace": gatewise.Input(default=0.5)})
def paced(p, x, h, pace):
    return h + pace * (tanh(p.linear("ih", x) + h) - h)


class Wrapped(Network):
    def __init__(self, function):
        super().__init__()
        self.function, self.table, self.dense, self.norm = (
            function,
            nn.Embedding(30, 16),
            nn.Linear(16, 6),
            nn.LayerNorm(16),
        )
        self.both = gatewise.nn.LSTM(16, 16, bidirectional=True)
        self.own = gatewise.nn.Recurrent(paced, 16, 16, num_layers=2, batch_first=True)

    def forward(self, x, lengths, words):
        return self.function(self, x, lengths, words)

    def example_calls(self, steps, rows):
        rng = np.random.default_rng(steps)
        x, words = rng.normal(size=(steps, rows, 16)).astype(np.float32), rng.integers(30, size=(steps, rows))
        return {"forward": (x, steps - np.arange(rows) * 2 % (steps + 1), words)}


def in_place(m, x, lengths, words):
    y = x * 2
    y += x
    return y.tanh_()


def both_ways(m, x, lengths, words):
    y, (h, c) = m.both(x, lengths=lengths)
    return y, h, c, m.both(x, (h, c))[0], m.both(x, lengths=lengths)[0]


def own_cell(m, x, lengths, words):
    y, h = m.own(x.transpose(0, 1), lengths=lengths, pace=x[..., 0].T.sigmoid())
    return y, *m.own(y, h)


def stacked_frames(m, x, lengths, words):
    x = functional.pad(x * within(lengths, x.shape[0])[..., None], (0, 0, 0, 0, 0, -x.shape[0] % 3))
    return x.unflatten(0, (-1, 3)).transpose(1, 2).flatten(2), (lengths + 2) // 3


CASES = {
    "arithmetic": lambda m, x, n, w: (
        1 - x / 2,
        3 / (x**2 + 1),
        -x.abs().sqrt() * n[:, None],
        w % 7,
        (w - 9) // 4,
        w / n.clamp(min=1),
        x.floor() + x.ceil() + x.round() + x.sign(),
    ),
    "logic": lambda m, x, n, w: (
        ((x > 0) & ~(x >= 1)) | (x < -1),
        x.where(x <= 0, 2),
        torch.where(w != 3, w, -1),
        (w == 2).any(0),
        (w > 1).all(1),
        x.masked_fill(x > 1, -9),
    ),
    "missing": lambda m, x, n, w: (
        x.log().isnan(),
        x.log().nan_to_num().clamp(-1, 0.5),
        x.clamp(max=x.shape[0] - 7),
    ),
    "activations": lambda m, x, n, w: (
        x.tanh() + x.sigmoid() + x.asinh() + x.sin() + x.cos() + x.exp().log1p(),
        functional.gelu(3 * x),
        functional.softplus(30 * x),
        functional.silu(x) + functional.relu(x),
        functional.dropout(x, 0.5, False) + 1,
        torch.lerp(x, x * x, 0.3),
    ),
    "reductions": lambda m, x, n, w: (
        x.sum(0),
        x.mean((0, 2), keepdim=True),
        x.amin(-1),
        x.argmax(1),
        x.cumsum(0),
        x.softmax(0),
        functional.log_softmax(x, dim=-1),
        x.logsumexp(2),
        maximum_over_time(x),
        (w > 9).sum(),
    ),
    "indexing": lambda m, x, n, w: (
        x[-1, :, None, 2:9:2],
        x[..., [3, 1]],
        x[x.shape[0] // 2 :],
        x[n - 1, torch.arange(x.shape[1]), :4],
        x.gather(2, w[..., None] % 16),
        x.flip(0),
        x[:, w[0] * 0],
        x.diff(dim=0),
    ),
    "shapes": lambda m, x, n, w: (
        x.permute(2, 0, 1).reshape(16, -1),
        torch.stack(x.chunk(2, -1)),
        torch.cat([x, w.unsqueeze(2)], dim=2),
        x[:1].expand(x.size(0), -1, -1),
        x[..., :1].squeeze(2),
        x.repeat_interleave(2, dim=1),
        x.split([4, 12], 2)[1],
    ),
    "filling": lambda m, x, n, w: (
        x.new_zeros(x.shape[1], 2),
        torch.ones((x.shape[0],)),
        torch.full(w.shape, 2.5),
        torch.zeros_like(w),
        torch.arange(2, x.shape[0]).float(),
    ),
    "layers": lambda m, x, n, w: (
        m.dense(m.norm(m.table(w))),
        x @ x.mT,
        functional.embedding_bag(w, m.table.weight, mode="sum"),
        functional.embedding_bag(w.flatten(), m.table.weight, n.cumsum(0) - n, mode="sum"),
    ),
    **{function.__name__: function for function in (in_place, both_ways, own_cell, stacked_frames)},
}


@pytest.mark.parametrize("name", CASES)
def test_a_graph_gives_the_networks_results(name):
    torch.manual_seed(0)
    network = Wrapped(CASES[name])
    recorded = record(network)
    graph = Graph.described(json.loads(json.dumps(recorded.graphs["forward"].description(), allow_nan=False)))
    proto = graph_to_onnx(graph, recorded.weights, "forward")
    onnx.checker.check_model(proto, full_check=True)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    for sizes in [(13, 9), (9, 1)]:
        arguments = network.example_calls(*sizes)["forward"]
        expected, found = (
            TorchRunner(network, "cpu")("forward", *arguments),
            graph.run(recorded.weights, arguments),
        )
        with interpreting_short_work():
            interpreted = graph.run(recorded.weights, arguments)
        given = dict(named_arrays(graph.parameters, arguments))
        exported = session.run(None, {port.name: given[port.name] for port in graph.inputs})
        sides = ([each] if graph.is_single else each for each in (expected, found, interpreted))
        for right, *others in zip(*sides, exported, strict=True):
            for other in others:
                np.testing.assert_allclose(other, right, rtol=1e-5, atol=2e-6, strict=True)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x, n, w: x.sort(0)[0], "torch's sort"),
        (lambda m, x, n, w: x / len(x), "takes len"),
        (lambda m, x, n, w: x[x > 0], "by a mask"),
        (lambda m, x, n, w: x * n.sum().item(), "torch's item"),
        (lambda m, x, n, w: x + torch.randn(16), "torch's randn"),
        (lambda m, x, n, w: x / float(x.shape[0]), "another size"),
        (lambda m, x, n, w: sum(x[step] for step in range(x.shape[0])), "another size"),
    ],
)
def test_what_a_graph_cannot_do_is_named(function, message):
    with pytest.raises(NotRecordableError, match=message):
        record(Wrapped(function))


@pytest.mark.parametrize("name", CELLS)
def test_each_cell_is_interpreted_as_its_reference_runs(name):
    layer = gatewise.nn.Recurrent(name, 8, 8, bidirectional=True, backend="reference")
    network = Wrapped(lambda m, x, lengths, words: m.own(x[..., :8], lengths=lengths))
    network.own = layer
    with interpreting_short_work():
        recorded, arguments = record(network), network.example_calls(4, 3)["forward"]
        found = recorded("forward", *arguments)
    for own, right in zip(found, TorchRunner(network, "cpu")("forward", *arguments), strict=True):
        np.testing.assert_allclose(own, right, rtol=1e-4, atol=1e-5, strict=True)
