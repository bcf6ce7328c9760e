"""The kernel cache saves compilations, and nothing that happens to it costs more than one."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock, patch

import pytest
import torch

import gatewise
from gatewise import nn
from gatewise.backends.cpu.codegen.builder import FunctionBuilder
from gatewise.backends.cpu.runtime import cache, jit, library
from gatewise.backends.cpu.sequence import kernel
from gatewise.backends.cpu.target import KernelConfig, host


def generate(module):
    FunctionBuilder(module, KernelConfig(host(), 4), "nothing").finish()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GATEWISE_CACHE", str(tmp_path / "kernels"))
    return tmp_path / "kernels"


@pytest.fixture
def compilations():
    with patch.object(jit, "compile_object", wraps=jit.compile_object) as spy:
        yield spy


def test_a_warm_start_and_a_new_batch_compile_nothing(compilations):
    def train(steps, rows):
        layer = nn.GRU(10, 5).double()
        layer(torch.randn(steps, rows, 10, dtype=torch.float64))[0].sum().backward()

    kernel.program.cache_clear()
    train(7, 4)
    kernel.program.cache_clear()
    library.routine.cache_clear()
    compilations.reset_mock()
    train(31, 9)
    assert compilations.call_count == 0


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: data[:99] + b"\xff" + data[100:]],
    ids=["empty", "cut", "changed"],
)
def test_a_damaged_entry_is_compiled_again_once(folder, compilations, damage):
    code = jit.cached_object(host(), "key", generate)
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [jit.cached_object(host(), "key", generate) for _ in range(2)] == [code, code]
    assert compilations.call_count == 2


def test_an_entry_under_another_ones_name_is_not_used(folder, compilations):
    for key in ("one", "two"):
        jit.cached_object(host(), key, generate)
    first, second = folder.iterdir()
    second.write_bytes(first.read_bytes())
    for key in ("one", "two"):
        jit.cached_object(host(), key, generate)
    assert compilations.call_count == 3


def test_a_folder_that_cannot_be_written_costs_a_compilation(folder):
    folder.write_text("a file where the folder should be")
    assert jit.cached_object(host(), "key", generate) == jit.compile_object(host(), generate)


def test_racing_writers_leave_one_whole_entry(folder):
    code = jit.compile_object(host(), generate)
    with patch.object(jit, "compile_object", return_value=code), ThreadPoolExecutor(8) as pool:
        found = list(pool.map(lambda index: jit.cached_object(host(), str(index // 8), generate), range(160)))
    assert found == [code] * 160
    assert [entry.suffix for entry in folder.iterdir()] == [".o"] * 20


def test_a_kernel_keeps_the_routines_that_it_calls():
    layer, x = nn.GRU(9, 13), torch.randn(12, 2, 9)
    expected, stream = layer(x)[0].detach(), gatewise.Stream(layer, batch=2)
    stream.run(x.numpy())
    library.routine.cache_clear()
    gc.collect()
    stream.reset()
    torch.testing.assert_close(torch.from_numpy(stream.run(x.numpy())), expected)
    torch.testing.assert_close(layer(x)[0], expected)


def test_a_user_without_a_home_still_gets_kernels(monkeypatch):
    monkeypatch.delenv("GATEWISE_CACHE")
    monkeypatch.setattr(cache, "user_cache_path", Mock(side_effect=RuntimeError("no home directory")))
    assert cache.cached("key", lambda: b"code") == b"code"


def test_the_entries_that_were_used_longest_ago_make_room(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3500)
    for key in "abc":
        cache.cached(key, lambda: bytes(1000))
    (folder / "notes.o").write_bytes(bytes(9000))
    for entry in folder.iterdir():
        os.utime(entry, (0, 0))
    for key in "acd":
        cache.cached(key, lambda: bytes(1000))
    assert [len(cache.cached(key, bytes)) for key in "acdb"] == [1000, 1000, 1000, 0]
    assert (folder / "notes.o").exists()
