"""Batches side by side on threads.

NumPy's loops use one core each, and they and the kernels release the GIL.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

from gatewise.backends.cpu.system import usable_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

_worker = threading.local()


def thread_count() -> int:
    """What one piece of work may use: torch's setting where torch is loaded, or `OMP_NUM_THREADS`, or all."""
    if getattr(_worker, "is_one", False):
        return 1
    if torch := sys.modules.get("torch"):
        return torch.get_num_threads()
    asked = os.environ.get("OMP_NUM_THREADS", "")
    return min(int(asked), usable_cores()) if asked.isdecimal() and int(asked) else usable_cores()


def in_parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    listed = list(items)
    threads = min(len(listed), thread_count())
    if threads < 2:
        return list(map(function, listed))
    from concurrent.futures import ThreadPoolExecutor

    with _blas().limit(limits=1), ThreadPoolExecutor(threads, initializer=_become_worker) as pool:
        return list(pool.map(function, listed))


def _become_worker() -> None:
    _worker.is_one = True


@cache
def _blas() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")
