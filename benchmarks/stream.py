"""Streams against ONNX Runtime: python -m benchmarks.stream [PART ...]. Prints Markdown tables."""

import argparse
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import product, starmap
from pathlib import Path

# ONNX Runtime sends usage reports unless it finds this when it loads.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import helper
from onnxruntime.quantization import quantize_dynamic

import gatewise
from benchmarks.speed.timing import SETTLE_SECONDS, check, race, table

SIZES = (16, 32, 64, 128, 256)
ROUNDS, CALLS = 5, 2000


def _floats(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def _bare_node(layer, folder, batch):
    """The layer as one ONNX node at fixed shapes that gives only its state: the least work for a runtime."""
    gatewise.save(layer, folder / "layer.onnx")
    graph = onnx.load(folder / "layer.onnx").graph
    (node,) = (node for node in graph.node if node.op_type in ("LSTM", "GRU"))
    states = ["h", "c"][: len(node.output) - 1]
    node.input[5:], node.output[:] = states, ["", *(f"next_{name}" for name in states)]
    inputs, outputs = (
        [
            helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, (1, batch, layer.hidden_size))
            for n in names
        ]
        for names in (["input", *states], node.output[1:])
    )
    weights = [tensor for tensor in graph.initializer if tensor.name in node.input]
    return helper.make_model_gen_version(
        helper.make_graph([node], "step", inputs, outputs, weights),
        opset_imports=[helper.make_opsetid("", 17)],
    )


def _plain_calls(session, x):
    names = [value.name for value in session.get_inputs()[1:]]
    wanted = [value.name for value in session.get_outputs()]
    feeds = {"input": x[None], **{name: np.zeros_like(x[None]) for name in names}}

    def step():
        feeds.update(zip(names, session.run(wanted, feeds), strict=False))
        return feeds["h"][0]

    return step


def _bound_calls(session, x):
    """Two bindings take turns, so that each call's state is the next one's without a copy."""
    names = [value.name for value in session.get_inputs()[1:]]
    states, bindings = np.zeros((2, len(names), 1, *x.shape), np.float32), []
    for before, after in (states, states[::-1]):
        binding = session.io_binding()
        binding.bind_cpu_input("input", x[None])
        for name, old, new in zip(names, before, after, strict=True):
            binding.bind_input(name, "cpu", 0, np.float32, old.shape, old.ctypes.data)
            binding.bind_output(f"next_{name}", "cpu", 0, np.float32, new.shape, new.ctypes.data)
        bindings.append((binding, after[0, 0]))

    def step():
        binding, output = bindings[0]
        session.run_with_iobinding(binding)
        bindings.reverse()
        return output

    return step


def _peer_settings(model, x):
    for threads, calls in product(sorted({1, os.cpu_count()}), (_plain_calls, _bound_calls)):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        yield calls(onnxruntime.InferenceSession(model.SerializeToString(), options), x)


def _quantised(model, folder):
    onnx.save(model, folder / "float32.onnx")
    quantize_dynamic(folder / "float32.onnx", folder / "int8.onnx")
    return onnx.load(folder / "int8.onnx")


