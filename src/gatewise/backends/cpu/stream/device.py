"""Code for an object file: `advance` with its weights as constants, behind four functions for C.

The caller's block of memory holds the state, and after it the scratch.
"""

import numpy as np
from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import I32, I64, POINTER, VOID, FunctionBuilder, Pointer
from gatewise.backends.cpu.codegen.stages import move
from gatewise.backends.cpu.sequence.memory import round_up
from gatewise.backends.cpu.stream.advance import emit_advance
from gatewise.backends.cpu.stream.layout import Layout
from gatewise.backends.cpu.target import KernelConfig
from gatewise.graph.node import walk


def _scratch_offset(layout: Layout) -> int:
    return round_up(layout.state_size, layout.format.lanes)


def state_bytes(layout: Layout) -> int:
    return 4 * (_scratch_offset(layout) + layout.scratch(1)[1])


def _constant(module: ir.Module, name: str, floats: np.ndarray) -> ir.GlobalVariable:
    content = bytearray(floats.astype("<f4").tobytes())
    variable = ir.GlobalVariable(module, ir.ArrayType(ir.IntType(8), len(content)), name)
    variable.initializer = ir.Constant(variable.value_type, content)
    variable.global_constant, variable.linkage, variable.align = True, "internal", 64
    variable.type = POINTER
    return variable


def _emit_square_root(module: ir.Module, format: KernelConfig) -> None:
    """LLVM calls `sqrtf` on a processor without the instruction. This one keeps libm out of the object."""
    code = FunctionBuilder(module, format, "sqrtf", [ir.FloatType()], ir.FloatType())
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
    code.finish(code.wrap(code.builder.extract_element(root.ir, I32(0))))


def emit_device(
    module: ir.Module,
    layout: Layout,
    weights: np.ndarray,
    initial: np.ndarray,
    prefix: str,
    pointer_bits: int,
) -> None:
    format, size_type, extras = layout.format, ir.IntType(pointer_bits), "p" * (len(layout.step.inputs) > 1)
    emit_advance(module, layout, 1, I32).linkage = "internal"
    if pointer_bits == 32 and any(node.op == "sqrt" for node in walk(layout.step.roots)):
        _emit_square_root(module, format)
    stored = _constant(module, "weights", weights)

    code = FunctionBuilder(module, format, f"{prefix}_state_size", "", size_type)
    code.finish(code.wrap(size_type(state_bytes(layout))))

    code = FunctionBuilder(module, format, f"{prefix}_reset", "p", VOID)
    start = Pointer(code, _constant(module, "initial", initial)) if initial.any() else 0
    move(code, layout.state_size, code.arguments[0], start)
    # No result depends on what scratch held, but a memory checker cannot know that.
    move(code, layout.scratch(1)[1], code.arguments[0] + _scratch_offset(layout), 0)
    code.finish()

    for name, count in (("step", []), ("run", [size_type])):
        code = FunctionBuilder(module, format, f"{prefix}_{name}", [*f"pp{extras}p", *count], I32)
        state, frames, *given, outputs = code.arguments[: 3 + len(extras)]
        steps = code.wrap(code.builder.zext(code.arguments[-1].ir, I64)) if count else 1
        memory = Pointer(code, stored), state + _scratch_offset(layout), state
        code.finish(
            code.call("advance", I32, *memory, frames, *given or [code.null], outputs, code.null, 1, steps)
        )
