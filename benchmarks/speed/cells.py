"""Every cell, forward plus backward, against its equations as an eager torch loop and as a JAX scan."""

from functools import partial
from types import SimpleNamespace

import torch
from torch.nn import functional

import gatewise
from benchmarks.speed import equations
from benchmarks.speed.timing import check, on_each_thread_count, race, table
from gatewise import nn
from gatewise.ops import sigmoid, tanh

B, T, H = 32, 100, 128
_COMMON = ("zeros", "tanh", "exp", "maximum", "cos", "sin", "concatenate")

TORCH = SimpleNamespace(
    **{name: getattr(torch, name) for name in (*_COMMON, "sigmoid", "relu")},
    softplus=functional.softplus,
    log_sigmoid=functional.logsigmoid,
    split=lambda x, parts: x.chunk(parts, -1),
    layer_norm=lambda x, gain, shift: functional.layer_norm(x, gain.shape, gain, shift),
)


@gatewise.cell(state=("h", "c"))
def retyped_lstm(p, x, h, c):
    i, f, g, o = p.linear("ih", x, parts=4) + p.linear("hh", h, parts=4)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def _with_gradients(forward, leaves, gradient):
    output = forward()
    return [output, *torch.autograd.grad(output, leaves, gradient)]


def _ours(layer, x, gradient, **arguments):
    return partial(_with_gradients, lambda: layer(x, **arguments)[0], [x, *layer.parameters()], gradient)


def eager_loop(prepare, parameters, x, xp=TORCH, size=H):
    state, items, step, *rest = prepare(xp, parameters, x, size)
    outputs = []
    for item in zip(*items, strict=True):
        state, output = step(state, item)
        outputs.append(output)
    return rest[0](torch.stack(outputs)) if rest else torch.stack(outputs)


def _jax(prepare, parameters, x, gradient):
    import jax
    import jax.numpy as jnp

    xp = SimpleNamespace(
        **{name: getattr(jnp, name) for name in _COMMON},
        **{name: getattr(jax.nn, name) for name in ("sigmoid", "relu", "softplus", "log_sigmoid")},
        split=lambda x, parts: jnp.split(x, parts, -1),
        layer_norm=lambda x, gain, shift: jax.nn.standardize(x, epsilon=1e-5) * gain + shift,
    )

    def network(x, *values):
        state, items, step, *rest = prepare(xp, dict(zip(parameters, values, strict=True)), x, H)
        outputs = jax.lax.scan(step, state, items)[1]
        return rest[0](outputs) if rest else outputs

    @jax.jit
    def both(gradient, *leaves):
        output, back = jax.vjp(network, *leaves)
        return [output, *back(gradient)]

    arguments = [jnp.asarray(tensor.detach().numpy()) for tensor in (gradient, x, *parameters.values())]
    return lambda: jax.block_until_ready(both(*arguments))


def _cell_rows(names, x, gradient):
    # The cells with matrix states are timed in `heads`, against faster peers.
    for name in (name for name in names if hasattr(equations, name)):
        layer, prepare = nn.Recurrent(name, H, H), getattr(equations, name)
        parameters = {key.removesuffix("_l0"): value for key, value in layer.named_parameters()}
        eager = partial(
            _with_gradients, partial(eager_loop, prepare, parameters, x), [x, *parameters.values()], gradient
        )
        contenders = {
            "gatewise": [_ours(layer, x, gradient)],
            "JAX": [_jax(prepare, parameters, x, gradient)],
        }
        expected = eager()
        for contender, (run,) in contenders.items():
            # Over 100 steps, a cell that is chaotic or has a kink lets rounding errors grow.
            check(f"{name} on {contender}", run(), expected, 2e-3)
        seconds = race(contenders | {"eager": on_each_thread_count(eager)})
        own = seconds["gatewise"]
        yield f"`{name}`", f"{own * 1e3:.3g}", f"{seconds['eager'] / own:.1f}", f"{seconds['JAX'] / own:.1f}"


def _option_rows(x, gradient):
    resets = torch.rand(T, B) < 0.05
    for name in ("lstm", "gru"):
        plain = nn.Recurrent(name, H, H)
        variants = {
            "plain": _ours(plain, x, gradient),
            "`recurrent_dropout`": _ours(nn.Recurrent(name, H, H, recurrent_dropout=0.25), x, gradient),
            "`resets`": _ours(plain, x, gradient, resets=resets),
            "`zoneout`": _ours(nn.Recurrent(name, H, H, zoneout=0.1), x, gradient),
        }
        if name == "lstm":
            retyped = nn.Recurrent(retyped_lstm, H, H)
            retyped.load_state_dict(plain.state_dict())
            variants["re-typed by a user"] = _ours(retyped, x, gradient)
            check("the re-typed LSTM", variants["re-typed by a user"](), variants["plain"]())
        for run in variants.values():
            run()
        seconds = race({label: [run] for label, run in variants.items()})
        yield from (
            (f"`{name}`", label, f"{seconds[label] / seconds['plain'] - 1:+.0%}")
            for label in list(variants)[1:]
        )


def run(names):
    torch.manual_seed(0)
    x, gradient = torch.randn(T, B, H, requires_grad=True), torch.randn(T, B, H)
    table(["Cell", "ms", "x eager torch", "x JAX scan"], _cell_rows(names, x, gradient))
    table(["Cell", "With", "Time over the plain layer"], _option_rows(x, gradient))
