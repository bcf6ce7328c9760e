"""The tiled kernels, which run large matrix states."""

from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from guarded import free_cores
from loops import assert_equals_loop, delta_rule, results_and_gradients
from torch.nn.utils.rnn import pack_padded_sequence

import gatewise
from gatewise import nn, ops
from gatewise.backends.cpu.tiled import kernel
from gatewise.graph.cell import State
from gatewise.graph.node import walk
from gatewise.nn._execution.launch import matrix_states
from gatewise.nn._execution.launch.tiled import TiledLaunch

T, HEADS, KEYS, VALUES = 19, 3, 72, 64


def rand(*shape, scale=1.0):
    return (torch.randn(shape, dtype=torch.float64) * scale).requires_grad_()


@pytest.fixture(autouse=True)
def launches(tiled):
    """Each test has to reach the tiled kernels, and threads share the smallest job."""
    matrix_states._prepared.cache_clear()
    spy = patch.object(TiledLaunch, "forward", autospec=True, side_effect=TiledLaunch.forward)
    with (
        spy as forward,
        patch.object(kernel, "_WORK_PER_THREAD", 1),
        free_cores(2),
    ):
        yield forward
    assert forward.called


def delta_case(rows):
    keys, values = (T, rows, HEADS, KEYS), (T, rows, HEADS, VALUES)
    # As a fused projection gives them: batch first, and side by side.
    q, k = rand(rows, T, HEADS, 2 * KEYS, scale=0.1).transpose(0, 1).chunk(2, -1)
    xs = q, k, rand(*values), rand(*keys[:3], scale=0.1), rand(*keys[:3], scale=0.5)
    return SimpleNamespace(
        step=delta_rule, init=rand(rows, HEADS, KEYS, VALUES), xs=xs, static=None, weights=[]
    )


@pytest.mark.parametrize(("rows", "threads"), [(1, 1), (1, 2), (1, 4), (2, 2), (5, 3)])
def test_rows_heads_and_columns_are_shared_among_threads(rows, threads, launches, set_threads):
    set_threads(threads)
    assert_equals_loop(delta_case(rows), reverse=rows == 2)
    launch = launches.call_args.args[0]
    assert launch.partition.members == threads
    assert launch.tiling.splits[0] == (HEADS, 1)


def test_small_states_shared_inputs_weights_and_a_norm_across_columns(set_threads):
    rate, mix = rand(HEADS, scale=0.1), rand(HEADS * VALUES, 5, scale=0.1)

    def step(carry, x, static):
        (S, n), (v, dt, b) = carry, x
        decay = torch.exp(-(dt * rate).abs())
        S = decay[..., None, None] * S + dt[..., None, None] * (
            F.normalize(v, dim=-1)[..., None] @ b[:, None, None, :]
        )
        n = decay[..., None] * n + b[:, None]
        y = torch.einsum("bhvk,bk->bhv", S, b * static) / (1 + n.square().sum(-1, keepdim=True))
        return (S, n), (F.rms_norm(y, [VALUES]).flatten(1) @ mix, n[..., 0], decay)

    set_threads(3)
    init, xs = (
        (rand(2, HEADS, VALUES, KEYS), rand(2, HEADS, KEYS)),
        (rand(T, 2, HEADS, VALUES), rand(T, 2, HEADS), rand(T, 2, KEYS)),
    )
    assert_equals_loop(
        SimpleNamespace(step=step, init=init, xs=xs, static=rand(2, KEYS), weights=[rate, mix])
    )


def test_a_product_with_an_outer_product_takes_no_cube_of_work(launches):
    def step(S, x):
        a, b, v, gate = x
        S = (
            S
            + S @ (a[..., None] @ b[..., None, :])
            + gate[..., None, None] * (v[..., None] * b[..., None, :])
        )
        return S, (S @ a[..., None])[..., 0]

    xs = *(rand(T, 2, 2, 32, scale=0.1) for _ in range(3)), rand(T, 2, 2)
    assert_equals_loop(SimpleNamespace(step=step, init=rand(2, 2, 32, 32), xs=xs, static=None, weights=[]))
    assert max(node.size for node in walk(launches.call_args.args[0].tiling.step.roots)) <= 32 * 32


def test_lengths_and_resets():
    case, resets = delta_case(3), torch.rand(T, 3) < 0.2

    def run(backend):
        return gatewise.scan(case.step, case.init, case.xs, None, [7, 0, T], resets, True, backend=backend)

    leaves = [case.init, *case.xs]
    torch.testing.assert_close(
        *(results_and_gradients(lambda b=b: run(b), leaves) for b in (None, "reference"))
    )


@gatewise.cell(state={"memory": State((2, 24, 24))})
def attention(p, x, memory):
    q, k, v = (part.reshape(2, 24) for part in p.linear("ih", x, parts=3))
    memory = ops.sigmoid(p.parameter("decay", (2, 24, 1))) * memory + k[:, :, None] * v[:, None, :]
    return p.linear("out", ops.normalise((q[:, :, None] * memory).sum(-2)).reshape(48)), memory


@pytest.mark.parametrize("layout", ["dense", "padded", "packed"])
def test_a_layer_in_both_directions(layout):
    layers = [
        nn.Recurrent(attention, 5, 48, bidirectional=True, batch_first=True, backend=b).double()
        for b in (None, "reference")
    ]
    layers[1].load_state_dict(layers[0].state_dict())
    x, lengths = rand(3, T, 5), torch.tensor([4, T, 11])
    with_holes = x.masked_fill((torch.arange(T) >= lengths[:, None])[..., None], torch.nan)

    def run(layer):
        if layout == "packed":
            output, state = layer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
            return output.data, state
        return layer(x) if layout == "dense" else layer(with_holes, lengths=lengths)

    found, expected = (
        results_and_gradients(lambda own=own: run(own), [x, *own.parameters()]) for own in layers
    )
    torch.testing.assert_close(found, expected)
