"""All threads against one, on an idle machine and beside a process that keeps a core busy."""

import os
import subprocess
import sys
import time
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

import gatewise
from benchmarks.speed.timing import table, torch_threads
from gatewise import nn

SETTLE_SECONDS, BURST_SECONDS, ROUNDS = 0.15, 0.25, 2


@contextmanager
def busy_process():
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def _mean_seconds(run, seconds):
    """The mean, since a median would hide the calls that stall."""
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        run()
        calls += 1
    return (time.perf_counter() - start) / calls


def _layer(batch, steps, size, training):
    layer, x = nn.LSTM(size, size), torch.randn(steps, batch, size)

    def run():
        with torch.set_grad_enabled(training):
            y = layer(x)[0]
        if training:
            y.sum().backward()

    return lambda threads: run


def _stream(batch, size):
    layer, frame = torch.nn.LSTM(size, size), np.ones((batch, size), np.float32)

    def with_threads(threads):
        stream = gatewise.Stream(layer, batch=batch, threads=threads)
        return lambda: stream.step(frame)

    return with_threads


def _ratio(with_threads, threads):
    seconds = {1: 0.0, threads: 0.0}
    for count in [1, threads] * ROUNDS:
        with torch_threads(count):
            run = with_threads(count)
            run()
            _mean_seconds(run, SETTLE_SECONDS)
            seconds[count] += _mean_seconds(run, BURST_SECONDS)
    return seconds[threads] / seconds[1]


def _command_ratio(arguments, threads):
    def seconds(count):
        start, environment = time.perf_counter(), os.environ | {"OMP_NUM_THREADS": str(count)}
        subprocess.run(
            [sys.executable, "-m", "gatewise", *arguments], env=environment, check=True, capture_output=True
        )
        return time.perf_counter() - start

    return seconds(threads) / seconds(1)


def run(command=None):
    """`command` is the arguments of a `gatewise` command to time as well."""
    threads = torch.get_num_threads()
    cases = {
        "LSTM training (16, 20, 64, 64)": _layer(16, 20, 64, True),
        "LSTM training (32, 100, 64, 64)": _layer(32, 100, 64, True),
        "LSTM training (20, 35, 650, 650)": _layer(20, 35, 650, True),
        "LSTM inference (1, 200, 256, 256)": _layer(1, 200, 256, False),
        "Stream, an LSTM of 512 units": _stream(1, 512),
        "Stream, 64 rows of 128 units": _stream(64, 128),
    }

    def both(measure, case):
        for neighbour in (nullcontext, busy_process):
            with neighbour():
                yield f"{measure(case, threads):.2f}"

    rows = [(name, _ratio, case) for name, case in cases.items()]
    rows += [(f"`gatewise {' '.join(command)}`", _command_ratio, command)] if command else []
    table(
        [f"Time on {threads} threads over time on one", "Idle machine", "Beside a busy process"],
        ((name, *both(measure, case)) for name, measure, case in rows),
    )
