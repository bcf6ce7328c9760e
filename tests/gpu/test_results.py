"""The Triton kernels under the interpreter, against the reference back end and torch's own layers."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import (
    LIKE_MLSTM,
    assert_close,
    normal,
    outcome,
    random_state,
    through_packing,
    twins,
    with_gradients,
)

import gatewise
from gatewise import Input, State, cells, nn, ops
from gatewise.backends.triton import loops, products, program, run
from gatewise.ops import concat, sigmoid, tanh

pytestmark = pytest.mark.usefixtures("watcher")
STEPS, LENGTHS = 3, [2, 3, 0, 1, 3]
ROWS = len(LENGTHS)


def floats(*shape):
    return normal(*shape, dtype=torch.float32)


def pair(cell, sizes=(6, 5), **options):
    ours, theirs = (nn.Recurrent(cell, *sizes, backend=name, **options) for name in ("triton", "reference"))
    theirs.load_state_dict(ours.state_dict())
    return ours, theirs


def assert_like_reference(cell, sizes=(6, 5), options=None, **arguments):
    ours, theirs = pair(cell, sizes, **options or {})
    x, hx = floats(STEPS, ROWS, sizes[0]), random_state(ours, ROWS)

    def seeded(layer):
        torch.manual_seed(1)
        return outcome(layer, x, hx, lengths=LENGTHS, **arguments)

    assert_close(seeded(ours), seeded(theirs))


@pytest.mark.parametrize("name", [name for name in cells.CELLS if name not in LIKE_MLSTM])
def test_every_cell(name, regime):
    assert_like_reference(name, options={"unfolds": 2} if name == "ltc" else {})


@pytest.mark.parametrize("name", ["RNN", "LSTM", "GRU"])
def test_packed_batches_in_both_directions_equal_torchs(name, regime, watcher):
    options = {"bidirectional": True, "batch_first": True, "dtype": torch.float32}
    options |= {"proj_size": 3} if name == "LSTM" else {"num_layers": 1 + (name == "RNN")}
    theirs = twins(name, 6, 5, **options)[1]
    ours = getattr(nn, name)(6, 5, backend="triton", **options)
    ours.load_state_dict(theirs.state_dict())
    x, hx = floats(3, STEPS, 6), random_state(ours, 3)
    assert_close(*(with_gradients(through_packing(m, x, hx, [1, 3, 2]), x, hx, m) for m in (ours, theirs)))
    assert watcher.launches


def test_resets_and_every_kind_of_noise(regime):
    noise = dict.fromkeys(("recurrent_dropout", "input_dropout", "weight_dropout", "zoneout"), 0.3)
    arguments = {"resets": torch.rand(STEPS, ROWS) < 0.4, "reset_state": floats(2, ROWS, 5)}
    assert_like_reference("gru", options={"bidirectional": True, **noise}, **arguments)


@pytest.mark.parametrize("name", ["lstm", "mamba"])
def test_inference_and_traces(name, regime):
    ours, theirs = pair(name)
    x = floats(STEPS, ROWS, 6)
    with torch.no_grad():
        assert_close(ours(x, lengths=LENGTHS), theirs(x, lengths=LENGTHS))
        assert_close(ours.trace(x[:, 0]), theirs.trace(x[:, 0]))


def test_nan_stays_in_the_padding_and_behind_a_reset():
    ours, theirs = pair("lstm")
    x = torch.randn(STEPS, 2, 6)
    x[0, 0], x[1:, 1] = torch.nan, torch.nan
    arguments = {"lengths": [3, 1], "resets": torch.tensor([[0, 0], [1, 0], [0, 0]]).bool()}
    (output, state), (expected, expected_state) = ours(x, **arguments), theirs(x, **arguments)
    assert output[0, 0].isnan().all()
    assert_close((output[1:], state), (expected[1:], expected_state))


def test_values_that_span_several_tiles(monkeypatch):
    @gatewise.cell(state={"h": State(), "memory": State((3, "hidden_size"))})
    def cell(p, x, h, memory):
        a = ops.normalise(p.linear("ih", x) + p.linear("hh", h))
        memory = memory * sigmoid(p.parameter("decay", (3, 1))) + x[:3][:, None] * a
        return tanh(memory.sum(0) + memory.sum(1).mean()), memory

    # Small tiles stand in for large layers, which the interpreter would take long over.
    monkeypatch.setattr(loops, "TILE", 64)
    monkeypatch.setattr(products, "_MOST_WIDTH", 16)
    monkeypatch.setattr(products, "_MOST_DEPTH", 16)
    monkeypatch.setattr(program, "_filling_rows", lambda stages: 2)
    for module in (program, run):
        monkeypatch.setattr(module, "LANES", 4)
    assert_like_reference(cell, (6, 19))


def test_a_batch_with_more_rows_than_processors(monkeypatch, watcher):
    monkeypatch.setattr(program, "_PROCESSORS", 1)
    assert_like_reference("rnn")
    assert {kernel.rows for kernel in watcher.launches if kernel.frame != "row_steps"} == {16}


@gatewise.cell(
    state={"h": State(), "past": State(7), "level": State((), initial=2.0)}, inputs={"by": Input()}
)
def cut_and_joined(p, x, h, past, level, by):
    a = tanh(p.linear("a", concat([x[2:], h, past[-3:], level]), size=11))
    h = a[:5] * a[3:8] + by * a[10] * concat([h[1:], h[:1]])
    return concat([h, p.linear("out", a, size=2)]), h, concat([past[2:], a[4:6]]), level / 2 + a.mean()


@gatewise.cell(state={"memory": State((3, "hidden_size"))}, inputs={"by": Input()})
def matrix_memory(p, x, memory, by):
    key, query = p.linear("keys", x, parts=2, size=3)
    memory = by * memory + 0.3 * tanh(key)[:, None] * (p.linear("value", x) - sigmoid(key) @ memory)
    return concat([query @ memory, memory.mean(), memory[:, :1].sum(0), memory[:, 1:3].sum(1)]), memory


@gatewise.cell(state=("h", "unused", "constant"), inputs={"by": Input()})
def shared_matrices(p, x, h, unused, constant, by):
    w, u = p.parameter("w", (5, 5)), p.parameter("u", (8, 5))
    inner = tanh((w - w.T) @ h + x @ u[2:] + p.linear("fixed", p.parameter("b")))
    return tanh(inner @ w + w @ inner) * constant + u.sum(0) * by, x.sum(), 2


@pytest.mark.parametrize(
    "cell", [cut_and_joined, matrix_memory, shared_matrices], ids=lambda cell: cell.__name__
)
def test_users_cells(cell, regime):
    assert_like_reference(cell, by=floats(STEPS, ROWS))


MOVES = [
    lambda w, a, b: tanh(w @ a),
    lambda w, a, b: sigmoid(a) * b,
    lambda w, a, b: concat([a[2:], b[:2]]),
    lambda w, a, b: a - b.mean(),
    lambda w, a, b: tanh(a * b[1]),
    lambda w, a, b: tanh(a[:, None] * b + w).mean(0),
]


@settings(max_examples=8, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(st.sampled_from(MOVES), st.integers(1, 3), st.integers(1, 3)), min_size=3, max_size=6)
)
def test_any_chain_of_operations(moves):
    @gatewise.cell(state=("h", "c"))
    def cell(p, x, h, c):
        values, w = [c, x, h], p.parameter("w", (5, 5))
        for move, a, b in moves:
            values.append(move(w, values[-a], values[-b]))
        return values[-1] + values[-3], values[-1], values[-2]

    torch.manual_seed(0)
    assert_like_reference(cell, (5, 5))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        *((getattr(ops, name), getattr(torch, name)) for name in ("tanh", "sigmoid", "exp", "log", "sqrt")),
        (ops.softplus, lambda a: torch.logaddexp(a, torch.zeros_like(a))),
        (lambda a: ops.maximum(a, 0.1), lambda a: a.clamp(min=0.1)),
        (lambda a: ops.where(a, 1 / -a, 3), lambda a: torch.where(a != 0, 1 / -a, 3)),
        (lambda a: (a < 1) + (a <= 1) * 2 + (a == 1) * 4, lambda a: (a < 1) + (a <= 1) * 2.0 + (a == 1) * 4),
    ],
)
def test_functions_keep_their_relative_accuracy_saturate_and_pass_nan_on(ours, theirs):
    sizes = torch.cat(
        [torch.logspace(-30, 1.9, 200), torch.linspace(0, 1, 41), torch.tensor([200, torch.inf])]
    )
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])[None]
    layer = nn.Recurrent(gatewise.cell(lambda p, x, h: (ours(x), h)), x.shape[1], 1, backend="triton")
    torch.testing.assert_close(layer(x)[0], theirs(x.double()).float(), rtol=1e-6, atol=0, equal_nan=True)


def test_bfloat16_rounds_only_the_factors_of_recurrent_products(watcher):
    ours, theirs = pair("lstm", dtype=torch.bfloat16)
    x = normal(STEPS, ROWS, 6, dtype=torch.bfloat16)
    # bfloat16 keeps 8 bits, and each result is rounded to them once more.
    assert_close(outcome(ours, x), outcome(theirs, x), tolerance=2**-6)
    assert sum("bfloat16" in kernel.text for kernel in watcher.launches) == 2
