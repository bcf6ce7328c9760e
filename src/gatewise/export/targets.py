"""The processor that an object file is for, from a triple and a CPU's name."""

import re
import subprocess
import sys
from dataclasses import replace

import llvmlite.binding as llvm

from gatewise.backends.cpu.target import Target, host
from gatewise.errors import InputError

# The families that the generator serves, all little-endian, with the bits of a pointer.
_POINTER_BITS = {
    "x86_64|aarch64|arm64|riscv64([ig][mafdcv]*)?": 64,
    r"thumbv\d[a-z.]*(?<!eb)|armv\d[a-z]?|riscv32([ig][mafdcv]*)?|wasm32": 32,
}
# What every engine with SIMD has. LLVM's own default has more, which older linkers cannot read.
_WEBASSEMBLY = "+simd128,+sign-ext,+nontrapping-fptoint"
# LLVM only warns of a CPU that it does not know, or ends the process, so it is asked in another one.
_PROBE = """
import sys, llvmlite.binding as llvm
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple(sys.argv[1]).create_target_machine(cpu=sys.argv[2], features=sys.argv[3])
print(machine.emit_assembly(llvm.parse_assembly('''
define <16 x i32> @f(<16 x i32> %a, <16 x i32> %b) { %c = add <16 x i32> %a, %b
  ret <16 x i32> %c }
define <32 x i16> @g(<32 x i16> %a, <32 x i16> %b) { %c = add <32 x i16> %a, %b
  ret <32 x i16> %c }
define float @h(half %a) { %b = fpext half %a to float
  ret float %b }''')))
"""
# The instructions in the probe's code that show each feature of an x86 processor.
_X86_FEATURES = {
    "+avx,+avx2": r"vpaddd\s+%[yz]mm",
    "+avx512f": r"vpaddd\s+%zmm",
    "+avx512bw": r"vpaddw\s+%zmm",
    "+f16c": "vcvtph2ps",
}


def pointer_bits(triple: str) -> int:
    for family, bits in _POINTER_BITS.items():
        if re.fullmatch(rf"({family})(-[a-z0-9_.]+){{0,3}}", triple) and not triple.endswith(
            ("x32", "ilp32")
        ):
            return bits
    raise InputError(
        f"cannot write an object for {triple!r}; name native, or a triple for x86_64, aarch64, thumb, arm, "
        "riscv64, riscv32 or wasm32, such as aarch64-linux-gnu or thumbv7em-none-eabihf"
    )


def _riscv(triple: str, cpu: str) -> tuple[str, str]:
    """LLVM's triple, and the features that the letters after its number name, as in riscv32imac."""
    family, dash, rest = triple.partition("-")
    usual = "gc" if family.startswith("riscv64") or "linux" in rest else "imac"
    letters = (family[7:] or ("" if cpu else usual)).replace("g", "imafd")
    return family[:7] + dash + rest, ",".join(f"+{letter}" for letter in letters[1:])


def find_target(triple: str, cpu: str = "") -> Target:
    """Without a `cpu`, the object runs on every processor of the triple.

    `native` stands for this machine's.
    """
    if triple == "native":
        triple, cpu = llvm.get_process_triple(), cpu or "native"
    is_small, named, features = pointer_bits(triple) == 32, triple, ""
    # LLVM reads a triple by position, so the vendor that people leave out has to be there.
    triple = re.sub(r"^([^-]+)-((none|linux|windows|wasi\w*|emscripten)(-[^-]+)?)$", r"\1-unknown-\2", triple)
    if cpu == "native":
        if host().triple.partition("-")[0] != triple.partition("-")[0]:
            raise InputError(f"this machine is not of the kind {named}, so its CPU cannot be 'native'")
        return replace(host(), triple=triple)
    if not re.fullmatch(r"[\w.+-]*", cpu, re.ASCII) or cpu == "help":
        raise InputError(f"{cpu!r} is not the name of a CPU")
    if triple.startswith("riscv"):
        triple, features = _riscv(triple, cpu)
    elif triple.startswith("wasm"):
        cpu, features = cpu or "mvp", _WEBASSEMBLY
    elif triple.startswith("thumbv7em") and triple.endswith("hf"):
        # This triple promises a floating-point unit, which LLVM's generic CPU for it lacks.
        cpu = cpu or "cortex-m4"
    command = [sys.executable, "-P", "-c", _PROBE, triple, cpu, features]
    probe = subprocess.run(command, capture_output=True, text=True)
    if probe.returncode or "not a recognized" in probe.stderr:
        raise InputError(f"LLVM has no CPU {cpu!r} for {named}; names are as for clang's -mcpu or -march")
    if triple.startswith("wasm"):
        # An engine maps its values onto the registers of an x86 processor, at worst.
        return Target(triple, cpu, features, 16, 16)
    if triple.startswith("riscv"):
        has_vectors = "vadd.vv" in probe.stdout and re.search(r"_zve\d+[fd]", probe.stdout)
        return Target(triple, cpu, features, 16 if has_vectors else 4, 32)
    if is_small:
        if triple.endswith("hf") and not re.search(r"\.fpu\s", probe.stdout):
            raise InputError(f"{named} passes floats in registers, so --cpu has to name a CPU that has them")
        has_vectors = re.search(r"vadd\.i32\s+q", probe.stdout)
        return Target(triple, cpu, "", 16 if has_vectors else 4, 16 if has_vectors else 32)
    shown = (feature for feature, pattern in _X86_FEATURES.items() if re.search(pattern, probe.stdout))
    return Target.describe(triple, cpu, ",".join(shown))
