"""Steps as researchers write them, and the Python loop that `gatewise.scan` has to equal."""

from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils import _pytree as pytree

import gatewise

T, B = 5, 3
CASES = {}


def loop(step, init, xs, static=None, reverse=False, steps=None):
    carry, ys = init, []
    times = range(steps or len(pytree.tree_leaves(xs)[0]))
    for t in reversed(times) if reverse else times:
        x = pytree.tree_map_only(torch.Tensor, lambda own, t=t: own[t], xs)
        carry, y = step(carry, x) if static is None else step(carry, x, static)
        ys.append(y)
    ys = ys[::-1] if reverse else ys
    return carry, pytree.tree_map(lambda *own: None if own[0] is None else torch.stack(own), *ys)


def tensors(value):
    found = sorted(pytree.tree_leaves_with_path(value), key=lambda pair: str(pair[0]))
    return [own for _, own in found if isinstance(own, torch.Tensor)]


def results_and_gradients(run, leaves, retain=True):
    torch.manual_seed(1)
    results = run()
    weights, loss = torch.Generator().manual_seed(2), 0
    for own in tensors(results):
        real = torch.view_as_real(own) if own.is_complex() else own
        loss = loss + (real * torch.randn(real.shape, generator=weights)).sum()
    leaves = [own for own in leaves if own.requires_grad]
    return (
        results,
        torch.autograd.grad(loss, leaves, materialize_grads=True, retain_graph=retain),
        torch.rand(1),
    )


def assert_equals_loop(case, tolerance=1e-9, **options):
    leaves = tensors((case.init, case.xs, case.static)) + case.weights
    arguments = case.step, case.init, case.xs, case.static
    plain = {name: value for name, value in options.items() if name != "backend"}
    expected = results_and_gradients(lambda: loop(*arguments, **plain), leaves)
    found = results_and_gradients(lambda: gatewise.scan(*arguments, **options), leaves)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


def rand(*shape, scale=1.0):
    return (torch.randn(shape) * scale).requires_grad_()


def build(name, rows=B, dtype=torch.float64):
    torch.manual_seed(0)
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        step, init, xs, weights, *static = CASES[name](rows)
    finally:
        torch.set_default_dtype(before)
    weights = [p for own in weights for p in (own.parameters() if isinstance(own, nn.Module) else [own])]
    return SimpleNamespace(step=step, init=init, xs=xs, static=static[0] if static else None, weights=weights)


def case(function):
    CASES[function.__name__] = function
    return function


@case
def lstm_cell(b):
    cell = nn.LSTMCell(4, 6)

    def step(state, x):
        h, c = cell(x, state)
        return (h, c), h

    return step, (rand(b, 6), rand(b, 6)), rand(T, b, 4), [cell]


class LayerNormGRU(nn.Module):
    def __init__(self, inputs, hidden):
        super().__init__()
        self.linear, self.norm = nn.Linear(inputs + hidden, 3 * hidden), nn.LayerNorm(3 * hidden)
        self.register_buffer("shift", torch.tensor(-1.0))

    def forward(self, h, x):
        reset, candidate, update = self.norm(self.linear(torch.cat([x, h], -1))).chunk(3, -1)
        update = torch.sigmoid(update + self.shift)
        h = update * torch.tanh(reset.sigmoid() * candidate) + (1 - update) * h
        return h, h


@case
def layer_norm_gru(b):
    module = LayerNormGRU(4, 5)
    return module, rand(b, 5), rand(T, b, 4), [module]


def delta_rule(S, x):
    q, k, v, decay, beta = x
    S = S * decay.exp()[..., None, None]
    S = S + k[..., None] * ((v - (S * k[..., None]).sum(-2)) * beta[..., None])[..., None, :]
    return S, torch.einsum("bhk,bhkv->bhv", q, S)


