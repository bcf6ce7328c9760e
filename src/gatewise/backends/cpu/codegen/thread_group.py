"""Code for threads that work on one thing together: their shares, their barrier and their float mode."""

from collections.abc import Iterator
from contextlib import contextmanager

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import I32, I64, VOID, FunctionBuilder, Index, Pointer, Value
from gatewise.backends.cpu.target import KernelConfig

# Spins before a waiting thread offers its core to the one that it may be waiting for.
_SPINS = 2000


class ThreadGroup:
    """This thread, as `member` of `size` threads that meet at `counter`."""

    def __init__(self, code: FunctionBuilder, member: Value, size: Value, counter: Pointer) -> None:
        self.code, self.member, self.size, self.counter = code, member, size, counter
        self.is_last = (member + 1).equals(size)
        # As fractions of 2**24, so that taking a share needs no division.
        self._bounds = ((member << 24) // size, ((member + 1) << 24) // size)

    def share(self, count: Index) -> tuple[Value, Value]:
        """The start and end of this member's part of `count` things."""
        low, high = ((bound * count) >> 24 for bound in self._bounds)
        return low, high

    def columns(self, width: int, multiple: int) -> tuple[Value, Value]:
        """The start and size of this member's part of `width` things, cut at a `multiple`."""
        low, high = self.share(-(-width // multiple))
        return low * multiple, (high * multiple).at_most(width) - low * multiple

    def wait(self) -> None:
        with self.code.if_(self.size > 1):
            self.code.call("barrier", VOID, self.counter, self.size)


def emit_barrier(module: ir.Module, format: KernelConfig) -> None:
    """The counter only grows: a round is over when it reaches the next multiple of the team's size."""
    code = FunctionBuilder(module, format, "barrier", "pi")
    counter, size = code.arguments
    arrived = code.wrap(code.builder.atomic_rmw("add", counter.ir, I64(1), "acq_rel"))
    goal, spins = (arrived // size + 1) * size, code.variable(0)
    with code.while_(lambda: code.wrap(code.builder.load_atomic(counter.ir, "acquire", 8, typ=I64)) < goal):
        if format.target.is_x86:
            code.call("llvm.x86.sse2.pause", VOID)
        spins.set(spins.get() + 1)
        with code.if_(spins.get() > _SPINS):
            code.call("yield_thread", I32)
    code.finish()


@contextmanager
def flushing_denormals(code: FunctionBuilder) -> Iterator[None]:
    """Fading gradients pass through denormal floats, which many processors handle a hundred times slower."""
    target = code.format.target
    if target.is_x86:
        before, flushing = code.stack(I32), code.stack(I32)
        code.call("llvm.x86.sse.stmxcsr", VOID, before)
        code.builder.store((code.wrap(code.builder.load(before.ir, typ=I32)) | 0x8040).ir, flushing.ir)
        code.call("llvm.x86.sse.ldmxcsr", VOID, flushing)
        yield
        code.call("llvm.x86.sse.ldmxcsr", VOID, before)
    elif target.is_arm64:
        control = code.call("llvm.aarch64.get.fpcr", I64)
        code.call("llvm.aarch64.set.fpcr", VOID, control | 1 << 24)
        yield
        code.call("llvm.aarch64.set.fpcr", VOID, control)
    else:
        yield
