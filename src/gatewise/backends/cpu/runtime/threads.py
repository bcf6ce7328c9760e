"""The threads that kernels run on: torch's pool where torch is loaded, and else a pool of our own.

A second spinning pool would fight torch's for the cores. A kernel is `run(first, stop, arguments)`, and a
pool is a function that calls it on ranges of members at the same time, as `torch_parallel_for` does. The
members of a call follow from its sizes and the thread setting; the threads that run them, from the free
cores.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from time import monotonic
from typing import TYPE_CHECKING, Any

from gatewise.backends.cpu import system
from gatewise.backends.cpu.runtime import jit, openmp
from gatewise.backends.cpu.runtime.load import LoadMeter
from gatewise.backends.cpu.runtime.pool_layout import LINE_WORDS, Slot
from gatewise.backends.cpu.target import KernelConfig, host

if TYPE_CHECKING:
    from llvmlite import ir

if sys.platform == "linux":
    from gatewise.backends.cpu.system.linux import on_all_cpus
else:
    on_all_cpus = nullcontext

MAX_THREADS = 256
# A few members cost little on fewer cores, so small settings give the same bits under any affinity or quota.
_MEMBERS_ANYWHERE = 4
_INT, _ADDRESS = ctypes.c_int64, ctypes.c_void_p
Kernel = ctypes.CFUNCTYPE(None, _INT, _INT, _ADDRESS)


def address_of(function: Any) -> int:
    return ctypes.cast(function, _ADDRESS).value or 0


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """With types of our own: the attributes of `ctypes.pythonapi` are shared with other libraries."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def keep_for_ever(value: object) -> None:
    """For code that may run while the interpreter shuts down."""
    python_function("Py_IncRef", None, ctypes.py_object)(value)


def symbols() -> dict[str, int]:
    """The addresses of the functions that kernels call."""
    if sys.platform == "win32":
        return {"yield_thread": address_of(ctypes.windll.kernel32.SwitchToThread)}
    return {"yield_thread": address_of(ctypes.CDLL(None).sched_yield)}


class _OwnPool:
    def __init__(self) -> None:
        target, words = host(), MAX_THREADS * LINE_WORDS

        def generate(module: "ir.Module") -> None:
            from gatewise.backends.cpu.runtime.thread_pool import emit_pool

            emit_pool(module, KernelConfig(target, 4), words)

        locks = {
            name: address_of(getattr(ctypes.pythonapi, name))
            for name in ("PyThread_acquire_lock", "PyThread_release_lock")
        }
        exports = ["pool_address", "serve", "parallel_for"]
        self.library = jit.link(jit.cached_object(target, "pool", generate), exports, symbols() | locks)
        keep_for_ever(self.library)
        self.words = (_INT * words).from_address(ctypes.CFUNCTYPE(_ADDRESS)(self.library["pool_address"])())
        self.parallel_for, self.size = openmp.ParallelFor(self.library["parallel_for"]), 1

    def _start_thread(self) -> bool:
        # A lock that is held from the start serves as a semaphore.
        lock, at = python_function("PyThread_allocate_lock", _ADDRESS)(), self.size * LINE_WORDS
        python_function("PyThread_acquire_lock", ctypes.c_int, _ADDRESS, ctypes.c_int)(lock, 0)
        self.words[at + Slot.LOCK] = lock
        start = python_function("PyThread_start_new_thread", ctypes.c_long, _ADDRESS, _ADDRESS)
        with on_all_cpus():
            return start(self.library["serve"], ctypes.addressof(self.words) + 8 * at) != -1

    def prepare(self, members: int, cores: int) -> None:
        """Calls use at most `cores` threads from now on. Where the system refuses more, they use fewer."""
        while self.size < min(members, cores, MAX_THREADS) and self._start_thread():
            self.size += 1
        self.words[Slot.THREADS] = min(self.size, cores)


_own_pool = cache(_OwnPool)


class _Scheduler:
    """Chooses the pool for a call, by the machine's state as it was a moment ago."""

    def __init__(self, *, forked: bool) -> None:
        self._forked, self._meter, self._policy = forked, LoadMeter(), openmp.WaitPolicy()
        self.cores = self.free = system.usable_cores()
        self.due = 0.0
        # For a number of members and torch's threads: the pool, or None, and its address.
        self._pools: dict[tuple[int, int], tuple[Any, int]] = {}

    def look(self) -> None:
        self.cores = system.usable_cores()
        free, self.due = self._meter.free_cores(self.cores), self._meter.due
        if free != self.free:
            self.free, self._pools = free, {}
        if not self._forked:
            self._policy.set(passive=openmp.torch_threads() > free)

    def pool(self, members: int) -> tuple[Any, int]:
        if monotonic() >= self.due:
            self.look()
        pools, key = self._pools, (members, openmp.torch_threads())
        if key not in pools:
            pool = self._choose(*key)
            pools[key] = pool, address_of(pool)
        return pools[key]

    def _choose(self, members: int, torch_threads: int) -> Any:
        if self.free == 1:
            return None
        # Each use of torch's pool waits for all of its threads.
        if min(members, self.free) <= torch_threads <= self.free and not self._forked and openmp.torch_pool():
            return openmp.torch_pool()
        with jit.lock:
            _own_pool().prepare(members, self.free)
            return _own_pool().parallel_for


_scheduler = _Scheduler(forked=False)


def _after_fork() -> None:
    """No pool survives a fork, and OpenMP's cannot be started again."""
    global _scheduler
    _scheduler = _Scheduler(forked=True)
    _own_pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def most_members(setting: int) -> int:
    """The members that a call may have, if the user has asked for so many threads."""
    return setting if setting <= _MEMBERS_ANYWHERE else min(setting, max(_scheduler.cores, _MEMBERS_ANYWHERE))


def run_on(members: int, kernel: Any, arguments: int | bytes) -> None:
    """Call a `Kernel` for all its members, with the GIL released."""
    if members == 1:
        # The operations of torch's between calls gain too if its threads stop spinning.
        if monotonic() >= _scheduler.due:
            _scheduler.look()
    elif pool := _scheduler.pool(members)[0]:
        pool(0, members, 1, kernel, arguments)
        return
    kernel(0, members, arguments)


def shared(function: Callable[..., Any], members: int, use_pool: Callable[[int], None]) -> Callable[..., Any]:
    """`function`, before each call of which `use_pool` is told the address of the pool, or 0 for none."""

    def call(*arguments: Any) -> Any:
        use_pool(_scheduler.pool(members)[1])
        return function(*arguments)

    return call
