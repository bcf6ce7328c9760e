"""Windows: kernel32."""

import ctypes
import os
import struct
import sys

from gatewise.backends.cpu.system.counters import IdleTime

assert sys.platform == "win32"

_kernel32 = ctypes.WinDLL("kernel32")
_CURRENT_PROCESS, _TICKS_PER_SECOND = ctypes.c_void_p(-1), 10_000_000
_RELATION_CACHE, _INSTRUCTION_CACHE = 2, 1
# Of a SYSTEM_LOGICAL_PROCESSOR_INFORMATION: the processors, the relation, and a cache's level, size and type.
_RECORD = struct.Struct("<QI4xB3xII4x")


def cache_bytes() -> tuple[int, int] | None:
    size = ctypes.c_uint32()
    _kernel32.GetLogicalProcessorInformation(None, ctypes.byref(size))
    records = ctypes.create_string_buffer(size.value)
    _kernel32.GetLogicalProcessorInformation(records, ctypes.byref(size))
    sizes = {
        level: count
        for cpus, relation, level, count, kind in _RECORD.iter_unpack(records.raw)
        if relation == _RELATION_CACHE and cpus & 1 and kind != _INSTRUCTION_CACHE
    }
    return (sizes[1], sizes[2]) if sizes.get(1) and sizes.get(2) else None


def usable_cores() -> int:
    """The mask of a process covers at most one group of 64 processors, so it counts only if it is
    narrowed."""
    own, whole = ctypes.c_size_t(), ctypes.c_size_t()
    _kernel32.GetProcessAffinityMask(_CURRENT_PROCESS, ctypes.byref(own), ctypes.byref(whole))
    return own.value.bit_count() if 0 < own.value < whole.value else os.cpu_count() or 1


def idle_time() -> IdleTime:
    idle, kernel, user = counts = [ctypes.c_uint64() for _ in range(3)]
    _kernel32.GetSystemTimes(*map(ctypes.byref, counts))
    # The kernel's time includes the idle time. All three are for the calling thread's group.
    total = kernel.value + user.value
    return IdleTime(idle.value / _TICKS_PER_SECOND, total / _TICKS_PER_SECOND, min(64, os.cpu_count() or 1))


def free_cores_now() -> int:
    """The system has no cheap count of running threads."""
    return 0
