"""A stream's kernels as Python calls them."""

import ctypes
import threading
from enum import IntEnum, auto
from functools import cache, cached_property, lru_cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from gatewise.backends.cpu.runtime import jit
from gatewise.backends.cpu.sequence.kernel import routine
from gatewise.backends.cpu.stream.layout import Layout, aligned_zeros
from gatewise.backends.cpu.target import KernelConfig

if TYPE_CHECKING:
    from llvmlite import ir

# An object's header ends with its type.
HEAD_WORDS = object.__basicsize__ // 8
_BLOCK_TOKENS = 48
_BLOCK_FLOATS = 1 << 21
_METH_FASTCALL = 0x80
_PYTHON_FUNCTIONS = ("PyEval_SaveThread", "PyEval_RestoreThread", "Py_IncRef", "Py_DecRef")
# The place of PyArray_NewFromDescr in the table of NumPy's C interface.
_NEW_FROM_DESCR = 94


class Context(IntEnum):
    """The words that tell the built-in functions about one kernel and the streams that it serves."""

    KERNEL = 0
    WEIGHTS, SCRATCH, STATE, NONE, NDARRAY = auto(), auto(), auto(), auto(), auto()
    FRAME_TYPE, FRAME_AXES, FRAME_FIRST, FRAME_LAST = auto(), auto(), auto(), auto()
    OUTPUT_TYPE, OUTPUT_AXES, OUTPUT_FIRST, OUTPUT_LAST = auto(), auto(), auto(), auto()
    OVERLAP_BYTES = auto()


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _python_function(name: str, result: Any, *arguments: Any) -> Any:
    """With types of our own: the attributes of `ctypes.pythonapi` are shared with other libraries."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


_new_function = _python_function(
    "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)


def _imports() -> dict[str, int]:
    unwrap = _python_function(
        "PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p
    )
    table = unwrap(import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
    return {"PyArray_NewFromDescr": table[_NEW_FROM_DESCR]} | {
        name: ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
        for name in _PYTHON_FUNCTIONS
    }


@cache
def _builtins(format: KernelConfig) -> list[_MethodDefinition]:
    """The definitions of `step` and `run`."""

    def generate(module: "ir.Module") -> None:
        from gatewise.backends.cpu.stream.builtin import emit_builtins

        emit_builtins(module, format)

    names = ["step", "run"]
    with jit.lock:
        library = jit.link(
            jit.cached_object(format.target, f"builtins {HEAD_WORDS}", generate), names, _imports()
        )
    definitions = [_MethodDefinition(name.encode(), library[name], _METH_FASTCALL, None) for name in names]
    # These never die: a function reads its definition as it dies, which may be after this module is cleared.
    _python_function("Py_IncRef", None, ctypes.py_object)((definitions, library))
    return definitions


@lru_cache(maxsize=256)
def _library(layout: Layout, block: int) -> Any:
    format = layout.format

    def generate(module: "ir.Module") -> None:
        from gatewise.backends.cpu.stream.advance import emit_advance

        emit_advance(module, layout, block)

    with jit.lock:
        code = jit.cached_object(format.target, f"stream {layout.key} {block}", generate)
        routines = {"multiply": routine(format, "multiply")} if block > 1 else {}
        return jit.link(code, ["advance"], {}, routines)


class Kernel:
    """`step` and `run`, as `builtin.py` describes them. They may be called only while this object lives."""

    def __init__(self, layout: Layout, block: int, weights: np.ndarray, state: np.ndarray) -> None:
        library, scratch = _library(layout, block), aligned_zeros(layout.scratch(block)[1])
        self._memory = library, weights, scratch, state
        rows, size, width = len(state), layout.step.inputs[0].size, layout.step.outputs[0].size
        floats, tokens = id(np.dtype(np.float32)), id(np.dtype(np.int64))
        words = [
            library["advance"],
            *(array.ctypes.data for array in (weights, scratch, state)),
            *(id(None), id(np.ndarray)),
            *((tokens, 1, rows, rows) if layout.table_rows else (floats, 2, rows, size)),
            *(floats, 2, rows, width),
            0 if rows == 1 else 4 * rows * max(width, size, 2),
        ]
        context = np.array(words, np.uint64)
        self.step, self.run = (
            _new_function(ctypes.addressof(definition), context, None)
            for definition in _builtins(layout.format)
        )


class Runner:
    """Packed weights, which many runners may share, with the state of `rows` streams and their kernels."""

    def __init__(self, layout: Layout, weights: np.ndarray, rows: int) -> None:
        self._layout, self._weights, size = layout, weights, rows * layout.state_size
        self.state = aligned_zeros(size + layout.format.lanes)[:size].reshape(rows, layout.state_size)
        # Threads may step different rows at the same time, so each has scratch of its own.
        self._local = threading.local()

    @cached_property
    def _block(self) -> int:
        block = min(_BLOCK_TOKENS, _BLOCK_FLOATS // self._layout.scratch(1)[1])
        return 1 if self._layout.int8 else max(1, block)

    def kernel(self, steps: int) -> Kernel:
        """For calls of so many steps. It does not depend on which rows they choose, so nor do the results."""
        block, known = self._block if steps > 1 or len(self.state) > 1 else 1, vars(self._local)
        if str(block) not in known:
            known[str(block)] = Kernel(self._layout, block, self._weights, self.state)
        return known[str(block)]
