"""Chains, and modules with a forward of their own."""

import numpy as np
import pytest
import torch
from streaming import assert_close, frames, stepped, whole
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations, prune

import gatewise
from gatewise import Stream
from gatewise.capture.torch import tracer


class Network(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def test_a_language_model_with_tied_weights():
    embedding, lstm, norm, head = nn.Embedding(37, 8), nn.LSTM(8, 8), nn.LayerNorm(8), nn.Linear(8, 37)
    head.weight = embedding.weight
    nn.init.normal_(norm.weight), nn.init.normal_(norm.bias)
    tokens = np.random.default_rng(0).integers(37, size=(9, 2))
    stream = Stream([embedding, nn.Dropout(), lstm, norm, head, nn.LogSoftmax(-1)], batch=2)
    expected = head(norm(lstm(embedding(torch.from_numpy(tokens)))[0])).log_softmax(-1)
    assert_close(stepped(stream, tokens), expected.detach().numpy())
    assert sum(weight.shape == (37, 8) for weight in stream.model.weights.values()) == 1


def test_activations():
    names = "ReLU ReLU6 LeakyReLU ELU SELU GELU SiLU Mish Tanh Sigmoid LogSigmoid Softplus Softsign Hardtanh"
    parts = [getattr(nn, name)() for name in f"{names} Hardsigmoid Hardswish PReLU Identity".split()]
    parts += [nn.GELU("tanh"), nn.Softplus(2, 3), nn.Softmax(-1), nn.GLU(), nn.RMSNorm(6), nn.ELU(0.3)]
    module = Network(lambda m, x: torch.cat([part(x) for part in m.parts], -1), parts=nn.ModuleList(parts))
    x = frames(40, 1, 6) * np.geomspace(0.01, 200, 40, dtype=np.float32)[:, None, None]
    assert_close(stepped(Stream(module), x), whole(module, x))


@pytest.mark.parametrize(
    "options", [{}, {"dilation": 3, "bias": False}, {"groups": 4}, {"groups": 2}, {"padding": 2}]
)
def test_a_convolution_in_a_chain_is_causal(options):
    conv, norm, x = nn.Conv1d(4, 4, 3, **options), nn.BatchNorm1d(4), frames(12, 1, 4)
    norm(torch.randn(5, 4) * 3 + 1)
    padded = functional.pad(torch.from_numpy(x).permute(1, 2, 0), (2 * conv.dilation[0] - conv.padding[0], 0))
    expected = norm.eval()(conv(padded)[..., :12]).permute(2, 0, 1)
    assert_close(stepped(Stream([conv, norm]), x), expected.detach().numpy())


def residual(m, x):
    y, m.hidden = m.rnn(x, m.hidden)
    return m.head(y) + x[..., :1]


def masked(m, x):
    y = m.conv(functional.pad(x.permute(1, 2, 0), (2, 0))).relu().permute(2, 0, 1)
    a, b = m.rnn(y, m.start.expand(1, x.size(1), 6).contiguous())[0].chunk(2, dim=-1)
    return torch.cat([y[..., :3] * torch.sigmoid(a), b / 2 - x.mean(-1, keepdim=True)], 2)


def in_place(m, x):
    steps, rows, _ = x.shape
    y = m.head(x.reshape(steps * rows, -1)).view(steps, rows, 4)
    same = y
    y += m.rnn(x, x.new_zeros(1, rows, 4))[0]
    functional.relu(y[..., 1:], inplace=True)
    return same


def sliced(m, x):
    return torch.sub(m.rnn(x[..., :3])[0], m.head(x[..., 3:]), alpha=2)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Network(residual, rnn=nn.LSTM(4, 6), head=nn.Linear(6, 1), hidden=None),
        lambda: Network(
            masked, conv=nn.Conv1d(4, 5, 3), rnn=nn.GRU(5, 6), start=nn.Parameter(torch.randn(6))
        ),
        lambda: Network(in_place, head=nn.Linear(4, 4), rnn=gatewise.nn.GRU(4, 4, backend="reference")),
        lambda: Network(
            sliced, rnn=parametrizations.weight_norm(nn.GRU(3, 2), "weight_hh_l0"), head=nn.Linear(1, 2)
        ),
    ],
)
def test_a_forward_of_its_own(make):
    module, x = make(), frames(9, 2, 4)
    assert_close(stepped(Stream(module, batch=2), x), whole(module, x))


