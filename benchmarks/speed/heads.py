"""Matrix states through `gatewise.scan`, against the fastest chunked torch form of each. It needs Linux.

python -m benchmarks.speed.heads [--cells gla ...] [--shape B T HEADS SIZE] [--threads 1] [--modes training]
"""

import argparse
import ctypes
import re
import statistics
import timeit
from functools import partial
from itertools import product
from pathlib import Path

import torch

import gatewise
from benchmarks.speed.matrix_states import RECURRENCES
from benchmarks.speed.timing import check, race, table, thread_counts, torch_threads
from gatewise.backends.cpu.runtime import pool

SHAPES = [(16, 128, 4, 32), (4, 1024, 4, 64), (1, 8192, 4, 64), (1, 512, 8, 128), (2, 256, 2, 256)]
CHUNKS = (16, 32, 64, 128)
MODES = ("inference", "training")


def _scanned(recurrence, *xs):
    _, batch, heads, size = xs[0].shape
    carries = [torch.zeros(batch, heads, *[size] * rank) for rank in recurrence.ranks or [2]]
    return gatewise.scan(recurrence.step, tuple(carries) if recurrence.ranks else carries[0], xs)[1]


def _results(forward, tensors, training):
    """The output and, in training, the inputs' gradients. The first of `tensors` is the output's."""
    gradient, *xs = tensors
    with torch.set_grad_enabled(training):
        output = forward(*xs)
        return [output, *torch.autograd.grad(output, xs, gradient)] if training else [output]


def _reordered(tensors, order):
    return [own.detach().movedim(order, (0, 1, 2)).contiguous().requires_grad_() for own in tensors]


def _resident_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_megabytes(run):
    """How far a call raises the process's resident memory, the buffers that gatewise keeps included."""
    pool._idle.clear()
    vars(pool._scratch).clear()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _resident_megabytes("VmRSS")
    run()
    return _resident_megabytes("VmHWM") - before


def _promising(runs):
    """The chunk sizes that come near the best in one call each."""
    seconds = {chunk: timeit.timeit(run, number=1) for chunk, run in runs.items()}
    return [
        chunk for chunk in sorted(runs, key=seconds.get)[:2] if seconds[chunk] < 1.3 * min(seconds.values())
    ]


def _rows(names, shapes, threads, modes, ratios):
    for name, (batch, steps, heads, size), mode in product(names, shapes, modes):
        torch.manual_seed(0)
        recurrence, shape, training = RECURRENCES[name], (steps, batch, heads, size), mode == "training"
        tensors = [torch.randn(shape), *(own.requires_grad_() for own in recurrence.draw(shape))]
        own = partial(_results, partial(_scanned, recurrence), tensors, training)
        laid_out = _reordered(tensors, recurrence.order)
        peers = {
            chunk: partial(_results, partial(recurrence.chunked, chunk=chunk), laid_out, training)
            for chunk in CHUNKS
            if steps % chunk == 0
        }
        check(name, _reordered(own(), recurrence.order), peers[min(peers)](), 1e-3)
        row = [f"`{name}`", batch, steps, f"{heads} x {size}", mode]
        for count in threads:
            with torch_threads(count):
                seconds = race({"own": [own]} | {chunk: [peers[chunk]] for chunk in _promising(peers)})
            ours, best = seconds.pop("own"), min(seconds, key=seconds.get)
            ratios.setdefault((mode, count), []).append(seconds[best] / ours)
            row += f"{ours * 1e3:.3g}", f"{seconds[best] / ours:.1f}"
        with torch_threads(threads[-1]):
            yield *row, best, f"{peak_megabytes(own):.0f}", f"{peak_megabytes(peers[best]):.0f}"


def run(names=tuple(RECURRENCES), shapes=SHAPES, threads=None, modes=MODES):
    threads, ratios = threads or thread_counts(), {}
    times = [label for count in threads for label in (f"ms, threads: {count}", "x chunked")]
    header = ["Cell", "B", "T", "Heads", "Mode", *times, "Best chunk", "MB", "MB, chunked"]
    table(header, _rows(names, shapes, threads, modes, ratios))
    summary = (
        (*key, f"{statistics.geometric_mean(own):.1f}", f"{min(own):.1f}") for key, own in ratios.items()
    )
    table(["Mode", "Threads", "Geometric mean", "Least"], summary)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speed.heads", description="Prints Markdown tables."
    )
    parser.add_argument("--cells", nargs="+", choices=RECURRENCES, default=list(RECURRENCES))
    parser.add_argument("--shape", nargs=4, type=int, action="append", metavar=("B", "T", "HEADS", "SIZE"))
    parser.add_argument("--threads", nargs="+", type=int, help="default: one, and all")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    arguments = parser.parse_args()
    run(arguments.cells, arguments.shape or SHAPES, arguments.threads, arguments.modes)
