"""Every built-in cell against its equations written out, and against finite differences."""

import copy
from functools import partial

import pytest
import torch
from cells import written_out
from support import (
    HIDDEN,
    INPUT,
    LENGTHS,
    LIKE_MLSTM,
    ROWS,
    STEPS,
    assert_close,
    map_state,
    normal,
    outcome,
    passes_gradcheck,
    random_state,
    recurrent,
    sequences,
    tensors_in,
    with_gradients,
)

from gatewise import nn
from gatewise.cells import CELLS

each_cell = pytest.mark.parametrize("name", CELLS)
each_backend = pytest.mark.parametrize("backend", [None, "reference"], ids=["kernels", "reference"])


def own_inputs(name, dtype=torch.float64):
    return {key: (torch.rand(STEPS, ROWS, dtype=dtype) + 0.1).requires_grad_() for key in CELLS[name].inputs}


def unsettled(layer):
    """Gains of 1 and shifts of 0 would hide a parameter that is used in the wrong place."""
    with torch.no_grad():
        for parameter in layer.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return layer


def assert_follows_equations(name, layer):
    x, hx, inputs = sequences(), random_state(layer, ROWS), own_inputs(name)
    expected = written_out.run(written_out.STEPS[name], layer, x, hx, LENGTHS, *inputs.values())[:2]
    assert_close(
        outcome(layer, x, hx, lengths=LENGTHS, **inputs), with_gradients(expected, x, hx, inputs, layer)
    )


@each_cell
@each_backend
def test_stacked_bidirectional_and_ragged(name, backend):
    layer = recurrent(name, num_layers=2, bidirectional=True, backend=backend)
    assert_follows_equations(name, unsettled(layer))


def test_the_keyboard_model_is_a_projected_cifg():
    layer = recurrent("cifg", proj_size=3)
    assert layer.output_size == 3
    assert_follows_equations("cifg", layer)


# At the usual sizes these have one head, or one point.
WIDER = {
    **{name: {"heads": 3} for name in ("mamba2", "gated_deltanet", "rwkv7")},
    # From an empty memory the norm cancels the input gate's bias, whose gradient is then mere rounding.
    "mlstm": {"heads": 3, "norm": False},
    "convlstm": {"grid": (2, 3)},
}


@pytest.mark.parametrize(
    ("name", "options"), [*((name, WIDER.get(name)) for name in CELLS), ("slstm", {"heads": 3})]
)
def test_float32_from_the_initial_state(name, options):
    layer = unsettled(nn.Recurrent(name, 12, 24, **options) if options else recurrent(name, torch.float32))
    x, inputs = normal(STEPS, ROWS, layer.input_size, dtype=torch.float32), own_inputs(name, torch.float32)
    exact, step = copy.deepcopy(layer).double(), written_out.STEPS[name]
    step = partial(step, **options) if name == "convlstm" else step
    zeros = map_state(torch.zeros_like, random_state(exact, ROWS))
    doubled = [value.double() for value in inputs.values()]
    expected = written_out.run(step, exact, x.double(), zeros, [STEPS] * ROWS, *doubled)[:2]
    expected = [tensor.float() for tensor in tensors_in(with_gradients(expected, x, inputs, exact))]
    assert_close(outcome(layer, x, **inputs), expected)


@pytest.mark.parametrize("name", [name for name in CELLS if name not in LIKE_MLSTM])
def test_gradcheck(name):
    layer = unsettled(recurrent(name, bidirectional=True))
    assert passes_gradcheck(
        layer, sequences(), random_state(layer, ROWS), lengths=LENGTHS, **own_inputs(name)
    )


@each_cell
def test_trace_shows_the_gates_and_states_of_the_equations(name):
    layer = recurrent(
        name, num_layers=2, bidirectional=True, backend="reference" if name in LIKE_MLSTM else None
    )
    x, hx, inputs = sequences(), random_state(layer, ROWS), own_inputs(name)
    with torch.no_grad():
        expected = written_out.run(written_out.STEPS[name], layer, x, hx, LENGTHS, *inputs.values())[2]
        assert_close(layer.trace(x, hx, lengths=LENGTHS, **inputs), expected)


@each_cell
def test_each_cell_names_its_paper(name):
    assert "(19" in CELLS[name].__doc__ or "(20" in CELLS[name].__doc__


@pytest.mark.parametrize(("name", "kind"), [("lstm", "LSTM"), ("gru", "GRU"), ("rnn", "RNN")])
def test_torchs_forms_have_its_parameters_and_initial_values(name, kind):
    ours = nn.Recurrent(name, INPUT, HIDDEN, 2, bidirectional=True)
    torch.manual_seed(0)
    theirs = getattr(torch.nn, kind)(INPUT, HIDDEN, 2, bidirectional=True)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_close(ours.state_dict(), theirs.state_dict(), tolerance=0)


def test_the_1997_cell_passes_its_gradient_on_unchanged():
    layer = recurrent("lstm1997")
    # Without the way round through h, only the path along the cell is left.
    torch.nn.init.zeros_(layer.weight_hh_l0)
    h, c = random_state(layer, ROWS)
    _, (_, last) = layer(torch.randn(500, ROWS, INPUT, dtype=torch.float64, requires_grad=True), (h, c))
    assert torch.equal(torch.autograd.grad(last.sum(), c)[0], torch.ones_like(c))


