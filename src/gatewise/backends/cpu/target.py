"""What the generator knows about a processor. Only `host` looks at the machine that it runs on."""

import os
import sys
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from gatewise.backends.cpu import system
from gatewise.graph.strides import is_dynamic

# LLVM's loader on Windows puts each section wherever there is room. COFF needs them in order, and the usual
# code model needs them within 2 GiB, so code for this process is ELF with 64-bit addresses.
_LOADED_ON_WINDOWS = ("-windows-msvc-elf", "-windows-gnu-elf")


def round_up(size: int, multiple: int) -> int:
    """A dynamic size gets enough to spare for any length."""
    return size + multiple if is_dynamic(size) else -(-size // multiple) * multiple


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 1 << 20

    @classmethod
    def describe(cls, triple: str, cpu: str, features: str = "") -> "Target":
        """`features` is LLVM's list, such as "+avx2,+fma". The vector width follows from it."""
        enabled = set(features.split(","))
        if "+avx512f" in enabled:
            width, registers = 64, 32
        elif "+avx" in enabled:
            width, registers = 32, 16
        else:
            width, registers = 16, 16 if triple.startswith("x86_64") else 32
        return cls(triple, cpu, features, width, registers)

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm64(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def needs_square_root(self) -> bool:
        """Whether the processor may lack the instruction."""
        return not (self.is_x86 or self.is_arm64 or self.triple.startswith("wasm"))

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def has_bfloat16(self) -> bool:
        return self.has("avx512bf16")

    def machine(self) -> llvm.TargetMachine:
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        reloc, model = ("static", "large") if self.triple.endswith(_LOADED_ON_WINDOWS) else ("pic", "default")
        # A WebAssembly module has a memory of its own, so its addresses are fixed.
        reloc = "static" if self.triple.startswith("wasm") else reloc
        return llvm.Target.from_triple(self.triple).create_target_machine(
            cpu=self.cpu, features=self.features, opt=2, reloc=reloc, codemodel=model
        )


class Storage(StrEnum):
    """How the factors of a product are held."""

    FLOAT = "float32"  # or float64, if that is the kernel's type
    BFLOAT16 = "bfloat16"  # both factors
    FLOAT16 = "float16"  # the weights, with a scale for each column
    INT8 = "int8"  # the same; what they multiply has 16 bits and a scale for each row

    @property
    def is_scaled(self) -> bool:
        """Then a slot of weights has 16 bits."""
        return self in (Storage.FLOAT16, Storage.INT8)


@dataclass(frozen=True)
class KernelConfig:
    """A target with the size of its floats, and the register tile that follows from the two."""

    target: Target
    itemsize: int
    storage: Storage = Storage.FLOAT

    @property
    def tile_rows(self) -> int:
        """On Arm, each row also holds its inputs in a register."""
        return 5 if self.target.is_arm64 else 6

    def slots(self, depth: Any) -> Any:
        """The slots that `depth` terms of a sum take in a factor. Some types hold two terms in one."""
        return (depth + 1) // 2 if self.storage in (Storage.BFLOAT16, Storage.INT8) else depth

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.itemsize

    @property
    def tile_vectors(self) -> int:
        """Accumulators, one row of weights and the inputs have to fit the registers."""
        inputs = self.tile_rows if self.target.is_arm64 else 1
        return (self.target.registers - inputs) // (self.tile_rows + 1)

    @property
    def panel(self) -> int:
        """The columns of a tile."""
        return self.tile_vectors * self.lanes

    @property
    def outer_piece(self) -> int:
        """The columns of a weight gradient's left factor that are packed at a time."""
        return self.panel if self.storage is Storage.BFLOAT16 else 16 * self.tile_rows

    def packs_factors(self, shape: tuple[int, int]) -> bool:
        """Whether the factors of a weight's gradient are packed first.

        A narrow tile uses little of each row that it visits, and the rows of a large matrix lie pages apart.
        """
        is_large = min(shape) * self.itemsize >= self.target.l2_bytes // 512 and not any(
            map(is_dynamic, shape)
        )
        return self.storage is Storage.BFLOAT16 or (is_large and self.target.vector_bytes < 64)

    def pitch(self, width: int) -> int:
        """The columns in each row of a packed matrix's panels."""
        return min(self.panel, round_up(width, self.lanes))

    @property
    def line(self) -> int:
        """The floats in a cache line."""
        return 64 // self.itemsize


# Values of GATEWISE_CPU: each leaves out the host's features that start with these prefixes.
_NARROWER = {
    "avx2": ("avx512", "avx10", "amx"),
    "sse": ("avx", "amx", "fma", "f16c", "vaes", "vpclmul", "sha5", "sm"),
}


@cache
def host(limit: str = "") -> Target:
    """This machine, or with `limit` ("avx2", "sse") this machine without its wider vectors."""
    if limit and limit not in _NARROWER:
        raise ValueError(f"GATEWISE_CPU must be one of {', '.join(_NARROWER)}, not {limit!r}")
    dropped = _NARROWER.get(limit, ())
    features = ",".join(
        f"{'+' if present and not name.startswith(dropped) else '-'}{name}"
        for name, present in sorted(llvm.get_host_cpu_features().items())
    )
    triple = llvm.get_process_triple() + "-elf" * (sys.platform == "win32")
    target = Target.describe(triple, llvm.get_host_cpu_name(), features)
    # Where the system does not say, the usual sizes stand.
    sizes = system.cache_bytes()
    return replace(target, l1_bytes=sizes[0], l2_bytes=sizes[1]) if sizes else target


def default_target() -> Target:
    return host(os.environ.get("GATEWISE_CPU", ""))