@case
def delta_net(b):
    xs = (
        rand(T, b, 2, 4),
        rand(T, b, 2, 4, scale=0.4),
        rand(T, b, 2, 5),
        rand(T, b, 2, scale=0.1),
        rand(T, b, 2),
    )
    return delta_rule, rand(b, 2, 4, 5), xs, []


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, v):
        ctx.save_for_backward(v)
        return (v > 0).to(v.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (v,) = ctx.saved_tensors
        return gradient / (1 + 10 * v.abs()) ** 2


@case
def spiking(b):
    recurrent, leak = nn.Linear(6, 6, bias=False), rand(6)

    def step(state, x):
        with torch.no_grad():
            reset = state["spike"] * 0.5
        v = (
            leak.sigmoid() * state["v"] * (1 - state["spike"].detach())
            + x
            + recurrent(state["spike"])
            - reset
        )
        spike = Spike.apply(v - 0.5)
        return {"spike": spike, "v": v}, (spike, v.data)

    return step, {"v": rand(b, 6), "spike": torch.zeros(b, 6)}, rand(T, b, 6), [recurrent, leak]


@case
def attention(b, length=7):
    query, key, score = nn.Linear(5, 4), nn.Linear(6, 4), nn.Linear(4, 1)
    cell = nn.GRUCell(8, 5)

    def step(h, x, static):
        memory, padding = static
        energy = score(torch.tanh(key(memory) + query(h).unsqueeze(1))).squeeze(-1)
        weights = energy.masked_fill(padding, -torch.inf).softmax(-1)
        h = cell(torch.cat([x, torch.bmm(weights[:, None], memory)[:, 0]], 1), h)
        return h, (h, weights)

    padding = torch.arange(length) > torch.randint(length, (b, 1))
    return step, rand(b, 5), rand(T, b, 2), [query, key, score, cell], (rand(b, length, 6), padding)


@case
def greedy_decoder(b):
    embedding, cell, head = nn.Embedding(9, 4), nn.RNNCell(6, 5), nn.Linear(5, 9)

    def step(state, x):
        token, h = state
        h = cell(torch.cat([embedding(token), x], -1), h)
        scores = head(h).log_softmax(-1)
        token = scores.argmax(-1)
        return (token, h), (token, scores[torch.arange(len(h)), token], scores.max(-1).values)

    return step, (torch.randint(9, (b,)), rand(b, 5)), rand(T, b, 2), [embedding, cell, head]


@case
def categorical_state(b):
    cell, prior = (
        nn.GRUCell(14, 5),
        nn.Sequential(nn.Linear(5, 6), nn.ELU(), nn.Dropout(0.25), nn.Linear(6, 12)),
    )

    def step(state, action):
        h, z = state
        h = cell(torch.cat([z.flatten(1), action], -1), h) + 0.1 * torch.randn_like(h)
        logits = prior(h).view(-1, 3, 4)
        z = torch.distributions.OneHotCategoricalStraightThrough(logits=logits).rsample()
        return (h, z), (z, logits)

    return step, (rand(b, 5), rand(b, 3, 4)), rand(T, b, 2), [cell, prior]


@case
def kalman(b):
    A, C, noise = rand(4, 4, scale=0.4), rand(2, 4), rand(2)

    def step(state, y):
        mean, P = state
        mean, P = mean @ A.T, A @ P @ A.T + 0.1 * torch.eye(4, dtype=P.dtype)
        S = C @ P @ C.T + torch.diag(noise.exp())
        K = torch.linalg.solve(S, C @ P).mT
        residual = y - mean @ C.T
        mean = mean + (K @ residual[..., None]).squeeze(-1)
        return (mean, P - K @ C @ P), (mean, torch.logdet(S))

    return step, (rand(b, 4), torch.eye(4).expand(b, 4, 4)), rand(T, b, 2), [A, C, noise]


@case
def conv_lstm(b):
    conv, norm = nn.Conv2d(3, 8, 3, padding=1), nn.GroupNorm(2, 8)

    def step(state, x):
        h, c = state
        i, f, g, o = norm(conv(torch.cat([x, h], 1))).chunk(4, 1)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        h = o.sigmoid() * c.tanh()
        return (h, c), F.max_pool2d(h, 2)

    return step, (rand(b, 2, 4, 6), rand(b, 2, 4, 6)), rand(T, b, 1, 4, 6), [conv, norm]


@case
def complex_state(b):
    size, angle, into = rand(5), rand(5), torch.randn(5, 4, dtype=torch.cdouble).requires_grad_()

    def step(h, x):
        h = torch.exp(-size.exp() + 1j * angle) * h + x.to(h.dtype) @ into.T
        return h, (h.real, (h * h.conj()).real, h.abs())

    return step, torch.randn(b, 5, dtype=torch.cdouble).requires_grad_(), rand(T, b, 4), [size, angle, into]


@case
def oscillator(b):
    frequency, norm = rand(4), nn.BatchNorm1d(4).eval()

    def step(phase, x):
        pull = torch.sin(phase[:, None, :] - phase[:, :, None]).mean(-1)
        phase = (phase + frequency + pull + norm(x)) % (2 * torch.pi)
        y = torch.zeros(len(x), 6, dtype=x.dtype)
        y[:, :4] = phase.cos().softmax(-1).cumsum(-1)
        y[:, 4:] += torch.atan2(x[:, :2], phase[:, 2:]).clamp(-1, 1)
        return phase, {"y": y, "none": None, "count": (x > 0).sum(-1)}

    return step, rand(b, 4), rand(T, b, 4), [frequency, norm]


@case
def inner_recurrences(b):
    cell, across = gatewise.nn.GRUCell(3, 4), nn.GRU(2, 3, batch_first=True)

    def step(h, x):
        total, _ = gatewise.scan(lambda s, own: (s.tanh() + own, None), h[:, :2], x.transpose(0, 1))
        h = cell(across(x)[0][:, -1] * total[:, :1], h)
        return h, h

    return step, rand(b, 4), rand(T, b, 6, 2), [cell, across]
