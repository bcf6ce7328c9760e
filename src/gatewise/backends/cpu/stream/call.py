"""A stream's kernels as Python calls them."""

import ctypes
import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from gatewise.backends.cpu.runtime import jit, library, threads
from gatewise.backends.cpu.runtime.cache import cached
from gatewise.backends.cpu.stream import arrays
from gatewise.backends.cpu.stream.program import CALL_SIZES, StreamMemory, StreamProgram, Word
from gatewise.backends.cpu.stream.weights import aligned_zeros

if TYPE_CHECKING:
    from llvmlite import ir

# Multiply-adds that repay one more thread, and floats of weights that repay one more core's cache.
_WORK_PER_THREAD, _WEIGHTS_PER_THREAD = 300_000, 60_000
# So many rows take longer than reading their weights from a shared cache, which holds about so many floats.
_ROWS_PER_THREAD, _SHARED_CACHE_FLOATS = 4, 2_500_000
_Advance = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)
Signature = tuple[Sequence[tuple[type, tuple]], Sequence[tuple[type, tuple]]]


@lru_cache(maxsize=256)
def _library(program: StreamProgram, block: int) -> tuple[Any, int]:
    """The code, and the scratch that one member takes. With a warm cache, nothing is planned."""

    def compiled() -> bytes:
        from gatewise.backends.cpu.stream.advance import emit_advance

        def generate(module: "ir.Module") -> None:
            emit_advance(module, program, memory)

        memory = StreamMemory(program, block)
        return b"%d\n" % (memory.shared + memory.private) + library.compiled(program.config, generate)

    with jit.lock:
        stored = cached(jit.cache_key(program.config.target, f"stream {program.key} {block}"), compiled)
    floats, _, kernel = stored.partition(b"\n")
    return library.linked(program.config, kernel, "advance"), int(floats)


class Kernel:
    """`step` and `run`, as `builtin.py` describes them. They may be called only while this object lives."""

    step: Callable[..., Any]
    run: Callable[..., Any]

    def __init__(self, runner: "Runner", block: int, members: int, together: bool) -> None:
        program, rows, self.members = runner.program, len(runner.state), members
        code, floats = _library(program, block)
        scratch = aligned_zeros(program.config.line + members * floats)
        self._memory, self._advance = (code, runner.weights, scratch, runner.state), _Advance(code["advance"])
        words = [*(array.ctypes.data for array in self._memory[1:]), rows, 1, 0, members, together, 0, 0]
        sizes = [node.size for node in (*program.step.inputs, *program.step.outputs)]
        self.words, functions = arrays.bind(
            code["advance"], words, *runner.signature, 8 * rows * max(sizes) * (rows > 1)
        )
        self.step, self.run = functions or (lambda *_: None, self._run_through_ctypes)
        if members > 1:
            self.step, self.run = (
                threads.shared(own, members, self._use_pool) for own in (self.step, self.run)
            )

    def _use_pool(self, pool: int) -> None:
        self.words[Word.POOL] = pool

    def _run_through_ctypes(self, sizes: np.ndarray, *given: Any) -> np.ndarray | None:
        chosen, *addresses = (0 if array is None else array.ctypes.data for array in given)
        words = np.array([*self.words.tolist(), *addresses], np.uint64)
        words[[Word.CHOSEN, *CALL_SIZES]] = chosen, *sizes.tolist()
        return None if self._advance(words.ctypes.data) else sizes


class Runner:
    """Packed weights, which many runners may share, with the state of `rows` streams and their kernels."""

    def __init__(
        self, program: StreamProgram, weights: np.ndarray, rows: int, signature: Signature, most_threads: int
    ) -> None:
        self.program, self.weights, self.signature = program, weights, signature
        self.state = aligned_zeros(rows * program.state_size).reshape(rows, program.state_size)
        self._threads = min(most_threads, threads.MAX_THREADS)
        # Threads may step different rows at the same time, so each has scratch of its own.
        self._local = threading.local()

    def _sharing(self, is_long: bool) -> tuple[int, int, bool]:
        """The block, the members, and whether those work together."""
        program, rows = self.program, len(self.state)
        block = program.block if rows > 1 or is_long else 1
        if self._threads == 1:
            return block, 1, False
        floats = sum(matrix.size for matrix in program.matrices)
        by_rows = min(
            self._threads, rows, max(1, rows * program.work * (block if is_long else 1) // _WORK_PER_THREAD)
        )
        by_columns = min(self._threads, floats // _WEIGHTS_PER_THREAD) if program.block > 1 else 1
        # With rows of its own, each member reads all the weights at every step, but waits for no other.
        hides_reading = rows >= _ROWS_PER_THREAD * by_rows and floats <= _SHARED_CACHE_FLOATS
        if by_columns > 1 and (by_columns > by_rows or (program.outgrows_cache and not hides_reading)):
            return program.block, by_columns, True
        return block, by_rows, False

    def kernel(self, steps: int) -> Kernel:
        """For calls of so many steps. It does not depend on which rows they choose."""
        known, key = self._local.__dict__, "long" if steps > 1 else "short"
        if key not in known:
            known[key] = Kernel(self, *self._sharing(steps > 1))
        return known[key]
