"""torch's OpenMP threads: running a kernel on them, and having them sleep while they wait."""

import ctypes
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

_INT, _ADDRESS = ctypes.c_int64, ctypes.c_void_p
ParallelFor = ctypes.CFUNCTYPE(ctypes.c_int32, _INT, _INT, _INT, _ADDRESS, _ADDRESS)
# Sleeping threads that are worth starting, beyond as many as torch has.
_MOST_EXTRA_THREADS = 16
# Threads wait passively for this long after the last request.
_LEASE_SECONDS = 5.0


def torch_threads() -> int:
    """0 until torch has been imported."""
    torch = sys.modules.get("torch")
    return torch.get_num_threads() if torch and hasattr(torch, "backends") else 0


@cache
def torch_pool() -> Any:
    """`torch_parallel_for`, or None. Only OpenMP runs all ranges at the same time, which a barrier needs."""
    torch = sys.modules["torch"]
    found = sorted(Path(torch.__file__ or "").with_name("lib").glob("*torch_cpu.[sd]*"))
    with suppress(IndexError, OSError, AttributeError):
        if torch.backends.openmp.is_available():
            return ParallelFor(("torch_parallel_for", ctypes.CDLL(str(found[0]))))
    return None


@cache
def _runtime() -> ctypes.CDLL | None:
    """Where the symbols of torch's OpenMP runtime are found."""
    with suppress(OSError):
        return ctypes.CDLL("libiomp5md" if sys.platform == "win32" else None)
    return None


class WaitPolicy:
    """OpenMP's threads spin while they wait, and so take the cores from those that they wait for.

    `OMP_WAIT_POLICY` is read only once, at the start. This switches it while the program runs.
    """

    def __init__(self) -> None:
        self._is_passive, self._changed = False, threading.Condition()
        self._crowd: threading.Thread | None = None
        self._blocktime = threading.local()

    def set(self, passive: bool) -> None:
        if not (passive or self._is_passive or vars(self._blocktime)):
            return
        with self._changed:
            self._is_passive = passive
            self._changed.notify()
            if hasattr(_runtime(), "kmp_set_blocktime"):
                self._set_blocktime(_runtime(), passive)
            elif passive and self._crowd is None and hasattr(_runtime(), "GOMP_parallel"):
                self._crowd = threading.Thread(
                    target=self._outnumber_cores,
                    args=(_runtime(), torch_threads()),
                    name="gatewise-passive-wait",
                    daemon=True,
                )
                # No more threads can be started at a limit on them, or while the interpreter shuts down.
                with suppress(RuntimeError):
                    self._crowd.start()

    def _set_blocktime(self, runtime: Any, passive: bool) -> None:
        """Intel's and LLVM's runtimes have a setting, for each calling thread's team."""
        saved = vars(self._blocktime)
        if passive:
            saved.setdefault("milliseconds", runtime.kmp_get_blocktime())
            runtime.kmp_set_blocktime(0)
        elif saved:
            runtime.kmp_set_blocktime(saved.pop("milliseconds"))

    def _outnumber_cores(self, runtime: Any, threads: int) -> None:
        """GNU's has none, but stops spinning while it has more threads than cores (see `GOMP_SPINCOUNT`).

        So this thread starts a team, which sleeps until this thread ends.
        """
        size = runtime.omp_get_num_procs() - threads + 2
        if 1 < size <= threads + _MOST_EXTRA_THREADS:
            runtime.GOMP_parallel(runtime.omp_get_thread_num, None, size, 0)
        with self._changed:
            while self._is_passive and self._changed.wait(_LEASE_SECONDS):
                pass
            self._crowd = None
