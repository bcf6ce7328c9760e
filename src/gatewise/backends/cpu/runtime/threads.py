"""The threads that kernels run on: torch's pool where torch is loaded, and else a pool of our own.

A second spinning pool would fight torch's for the cores. A kernel is `run(first, stop, arguments)`, and a
pool is a function that calls it on ranges of members at the same time, as `torch_parallel_for` does.
"""

import ctypes
import os
import sys
from collections.abc import Callable
from enum import IntEnum, auto
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gatewise.backends.cpu.runtime import jit
from gatewise.backends.cpu.target import KernelConfig, host

if TYPE_CHECKING:
    from llvmlite import ir

MAX_THREADS, LINE_WORDS = 256, 16
_INT, _ADDRESS = ctypes.c_int64, ctypes.c_void_p
Kernel = ctypes.CFUNCTYPE(None, _INT, _INT, _ADDRESS)
_ParallelFor = ctypes.CFUNCTYPE(ctypes.c_int32, _INT, _INT, _INT, _ADDRESS, _ADDRESS)


class Slot(IntEnum):
    """The words of one thread in our own pool."""

    STATE = 0
    MEMBER, LOCK, FUNCTION, ARGUMENTS = auto(), auto(), auto(), auto()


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


@cache
def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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
        self.parallel_for, self.size = _ParallelFor(self.library["parallel_for"]), 1

    def grow(self, size: int) -> None:
        for member in range(self.size, size):
            # A lock that is held from the start serves as a semaphore.
            lock, at = python_function("PyThread_allocate_lock", _ADDRESS)(), member * LINE_WORDS
            python_function("PyThread_acquire_lock", ctypes.c_int, _ADDRESS, ctypes.c_int)(lock, 0)
            self.words[at + Slot.MEMBER], self.words[at + Slot.LOCK] = member, lock
            start = python_function("PyThread_start_new_thread", ctypes.c_long, _ADDRESS, _ADDRESS)
            if start(self.library["serve"], ctypes.addressof(self.words) + 8 * at) == -1:
                raise RuntimeError("cannot start another thread")
            self.size = member + 1


_own_pool = cache(_OwnPool)
_forked = False


def _after_fork() -> None:
    """No pool survives a fork, and OpenMP's cannot be started again."""
    global _forked
    _forked = True
    _own_pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@cache
def _torch_pool() -> Any:
    """Only OpenMP promises that all ranges run at the same time, which a barrier needs."""
    torch = sys.modules["torch"]
    found = sorted(Path(torch.__file__ or "").with_name("lib").glob("*torch_cpu.[sd]*"))
    try:
        return (
            _ParallelFor(("torch_parallel_for", ctypes.CDLL(str(found[0]))))
            if torch.backends.openmp.is_available()
            else None
        )
    except (IndexError, OSError, AttributeError):
        return None


def pool_for(members: int) -> Any:
    torch = sys.modules.get("torch")
    if torch and not _forked and torch.get_num_threads() >= members and (pool := _torch_pool()):
        return pool
    with jit.lock:
        _own_pool().grow(members)
    return _own_pool().parallel_for


def run_on(members: int, kernel: Any, arguments: int) -> None:
    """Call a `Kernel` for all its members, with the GIL released."""
    if members == 1:
        kernel(0, 1, arguments)
    else:
        pool_for(members)(0, members, 1, kernel, arguments)


def shared(function: Callable[..., Any], members: int, use_pool: Callable[[int], None]) -> Callable[..., Any]:
    """`function`, before each call of which `use_pool` is told the address of the pool, or 0 for none."""

    def call(*arguments: Any) -> Any:
        use_pool(address_of(pool_for(members)) if members <= cores() else 0)
        return function(*arguments)

    return call
