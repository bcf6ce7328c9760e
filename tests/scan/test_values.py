import pytest
import torch
from loops import CASES, B, T, assert_equals_loop, build, loop, rand, results_and_gradients

import gatewise
from gatewise.backends.cpu.sequence.kernel import program


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_equal_the_loop(name):
    assert_equals_loop(build(name))


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("name", CASES)
def test_the_batch_is_found_among_axes_of_the_same_size(name, rows):
    assert_equals_loop(build(name, rows), backend="reference")


def test_training_after_a_call_without_gradients():
    case = build("spiking", 6)
    with torch.no_grad():
        gatewise.scan(case.step, case.init, case.xs, backend="reference")
    assert_equals_loop(case, backend="reference")
    assert torch.is_grad_enabled()


def test_float32():
    assert_equals_loop(build("lstm_cell", dtype=torch.float32), 1e-5)


@pytest.mark.parametrize("name", ["lstm_cell", "categorical_state"])
def test_reverse(name):
    assert_equals_loop(build(name), reverse=True)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("backend", [None, "reference"])
def test_lengths_and_resets_equal_a_loop_over_each_segment(reverse, backend):
    case, lengths = build("layer_norm_gru"), [4, 0, 5]
    resets = torch.zeros(T, B, dtype=torch.bool)
    resets[2, 0] = resets[0, 2] = resets[4, 2] = True
    segments = [[(0, 2), (2, 4)], [], [(0, 4), (4, 5)]]

    def by_segments():
        finals, ys = list(case.init), torch.zeros(T, B, 5, dtype=torch.float64)
        for row, own in enumerate(segments):
            for start, stop in own[::-1] if reverse else own:
                h, y = loop(case.step, case.init[row, None], case.xs[start:stop, row, None], reverse=reverse)
                finals[row], ys[start:stop, row] = h[0], y[:, 0]
        return torch.stack(finals), ys

    def scanned():
        return gatewise.scan(case.step, case.init, case.xs, None, lengths, resets, reverse, backend=backend)

    leaves = [case.init, case.xs, *case.weights]
    torch.testing.assert_close(*(results_and_gradients(run, leaves) for run in (scanned, by_segments)))


def test_new_sizes_of_time_batch_and_static_compile_nothing():
    case = build("attention")
    assert_equals_loop(case)
    programs = program.cache_info().misses
    for rows, length in ((2, 11), (5, 40), (3, 4)):
        case.init, case.xs = rand(rows, 5).double(), rand(length, rows, 2).double()
        case.static = rand(rows, length, 6).double(), torch.zeros(rows, length, dtype=torch.bool)
        assert_equals_loop(case)
    assert program.cache_info().misses == programs


def test_changed_closure_values_take_effect():
    settings = {"rate": 0.5, "squash": torch.tanh, "weight": torch.ones(3), "power": 2}
    dropout = torch.nn.Dropout()

    def step(h, x):
        h = settings["squash"](settings["rate"] * h + dropout(x) ** settings["power"] * settings["weight"])
        return h, h

    init, xs = torch.zeros(2, 3), rand(4, 2, 3)
    changes = [{}, {"rate": 0.25}, {"rate": 0.1}, {"weight": rand(3)}, {"power": 3}, {"squash": torch.sin}]
    for at, change in enumerate([*changes, {}, {"weight": rand(2, 3)}]):
        settings |= change
        dropout.train(at < len(changes))
        runs = (lambda: gatewise.scan(step, init, xs, backend="reference"), lambda: loop(step, init, xs))
        torch.testing.assert_close(*(results_and_gradients(run, [xs]) for run in runs))


def test_a_schedule_of_a_number_compiles_once_more():
    init, xs = torch.ones(2, 3), torch.ones(4, 2, 3)
    for at in range(6):
        programs, rate = program.cache_info().misses, 1 / (at + 2)
        h, _ = gatewise.scan(lambda h, x, rate=rate: (h * rate * x, None), init, xs)
        torch.testing.assert_close(h, init * rate**4)
        assert at < 2 or program.cache_info().misses == programs


def test_without_inputs_carry_steps_or_rows():
    h, ys = gatewise.scan(lambda h, _: (2 * h, h), torch.ones(2, 1), None, steps=3)
    assert (h.tolist(), ys[:, 0, 0].tolist()) == ([[8], [8]], [1, 2, 4])
    assert gatewise.scan(lambda _, x: (None, x + 1), None, torch.ones(2, 3))[1].tolist() == [[2] * 3] * 2
    for steps, rows in ((0, 2), (3, 0)):
        h, ys = gatewise.scan(lambda h, x: (h + x, h), torch.ones(rows, 4), torch.ones(steps, rows, 4))
        assert (h.shape, ys.shape, h.sum()) == ((rows, 4), (steps, rows, 4), 4 * rows)


def test_the_gradient_of_a_gradient():
    case = build("layer_norm_gru")

    def second(run):
        (first,) = torch.autograd.grad(
            run(case.step, case.init, case.xs)[1].sum(), case.xs, create_graph=True
        )
        return torch.autograd.grad(first.square().sum(), case.weights)

    torch.testing.assert_close(second(gatewise.scan), second(loop))
