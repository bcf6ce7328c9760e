"""Dropouts, zoneout and initialisers. Masks are read off the results, then put into the equations."""

import math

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
    assert_identical,
    normal,
    outcome,
    passes_gradcheck,
    random_state,
    recurrent,
    sequences,
    tensors_in,
    twins,
    with_gradients,
)

from gatewise import nn
from gatewise.cells import CELLS

RATES = {"recurrent_dropout": 0.4, "input_dropout": 0.3, "weight_dropout": 0.2, "zoneout": 0.25}
STATE_SPACES = {"lru", "mamba", "mamba2", "gated_deltanet", "rwkv7"}
WITHOUT_MATRIX = {"indrnn", "mingru", "mlstm", "ltc", *STATE_SPACES}
REFUSED = {
    **dict.fromkeys(["recurrent_dropout", "weight_dropout", "orthogonal"], WITHOUT_MATRIX),
    **dict.fromkeys(
        ["forget_bias", "chrono"],
        frozenset({"rnn", "rnn_relu", "indrnn", "lstm1997", "ltc", "cfc", *STATE_SPACES}),
    ),
    "input_dropout": {"ltc"},
    "zoneout": set(),
}


@pytest.mark.parametrize(
    ("name", "extra"), [("lstm", {}), ("gru", {}), ("gru_cho", {}), ("cifg", {"proj_size": 3})], ids=str
)
def test_dropouts_only_thin_out_the_matrices(name, extra):
    """A mask that is the same at every step and spares the carried memory is a mask on a matrix's columns."""
    layer = recurrent(name, recurrent_dropout=0.4, input_dropout=0.3, weight_dropout=0.05, **extra)
    x, hx = sequences(), random_state(layer, ROWS)
    output, _ = layer(x, hx)
    expected, seen = [], set()
    for row in range(ROWS):
        w = written_out.weights_of(layer)
        ih, hh = torch.autograd.grad(output[:, row].sum(), [w.weight_ih, w.weight_hh], retain_graph=True)
        w.weight_ih, w.weight_hh = w.weight_ih * ih.any(0) / 0.7, w.weight_hh * (hh != 0) / 0.6 / 0.95
        states = [state[0, row] for state in tensors_in(hx)]
        expected.append(written_out.run_row(written_out.STEPS[name], w, x[:, row], states)[0])
        seen.add((tuple(ih.any(0).tolist()), tuple(hh.any(0).tolist())))
    assert all(len(set(masks)) > 1 for masks in zip(*seen, strict=True))
    assert_close(with_gradients(output, x, hx, layer), with_gradients(torch.stack(expected, 1), x, hx, layer))


def test_masks_drop_their_share_and_differ_between_directions():
    layer = recurrent("lstm", bidirectional=True, recurrent_dropout=0.4, input_dropout=0.3)
    x, hx = normal(2, 2000, INPUT), random_state(layer, 2000)
    output, _ = layer(x, hx)
    dx, dh = torch.autograd.grad(output.sum(), [x, hx[0]])
    assert (dh == 0).double().mean() == pytest.approx(0.4, abs=0.015)
    # An input is lost only where both directions drop it.
    assert (dx == 0).double().mean() == pytest.approx(0.3**2, abs=0.01)


def test_weight_dropout_drops_its_share_of_the_recurrent_matrix_alone():
    layer, x = recurrent("lstm", weight_dropout=0.3), sequences()
    runs = [outcome(layer, x)[1][1:] for _ in range(50)]
    shares = [(torch.stack(gradients) == 0).double().mean() for gradients in zip(*runs, strict=True)]
    assert shares == pytest.approx([0, 0.3, 0, 0], abs=0.025)


def with_kept_share(step, shares):
    def zoned(w, x, *states):
        _, new, gates = step(w, x, *states)
        share = next(shares)
        new = [torch.lerp(after, before, share) for after, before in zip(new, states, strict=True)]
        return new[0], new, gates

    return zoned


def test_zoneout_keeps_units_at_random_in_training():
    layer, x = recurrent("lstm", zoneout=0.25), normal(60, ROWS, INPUT)
    hx = random_state(layer, ROWS)
    output, state = layer(x, hx)
    kept = (output == torch.cat([hx[0], output[:-1]])).double()
    assert kept.mean() == pytest.approx(0.25, abs=0.04)
    assert kept.std(0).all()
    step = with_kept_share(written_out.lstm, iter(kept.transpose(0, 1).flatten(0, 1)))
    expected = written_out.run(step, layer, x, hx, [60] * ROWS)[:2]
    assert_close(with_gradients((output, state), x, hx, layer), with_gradients(expected, x, hx, layer))


def test_zoneout_takes_its_expectation_in_evaluation():
    layer, x = recurrent("gru", zoneout=0.25).eval(), sequences()
    hx = random_state(layer, ROWS)
    expected = written_out.run(
        with_kept_share(written_out.gru, iter(lambda: 0.25, None)), layer, x, hx, LENGTHS
    )
    assert_close(outcome(layer, x, hx, lengths=LENGTHS), with_gradients(expected[:2], x, hx, layer))


