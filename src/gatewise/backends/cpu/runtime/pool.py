"""Memory that is used again from call to call. Fresh pages can cost a third of a training step."""

import threading
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gatewise.backends.cpu.target import round_up

# The most that the pool, and each thread's scratch, keep between calls.
KEPT_BYTES = 256 << 20


def _aligned(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + 64, np.uint8)
    return memory[round_up(memory.ctypes.data, 64) - memory.ctypes.data :][:size]


class _Scratch(threading.local):
    size = 0
    room: tuple[int, Any] = (0, None)


_scratch = _Scratch()


def scratch(size: int) -> tuple[int, Any]:
    """The address of room for this thread's next call, and an object that has to be kept for that long."""
    if size <= _scratch.size:
        return _scratch.room
    memory = _aligned(size)
    if size <= KEPT_BYTES:
        _scratch.size, _scratch.room = size, (memory.ctypes.data, memory)
    return memory.ctypes.data, memory


# No lock: a buffer comes back whenever its last user is collected, which may be in the middle of `borrow`.
_idle: deque[NDArray[np.uint8]] = deque(maxlen=16)


def _give_back(memory: NDArray[np.uint8]) -> None:
    _idle.append(memory)
    with suppress(IndexError):
        while sum(map(len, list(_idle))) > KEPT_BYTES:
            _idle.popleft()


def borrow(size: int) -> NDArray[np.uint8]:
    """`size` bytes of garbage, which go back to the pool when the returned array is collected."""
    memory = None
    with suppress(IndexError):
        for _ in range(len(_idle)):
            candidate = _idle.pop()
            if size <= len(candidate) <= 2 * size:
                memory = candidate
                break
            _idle.appendleft(candidate)
    # Some room to spare serves the next ragged batch too. Pages that are never touched cost nothing.
    memory = _aligned(size + size // 4) if memory is None else memory
    loan = memory[:size]
    weakref.finalize(loan, _give_back, memory).atexit = False
    return loan
