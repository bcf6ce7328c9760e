"""Compile a kernel, or find it in the cache, and link it with the routines that it calls."""

import json
from dataclasses import replace
from functools import cache
from typing import TYPE_CHECKING, Any

from gatewise.backends.cpu.runtime import jit, threads
from gatewise.backends.cpu.runtime.cache import cached
from gatewise.backends.cpu.target import KernelConfig, Storage

if TYPE_CHECKING:
    from llvmlite import ir


@cache
def routine(config: KernelConfig, symbol: str) -> Any:
    """`symbol` is a routine's name, and for one that depends on it a dot and the storage."""
    name, _, storage = symbol.partition(".")
    own = replace(config, storage=Storage(storage or Storage.FLOAT))

    def generate(module: "ir.Module") -> None:
        from gatewise.backends.cpu.matmul.routines import ROUTINES

        ROUTINES[name](module, own, symbol)

    with jit.lock:
        return jit.link(
            jit.cached_object(own.target, repr((symbol, own)), generate), [symbol], threads.symbols()
        )


def compiled(config: KernelConfig, generate: jit.Generate) -> bytes:
    """A line that lists the routines which the kernel calls, and then its object."""
    called: list[str] = []

    def noting(module: "ir.Module") -> None:
        generate(module)
        called.extend(f.name for f in module.functions if f.is_declaration and not f.name.startswith("llvm."))

    code = jit.compile_object(config.target, noting)
    return json.dumps(called).encode() + b"\n" + code


def linked(config: KernelConfig, kernel: bytes, export: str) -> Any:
    """Index the result by `export` for its address. The code lives as long as the result."""
    called, _, code = kernel.partition(b"\n")
    with jit.lock:
        plain = replace(config, storage=Storage.FLOAT)
        return jit.link(code, [export], {}, {symbol: routine(plain, symbol) for symbol in json.loads(called)})


def load(config: KernelConfig, key: str, generate: jit.Generate, export: str = "run") -> Any:
    with jit.lock:
        kernel = cached(jit.cache_key(config.target, repr((key, config))), lambda: compiled(config, generate))
    return linked(config, kernel, export)
