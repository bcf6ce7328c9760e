"""Code for threads that work on one thing together: their shares, their barrier and their float mode.

Work is cut into a fixed number of members' shares, and a thread runs any range of members. So the bits of a
result do not depend on how many threads turn up.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import (
    I32,
    I64,
    POINTER,
    VOID,
    FunctionBuilder,
    Index,
    Pointer,
    Value,
)
from gatewise.backends.cpu.target import KernelConfig

# Spins before a waiting thread offers its core to the one that it may be waiting for.
SPINS = 2000


class Members(NamedTuple):
    """This thread runs the members from `first` to `stop`, of `size`. `counter` is their barrier's."""

    first: Value
    stop: Value
    size: Value
    counter: Pointer


class ThreadGroup:
    """Without `members`, the code is for one thread."""

    def __init__(self, code: FunctionBuilder, members: Members | None = None) -> None:
        self.code, self._members = code, members
        self.first: Index = members.first if members else 0
        if members:
            # As a fraction of 2**24, so that taking a share needs no division.
            self._unit = (members.size + ((1 << 24) - 1)) // members.size

    @contextmanager
    def members(self) -> Iterator[Index]:
        if self._members is None:
            yield 0
        else:
            with self.code.loop(self._members.first, self._members.stop) as member:
                yield member

    def share(self, member: Index, count: Index) -> tuple[Value, Value]:
        """The start and end of a member's part of `count` things."""
        if self._members is None:
            return self.code.integer(0), self.code.integer(count)
        low, high = (((self._unit * at * count) >> 24).at_most(count) for at in (member, member + 1))
        return low, high

    def columns(self, member: Index, width: int, multiple: int) -> tuple[Value, Value]:
        """The start and size of a member's part of `width` things, cut at a `multiple`."""
        low, high = ((end * multiple).at_most(width) for end in self.share(member, -(-width // multiple)))
        return low, high - low

    @contextmanager
    def each(self, count: Index) -> Iterator[tuple[Index, Index]]:
        """A loop over this thread's part of `count` things, as (member, index)."""
        if self._members is None and isinstance(count, int) and count == 1:
            yield 0, 0
            return
        with self.members() as member, self.code.loop(*self.share(member, count)) as index:
            yield member, index

    def wait(self) -> None:
        if self._members is not None:
            first, stop, size, counter = self._members
            with self.code.if_(stop - first < size):
                self.code.call("barrier", VOID, counter, stop - first, size)


@contextmanager
def spinning(code: FunctionBuilder, address: Pointer, goes_on: Callable[[Value], Value]) -> Iterator[Value]:
    """A loop for as long as the word at `address` passes a test. Gives the number of rounds so far."""
    spins = code.variable(0)
    with code.while_(lambda: goes_on(code.wrap(code.builder.load_atomic(address.ir, "acquire", 8, typ=I64)))):
        if code.config.target.is_x86:
            code.call("llvm.x86.sse2.pause", VOID)
        elif code.config.target.is_arm64:
            # Most Arm cores ignore `yield`. A barrier for instructions takes about as long as `pause`.
            code.call("llvm.aarch64.isb", VOID, code.wrap(I32(15)))
        spins.set(spins.get() + 1)
        yield spins.get()


def emit_barrier(module: ir.Module, config: KernelConfig) -> None:
    """The counter only grows: a round is over when it reaches the next multiple of the group's size."""
    code = FunctionBuilder(module, config, "barrier", counter=POINTER, arriving=I64, size=I64)
    counter, arriving, size = code.arguments
    arrived = code.wrap(code.builder.atomic_rmw("add", counter.ir, arriving.ir, "acq_rel"))
    goal = (arrived // size + 1) * size
    with spinning(code, counter, lambda count: count < goal) as spins, code.if_(spins > SPINS):
        code.call("yield_thread", I32)
    code.finish()


@contextmanager
def flushing_denormals(code: FunctionBuilder) -> Iterator[None]:
    """Fading gradients pass through denormal floats, which many processors handle a hundred times slower."""
    target = code.config.target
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
