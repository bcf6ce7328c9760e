import copy
import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from guarded import free_cores
from hypothesis import given, settings
from hypothesis import strategies as st
from streaming import assert_close, frames, stepped, whole

import gatewise
from gatewise import Stream, nn
from gatewise.backends.cpu.sequence.kernel import default_target
from gatewise.cells import CELLS
from gatewise.runtime import stream as runtime


@pytest.mark.parametrize("cell", [*CELLS, "Mamba"])
def test_steps_equal_the_whole_sequence_for_every_cell(cell):
    layer = (
        nn.Mamba(5, batch_first=False) if cell == "Mamba" else nn.Recurrent(cell, 5, 11, backend="reference")
    )
    x = frames(30, 1, 5)
    assert_close(stepped(Stream(layer), x), whole(layer, x))


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.nn.LSTM(7, 19, 2, proj_size=9),
        lambda: torch.nn.GRU(7, 70, bias=False, batch_first=True),
        lambda: torch.nn.RNN(7, 1, 3, nonlinearity="relu"),
        lambda: nn.Recurrent("peephole", 7, 6, 2, zoneout=0.3, dropout=0.5, backend="reference"),
    ],
)
def test_blocks_and_batches_equal_the_layer_in_eval_mode(make):
    layer, x = make(), frames(60, 53, 7)
    many, few = Stream(layer, batch=53), Stream(layer, batch=3)
    assert layer.training
    expected = whole(layer, x)
    assert_close(np.concatenate([many.run(x[:9]), stepped(many, x[9:12]), many.run(x[12:])]), expected)
    assert_close(few.run(x[:, :3]), expected[:, :3])


@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_a_million_steps_do_not_drift(kind):
    layer, x = kind(3, 8), frames(1_000_000, 1, 3)
    stream = Stream(layer)
    y = np.concatenate([stream.run(x[:-2000]), stepped(stream, x[-2000:])])
    # A stable model forgets, so float64 from a little earlier gives the true values anywhere.
    for start in (499_000, 999_000):
        expected = layer.double()(torch.from_numpy(x[start - 500 : start + 1000]).double())[0][500:]
        assert_close(y[start : start + 1000], expected.detach().numpy())


@pytest.fixture(scope="module")
def gru():
    return torch.nn.GRU(4, 6)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.sampled_from(["step", "run", "reset"]), st.permutations(range(5)), st.integers(0, 5))
    )
)
def test_rows_are_independent_streams(gru, actions):
    stream, seen = Stream(gru, batch=5), [np.empty((0, 4), np.float32)] * 5
    for seed, (action, order, count) in enumerate(actions):
        rows, x = order[:count], frames(1 if action == "step" else 3, count, 4, seed=seed)
        if action == "reset":
            stream.reset(rows)
        else:
            y = stream.step(x[0], rows=rows)[None] if action == "step" else stream.run(x, rows=rows)
        for at, row in enumerate(rows):
            seen[row] = seen[row][:0] if action == "reset" else np.concatenate([seen[row], x[:, at]])
            if action != "reset":
                assert_close(y[:, at], whole(gru, seen[row][:, None])[-len(x) :, 0])


def test_state_is_read_stored_and_restored(gru):
    stream, x = Stream(gru, batch=2), frames(8, 2, 4)
    stream.run(x[:4])
    state, twins = (
        stream.state,
        [copy.copy(stream), copy.deepcopy(stream), pickle.loads(pickle.dumps(stream))],
    )
    assert_close(state[:, stream.model.state_columns["h_l0"]], whole(gru, x)[3])
    rest = stream.run(x[4:])
    stream.state = state
    for other in (stream, *twins):
        np.testing.assert_array_equal(other.run(x[4:]), rest)
    stream.reset(np.array([False, True]))
    assert stream.state.any(1).tolist() == [True, False]


def test_results_are_new_arrays_or_out():
    layer, x = torch.nn.GRU(4, 4), frames(5, 2, 4)
    stream, expected = Stream(layer, batch=2), whole(layer, x)
    first, out, strided, own = stream.step(x[0]), np.empty((2, 4), np.float32), x[0].T.copy().T, x[3].copy()
    assert stream.step(x[1].astype(np.float64).tolist(), out=out) is out
    assert stream.step(np.asfortranarray(x[2]), out=strided) is strided
    assert stream.step(own, out=own) is own
    assert_close(np.stack([first, out, strided, own, stream.step(x[4], out=out.copy())]), expected)


