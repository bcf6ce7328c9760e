"""macOS: sysctl and Mach. On Apple's processors, level 0 is that of the performance cores."""

import ctypes
import os
from functools import cache

from gatewise.backends.cpu.system.counters import IdleTime

_HOST_CPU_LOAD_INFO, _TICKS_PER_SECOND = 3, 100


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


def _sysctl(name: str) -> int:
    """0 for a name that this machine lacks."""
    value, size = ctypes.c_uint64(), ctypes.c_size_t(8)
    failed = _libc().sysctlbyname(
        name.encode(), ctypes.pointer(value), ctypes.pointer(size), None, ctypes.c_size_t(0)
    )
    return 0 if failed else value.value


def cache_bytes() -> tuple[int, int] | None:
    level = "hw.perflevel0" if _sysctl("hw.perflevel0.l1dcachesize") else "hw"
    first, second = _sysctl(f"{level}.l1dcachesize"), _sysctl(f"{level}.l2cachesize")
    return (first, second // max(1, _sysctl("hw.perflevel0.cpusperl2"))) if first and second else None


def usable_cores() -> int:
    """Threads have equal shares, so one on an efficiency core would hold up the others."""
    return _sysctl("hw.perflevel0.logicalcpu") or os.cpu_count() or 1


@cache
def _host() -> int:
    return _libc().mach_host_self()


def idle_time() -> IdleTime:
    ticks, count = (ctypes.c_uint32 * 4)(), ctypes.c_uint32(4)
    _libc().host_statistics(_host(), _HOST_CPU_LOAD_INFO, ticks, ctypes.pointer(count))
    _user, _system, idle, _nice = ticks
    return IdleTime(idle / _TICKS_PER_SECOND, sum(ticks) / _TICKS_PER_SECOND, os.cpu_count() or 1)


def free_cores_now() -> int:
    """The system has no cheap count of running threads."""
    return 0
