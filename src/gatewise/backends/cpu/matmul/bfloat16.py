"""bfloat16 for the matrix routines. Two neighbours along a product's sum share the slot of one float32."""

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import Value


class _BFloat(ir.Type):
    def _to_string(self) -> str:
        return "bfloat"


_HALVES = ir.VectorType(_BFloat(), 32)


def _rounded(first: Value, second: Value) -> Value:
    return first.code.call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", _HALVES, second, first)


def along(floats: Value) -> Value:
    """Pairs of each two neighbouring lanes."""
    half = floats.width // 2
    first, second = floats.shuffle(range(half)), floats.shuffle(range(half, 2 * half))
    return _rounded(first, second).cast(first.ir.type)


def across(first: Value, second: Value) -> Value:
    """Pairs of the same lane of two vectors."""
    lanes = [lane + side for lane in range(first.width) for side in (0, first.width)]
    return _rounded(first, second).shuffle(lanes).cast(first.ir.type)


def dot(a: Value, b: Value, total: Value) -> Value:
    """`total` plus both products of each lane's pairs, summed in float32."""
    operands = (total, a.cast(_HALVES), b.cast(_HALVES))
    return a.code.call("llvm.x86.avx512bf16.dpbf16ps.512", total.ir.type, *operands)
