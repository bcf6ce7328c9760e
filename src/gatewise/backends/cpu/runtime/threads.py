"""The one place that knows about this platform's threads.

Where the process has GNU OpenMP, as torch on Linux does, kernels run on that pool: a second spinning pool
would fight it for the cores. Elsewhere, and after a fork, which that pool does not survive, a call starts
plain threads.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Callable
from functools import cache

_forked = False


def _note_fork() -> None:
    global _forked
    _forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@cache
def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def _openmp() -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL("libgomp.so.1", mode=getattr(os, "RTLD_NOLOAD", 0))
    except OSError:
        return None
    library.GOMP_parallel.argtypes = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    library.GOMP_parallel.restype = None
    return library


def symbols() -> dict[str, int]:
    """The addresses of the functions that kernels call."""
    if sys.platform == "win32":
        pause = ctypes.windll.kernel32.SwitchToThread
    else:
        pause = ctypes.CDLL(None).sched_yield
    functions = {"yield_thread": pause}
    for name in ("omp_get_thread_num", "omp_get_num_threads"):
        # Without the pool these are never called, but the linker wants an address.
        functions[name] = getattr(_openmp(), name, pause)
    return {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}


def run_on(threads: int, run: Callable[[int, int, int], None], run_in_pool: int, arguments: int) -> None:
    """Call a kernel on up to `threads` threads, with the GIL released."""
    if not _forked and (pool := _openmp()):
        pool.GOMP_parallel(run_in_pool, arguments, threads, 0)
    else:
        _run_on_new_threads(threads, run, arguments)


def _run_on_new_threads(threads: int, run: Callable[[int, int, int], None], arguments: int) -> None:
    # Members wait for each other, so none may begin before the team's real size is known.
    helpers: list[threading.Thread] = []
    ready = threading.Event()

    def work(member: int) -> None:
        ready.wait()
        if member <= len(helpers):
            run(arguments, member, len(helpers) + 1)

    try:
        for member in range(1, threads):
            helper = threading.Thread(target=work, args=(member,), daemon=True)
            helper.start()
            helpers.append(helper)
    finally:
        ready.set()
        run(arguments, 0, len(helpers) + 1)
        for helper in helpers:
            helper.join()
