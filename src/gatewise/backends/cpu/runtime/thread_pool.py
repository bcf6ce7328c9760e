"""Code for a pool of native threads, for processes without torch. It has the interface of torch's own.

A pool is a line of words that says whether it is in use and how many threads to use, and then a line for each
thread.
"""

from enum import IntEnum, auto

from llvmlite import ir

from gatewise.backends.cpu.codegen.builder import I32, I64, POINTER, VOID, FunctionBuilder, Pointer, Value
from gatewise.backends.cpu.codegen.thread_group import SPINS, spinning
from gatewise.backends.cpu.runtime.pool_layout import LINE_WORDS, Slot
from gatewise.backends.cpu.target import KernelConfig


class _State(IntEnum):
    IDLE = 0
    WORKING = auto()
    ASLEEP = auto()


# Rounds that an idle thread waits for the next frame before it sleeps: some hundred microseconds.
_IDLE_SPINS = 10 * SPINS


def _exchange(word: Pointer, value: int) -> Value:
    return word.code.wrap(word.code.builder.atomic_rmw("xchg", word.ir, I64(value), "acq_rel"))


def _emit_serve(module: ir.Module, config: KernelConfig) -> None:
    code = FunctionBuilder(module, config, "serve", slot=POINTER)
    (slot,) = code.arguments
    with code.while_(lambda: code.integer(0).equals(0)):
        with (
            spinning(code, slot, lambda state: state.equals(_State.IDLE)) as spins,
            code.if_(spins > _IDLE_SPINS),
        ):
            swapped = code.builder.cmpxchg(
                slot.ir, I64(_State.IDLE.value), I64(_State.ASLEEP.value), "acq_rel", "acquire"
            )
            with code.if_(code.wrap(code.builder.extract_value(swapped, 1))):
                code.call("PyThread_acquire_lock", I32, slot.address(Slot.LOCK), code.wrap(I32(1)))
        members = slot.word(Slot.FIRST), slot.word(Slot.STOP)
        code.call_address(slot.word(Slot.FUNCTION), VOID, *members, slot.address(Slot.ARGUMENTS))
        _exchange(slot, _State.IDLE.value)
    code.finish()


def _emit_parallel_for(module: ir.Module, config: KernelConfig) -> None:
    """While another caller has the pool, this one runs all members itself."""
    code = FunctionBuilder(
        module, config, "parallel_for", I32, first=I64, stop=I64, grain=I64, function=I64, arguments=POINTER
    )
    _, stop, _, function, arguments = code.arguments
    pool = code.call("pool_address", POINTER)
    for is_taken in code.either(_exchange(pool, 1) > 0):
        if is_taken:
            code.call_address(function, VOID, 0, stop, arguments)
            continue
        threads = pool.word(Slot.THREADS).at_most(stop)
        each = (stop + threads - 1) // threads
        threads = (stop + each - 1) // each
        with code.loop(1, threads) as thread:
            slot = pool.words(thread * LINE_WORDS)
            slot.words(Slot.FIRST).store(thread * each)
            slot.words(Slot.STOP).store(((thread + 1) * each).at_most(stop))
            slot.words(Slot.FUNCTION).store(function)
            slot.words(Slot.ARGUMENTS).store(arguments.as_integer())
            with code.if_(_exchange(slot, _State.WORKING.value).equals(_State.ASLEEP)):
                code.call("PyThread_release_lock", VOID, slot.address(Slot.LOCK))
        code.call_address(function, VOID, 0, each, arguments)
        with code.loop(1, threads) as thread:
            is_working = spinning(
                code, pool.words(thread * LINE_WORDS), lambda state: state.equals(_State.WORKING)
            )
            with is_working as spins, code.if_(spins > SPINS):
                code.call("yield_thread", I32)
        _exchange(pool, 0)
    code.finish(code.wrap(I32(0)))


def emit_pool(module: ir.Module, config: KernelConfig, words: int) -> None:
    memory = ir.GlobalVariable(module, ir.ArrayType(I64, words), "pool")
    memory.initializer, memory.linkage, memory.align, memory.type = (
        memory.value_type(None),
        "internal",
        128,
        POINTER,
    )
    code = FunctionBuilder(module, config, "pool_address", POINTER)
    code.finish(Pointer(code, memory))
    _emit_serve(module, config)
    _emit_parallel_for(module, config)