def test_dropouts_are_off_in_evaluation():
    ours, theirs = twins("LSTM")
    ours.recurrent_dropout = ours.input_dropout = ours.weight_dropout = 0.5
    x = sequences()
    assert not torch.allclose(ours(x)[0], theirs(x)[0])
    assert_close(outcome(ours.eval(), x), outcome(theirs, x))


def accepted_rates(name):
    return {option: rate for option, rate in RATES.items() if name not in REFUSED[option]}


@pytest.mark.parametrize("name", [name for name in CELLS if name not in LIKE_MLSTM])
def test_every_cell_takes_all_its_options_at_once_and_follows_the_seed(name):
    x, resets = sequences(), torch.rand(STEPS, ROWS) < 0.3

    def run(seed, backend=None):
        torch.manual_seed(0)
        layer = recurrent(name, num_layers=2, bidirectional=True, backend=backend, **accepted_rates(name))
        torch.manual_seed(seed)
        return outcome(layer, x, lengths=LENGTHS, resets=resets)

    assert_identical(run(1), run(1))
    assert_close(run(1), run(1, "reference"))
    assert not torch.equal(run(1)[0][0], run(2)[0][0])


def test_options_pass_gradcheck():
    layer = recurrent("lstm", bidirectional=True, **RATES)
    assert passes_gradcheck(layer, sequences(), random_state(layer, ROWS), lengths=LENGTHS)


@pytest.mark.parametrize("option", REFUSED)
def test_an_option_that_means_nothing_is_refused(option):
    value = {"orthogonal": True, "chrono": 10}.get(option, 0.5)
    for name in CELLS:
        if name in REFUSED[option]:
            with pytest.raises(ValueError, match=f"{option} means nothing for {name}"):
                recurrent(name, **{option: value})
        else:
            assert f"{option}={value}" in repr(recurrent(name, **{option: value}))


@pytest.mark.parametrize(
    "options",
    [
        {"zoneout": 1.5},
        {"recurrent_dropout": -0.1},
        {"input_dropout": True},
        {"weight_dropout": math.nan},
        {"forget_bias": math.inf},
        {"forget_bias": 1, "bias": False},
        {"chrono": 1},
        {"chrono": 10, "forget_bias": 1},
        {"backend": "gpu"},
    ],
    ids=str,
)
def test_values_that_make_no_sense(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        nn.LSTM(INPUT, HIDDEN, **options)


def test_a_rate_set_later_is_checked_too():
    layer = recurrent("mingru")
    with pytest.raises(ValueError, match="recurrent_dropout means nothing"):
        layer.recurrent_dropout = 0.5
    assert layer.recurrent_dropout == 0


def gates_at_rest(name, size, **options):
    """The gates of each direction for no input and no state, which their biases alone decide."""
    layer = nn.Recurrent(
        name, 1, size, bidirectional=True, backend="reference", dtype=torch.float64, **options
    )
    with torch.no_grad():
        for key, parameter in layer.named_parameters():
            parameter *= not key.startswith("weight")
        return layer.trace(torch.zeros(1, 1, dtype=torch.float64))


KEPT_SHARE = {
    **dict.fromkeys(["lstm", "peephole", "cifg", "layernorm_lstm", "convlstm"], lambda gates: gates["f"]),
    **dict.fromkeys(["gru_cho", "mingru"], lambda gates: 1 - gates["z"]),
    "gru": lambda gates: gates["z"],
    "slstm": lambda gates: gates["forget"],
}


@pytest.mark.parametrize("name", KEPT_SHARE)
def test_forget_bias_sets_how_much_is_kept(name):
    for gates in gates_at_rest(name, HIDDEN, forget_bias=2.0):
        assert_close(KEPT_SHARE[name](gates).logit(), torch.full((1, HIDDEN), 2.0, dtype=torch.float64))


@pytest.mark.parametrize("name", ["lstm", "gru", "cifg"])
def test_chrono_spreads_memory_times_evenly_up_to_the_lag(name):
    for gates in gates_at_rest(name, 300, chrono=100):
        times = 1 / (1 - KEPT_SHARE[name](gates))
        assert 2 <= times.min() < 5
        assert 97 < times.max() <= 100
        assert times.mean() == pytest.approx(51, abs=5)
        if "i" in gates:
            assert_close(gates["i"], 1 - gates["f"])


def test_orthogonal_applies_to_each_gates_block_and_again_on_reset():
    layer = nn.LSTM(INPUT, HIDDEN, 2, bidirectional=True, orthogonal=True, forget_bias=1.0).double()
    layer.reset_parameters()
    for _, weight_hh, bias_ih, bias_hh in layer.all_weights:
        blocks = weight_hh.reshape(4, HIDDEN, HIDDEN)
        assert_close(blocks @ blocks.mT, torch.eye(HIDDEN, dtype=torch.float64).repeat(4, 1, 1))
        assert (bias_ih + bias_hh).chunk(4)[1].tolist() == [1] * HIDDEN
