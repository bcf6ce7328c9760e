"""Linux: sysfs, affinity masks, cgroup quotas and /proc/stat. Where a file is missing, it sets no limit."""

import ctypes
import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from pathlib import Path

from gatewise.backends.cpu.system.counters import IdleTime

# Stands before every path, so that tests can lay out a system of their own.
ROOT = ""
# With one of these, an OpenMP runtime narrows the main thread's affinity to its first place.
_BINDING_VARIABLES = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def _read(path: str | Path) -> str:
    try:
        with open(f"{ROOT}{path}", "rb", buffering=0) as file:
            return os.fsdecode(file.readall())
    except OSError:
        return ""


def cache_bytes() -> tuple[int, int] | None:
    first, second = (_read(f"/sys/devices/system/cpu/cpu0/cache/index{index}/size") for index in (0, 2))
    with suppress(ValueError):
        return int(first.rstrip("K\n")) << 10, int(second.rstrip("K\n")) << 10
    return None


@lru_cache(maxsize=1)
def _openmp_places(modules: int) -> set[int]:
    """The processors over which the loaded runtimes spread their threads. An import may load another."""
    cpus: set[int] = set()
    for path in set(re.findall(r" (/.*/lib[gi]?omp5?[-.][^/\n]*)$", _read("/proc/self/maps"), re.MULTILINE)):
        with suppress(OSError, AttributeError):
            runtime = ctypes.CDLL(path, os.RTLD_NOLOAD)
            for place in range(runtime.omp_get_num_places()):
                numbers = (ctypes.c_int * runtime.omp_get_place_num_procs(place))()
                runtime.omp_get_place_proc_ids(place, numbers)
                cpus.update(numbers)
    return cpus


def allowed_cpus() -> set[int]:
    is_bound = any(name in os.environ for name in _BINDING_VARIABLES)
    return os.sched_getaffinity(os.getpid()) | (_openmp_places(len(sys.modules)) if is_bound else set())


@contextmanager
def on_all_cpus() -> Iterator[None]:
    """A thread that is started inside does not inherit its starter's binding to one processor."""
    own, allowed = os.sched_getaffinity(0), allowed_cpus()
    if own != allowed:
        os.sched_setaffinity(0, allowed)
    try:
        yield
    finally:
        if own != allowed:
            os.sched_setaffinity(0, own)


def _cgroup_folders() -> Iterator[Path]:
    """Those of this process's cgroup and its ancestors, in either version, as far as they are mounted."""
    groups = {
        controller: path
        for controllers, path in re.findall(r"^\d+:([^:]*):(.*)$", _read("/proc/self/cgroup"), re.MULTILINE)
        for controller in controllers.split(",")
    }
    mount = r"^(?:\S+ ){3}(\S+) (\S+) .* - cgroup(2?) \S+ (\S+)$"
    for root, point, is_v2, options in re.findall(mount, _read("/proc/self/mountinfo"), re.MULTILINE):
        if is_v2 or "cpu" in options.split(","):
            group = Path(groups.get("" if is_v2 else "cpu", root))
            below = group.relative_to(root) if group.is_relative_to(root) else Path()
            yield from (point / part for part in (below, *below.parents))


@cache
def cpu_quota() -> float:
    """The cores' worth of time that a container may use."""
    quotas = [math.inf]
    for folder in _cgroup_folders():
        text = _read(folder / "cpu.max") or _read(folder / "cpu.cfs_quota_us") + _read(
            folder / "cpu.cfs_period_us"
        )
        if found := re.fullmatch(r"(\d+)\s+(\d+)\s*", text):
            quotas.append(int(found[1]) / int(found[2]))
    return min(quotas)


def usable_cores() -> int:
    """One more thread gains only where the quota has a good part of a core for it."""
    return max(1, int(min(len(allowed_cpus()), cpu_quota() + 0.5)))


def idle_time() -> IdleTime:
    allowed, idle, total, cpus = allowed_cpus(), 0, 0, 0
    # Time of low priority is not idle: a thread that waits at a barrier yields whole time slices to it.
    for number, counts in re.findall(r"^cpu(\d+)((?: \d+){8})", _read("/proc/stat"), re.MULTILINE):
        if int(number) in allowed:
            ticks = _, _, _, asleep, waiting, _, _, stolen = list(map(int, counts.split()))
            idle, total, cpus = (
                idle + asleep + waiting + stolen,
                total + sum(ticks),
                cpus + 1,
            )
    per_second = os.sysconf("SC_CLK_TCK")
    # A container may be shown counters under other numbers than its processors have. Those say nothing.
    return (
        IdleTime(idle / per_second, total / per_second, cpus) if cpus == len(allowed) else IdleTime(0, 0, 1)
    )


def free_cores_now() -> int:
    running = re.search(r" (\d+)/", _read("/proc/loadavg"))
    if running is None:
        return 0
    own = 0
    with suppress(OSError):
        for thread in os.listdir(f"{ROOT}/proc/self/task"):
            own += _read(f"/proc/self/task/{thread}/stat").rpartition(")")[2].startswith(" R")
    return len(allowed_cpus()) - max(0, int(running[1]) - own)