def test_slstm_equals_its_unstabilised_form():
    layer, x = recurrent("slstm"), sequences()
    w = written_out.weights_of(layer)
    h = c = n = torch.zeros(ROWS, HIDDEN, dtype=torch.float64)
    for frame in x:
        i, f, g, o = written_out.both(w, frame, h).chunk(4, -1)
        c, n = f.sigmoid() * c + i.exp() * g.tanh(), f.sigmoid() * n + i.exp()
        h = o.sigmoid() * c / n
    assert_close(with_gradients(layer(x)[0][-1], x, layer), with_gradients(h, x, layer))


@pytest.mark.parametrize("name", ["slstm", "mlstm"])
@pytest.mark.parametrize("scale", [1e2, 1e4])
def test_xlstm_stays_finite_where_its_gates_would_overflow(name, scale):
    x = (sequences(torch.float32) * scale).detach().requires_grad_()
    layer = recurrent(name, torch.float32, backend="reference" if name == "mlstm" else None)
    assert all(tensor.isfinite().all() for tensor in tensors_in(outcome(layer, x)))


@pytest.mark.parametrize(("units", "heads"), [(5, 1), (48, 1), (64, 2), (100, 2), (131, 1), (256, 8)])
def test_a_head_has_32_units_or_the_next_size_that_fits(units, heads):
    assert nn.Recurrent("mlstm", 2, units).traced_layers()[0].state_shapes[0] == (
        heads,
        *[units // heads] * 2,
    )


@pytest.mark.parametrize("name", ["mlstm", "gated_deltanet"])
def test_heads_large_enough_for_the_tiled_kernels(name, tiled):
    layer = unsettled(nn.Recurrent(name, INPUT, 64, dtype=torch.float64))
    x, hx = sequences(), random_state(layer, ROWS)
    expected = written_out.run(written_out.STEPS[name], layer, x, hx, [STEPS] * ROWS)[:2]
    assert_close(outcome(layer, x, hx), with_gradients(expected, x, hx, layer))


def test_noise_for_each_row_reaches_the_tiled_kernels(tiled):
    layer, x = nn.Recurrent("gated_deltanet", INPUT, 64, dtype=torch.float64, input_dropout=0.3), sequences()

    def seeded(backend):
        layer.backend = backend
        torch.manual_seed(1)
        return outcome(layer, x)

    assert_close(seeded(None), seeded("reference"))


def test_the_lru_starts_on_its_ring():
    layer = nn.Recurrent("lru", 2, 500, r_min=0.9, r_max=0.99, max_phase=0.5)
    radii, phases = (-layer.nu_log_l0.exp()).exp(), layer.theta_log_l0.exp()
    assert 0.9 <= radii.min() < 0.902 < 0.988 < radii.max() <= 0.99
    assert 0 < phases.min() < 0.02 < 0.48 < phases.max() <= 0.5


def test_forget_bias_reaches_each_point_of_a_grid_and_each_head():
    zeros = torch.zeros(1, 12)
    for name, gate, options in (("convlstm", "f", {"grid": (2, 3)}), ("mlstm", "forget", {"heads": 3})):
        gates = nn.Recurrent(name, 12, 24, forget_bias=2.0, backend="reference", **options).trace(zeros)[0]
        assert_close(gates[gate].logit(), torch.full_like(gates[gate], 2.0))
        assert gates["o"].logit().max() < 1


def test_no_time_passing_leaves_the_liquid_state_as_it_is():
    layer = recurrent("ltc")
    hx = random_state(layer, ROWS)
    assert_close(layer(sequences(), hx, elapsed=0)[1], hx)


@pytest.mark.parametrize("name", ["ltc", "cfc"])
def test_elapsed_is_1_unless_given(name):
    layer, x = recurrent(name), sequences()
    assert_close(layer(x), layer(x, elapsed=torch.ones(STEPS, ROWS, 1)))
    with pytest.raises(RuntimeError, match=r"elapsed must have shape \(7, 4\)"):
        layer(x, elapsed=torch.ones(ROWS, STEPS))


def test_mistakes_in_names_list_the_choices():
    with pytest.raises(ValueError, match=r"no cell 'lsmt'; choose from .*lstm"):
        recurrent("lsmt")
    with pytest.raises(TypeError, match="no option 'steps'; its own options are: unfolds, positive"):
        recurrent("ltc", steps=3)
    with pytest.raises(TypeError, match="takes no input named 'elapsed'"):
        recurrent("gru")(sequences(), elapsed=1.0)
    with pytest.raises(ValueError, match="gru cannot take proj_size"):
        recurrent("gru", proj_size=3)


@pytest.mark.parametrize(
    ("name", "options", "kind", "message"),
    [
        ("ltc", {"unfolds": 0}, ValueError, "at least 1"),
        ("ltc", {"unfolds": [6]}, TypeError, "cannot be a list"),
        ("slstm", {"heads": 2}, ValueError, "divides 5, not 2"),
        ("mlstm", {"heads": 0}, ValueError, "divides 5, not 0"),
        ("rwkv7", {"heads": 2.5}, ValueError, "whole number"),
        ("lru", {"r_max": 1.0}, ValueError, "r_max < 1"),
        ("convlstm", {"grid": 5}, ValueError, "tuple of sizes"),
        ("convlstm", {"grid": (2, 1)}, ValueError, "grid's 2 points"),
    ],
)
def test_a_cells_own_options_are_checked(name, options, kind, message):
    with pytest.raises(kind, match=message):
        recurrent(name, **options)


@each_cell
def test_bias_false_leaves_out_biases(name):
    plain, without = (dict(recurrent(name, bias=bias).named_parameters()) for bias in (True, False))
    assert without.keys() < plain.keys()