def _percentiles(contenders, calls=CALLS):
    """For each of {name: [settings]}, p50 and p99 in µs over all rounds, at the setting with the best p50."""
    samples = {run: [] for settings in contenders.values() for run in settings}
    for _, (run, found) in product(range(ROUNDS), samples.items()):
        time.sleep(SETTLE_SECONDS)
        stamps = [time.perf_counter_ns()]
        for _ in range(calls):
            run()
            stamps.append(time.perf_counter_ns())
        found.extend(np.diff(stamps)[calls // 20 :] / 1000)
    return {
        name: min(tuple(np.percentile(samples[run], (50, 99))) for run in settings)
        for name, settings in contenders.items()
    }


def _own_settings(layer, x, precision):
    for threads in sorted({1, os.cpu_count()}):
        yield partial(gatewise.Stream(layer, len(x), precision=precision, threads=threads).step, x)


def _checked(layer, x, contenders, tolerance):
    expected = layer(torch.from_numpy(np.stack([x] * 3)))[0]
    contenders = {name: list(settings) for name, settings in contenders.items()}
    for name, settings in contenders.items():
        for run in settings:
            check(name, [run().copy() for _ in expected], expected, tolerance)
    return contenders


def _step_rows(folder, shapes):
    for kind, (batch, size) in product(("LSTM", "GRU"), shapes):
        layer, x = getattr(torch.nn, kind)(size, size), _floats(batch, size)
        peer = _peer_settings(_bare_node(layer, folder, batch), x)
        contenders = _checked(layer, x, {"peer": peer, "ours": _own_settings(layer, x, "float32")}, 1e-5)
        times = _percentiles(contenders, max(100, CALLS * 16 // (batch * size)))
        both = "{:.1f} / {:.1f}".format(*times["peer"]), "{:.2f} / {:.2f}".format(*times["ours"])
        yield kind, batch, size, *both, f"{times['peer'][0] / times['ours'][0]:.1f}"


def steps(folder):
    shapes = [*((1, size) for size in SIZES), *product((3, 32), (40, 200))]
    table(["Cell", "Batch", "H", "ONNX Runtime, p50 / p99 µs", "Stream", "Ratio"], _step_rows(folder, shapes))


def int8(folder):
    """ONNX Runtime has no GRU in int8."""

    def cell(layer, batch):
        x = _floats(batch, layer.hidden_size)
        peer = _peer_settings(_quantised(_bare_node(layer, folder, batch), folder), x)
        # Its 8-bit sums saturate on a processor without VNNI.
        contenders = _checked(layer, x, {"peer": peer}, 0.5)
        times = race(contenders | _checked(layer, x, {"ours": _own_settings(layer, x, "int8")}, 5e-2))
        return f"{times['ours'] * 1e6:.1f} µs, {times['peer'] / times['ours']:.1f}x"

    layers, batches = (torch.nn.LSTM(size, size) for size in (128, 256, 512, 1024)), (1, 8, 32)
    rows = ([layer.hidden_size, *(cell(layer, batch) for batch in batches)] for layer in layers)
    table(["LSTM in int8, H", *(f"Batch {batch}" for batch in batches)], rows)


def calls(folder):
    layer, x, out = torch.nn.GRU(32, 32), _floats(8, 1, 32), _floats(1, 32)
    one, many, frame, double = gatewise.Stream(layer), gatewise.Stream(layer, 100), x[0], x[0].astype(float)
    liquid = gatewise.Stream(gatewise.nn.Recurrent("cfc", 32, 32))
    ways = {
        "`step(x)`": lambda: one.step(frame),
        "`step(x, out)`": lambda: one.step(frame, out),
        "`step(x)` of float64": lambda: one.step(double),
        "`step(x, rows=[7])` of 100 streams": lambda: many.step(frame, rows=[7]),
        "`run` of 8 steps": lambda: one.run(x),
        "`step(x, elapsed=0.5)` of a CfC": lambda: liquid.step(frame, elapsed=0.5),
    }
    times = _percentiles({name: [run] for name, run in ways.items()})
    table(["GRU, H 32", "p50 µs", "p99 µs"], ([n, *(f"{t:.2f}" for t in both)] for n, both in times.items()))


def _seconds_to_first_output(path, cache):
    script = "import sys, numpy, gatewise; print(gatewise.Stream(sys.argv[1]).step(numpy.array([1]))[0, 0])"
    environment, start = {**os.environ, "GATEWISE_CACHE": str(cache)}, time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-uc", script, path], stdout=subprocess.PIPE, env=environment
    ) as run:
        float(run.stdout.readline())
        return time.perf_counter() - start


def start(folder):
    def rows():
        for cell, size, suffix in (
            ("lstm", 64, "safetensors"),
            ("layernorm_lstm", 256, "safetensors"),
            ("lstm", 64, "onnx"),
        ):
            layers = gatewise.nn.Recurrent(cell, size, size, 2)
            path = folder / f"{cell}.{suffix}"
            gatewise.save([torch.nn.Embedding(1000, size), layers, torch.nn.Linear(size, 1000)], path)
            caches = [tempfile.mkdtemp(dir=folder) for _ in range(3)]
            cold, warm = ([_seconds_to_first_output(path, cache) for cache in caches] for _ in range(2))
            yield f"2 x {size} {cell}, .{suffix}", *(f"{statistics.median(t):.2f}" for t in (warm, cold))

    table(["Language model of 1,000 tokens", "Warm cache, s", "Cold cache, s"], rows())


def _long_run(name, layer):
    """The largest differences over a million steps. Float64 shows how much the model amplifies rounding."""
    x = _floats(1_000_000, 1, 8)
    stream, found = gatewise.Stream(layer), np.empty((len(x), 1, 16), np.float32)
    for frame, out in zip(x, found, strict=True):
        stream.step(frame, out)
    with torch.no_grad():
        whole = layer(torch.from_numpy(x))[0].numpy()
        exact = layer.double()(torch.from_numpy(x).double())[0].numpy()
    return name, *(f"{np.abs(other - whole).max():.1e}" for other in (found, exact))


def drift(folder):
    layers = {cell: gatewise.nn.Recurrent(cell, 8, 16) for cell in gatewise.cells.CELLS}
    damped = layers["layernorm_lstm, recurrent gain 0.25"] = gatewise.nn.Recurrent("layernorm_lstm", 8, 16)
    damped.gain_hh_l0.detach().fill_(0.25)
    table(["Cell", "Stream - layer", "Layer in float64 - layer"], starmap(_long_run, layers.items()))


PARTS = {part.__name__: part for part in (steps, int8, calls, start, drift)}

if __name__ == "__main__":
    logging.disable(logging.WARNING)
    parser = argparse.ArgumentParser("python -m benchmarks.stream", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, help="default: all")
    with tempfile.TemporaryDirectory() as scratch:
        for chosen in parser.parse_args().only or PARTS:
            torch.manual_seed(0)
            PARTS[chosen](Path(scratch))