def test_a_step_into_out_allocates_nothing_and_others_keep_nothing(gru):
    stream, x, out = Stream(gru), frames(1, 4), np.empty((1, 6), np.float32)
    references = [sys.getrefcount(shared) for shared in (x, out, out.dtype)]
    steps = iter(range(-5, 200))
    tracemalloc.start()
    for _ in steps:
        stream.step(x, out)
    peak = tracemalloc.get_traced_memory()[1]
    for _ in range(100_000):
        stream.step(x)
    for _ in range(1000):
        stream.run(x[None], rows=[0])
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert peak == 0
    assert kept < 1000
    assert references == [sys.getrefcount(shared) for shared in (x, out, out.dtype)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.step(frames(2, 5)), r"shape \(2, 4\), not \(2, 5\)"),
        (lambda s: s.step(frames(1, 4)), "shape"),
        (lambda s: s.step(frames(1, 2, 4)), "shape"),
        (lambda s: s.run(frames(2, 4)), r"\(time, 2, 4\)"),
        (lambda s: s.step(None), "real numbers"),
        (lambda s: s.step(frames(2, 4) * 1j), "real numbers"),
        (lambda s: s.step(frames(2, 4), out=np.empty((2, 6))), "float32"),
        (lambda s: s.step(frames(2, 4), out=np.broadcast_to(np.float32(0), (2, 6))), "writeable"),
        (lambda s: s.step(frames(2, 4), rows=[1, 1]), "different"),
        (lambda s: s.step(frames(1, 4), rows=[2]), "0 to 1"),
        (lambda s: s.step(frames(1, 4), rows=[0.5]), "indices"),
        (lambda s: s.step(frames(2, 4), elapsed=1), "no input named 'elapsed'"),
        (lambda s: setattr(s, "state", frames(1, 6)), "shape"),
        (lambda s: Stream(s, batch=0), "positive"),
        (lambda s: Stream(s, batch=1 << 40), "limit"),
        (lambda s: Stream(s, precision="int4"), "int8"),
        (lambda s: Stream(3), "not a int"),
    ],
)
def test_bad_calls_raise_and_leave_the_state(gru, call, message):
    stream = Stream(gru, batch=2)
    stream.step(frames(2, 4))
    before = stream.state
    with pytest.raises((ValueError, TypeError), match=message):
        call(stream)
    np.testing.assert_array_equal(stream.state, before)


def test_tokens_out_of_range_leave_the_state():
    embedding, layer = torch.nn.Embedding(9, 4), torch.nn.GRU(4, 6)
    stream, tokens = Stream([embedding, layer], batch=2), np.array([[0, 8], [3, 3], [5, 1]])
    y = [stream.step(tokens[0]), stream.step(tokens[1, :, None].astype(np.uint8)), *stream.run(tokens[2:])]
    assert_close(np.stack(y), whole(layer, embedding(torch.from_numpy(tokens)).detach().numpy()))
    before = stream.state
    for call, bad in (
        (stream.step, [1, 9]),
        (stream.step, [-1, 0]),
        (stream.run, [[1, 2]] * 99 + [[1, 1 << 32]]),
    ):
        with pytest.raises(ValueError, match="out of the range 0 to 8"):
            call(np.array(bad))
    with pytest.raises(TypeError, match="integers"):
        stream.step(np.zeros(2))
    np.testing.assert_array_equal(stream.state, before)


def test_a_cells_own_inputs():
    @gatewise.cell(inputs={"gain": 2})
    def scaled(p, x, h, gain):
        return gatewise.ops.tanh(p.linear("ih", x) * gain[0] + h * gain[1])

    x, dt, gain = frames(6, 2, 3), abs(frames(6, 2, seed=1)), frames(6, 2, 2, seed=2)
    liquid, own = (
        nn.Recurrent("cfc", 3, 5, backend="reference"),
        nn.Recurrent(scaled, 3, 5, backend="reference"),
    )
    assert_close(Stream(liquid, 2).run(x, elapsed=dt), whole(liquid, x, elapsed=torch.from_numpy(dt)))
    assert_close(Stream(liquid, 2).step(x[0], elapsed=0.5), whole(liquid, x, elapsed=0.5)[0])
    assert_close(Stream(own, 2).run(x, gain=gain), whole(own, x, gain=torch.from_numpy(gain)))
    with pytest.raises(TypeError, match="needs gain="):
        Stream(own, 2).step(x[0])


