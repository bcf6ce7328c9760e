"""Users' cells, each against the same equations in torch."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
from cells import written_out
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    HIDDEN,
    INPUT,
    LENGTHS,
    ROWS,
    STEPS,
    assert_close,
    assert_identical,
    normal,
    outcome,
    random_state,
    recurrent,
    sequences,
    with_gradients,
)
from torch.nn import functional

import gatewise
from gatewise import Input, State, nn, ops
from gatewise.ops import concat, sigmoid, tanh


def assert_follows(cell, step, sizes=(INPUT, HIDDEN), backend=None, **inputs):
    layer = nn.Recurrent(cell, *sizes, bidirectional=True, dtype=torch.float64, backend=backend)
    x, hx = normal(STEPS, ROWS, sizes[0]), random_state(layer, ROWS)

    def with_no_gates(*args):
        output, *states = step(*args)
        return output.reshape(-1), states, {}

    expected = written_out.run(with_no_gates, layer, x, hx, LENGTHS, *inputs.values())[:2]
    assert_close(
        outcome(layer, x, hx, lengths=LENGTHS, **inputs), with_gradients(expected, x, hx, inputs, layer)
    )


each_backend = pytest.mark.parametrize("backend", [None, "reference"], ids=["kernels", "reference"])


@gatewise.cell(state=("h", "c"))
def retyped_lstm(p, x, h, c):
    i, f, g, o = p.linear("ih", x, parts=4) + p.linear("hh", h, parts=4)
    c = sigmoid(f) * c + sigmoid(i) * tanh(g)
    return sigmoid(o) * tanh(c), c


def test_a_retyped_lstm_gives_the_built_in_ones_bits():
    ours, built_in, x = pickle.loads(pickle.dumps(recurrent(retyped_lstm))), recurrent("lstm"), sequences()
    ours.load_state_dict(built_in.state_dict())
    assert_identical(outcome(ours, x), outcome(built_in, x))


@each_backend
def test_slices_joins_and_states_of_their_own_sizes(backend):
    @gatewise.cell(state={"h": State(), "past": State(7), "level": State(())})
    def cell(p, x, h, past, level):
        a = tanh(p.linear("a", concat([x[2:9], h, past[-3:], level]), size=11))
        h = a[:5] * a[3:8] + a[10] * concat([h[1:], h[:1]])
        return concat([h, a[9:]]), h, concat([past[2:], a[4:6]]), level / 2 + a.mean()

    def step(w, x, h, past, level):
        a = torch.tanh(w.weight_a @ torch.cat([x[2:9], h, past[-3:], level[None]]) + w.bias_a)
        h = a[:5] * a[3:8] + a[10] * h.roll(-1)
        return torch.cat([h, a[9:]]), h, torch.cat([past[2:], a[4:6]]), level / 2 + a.mean()

    assert_follows(cell, step, backend=backend)


@each_backend
@pytest.mark.parametrize("size", [1, 19])
def test_a_matrix_memory(backend, size):
    @gatewise.cell(state={"memory": State((3, "hidden_size"))})
    def cell(p, x, memory):
        key, query = p.linear("keys", x, parts=2, size=3)
        value = p.linear("value", x) - sigmoid(key) @ memory
        memory = sigmoid(p.parameter("decay", (3, 1))) * memory + 0.3 * tanh(key)[:, None] * value
        return concat([query @ memory, memory @ tanh(value), memory.mean(), memory[:, :1].sum(0)]), memory

    def step(w, x, memory):
        key, query = (w.weight_keys @ x + w.bias_keys).chunk(2)
        value = w.weight_value @ x + w.bias_value - key.sigmoid() @ memory
        memory = w.decay.sigmoid() * memory + 0.3 * torch.outer(key.tanh(), value)
        return torch.cat(
            [query @ memory, memory @ value.tanh(), memory.mean()[None], memory[:, :1].sum(0)]
        ), memory

    assert_follows(cell, step, (INPUT, size), backend)


@each_backend
def test_matrices_that_are_computed_shared_and_cut(backend):
    @gatewise.cell
    def cell(p, x, h):
        w, u = p.parameter("w", (HIDDEN, HIDDEN)), p.parameter("u", (INPUT + 2, HIDDEN))
        inner = tanh((w - w.T) @ h + x @ u[2:] + p.linear("fixed", p.parameter("b")))
        return tanh(inner @ w + w @ inner) * (h @ inner) / (1 + h @ h) + u.sum(0)

    def step(w, x, h):
        inner = torch.tanh((w.w - w.w.T) @ h + x @ w.u[2:] + w.weight_fixed @ w.b + w.bias_fixed)
        h = torch.tanh(inner @ w.w + w.w @ inner) * (h @ inner) / (1 + h @ h) + w.u.sum(0)
        return h, h

    assert_follows(cell, step, backend=backend)


@each_backend
def test_further_inputs_and_a_cell_inside_a_cell(backend):
    @gatewise.cell(inputs={"context": Input(3), "weight": Input()})
    def cell(p, x, h, context, weight):
        return h + weight * (gatewise.cells.gru(p, x * sigmoid(p.linear("mod", context, size=INPUT)), h) - h)

    def step(w, x, h, context, weight):
        h = h + weight * (
            written_out.gru(w, x * torch.sigmoid(w.weight_mod @ context + w.bias_mod), h)[0] - h
        )
        return h, h

    assert_follows(cell, step, backend=backend, context=normal(STEPS, ROWS, 3), weight=normal(STEPS, ROWS))
    with pytest.raises(TypeError, match="needs context= for each step"):
        recurrent(cell)(sequences(), weight=1)


@each_backend
def test_no_parameters_an_unused_state_and_a_constant_one(backend):
    @gatewise.cell(state=("total", "previous", "unused", "constant"))
    def cell(p, x, total, previous, unused, constant):
        return total + x * previous * constant, x, x.sum(), 2

    def step(w, x, total, previous, unused, constant):
        total = total + x * previous * constant
        return total, total, x, x.sum().expand(3), torch.full_like(x, 2)

    layer = nn.Recurrent(cell, 3, 3, backend=backend)
    x, hx = normal(STEPS, ROWS, 3), tuple(normal(1, ROWS, 3) for _ in range(4))
    expected = written_out.run(lambda *args: (step(*args)[0], step(*args)[1:], {}), layer, x, hx, LENGTHS)[:2]
    assert_close(outcome(layer, x, hx, lengths=LENGTHS), with_gradients(expected, x, hx))


@each_backend
def test_a_state_that_only_delays_what_also_feeds_a_product(backend):
    @gatewise.cell(state=("h", "last"))
    def cell(p, x, h, last):
        u = tanh(p.linear("in", x))
        return tanh(h * last + p.linear("out", u * u)), u

    def step(w, x, h, last):
        u = torch.tanh(w.weight_in @ x + w.bias_in)
        h = torch.tanh(h * last + w.weight_out @ (u * u) + w.bias_out)
        return h, h, u

    assert_follows(cell, step, backend=backend)


# Ours and torch's. The argument is a vector with values of both signs.
FUNCTIONS = [
    (ops.exp, torch.exp),
    (lambda a: ops.log(1 + a**2), lambda a: torch.log1p(a**2)),
    (lambda a: ops.sqrt(abs(a) + 1), lambda a: (a.abs() + 1).sqrt()),
    (ops.softplus, functional.softplus),
    (ops.log_sigmoid, functional.logsigmoid),
    (ops.silu, functional.silu),
    (ops.normalise, lambda a: functional.layer_norm(a, a.shape)),
    (lambda a: ops.clip(a, -0.5, 0.25), lambda a: a.clamp(-0.5, 0.25)),
    (lambda a: ops.maximum(a, 0.1) - ops.minimum(0.2, a), lambda a: a.clamp(min=0.1) - a.clamp(max=0.2)),
    (
        lambda a: ops.where((a > 0) & (a < 1) | ~(a >= -1), a, -2),
        lambda a: a.where((a > 0) & (a < 1) | (a < -1), -2),
    ),
    (lambda a: ops.relu(a) ** 1.5, lambda a: a.relu() ** 1.5),
    *(
        (same, same)
        for same in (
            lambda a: a**5 + a**0 + 2**a,
            lambda a: (a * a + 1) ** -2 + (a * a + 1) ** 0.5,
            lambda a: (a <= 0) * a + (a != 0) * 1 / (2 + a.tanh()),
            lambda a: torch.sigmoid(a) + functional.relu(a) * np.float64(0.5),
            lambda a: a - a.mean() + a.sum(-1),
        )
    ),
]


@each_backend
def test_every_operation(backend):
    @gatewise.cell
    def cell(p, x, h):
        a = p.linear("ih", x) + h
        return concat([ours(a) for ours, _ in FUNCTIONS]), np.float32(0.5) * np.tanh(a)

    def step(w, x, h):
        a = w.weight_ih @ x + w.bias_ih + h
        return torch.cat([theirs(a) for _, theirs in FUNCTIONS]), a.tanh() / 2

    assert_follows(cell, step, backend=backend)


MOVES = {
    "product": lambda weight, a, b, join: torch.tanh(weight @ a),
    "gate": lambda weight, a, b, join: torch.sigmoid(a) * b,
    "blend": lambda weight, a, b, join: (a - b) / 2,
    "rotate": lambda weight, a, b, join: join([a[2:], b[:2]]),
    "centre": lambda weight, a, b, join: a - b.mean(),
    "pick": lambda weight, a, b, join: torch.tanh(a * b[1]),
    "attend": lambda weight, a, b, join: torch.tanh(a[:, None] * b + weight).mean(0),
}


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.sampled_from(list(MOVES)), st.integers(1, 3), st.integers(1, 3)), min_size=3, max_size=8
    )
)
def test_any_chain_of_operations(moves):
    def equations(weight, join, *values):
        for move, a, b in moves:
            values = (*values, MOVES[move](weight, values[-a], values[-b], join))
        return values[-1] + values[-3], values[-1], values[-2]

    @gatewise.cell(state=("h", "c"))
    def cell(p, x, h, c):
        return equations(p.parameter("w", (9, 9)), concat, c, x, h)

    torch.manual_seed(0)
    assert_follows(cell, lambda w, x, h, c: equations(w.w, torch.cat, c, x, h), (9, 9))


def test_initial_values_options_and_resets():
    @gatewise.cell(state={"h": State(initial=2.0)})
    def cell(p, x, h, *, rate=0.5):
        p.parameter("bounded", 1000, init=(3, 4))
        return rate * h * p.parameter("fixed", init=1.5) + p.parameter(
            "drawn", init=lambda u: np.floor(u) - 1
        )

    layer = nn.Recurrent(cell, 1, 1, rate=2, backend="reference")
    assert 3 <= layer.bounded_l0.min() < 3.01 < 3.99 < layer.bounded_l0.max() <= 4
    output, _ = layer(torch.zeros(3, 1), resets=torch.tensor([False, False, True]))
    assert output.flatten().tolist() == [5, 14, 5]


def branches(p, x, h):
    if h.sum() > 0:  # here
        h = -h
    return h


def helper(value):
    return torch.digamma(value)  # here


MISTAKES = [
    (branches, "Python's `if`"),
    (lambda p, x, h: helper(h), "digamma: gatewise has no such operation"),
    (lambda p, x, h: max(h, 0), "use where or maximum"),  # here
    (lambda p, x, h: h.swish(), "cannot use 'swish'; gatewise.ops has .*sigmoid"),  # here
    (lambda p, x, h: np.cbrt(h), "cannot use 'cbrt'"),  # here
    (lambda p, x, h: math.exp(h), "no Python number"),  # here
    (lambda p, x, h: x + h, "sizes 10 and 5 do not broadcast"),  # here
    (lambda p, x, h: h * torch.ones(5, requires_grad=True), "declare it with p.parameter"),  # here
    (lambda p, x, h: torch.randn(5) * h, "drawn only once"),  # here
    (lambda p, x, h: h[:, 1:], "no batch axis"),  # here
    (lambda p, x, h: h.sum(1), "no batch axis"),  # here
    (lambda p, x, h: h[7], "out of range"),  # here
    (lambda p, x, h: h @ p.parameter("w", (4, 5)), "cannot be multiplied"),  # here
    (lambda p, x, h: p.linear("a", x) + p.linear("a", h), "weight_a has shape"),  # here
    (lambda p, x, h: p.parameter("w", init="zeros"), "init is a number"),  # here
    (lambda p, x, h: h.split([2, 2])[0], "no parts of sizes"),  # here
    (lambda p, x, h: [*h], "made with parts="),  # here
    (lambda p, x, h: (h, h, h), "returns 3 values for its 1 states"),  # here
    (lambda p, x, h: x, "do not broadcast"),  # here
    (lambda p, x: x, "takes 2 positional arguments"),  # here
]


@pytest.mark.parametrize(("equations", "message"), MISTAKES, ids=[message for _, message in MISTAKES])
def test_mistakes_point_at_the_users_line(equations, message):
    with pytest.raises(gatewise.CellError, match=message) as raised:
        recurrent(gatewise.cell(equations))
    assert f'File "{__file__}", line' in str(raised.value)
    assert str(raised.value).endswith("# here")


def test_declarations_that_would_mislead_are_refused():
    with pytest.raises(gatewise.CellError, match="must take h, dt"):
        gatewise.cell(inputs="dt")(lambda p, x, dt, h: h)
    with pytest.raises(gatewise.CellError, match="named otherwise"):
        gatewise.cell(inputs="lengths")(lambda p, x, h, lengths: h)
    with pytest.raises(gatewise.CellError, match="'f' is not one"):
        recurrent(gatewise.cell(keep="f")(lambda p, x, h: h))
    with pytest.raises(ValueError, match="an argument 'dropout' itself"):
        recurrent(gatewise.cell(lambda p, x, h, *, dropout=0.1: h))
    with pytest.raises(TypeError, match="needs the option rate="):
        recurrent(gatewise.cell(lambda p, x, h, *, rate: h))
    with pytest.raises(TypeError, match="a function under @gatewise"):
        recurrent(branches)


def value_and_gradient(function, x):
    x = x.clone().requires_grad_()
    y = function(x)
    return y, torch.autograd.grad((y * torch.arange(1, y.numel() + 1)).sum(), x, materialize_grads=True)


def as_a_cell(function, size):
    layer = nn.Recurrent(gatewise.cell(lambda p, x, h: (function(x), h)), size, 1, backend="reference")
    return lambda x: layer(x[None])[0][0]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def stopped(x):
    with torch.no_grad():
        constant = x * 1
    return x * constant


def aliased(x):
    y = x * 2
    same = y
    y += 1
    functional.relu(y, inplace=True)
    return same


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.where(x > 0, 0.1 * x),
        lambda x: x.split(2)[1] * x.split(2)[-1].sum(),
        lambda x: x.split([1, 4])[1],
        lambda x: x.chunk(2)[0] * x.chunk(2)[1].sum(),
        lambda x: x.clip(1, -1) * x,
        aliased,
        Reversed.apply,
        stopped,
        lambda x: x.sin().cumsum(0) * torch.arange(5),
        lambda x: (x % 2) * x.abs() ** x,
        lambda x: x.softmax(0) * x.max() + functional.layer_norm(x, (5,)),
        lambda x: torch.einsum("i,j->ij", x, x).T.flip(0).reshape(-1),
        lambda x: torch.view_as_real(torch.complex(x, x * x).exp()).flatten(),
        lambda x: functional.conv1d(x[None], x[None, None, :3], padding=1)[0],
        lambda x: x * x[x.argmax()],
    ],
)
def test_torchs_spelling_gives_torchs_value_and_gradient(function):
    x = torch.tensor([-2.0, -0.25, 1, 2, 3])
    assert_close(value_and_gradient(as_a_cell(function, 5), x), value_and_gradient(function, x))


def through_a_view(x):
    y = x * 1
    first = y[:2]
    first += 1
    return y


@pytest.mark.parametrize("function", [through_a_view, lambda x: x * ((x > 0) + (x > 1))])
def test_what_would_differ_from_torch_is_refused(function):
    with pytest.raises(gatewise.CellError, match=f'File "{__file__}", line'):
        as_a_cell(function, 5)


def test_a_layer_can_be_built_without_gradients():
    with torch.inference_mode():
        assert as_a_cell(lambda x: 2 * x, 1)(torch.ones(1)).item() == 2


GAIN = 1.0


@gatewise.cell
def scaled(p, x, h, *, dt=1.0, width=1):
    return h + GAIN * dt * x + 0 * p.parameter("unused", width).sum()


def test_an_option_can_be_changed_and_a_new_layer_sees_a_changed_global(monkeypatch):
    layer, x = nn.Recurrent(scaled, 1, 1), torch.ones(1, 1)
    assert (layer.dt, layer(x)[0].item()) == (1, 1)
    layer.dt = 5.0
    assert (layer.dt, layer(x)[0].item()) == (5, 5)
    assert pickle.loads(pickle.dumps(layer))(x)[0].item() == 5
    with pytest.raises(ValueError, match="other parameters or states"):
        layer.width = 2
    monkeypatch.setitem(globals(), "GAIN", 3.0)
    assert nn.Recurrent(scaled, 1, 1)(x)[0].item() == 3
    assert copy.deepcopy(layer)(x)[0].item() == layer(x)[0].item() == 5


def test_with_zoneout_the_output_is_the_first_of_two_equal_states():
    cell = gatewise.cell(state=("h", "c"))(lambda p, x, h, c: (x, x))
    layer, hx = nn.Recurrent(cell, 1, 1, zoneout=0.25).eval(), (torch.tensor([[4.0]]), torch.tensor([[8.0]]))
    output, (h, c) = layer(torch.zeros(1, 1), hx)
    assert (output.item(), h.item(), c.item()) == (1, 1, 2)
    assert [value.item() for value in layer.trace(torch.zeros(1, 1), hx)[0].values()] == [1, 2]
