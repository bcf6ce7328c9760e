"""Code for an object file: `advance` with its weights as constants, behind a few functions for C."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import I32, I64, POINTER, FunctionBuilder, Pointer
from gatewise.backends.cpu.stream.advance import Device, emit_advance
from gatewise.backends.cpu.stream.program import StreamMemory, StreamProgram, Word
from gatewise.backends.cpu.target import KernelConfig, Target


class Interface(NamedTuple):
    """How C sees a model.

    Each of `inputs` is one pointer, behind which so many of the step's lie side by side.
    """

    prefix: str
    pointer_bits: int
    inputs: Sequence[int]


def _constant(module: ir.Module, name: str, floats: np.ndarray) -> ir.GlobalVariable:
    content = bytearray(floats.astype("<f4").tobytes())
    variable = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), len(content)), name)
    variable.initializer = ir.Constant(variable.value_type, content)
    variable.global_constant, variable.linkage, variable.align = True, "internal", 64
    variable.type = POINTER
    return variable


def _zeros(module: ir.Module, name: str, kind: ir.Type) -> ir.GlobalVariable:
    variable = ir.GlobalVariable(module, kind, name)
    variable.initializer, variable.linkage, variable.align, variable.type = (
        kind(None),
        "internal",
        64,
        POINTER,
    )
    return variable


def scratch_is_static(target: Target) -> bool:
    """A WebAssembly module has one thread, and a small stack that overflows unnoticed."""
    return target.triple.startswith("wasm")


def _emit_square_root(module: ir.Module, config: KernelConfig) -> None:
    """LLVM calls `sqrtf` on a processor without the instruction. This one keeps libm out of the object."""
    code = FunctionBuilder(module, config, "sqrtf", ir.FloatType(), x=ir.FloatType())
    code.function.linkage = "internal"
    given = code.arguments[0].spread(1)
    is_tiny = given < 2.0**-100
    x = is_tiny.select(given * 2.0**64, given)
    # Halving the exponent is right to 6%, and each of Newton's steps doubles the digits.
    root = ((x.bits() >> 1) + (127 << 22)).bits()
    for _ in range(3):
        root = 0.5 * (root + x / root)
    root = is_tiny.select(root * 2.0**-32, root)
    root = ((given > 0) & (given < np.inf)).select(root, (given < 0).select(given.like(np.nan), given))
    code.finish(root.lane(0))


def emit_device(
    module: ir.Module,
    program: StreamProgram,
    memory: StreamMemory,
    weights: np.ndarray,
    initial: np.ndarray,
    interface: Interface,
) -> None:
    config, step = program.config, program.step
    prefix, size_type = interface.prefix, ir.IntType(interface.pointer_bits)
    nodes = iter(step.inputs)
    sizes = [[next(nodes).size for _ in range(count)] for count in interface.inputs]
    device = Device([sum(own) for own in sizes for _ in own])
    emit_advance(module, program, memory, device).linkage = "internal"
    if config.target.needs_square_root and any(
        function.name.startswith("llvm.sqrt") for function in module.functions
    ):
        _emit_square_root(module, config)
    stored = _constant(module, "weights", weights)

    code = FunctionBuilder(module, config, f"{prefix}_state_size", size_type)
    code.finish(code.wrap(size_type(4 * max(1, program.state_size))))

    code = FunctionBuilder(module, config, f"{prefix}_reset", state=POINTER)
    code.move(
        program.state_size,
        code.arguments[0],
        Pointer(code, _constant(module, "initial", initial)) if initial.any() else 0,
    )
    code.finish()

    arrays = dict.fromkeys(
        ["state", *(f"array{at}" for at in range(len(sizes) + len(step.outputs)))], POINTER
    )
    code = FunctionBuilder(
        module, config, f"{prefix}_run_with_scratch", I32, **arrays, steps=size_type, scratch=POINTER
    )
    state, *given, steps, scratch = code.arguments
    fixed = {
        Word.WEIGHTS: Pointer(code, stored),
        Word.SCRATCH: scratch,
        Word.STATE: state,
        Word.ROWS: 1,
        Word.MEMBERS: 1,
    }
    listed = [
        (fixed | {Word.STEPS: steps.converted("zext", I64)}).get(word, 0) for word in Word if word < Word.END
    ]
    for start, own in zip(given, sizes, strict=False):
        listed += [start.is_null().select(start, start + sum(own[:at])) for at in range(len(own))]
    words = code.stack(ir.ArrayType(I64, len(listed) + len(step.outputs)))
    for at, value in enumerate([*listed, *given[len(sizes) :]]):
        words.words(at).store(value.as_integer() if isinstance(value, Pointer) else code.integer(value))
    code.finish(code.call("advance", I32, words))

    floats = ir.ArrayType(code.real, memory.shared + memory.private)
    for name, count in (("step", {}), ("run", {"steps": size_type})):
        code = FunctionBuilder(module, config, f"{prefix}_{name}", I32, **arrays, **count)
        if scratch_is_static(config.target):
            scratch = Pointer(code, module.globals.get("scratch") or _zeros(module, "scratch", floats))
        else:
            scratch = code.stack(floats)
            scratch.ir.align = min(64, config.target.vector_bytes)
        one = [] if count else [code.wrap(size_type(1))]
        code.finish(code.call(f"{prefix}_run_with_scratch", I32, *code.arguments, *one, scratch))