def test_a_bidirectional_layer_runs_whole_sequences_only():
    embedding, layer = torch.nn.Embedding(9, 4), torch.nn.LSTM(4, 5, 2, bidirectional=True)
    stream, tokens = Stream([embedding, layer, torch.nn.Tanh()], batch=2), np.arange(14).reshape(7, 2) % 9
    with pytest.raises(ValueError, match=r"bidirectional.*not arrived"):
        stream.step(tokens[0])
    expected = np.tanh(whole(layer, embedding(torch.from_numpy(tokens)).detach().numpy()))
    assert_close(stream.run(tokens), expected)
    assert_close(stream.run(tokens), expected)


def test_streams_share_weights_that_no_longer_follow_the_module():
    layer, x = torch.nn.LSTM(64, 64), frames(200, 1, 64)
    first, expected = Stream(layer), whole(layer, x)
    layer.reset_parameters()
    tracemalloc.start()
    streams = [Stream(first) for _ in range(4)]
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used < layer.weight_hh_l0.nbytes
    results = []
    threads = [threading.Thread(target=lambda s=s: results.append(stepped(s, x))) for s in streams]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(np.stack(results), np.stack([expected] * 4))


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 70), (600, 131)])
def test_int8_equals_a_product_with_rounded_weights(inputs, outputs):
    linear, x = torch.nn.Linear(inputs, outputs), frames(4, 1, inputs)
    linear.weight.data[0] = 1  # with x[1], the largest sum that there can be
    x[1], x[2] = 3, 0
    weight, bias = linear.weight.detach().double().numpy(), linear.bias.detach().numpy()
    scale = abs(weight).max(1, keepdims=True) / 127
    rounded = np.rint(weight / scale) * scale
    stream = Stream(linear, precision="int8")
    # Each input is rounded too, by at most half of one in 28,000 parts of the largest.
    bound = abs(rounded).sum(1) * abs(x).max(2, keepdims=True) / 56_000 + 1e-5
    assert (abs(stepped(stream, x) - (x @ rounded.T + bias)) <= bound).all()
    x[0, 0, -1] = np.nan
    assert np.isnan(stream.step(x[0])).all()


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_weights_too_large_for_the_cache_give_the_same_read_either_way(monkeypatch, precision):
    layer, x = torch.nn.LSTM(9, 75, 2), frames(6, 1, 9)
    expected = stepped(Stream(layer, precision=precision), x)
    monkeypatch.setattr(runtime, "default_target", lambda: replace(default_target(), l2_bytes=1024))
    np.testing.assert_array_equal(stepped(Stream(layer, precision=precision), x), expected)


@pytest.mark.parametrize("cpu", ["avx2", "sse"])
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_narrower_vectors_give_the_same(monkeypatch, precision, cpu):
    layer, x = torch.nn.GRU(9, 37), frames(5, 1, 9)
    expected = stepped(Stream(layer, precision=precision), x)
    monkeypatch.setenv("GATEWISE_CPU", cpu)
    assert_close(Stream(layer, precision=precision).run(x), expected)
    assert_close(stepped(Stream(layer, precision=precision), x), expected)


@pytest.mark.parametrize("precision", ["float32", "float16", "int8"])
@pytest.mark.parametrize("batch", [1, 9])
def test_threads_share_the_columns_of_a_row_or_the_rows_of_a_batch(batch, precision):
    layer, x = torch.nn.GRU(128, 256), frames(20, batch, 128)
    alone = Stream(layer, batch, precision=precision)
    with free_cores(2):
        shared = Stream(alone, batch, threads=2)
        found = np.concatenate([stepped(shared, x[:3]), shared.run(x[3:])])
    np.testing.assert_allclose(
        found, whole(layer, x), atol={"float32": 1e-5, "float16": 2e-3, "int8": 3e-2}[precision]
    )


def test_threads_step_different_rows_of_one_stream():
    layer, x = torch.nn.LSTM(64, 128), frames(400, 4, 64)
    stream = Stream(layer, batch=4)

    def one_row(row):
        return np.concatenate([stream.step(frame[row : row + 1], rows=[row]) for frame in x])

    with ThreadPoolExecutor(4) as pool:
        assert_close(np.stack(list(pool.map(one_row, range(4))), 1), whole(layer, x))
