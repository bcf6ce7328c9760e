"""Packed batches, memory, growth with size, the first call and autocast."""

import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import torch
from torch.nn.utils.rnn import pack_padded_sequence

from benchmarks.speed.timing import check, on_each_thread_count, race, table
from gatewise import nn

LIBRARIES = {"gatewise": nn, "torch": torch.nn}


def _call(library, kind, shape, *, training=True, layers=1):
    batch, steps, features, hidden = shape
    torch.manual_seed(0)
    layer = getattr(LIBRARIES[library], kind)(features, hidden, layers)
    x = torch.randn(steps, batch, features, requires_grad=training)

    def run():
        with torch.set_grad_enabled(training):
            output = layer(x)[0]
        return torch.autograd.grad(output.sum(), [x, *layer.parameters()]) if training else output

    return run


def _in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def _peak_memory(library, kind, shape, training=True, layers=1):
    """What one call adds to the resident set at its peak, once code has been loaded. Linux only."""
    _call(library, kind, (shape[0], 4, *shape[2:]), training=training, layers=layers)()
    run = _call(library, kind, shape, training=training, layers=layers)
    Path("/proc/self/clear_refs").write_text("5")
    before = _megabytes("VmRSS")
    run()
    return _megabytes("VmHWM") - before


def _first_call(cache, training):
    os.environ["GATEWISE_CACHE"] = cache
    # torch's own first backward pass starts its engine.
    torch.autograd.grad((x := torch.ones(1, requires_grad=True)).sum(), x)
    run = _call("gatewise", "LSTM", (32, 100, 64, 64), training=training)
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _race(**contenders):
    for run in contenders.values():
        run()
    return race({name: [run] for name, run in contenders.items()})


def _memory_rows():
    shape = (32, 2000, 128, 128)
    for kind in ("LSTM", "GRU"):
        ours, theirs = (_in_new_process(_peak_memory, library, kind, shape) for library in LIBRARIES)
        yield f"Peak training memory, {kind} {shape}", f"{ours:.0f} MB; torch {theirs:.0f} MB"
    ours = _in_new_process(_peak_memory, "gatewise", "LSTM", shape, False, 3)
    yield (
        f"Inference memory, three LSTM layers {shape}",
        f"{ours:.0f} MB; one output is {4 * 32 * 2000 * 128 / 1e6:.0f} MB",
    )


def _growth_rows():
    base = (32, 200, 128, 128)
    for axis, larger in (("steps", (32, 2000, 128, 128)), ("batch", (320, 200, 128, 128))):
        seconds = _race(small=_call("gatewise", "LSTM", base), large=_call("gatewise", "LSTM", larger))
        small, large = (_in_new_process(_peak_memory, "gatewise", "LSTM", shape) for shape in (base, larger))
        growth = f"{seconds['large'] / seconds['small']:.1f}x the time, {large / small:.1f}x the memory"
        yield f"Ten times the {axis}, training LSTM {base}", growth


def _packed_call(library, kind, batch, hidden):
    torch.manual_seed(0)
    layer, lengths = getattr(LIBRARIES[library], kind)(hidden, hidden), torch.randint(25, 101, (batch,))
    x = pack_padded_sequence(torch.randn(100, batch, hidden), lengths, enforce_sorted=False)
    leaves, gradient = [x.data.requires_grad_(), *layer.parameters()], torch.randn_like(x.data)
    return lambda: torch.autograd.grad(layer(x)[0].data, leaves, gradient)


def _packed_rows():
    for batch, hidden in ((32, 64), (64, 128)):
        ratios = []
        for kind in ("LSTM", "GRU", "RNN"):
            ours, theirs = (_packed_call(library, kind, batch, hidden) for library in LIBRARIES)
            check(kind, ours(), theirs())
            seconds = race({"ours": [ours], "theirs": on_each_thread_count(theirs)})
            ratios.append(f"{kind} {seconds['theirs'] / seconds['ours']:.1f}x")
        yield f"Packed training against torch's packed, {(batch, 100, hidden, hidden)}", ", ".join(ratios)


def _first_call_rows():
    for training in (False, True):
        with tempfile.TemporaryDirectory() as cache:
            cold, warm = (_in_new_process(_first_call, cache, training) for _ in range(2))
        label = "forward and backward" if training else "inference"
        yield f"First call, LSTM {label}", f"{cold:.2f} s cold, {warm * 1e3:.0f} ms from the cache"


def _autocast_call(library, kind, shape, training, dtype):
    batch, steps, features, hidden = shape
    torch.manual_seed(0)
    layer = getattr(LIBRARIES[library], kind)(features, hidden)
    x, drawn = torch.randn(steps, batch, features, requires_grad=True), torch.randn(steps, batch, hidden)
    gradients = {torch.float32: drawn, torch.bfloat16: drawn.bfloat16()}

    def run():
        with torch.set_grad_enabled(training), torch.autocast("cpu", enabled=dtype is torch.bfloat16):
            output = layer(x)[0]
        leaves = [x, *layer.parameters()]
        return (
            [output, *torch.autograd.grad(output, leaves, gradients[output.dtype])] if training else [output]
        )

    return run


def _autocast_rows():
    for kind, shape in product(("LSTM", "GRU", "RNN"), ((32, 100, 256, 256), (20, 35, 650, 650))):
        row = [kind, ", ".join(map(str, shape))]
        for training in (True, False):
            call = partial(_autocast_call, kind=kind, shape=shape, training=training)
            plain = call("gatewise", dtype=torch.float32)
            ours, theirs = (call(library, dtype=torch.bfloat16) for library in LIBRARIES)
            check("autocast", ours(), call("torch", dtype=torch.float32)(), 2e-2)
            seconds = _race(plain=plain, ours=ours, theirs=theirs)
            row += (f"{seconds[name] / seconds['ours']:.2f}" for name in ("plain", "theirs"))
        yield row


def run():
    parts = (_packed_rows, _memory_rows, _growth_rows, _first_call_rows)
    table(["Measure", "Result"], (row for part in parts for row in part()))
    ratios = ["x our float32", "x torch's bfloat16"]
    header = [f"{use}, {ratio}" for use in ("Training", "Inference") for ratio in ratios]
    table(["Under autocast", "B, T, input, H", *header], _autocast_rows())
