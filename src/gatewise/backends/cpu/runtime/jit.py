"""Compile LLVM modules to objects, keep them on disk, and link them into this process."""

import hashlib
import os
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

import llvmlite
import llvmlite.binding as llvm

from gatewise.backends.cpu.runtime.cache import cached
from gatewise.backends.cpu.target import Target, host

if TYPE_CHECKING:
    from llvmlite import ir

Generate = Callable[["ir.Module"], None]

_library_numbers = count()
# Held while anything is compiled or linked, and across a fork, so that no child inherits it locked.
lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def optimised_module(target: Target, generate: Generate) -> llvm.ModuleRef:
    from llvmlite import ir  # not needed when the cache is warm

    machine, source = target.machine(), ir.Module()
    source.triple, source.data_layout = target.triple, str(machine.target_data)
    generate(source)
    module = llvm.parse_assembly(str(source))
    module.verify()
    # The generator has done the vectorising and unrolling; only tidying is left.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_aggressive_dce_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def compile_object(target: Target, generate: Generate) -> bytes:
    return target.machine().emit_object(optimised_module(target, generate))


@cache
def source_digest() -> str:
    """Changes whenever the code that reads networks or writes kernels does."""
    package = Path(__file__).parents[3]
    files = sorted(
        file
        for folder in ("graph", "cells", "backends/cpu", "capture", "runtime")
        for file in (package / folder).rglob("*.py")
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def cache_key(target: Target, key: str) -> str:
    return repr((source_digest(), llvmlite.__version__, target, key))


def cached_object(target: Target, key: str, generate: Generate) -> bytes:
    """The object for `key`, from the disk cache if it is there."""
    return cached(cache_key(target, key), lambda: compile_object(target, generate))


@cache
def _linker() -> llvm.LLJIT:
    return llvm.create_lljit_compiler(host().machine(), use_jit_link=sys.platform != "win32")


def link(
    code: bytes,
    exports: Sequence[str],
    imports: Mapping[str, int],
    routines: Mapping[str, llvm.ResourceTracker] | None = None,
) -> llvm.ResourceTracker:
    """Load an object. Index the result by name for an address; the code lives as long as the result.

    `imports` are addresses that last as long as the process. `routines` are earlier results, by their export.
    """
    imports = {**imports, **{name: routine[name] for name, routine in (routines or {}).items()}}
    builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
    for name, address in imports.items():
        builder.import_symbol(name, address)
    for name in exports:
        builder.export_symbol(name)
    library = builder.link(_linker(), f"gatewise{next(_library_numbers)}")
    # LLVM has seen only their addresses, and would unload them.
    library.routines = routines
    return library
