"""Loops as researchers write them in torch, each with the same step in JAX."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn


class Case(NamedTuple):
    sizes: str
    step: Callable
    init: Any
    xs: Any
    weights: dict
    gradient: torch.Tensor
    # (weights, static) -> the step
    jax_step: Callable | None = None
    static: Any = None


def eager(step, init, xs, static=None):
    carry, ys = init, []
    for x in zip(*xs, strict=True) if isinstance(xs, tuple) else xs:
        carry, y = step(carry, x) if static is None else step(carry, x, static)
        ys.append(y)
    return carry, torch.stack(ys)


def _input(*shape):
    return torch.randn(shape, requires_grad=True)


def _weights(**modules):
    return dict(nn.ModuleDict(modules).named_parameters())


def _linear(w, name, x):
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def _gru(w, x, h):
    from jax import nn, numpy

    a, b = (
        numpy.split(own @ w[f"cell.weight_{side}"].T + w[f"cell.bias_{side}"], 3, -1)
        for own, side in ((x, "ih"), (h, "hh"))
    )
    keep = nn.sigmoid(a[1] + b[1])
    return (1 - keep) * numpy.tanh(a[2] + nn.sigmoid(a[0] + b[0]) * b[2]) + keep * h


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + 25 * ctx.saved_tensors[0].abs()) ** 2


def spiking(B=32, T=200, H=256):
    leak = torch.full([H], 0.9, requires_grad=True)

    def step(state, x):
        v, spike = state
        v = leak * v + x - spike.detach()
        spike = Spike.apply(v - 1)
        return (v, spike), spike

    def jax_step(w, _):
        from jax.lax import stop_gradient

        def step(state, x):
            v = w["leak"] * state[0] + x - stop_gradient(state[1])
            soft = (v - 1) / (1 + 25 * abs(v - 1))
            spike = (v > 1) + (soft - stop_gradient(soft))
            return (v, spike), spike

        return step

    init = torch.zeros(B, H), torch.zeros(B, H)
    return Case(
        f"B{B} T{T} H{H}", step, init, _input(T, B, H), {"leak": leak}, torch.randn(T, B, H), jax_step
    )


def bahdanau(B=32, T=30, L=30, H=128):
    query, key, score, cell = nn.Linear(H, H), nn.Linear(H, H), nn.Linear(H, 1, False), nn.GRUCell(2 * H, H)

    def step(h, x, memory):
        attention = score(torch.tanh(key(memory) + query(h)[:, None])).squeeze(-1).softmax(-1)
        h = cell(torch.cat([x, torch.bmm(attention[:, None], memory).squeeze(1)], -1), h)
        return h, h

    def jax_step(w, memory):
        from jax import nn, numpy

        keys = _linear(w, "key", memory)

        def step(h, x):
            attention = nn.softmax(_linear(w, "score", numpy.tanh(keys + _linear(w, "query", h)[:, None])), 1)
            h = _gru(w, numpy.concatenate([x, (attention * memory).sum(1)], -1), h)
            return h, h

        return step

    weights, sizes = _weights(query=query, key=key, score=score, cell=cell), f"B{B} T{T} H{H}, over {L}"
    return Case(
        sizes,
        step,
        torch.zeros(B, H),
        _input(T, B, H),
        weights,
        torch.randn(T, B, H),
        jax_step,
        _input(B, L, H),
    )


def rssm(B=16, T=50, H=128, N=32):
    into, cell, hidden, prior = (
        nn.Linear(N * N + 4, H),
        nn.GRUCell(H, H),
        nn.Linear(H, H),
        nn.Linear(H, N * N),
    )

    def step(state, x):
        (h, z), (action, gumbel) = state, x
        h = cell(F.silu(into(torch.cat([z, action], -1))), h)
        logits = prior(F.silu(hidden(h))).view(-1, N, N)
        probabilities = logits.softmax(-1)
        z = F.one_hot((logits + gumbel).argmax(-1), N) + probabilities - probabilities.detach()
        return (h, z.flatten(1)), h

    def jax_step(w, _):
        from jax import lax, nn, numpy

        def step(state, x):
            h = _gru(w, nn.silu(_linear(w, "into", numpy.concatenate([state[1], x[0]], -1))), state[0])
            logits = _linear(w, "prior", nn.silu(_linear(w, "hidden", h))).reshape(-1, N, N)
            soft = nn.softmax(logits)
            z = nn.one_hot((logits + x[1]).argmax(-1), N) + soft - lax.stop_gradient(soft)
            return (h, z.reshape(B, -1)), h

        return step

    init, xs = (
        (torch.zeros(B, H), torch.zeros(B, N * N)),
        (_input(T, B, 4), -torch.empty(T, B, N, N).exponential_().log()),
    )
    weights = _weights(into=into, cell=cell, hidden=hidden, prior=prior)
    return Case(f"B{B} T{T} H{H}, {N} x {N}", step, init, xs, weights, torch.randn(T, B, H), jax_step)


def kalman(B=32, T=100, N=8, M=4):
    weights = {"A": 0.9 * torch.eye(N) + 0.03 * torch.randn(N, N), "C": torch.randn(M, N) / N**0.5}
    weights = {
        name: own.requires_grad_()
        for name, own in (weights | {"Q": torch.eye(N) / 10, "R": torch.eye(M)}).items()
    }

    def update(w, solve, state, y):
        A, C, Q, R = (w[name] for name in "ACQR")
        mean, P = state[0] @ A.T, A @ state[1] @ A.T + Q
        gain = solve(C @ P @ C.T + R, C @ P).mT
        mean = mean + (gain @ (y - mean @ C.T)[..., None])[..., 0]
        return (mean, P - gain @ C @ P), mean

    def jax_step(w, _):
        from jax.numpy import linalg

        return lambda state, y: update(w, linalg.solve, state, y)

    def step(state, y):
        return update(weights, torch.linalg.solve, state, y)

    init = torch.zeros(B, N), torch.eye(N).repeat(B, 1, 1)
    return Case(
        f"B{B} T{T}, {N} states", step, init, _input(T, B, M), weights, torch.randn(T, B, N), jax_step
    )


class LayerNormGRU(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.input, self.hidden = nn.Linear(size, 3 * size), nn.Linear(size, 3 * size)
        self.input_norm, self.hidden_norm = nn.LayerNorm(3 * size), nn.LayerNorm(3 * size)

    def forward(self, h, x):
        a, b = self.input_norm(self.input(x)).chunk(3, -1), self.hidden_norm(self.hidden(h)).chunk(3, -1)
        keep = torch.sigmoid(a[1] + b[1])
        h = (1 - keep) * torch.tanh(a[2] + torch.sigmoid(a[0] + b[0]) * b[2]) + keep * h
        return h, h


def layer_norm_gru(B=32, T=100, H=128):
    def jax_step(w, _):
        from jax import nn, numpy

        def parts(name, x):
            normal = nn.standardize(_linear(w, name, x), epsilon=1e-5)
            return numpy.split(normal * w[f"{name}_norm.weight"] + w[f"{name}_norm.bias"], 3, -1)

        def step(h, x):
            a, b = parts("input", x), parts("hidden", h)
            keep = nn.sigmoid(a[1] + b[1])
            h = (1 - keep) * numpy.tanh(a[2] + nn.sigmoid(a[0] + b[0]) * b[2]) + keep * h
            return h, h

        return step

    cell = LayerNormGRU(H)
    weights = dict(cell.named_parameters())
    return Case(
        f"B{B} T{T} H{H}", cell, torch.zeros(B, H), _input(T, B, H), weights, torch.randn(T, B, H), jax_step
    )


def conv_lstm(B=4, T=10, C=16, S=32):
    convolution = nn.Conv2d(2 * C, 4 * C, 3, padding=1)

    def step(state, x):
        i, f, g, o = convolution(torch.cat([x, state[0]], 1)).chunk(4, 1)
        c = f.sigmoid() * state[1] + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), h

    init, shape = (torch.zeros(B, C, S, S), torch.zeros(B, C, S, S)), (T, B, C, S, S)
    weights = dict(convolution.named_parameters())
    return Case(f"B{B} T{T}, {C} x {S} x {S}", step, init, _input(*shape), weights, torch.randn(shape))


def lstm(B=32, T=100, H=128):
    cell = nn.LSTMCell(H, H)

    def step(state, x):
        h, c = cell(x, state)
        return (h, c), h

    init, weights = (torch.zeros(B, H), torch.zeros(B, H)), dict(cell.named_parameters())
    return Case(f"B{B} T{T} H{H}", step, init, _input(T, B, H), weights, torch.randn(T, B, H))


CASES = {case.__name__: case for case in (spiking, bahdanau, rssm, kalman, layer_norm_gru, conv_lstm, lstm)}
