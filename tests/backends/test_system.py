"""What is read from each operating system. Other systems than this one are played by files and stand-ins."""

import math
import sys
from types import SimpleNamespace

import pytest

from gatewise.backends.cpu import system
from gatewise.backends.cpu.system import linux, macos

V1 = "30 25 0:26 {root} /sys/fs/cgroup/cpu,cpuacct rw,relatime shared:9 - cgroup cgroup rw,cpu,cpuacct\n"
V2 = "29 23 0:25 / /sys/fs/cgroup rw,nosuid - cgroup2 cgroup2 rw,nsdelegate\n"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Linux's paths and calls")


@pytest.fixture
def files(tmp_path, monkeypatch):
    def write(contents):
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)

    monkeypatch.setattr(linux, "ROOT", tmp_path)
    monkeypatch.setattr(linux, "cpu_quota", linux.cpu_quota.__wrapped__)
    monkeypatch.setattr(linux, "allowed_cpus", lambda: {0, 2, 3, 5})
    return write


def test_this_system_answers():
    idle, total, cpus = system.idle_time()
    assert 0 <= idle <= total
    assert min(cpus, system.usable_cores()) >= 1
    sizes = system.cache_bytes()
    assert sizes is None or 4 << 10 <= sizes[0] < sizes[1] <= 64 << 20


@on_linux
@pytest.mark.parametrize(
    ("group", "mounts", "limits", "quota", "cores"),
    [
        ("", "", {}, math.inf, 4),
        ("0::/\n", V2, {"cpu.max": "max 100000\n"}, math.inf, 4),
        ("0::/\n", V2, {"cpu.max": "20000 100000\n"}, 0.2, 1),
        ("0::/\n", V2, {"cpu.max": "1600000 100000\n"}, 16, 4),
        (
            "0::/pod/app\n",
            V2,
            {"pod/cpu.max": "150000 100000\n", "pod/app/cpu.max": "300000 100000\n"},
            1.5,
            2,
        ),
        *(
            (
                "5:cpuset:/other\n4:cpu,cpuacct:/docker/a\n",
                V1.format(root=root),
                {
                    f"cpu,cpuacct/{folder}cpu.cfs_quota_us": f"{time}\n",
                    f"cpu,cpuacct/{folder}cpu.cfs_period_us": "50000\n",
                },
                quota,
                cores,
            )
            for root, folder, time, quota, cores in [
                ("/docker/a", "", 100000, 2, 2),
                ("/", "docker/a/", 60000, 1.2, 1),
                ("/", "docker/a/", -1, math.inf, 4),
            ]
        ),
    ],
)
def test_a_cgroup_quota_limits_the_cores(files, group, mounts, limits, quota, cores):
    files({"proc/self/cgroup": group, "proc/self/mountinfo": mounts})
    files({f"sys/fs/cgroup/{name}": text for name, text in limits.items()})
    assert (linux.cpu_quota(), linux.usable_cores()) == (quota, cores)


@on_linux
def test_idle_time_counts_only_the_allowed_processors(files):
    lines = [f"cpu{number} 100 200 70 400 15 4 6 5 0 0\n" for number in ["", *range(8)]]
    files({"proc/stat": "".join(lines)})
    assert linux.idle_time() == pytest.approx((4 * 4.2, 4 * 8, 4))
    files({"proc/stat": "".join(lines[:5])})
    assert linux.idle_time().total == 0


@on_linux
def test_our_own_running_threads_take_no_core_from_us(files):
    assert linux.free_cores_now() == 0
    files({f"proc/self/task/{n}/stat": f"{n} (a) R) {state} 1 2" for n, state in enumerate("RSR")})
    files({"proc/loadavg": "0.50 0.40 0.30 3/412 9000\n"})
    assert linux.free_cores_now() == 3


M1_PRO = {
    "hw.perflevel0.logicalcpu": 8,
    "hw.perflevel0.cpusperl2": 4,
    "hw.perflevel0.l1dcachesize": 128 << 10,
    "hw.perflevel0.l2cachesize": 12 << 20,
    "hw.l1dcachesize": 64 << 10,
    "hw.l2cachesize": 4 << 20,
}
WITHOUT_LEVELS = {"hw.l1dcachesize": 32 << 10, "hw.l2cachesize": 256 << 10}


@pytest.mark.parametrize(
    ("values", "caches", "cores"),
    [(M1_PRO, (128 << 10, 3 << 20), 8), (WITHOUT_LEVELS, (32 << 10, 256 << 10), 10), ({}, None, 10)],
)
def test_macos_gives_its_performance_cores(values, caches, cores, monkeypatch):
    def sysctlbyname(name, value, *_):
        value[0] = values.get(name.decode(), 77)
        return -(name.decode() not in values)

    monkeypatch.setattr(macos, "_libc", lambda: SimpleNamespace(sysctlbyname=sysctlbyname))
    monkeypatch.setattr(macos.os, "cpu_count", lambda: 10)
    assert (macos.cache_bytes(), macos.usable_cores()) == (caches, cores)
