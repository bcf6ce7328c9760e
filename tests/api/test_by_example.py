"""Networks as people ship them, by an example of their inputs: as modules, scripted, and in ONNX files."""

import copy
import inspect
import pickle
from collections import deque

import einops
import numpy as np
import pytest
import torch
from streaming import assert_close, frames
from torch import nn
from torch.nn import functional

import gatewise
from gatewise import Stream

pytestmark = pytest.mark.filterwarnings("ignore")
STEPS = 12


class Denoiser(nn.Module):
    """Caches for convolutions, a recurrence across frequency in both directions, and one over time."""

    shapes, states = [(1, 2, 1, 9)], [(1, 2, 1, 9), (1, 5, 4)]

    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(2, 4, (2, 3), (1, 2), (0, 1))
        self.across, self.over = nn.GRU(4, 2, bidirectional=True), nn.GRU(4, 4)
        self.up = nn.ConvTranspose2d(4, 2, (1, 3), (1, 2), (0, 1), groups=2)

    def forward(self, x, cache, h):
        y = self.across(self.down(torch.cat([cache, x], 2))[:, :, 0].permute(2, 0, 1))[0]
        y, h = self.over(y.transpose(0, 1), h)
        return x * self.up(y.transpose(1, 2)[:, :, None]).tanh(), x, h


class EchoCanceller(nn.Module):
    """Two signals in and out, Fourier transforms, and a ring buffer."""

    shapes, states = [(1, 8), (1, 8)], [(4, 8), (1,)]

    def __init__(self):
        super().__init__()
        self.mask = nn.Linear(5, 5)

    def forward(self, x, far, ring, position):
        ring = ring.index_put([position.long()], far)
        echo = torch.fft.rfft(ring[(position.long() + 2) % 4])
        clean = torch.fft.irfft(torch.fft.rfft(x) - echo * self.mask(echo.abs()).sigmoid())
        return clean, functional.fold(x.view(1, 4, 2), (1, 6), (1, 4), stride=2), ring, (position + 1) % 4


class Attention(nn.Module):
    shapes, states = [(1, 1, 8)], [(1, 3, 8)]

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=True)

    def forward(self, x, memory):
        memory = self.layer(torch.cat([memory[:, 1:], x], 1))
        return self.attention(memory, memory, memory)[0], memory.tanh()


class Heads(nn.Module):
    shapes, states = [(1, 6)], [(1, 2, 3, 3)]

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(6, 18)

    def forward(self, x, memory):
        q, k, v = einops.rearrange(self.project(x), "b (n h d) -> n b h d", n=3, h=2)
        memory = 0.9 * memory + einops.einsum(k, v, "b h i, b h j -> b h i j")
        return einops.reduce(q[..., None] * memory, "b h i j -> b (h j)", "sum"), memory


class OnSelf(nn.Module):
    """A counter, a queue, a flag, and a buffer that is written in place."""

    shapes, states = [(1, 4)], []

    def __init__(self):
        super().__init__()
        self.count, self.is_first, self.past = 0, True, deque([torch.zeros(1, 4)] * 2, 2)
        self.register_buffer("mean", torch.ones(4))

    def forward(self, x):
        self.count += 1
        self.mean.add_((x[0] - self.mean) / (self.count + 1))
        self.past.append(2 * x if self.is_first else x)
        self.is_first = False
        return self.past[0] - self.mean if x.dim() == 2 else x


class Waveform(nn.Module):
    """For whole sequences, with strides over time: a frame is four samples."""

    shapes, states, time_axis = [(1, 1, 4)], [], 2

    def __init__(self):
        super().__init__()
        self.first, self.second, self.gru = nn.Conv1d(1, 3, 4, 2), nn.Conv1d(3, 4, 2, 2), nn.GRU(4, 4)
        self.up = nn.ConvTranspose1d(4, 1, 8, 4)

    def forward(self, x):
        y = self.second(self.first(functional.pad(x, (2, 0), mode="replicate")).relu())
        return self.up(self.gru(y.permute(2, 0, 1))[0].permute(1, 2, 0))[..., :-4]


class Spectrogram(nn.Module):
    """For whole sequences: a running mean, a dilated convolution, and a recurrence within each frame."""

    shapes, states, time_axis = [(1, 1, 1, 5)], [], 2

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, (2, 3), dilation=(3, 1), padding=(3, 1))
        self.across = nn.LSTM(4, 2, bidirectional=True, batch_first=True)

    def forward(self, x):
        x = x - x.cumsum(2) / torch.arange(1, x.shape[2] + 1)[:, None]
        return self.across(self.conv(x)[0, :, :-3].permute(1, 2, 0))[0][None].transpose(1, 2)


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@torch.no_grad()
def expected(module, inputs):
    module, inputs = copy.deepcopy(module), list(map(torch.from_numpy, inputs))
    if axis := getattr(module, "time_axis", None):
        return [np.stack(np.split(module(*(torch.cat(list(x), axis) for x in inputs)).numpy(), STEPS, axis))]
    states, found = list(map(torch.zeros, module.states)), []
    for frame in zip(*inputs, strict=True):
        results = as_tuple(module(*frame, *states))
        found.append(results[: len(results) - len(states)])
        states = results[len(found[-1]) :]
    return [torch.stack(own).numpy() for own in zip(*found, strict=True)]


