"""Which threads run a kernel, and that its result does not depend on them."""

import os
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from guarded import free_cores
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, assert_identical, normal, outcome, twins

import gatewise
from gatewise.backends.cpu.runtime import load, threads
from gatewise.backends.cpu.sequence import partition
from gatewise.backends.cpu.stream import call
from gatewise.backends.cpu.system.counters import IdleTime


@pytest.fixture
def four_threads(set_threads):
    set_threads(4)


@pytest.mark.usefixtures("four_threads")
@pytest.mark.parametrize("together", [False, True])
def test_a_layer_gives_the_same_bits_on_any_number_of_free_cores(together, monkeypatch):
    monkeypatch.setattr(partition, "_better_together", lambda *_: together)
    (ours, theirs), found = twins("GRU", 32, 32), []
    x = normal(40 + together, 16, 32)
    for count in (1, 2, 3, 4):
        with free_cores(count):
            found.append(outcome(ours, x))
    assert_identical(found[1:], found[:1] * 3)
    assert_close(found[0], outcome(theirs, x))


@pytest.mark.parametrize("rows", [1, 12])
def test_a_stream_gives_the_same_bits_while_cores_come_and_go(rows, monkeypatch):
    monkeypatch.setattr(call, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(call, "_WEIGHTS_PER_THREAD", 1)
    layer, frames = torch.nn.GRU(32, 32), torch.randn(5, rows, 32)

    def outputs(counts):
        stream, found = gatewise.Stream(layer, batch=rows, threads=4), []
        for count, frame in zip(counts, frames.numpy(), strict=True):
            with free_cores(count):
                found.append(stream.step(frame))
        return np.stack(found)

    alone = outputs([1] * 5)
    np.testing.assert_array_equal(outputs([4, 1, 3, 2, 4]), alone)
    np.testing.assert_allclose(alone, layer(frames)[0].detach(), atol=1e-5)


@pytest.mark.usefixtures("four_threads")
@given(members=st.integers(1, 9), free=st.integers(1, 5))
def test_each_member_runs_once_and_threads_never_outnumber_free_cores(members, free):
    ranges = []
    kernel = threads.Kernel(lambda first, stop, _: ranges.append((first, stop, threading.get_native_id())))
    with free_cores(free):
        threads.run_on(members, kernel, 0)
    assert [member for first, stop, _ in sorted(ranges) for member in range(first, stop)] == [*range(members)]
    assert len({thread for *_, thread in ranges}) == len(ranges) <= free
    assert max(stop - first for first, stop, _ in ranges) == -(-members // free)


@pytest.mark.parametrize(
    ("cpus", "own", "others", "expected"),
    [
        (2, 2, 0, 2),
        (2, 0.1, 0.2, 2),
        (2, 1, 1, 1),
        (2, 1.5, 0.5, 1),
        (2, 0.2, 1.8, 1),
        (8, 7, 1, 7),
        (8, 1, 3, 5),
    ],
)
def test_free_cores_are_those_that_others_leave(cpus, own, others, expected, monkeypatch):
    now = SimpleNamespace(seconds=0.0, free=0)
    system = SimpleNamespace(
        free_cores_now=lambda: now.free,
        idle_time=lambda: IdleTime((cpus - own - others) * now.seconds, cpus * now.seconds, cpus),
    )
    monkeypatch.setattr(load, "system", system)
    monkeypatch.setattr(
        load,
        "time",
        SimpleNamespace(
            process_time=lambda: own * now.seconds, monotonic=lambda: now.seconds, thread_time=lambda: 0
        ),
    )
    meter = load.LoadMeter()
    # Nothing has been counted yet, as always in a sandbox that hides the counters.
    assert meter.free_cores(cpus) == cpus
    now.seconds = 0.2
    assert [meter.free_cores(cpus) for _ in range(3)] == [cpus, expected, expected]
    # The others have just stopped, which the average does not show yet.
    now.free = cpus
    assert meter.free_cores(cpus) == cpus


BOUND = """
import ctypes, os, sys, threading, time
from pathlib import Path
from gatewise.backends.cpu import system
from gatewise.backends.cpu.runtime import load, openmp, threads

cpus = os.sched_getaffinity(0)
load.LoadMeter.free_cores = lambda *_: free

def threads_of(members):
    seen = {}
    note = threads.Kernel(lambda *_: seen.update({threading.get_native_id(): os.sched_getaffinity(0)}))
    threads._scheduler.look()
    threads.run_on(members, note, 0)
    return seen

def reaches(state, thread):
    while Path(f"/proc/self/task/{thread}/stat").read_text().rpartition(")")[2].split()[0] != state:
        torch.ones(1 << 17)
        time.sleep(0.01)

free = 2
own = threads_of(2)
import torch
assert len(os.sched_getaffinity(0)) == 1 and system.linux.allowed_cpus() == cpus
torch.set_num_threads(2)
shared = threads_of(2)
(worker,) = shared.keys() - own.keys()
assert set.union(*shared.values()) == cpus
reaches("R", worker)
free = 1
assert len(threads_of(2)) == 1
reaches("S", worker)
free = 2
assert threads_of(2) == shared
reaches("R", worker)
if not (child := os.fork()):
    os._exit(cpus not in threads_of(2).values())
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.skipif(
    sys.platform != "linux" or threads.system.usable_cores() < 2, reason="needs two of Linux's cores"
)
def test_bound_threads_are_found_after_a_late_import_and_sleep_while_cores_are_short():
    two = sorted(os.sched_getaffinity(0))[:2]
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    environment |= {"OMP_PROC_BIND": "true", "GOMP_SPINCOUNT": "infinite"}
    script = f"import os; os.sched_setaffinity(0, {two})\n{BOUND}"
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=300)