def test_states_in_and_out_of_forward_belong_to_the_stream():
    class Stateful(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = nn.LSTMCell(3, 5), nn.Linear(5, 2)

        def forward(self, x, state):
            h, c = self.cell(x, (state[0], state[1]))
            return self.head(h), torch.stack([h, c])

    module, x, state, expected = Stateful(), frames(6, 1, 3), torch.zeros(2, 1, 5), []
    for frame in torch.from_numpy(x):
        y, state = module(frame, state)
        expected.append(y.detach().numpy())
    assert_close(stepped(Stream(module), x), np.stack(expected))


def test_a_head_on_the_last_state_answers_at_every_step():
    module = Network(lambda m, x: m.head(m.rnn(x)[1][-1]), rnn=nn.GRU(3, 5, 2), head=nn.Linear(5, 2))
    x = frames(6, 1, 3)
    assert_close(stepped(Stream(module), x), np.stack([whole(module, x[:end]) for end in range(1, 7)]))


def test_pruned_weights_are_brought_up_to_date():
    layer, x = prune.random_unstructured(nn.GRU(3, 5), "weight_hh_l0", 0.5), frames(6, 1, 3)
    layer.weight_hh_l0_orig.data *= 3
    assert_close(stepped(Stream(layer), x), whole(layer, x))
    assert type(layer) is nn.GRU


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda m, x: m.rnn(x)[0].erfinv(), "erfinv in Network: gatewise has no such operation"),
        (lambda m, x: m.pool(m.rnn(x)[0].permute(1, 2, 0)), "MaxPool1d pool"),
        (lambda m, x: m.rnn(x)[0].mean(0), "depends on the length"),
        (lambda m, x: m.rnn(x)[0].softmax(1), "softmax in Network: it mixes"),
        (lambda m, x: m.rnn(x.flip(0))[0], "order"),
        (lambda m, x: m.rnn(x)[0].flip(0), "order"),
        (lambda m, x: m.rnn(x)[0][1:] - x[:-1], "sub in Network: it cuts"),
        (lambda m, x: m.rnn(x)[0][0], "mixes"),
        (lambda m, x: m.rnn(m.rnn(x)[0].transpose(0, 1))[0], "GRU rnn: it mixes"),
        (lambda m, x: m.rnn(x, m.rnn(x)[1])[0], "initial state"),
        (lambda m, x: m.same(m.rnn(x)[0].permute(1, 2, 0)), "Conv1d same: it is not causal"),
        (lambda m, x: functional.dropout(m.rnn(x)[0]), "at random"),
        (lambda m, x: m.rnn(x)[0] / x.size(0), "depends on the length"),
        (lambda m, x: m.rnn(x[-100:])[0], "slice in Network: it cuts the sequence"),
        (lambda m, x: m.rnn(x.split(800)[-1])[0], "it cuts the sequence"),
        (lambda m, x: x if x.sum() > 0 else -x, "control flow"),
    ],
)
def test_what_cannot_be_streamed_is_named(function, message):
    module = Network(function, rnn=nn.GRU(4, 4), pool=nn.MaxPool1d(2), same=nn.Conv1d(4, 4, 3, padding=1))
    with pytest.raises(ValueError, match=message):
        Stream(module)


def test_a_hook_is_not_ignored():
    layer = nn.Linear(2, 2)
    layer.register_forward_hook(lambda module, args, y: 2 * y)
    x = frames(3, 1, 2)
    assert_close(stepped(Stream(layer), x), whole(layer, x))


def test_a_refusal_lists_every_obstacle():
    module = Network(lambda m, x: m.rnn(x.erfinv())[0].digamma() + torch.rand_like(x), rnn=nn.GRU(4, 4))
    with pytest.raises(ValueError, match=r"(?s)erfinv.*digamma.*at random"):
        Stream(module)


@pytest.mark.parametrize("function", [lambda y: y.cumsum(0).sin(), lambda y: y.amax(0), lambda y: y.sum(0)])
def test_sums_over_time_so_far(function):
    module, x = Network(lambda m, x: function(m.rnn(x)[0]), rnn=nn.GRU(4, 4)), frames(6, 1, 4)
    expected = [whole(module, x[:end]).reshape(-1, 1, 4)[-1] for end in range(1, 7)]
    assert_close(stepped(Stream(module), x), np.stack(expected))


def running_mean(m, x):
    m.mean = 0.9 * m.mean + 0.1 * x
    m.hidden = m.cell(x - m.mean, m.hidden)
    return m.hidden


def previous_frame(m, x):
    change, m.last = x if m.last is None else x - m.last, x
    m.hidden = m.cell(change, m.hidden)
    return m.hidden


def leaky(m, x):
    y = m.cell(x, m.hidden)
    m.hidden = y / 2
    return y


def without_memory(m, x):
    return m.rnn(x.unsqueeze(0))[0][0] + m.cell(x)


@pytest.mark.parametrize("function", [running_mean, previous_frame, leaky, without_memory])
def test_a_module_that_is_called_frame_by_frame(function):
    parts = {"cell": nn.GRUCell(4, 4), "rnn": nn.GRU(4, 4), "mean": torch.zeros(4)}
    module, x = Network(function, **parts, hidden=None, last=None), frames(7, 2, 4)
    streamed = stepped(Stream(module, 2), x)
    assert module.hidden is None
    assert_close(streamed, np.stack([whole(module, frame) for frame in x]))


def test_a_wrong_capture_is_caught_on_random_frames(monkeypatch):
    monkeypatch.setitem(tracer.RULES, "tanh", gatewise.ops.sigmoid)
    with pytest.raises(ValueError, match="on random frames"):
        Stream(Network(lambda m, x: m.rnn(x)[0].tanh(), rnn=nn.GRU(4, 4)))