def stream_of(module, inputs, route, folder):
    names, axis = list(inspect.signature(module.forward).parameters), getattr(module, "time_axis", None)
    state = dict(zip(names[len(inputs) :], range(-len(module.states), 0), strict=True))
    example = dict(zip(names, (x[0] for x in inputs), strict=False))
    zeros = tuple(map(torch.zeros, module.states))
    if route in ("module", "script"):
        source = torch.jit.script(module) if route == "script" else module
        return Stream(source, example=(*example.values(), *zeros), state=state, time_axis=axis)
    given = [torch.from_numpy(np.concatenate(x, axis) if axis else x[0]) for x in inputs]
    settings = {"input_names": names, "dynamic_axes": axis and {"x": {axis: "time"}}, "verbose": False}
    torch.onnx.export(module, (*given, *zeros), folder / "net.onnx", dynamo=route == "dynamo", **settings)
    return Stream(folder / "net.onnx", example=example, state=state, time_axis=axis)


@pytest.mark.parametrize(
    ("kind", "route"),
    [
        *((Denoiser, route) for route in ("script", "onnx")),
        *((EchoCanceller, route) for route in ("module", "dynamo")),
        (Attention, "script"),
        (Heads, "module"),
        (OnSelf, "module"),
        *((kind, route) for kind in (Waveform, Spectrogram) for route in ("module", "onnx")),
    ],
)
def test_a_stream_equals_its_source(kind, route, tmp_path):
    module = kind().eval()
    inputs = [frames(STEPS, *shape, seed=seed) for seed, shape in enumerate(module.shapes)]
    stream = stream_of(module, inputs, route, tmp_path)
    found = [
        as_tuple(stream.step(first, **dict(zip(stream.model.extra_inputs, others, strict=True))))
        for first, *others in zip(*inputs, strict=True)
    ]
    for ours, theirs in zip(zip(*found, strict=True), expected(module, inputs), strict=True):
        assert_close(np.stack(ours), theirs)


def test_several_outputs_in_a_saved_and_pickled_batch(tmp_path):
    module, (x, far) = EchoCanceller(), frames(2, STEPS, 3, 8)
    gatewise.save(stream_of(module, [x[:, :1], far[:, :1]], "module", tmp_path), tmp_path / "model")
    stream = Stream(tmp_path / "model", batch=3, threads=2)
    stream.run(x[:5], far=far[:5])
    found = pickle.loads(pickle.dumps(stream)).run(x[5:], far=far[5:])
    for ours, theirs in zip(found, expected(module, [x[:, 1:2], far[:, 1:2]]), strict=True):
        assert_close(ours[:, 1:2], theirs[5:])


def test_run_takes_the_sequence_as_the_source_does():
    module, x = Waveform(), frames(2, 1, 40)
    stream = Stream(module, 2, example=(x[..., :4],), time_axis=-1)
    assert_close(stream.run(x), module(torch.from_numpy(x)).detach().numpy())
    with pytest.raises(ValueError, match="Conv1d first: it strides over the frames"):
        Stream(module, example=(x[:1, :, :1],), time_axis=-1)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.Linear(3 + 5, 10)

    def forward(self, x, state):
        h, c = state
        keep, new = self.gates(torch.cat([x, h], 1)).chunk(2, 1)
        c = keep.sigmoid() * c + new
        return c, (c.tanh(), c)


@pytest.mark.parametrize("start", [None, 2.0])
def test_a_hand_written_cell_starts_from_zeros_or_from_its_example(start):
    cell, x, state = Cell(), frames(6, 1, 3), (torch.full((1, 5), start or 0.0),) * 2
    stream = (
        Stream(cell, example=(x[0], state), state={"state": 1}) if start else Stream(cell, example=(x[0],))
    )
    for frame in x:
        y, state = cell(torch.from_numpy(frame), state)
        assert_close(stream.step(frame), y.detach().numpy())


class Looped(Cell):
    def forward(self, x, state=None):
        state, found = state or (x.new_zeros(len(x), 5),) * 2, []
        for frame in x.unbind(1):
            y, state = super().forward(frame, state)
            found.append(y)
        return torch.stack(found, 1), state


def test_a_python_loop_over_time_streams_if_it_carries_its_state():
    class Forgetful(Looped):
        def forward(self, x):
            return super().forward(x)[0]

    module, x = Looped(), frames(2, 7, 3)
    stream = Stream(module, 2, example=(x,), time_axis=1)
    assert_close(stream.run(x), module(torch.from_numpy(x))[0].detach().numpy())
    with pytest.raises(ValueError, match="as a Python loop over time does"):
        Stream(Forgetful(), example=(x[:1, :1],), time_axis=1)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({}, "forward also takes cache, h: .* first value"),
        ({"state": {"memory": 1}}, "no input 'memory'; the inputs are: x, cache, h"),
        ({"constants": {"x": 1}, "state": {"x": 1}}, "is a constant"),
        ({"time_axis": 4}, "its time axis cannot be 4"),
    ],
)
def test_a_wrong_role_is_explained(roles, message):
    with pytest.raises(ValueError, match=message):
        Stream(Denoiser(), example={"x": frames(1, 2, 1, 9)}, **roles)


def test_the_start_of_a_state_is_that_of_one_stream():
    with pytest.raises(ValueError, match="one stream"):
        Stream(Heads(), 2, example=(frames(2, 6), frames(2, 2, 3, 3)), state={"memory": 1})


def test_a_torchscript_file_is_not_loaded_unasked(tmp_path):
    torch.jit.script(nn.Linear(2, 2)).save(tmp_path / "policy.pt")
    with pytest.raises(ValueError, match=r"can hold code.*torch\.jit\.load"):
        Stream(tmp_path / "policy.pt")
