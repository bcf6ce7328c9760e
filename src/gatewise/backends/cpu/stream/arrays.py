"""Built-in functions that take NumPy's arrays straight to a kernel, where NumPy lays them out as expected."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from gatewise.backends.cpu.runtime import jit
from gatewise.backends.cpu.runtime.threads import address_of, keep_for_ever, python_function
from gatewise.backends.cpu.stream.array_layout import (
    HEAD_WORDS,
    MAX_AXES,
    WRITEABLE,
    Context,
    Field,
)
from gatewise.backends.cpu.target import KernelConfig, host

if TYPE_CHECKING:
    from llvmlite import ir

_METH_FASTCALL, _ABI_VERSION = 0x80, 0x02000000
# Positions in the table of NumPy's C interface.
_GET_ABI_VERSION, _NEW_FROM_DESCR = 0, 94
_PYTHON_FUNCTIONS = (
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "Py_IncRef",
    "Py_DecRef",
    "PyTuple_New",
    "PyTuple_SetItem",
)


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _numpy_interface() -> Any:
    """The table of NumPy's C functions, if this NumPy has the ABI that the generated code reads."""
    unwrap = python_function(
        "PyCapsule_GetPointer", ctypes.POINTER(ctypes.c_size_t), ctypes.py_object, ctypes.c_char_p
    )
    try:
        table = unwrap(import_module("numpy._core._multiarray_umath")._ARRAY_API, None)
    except (ImportError, AttributeError):
        return None
    if ctypes.CFUNCTYPE(ctypes.c_uint)(table[_GET_ABI_VERSION])() != _ABI_VERSION:
        return None
    sample = np.zeros((2, 3), np.float32)
    words = (ctypes.c_uint64 * (Field.FLAGS + 1)).from_address(id(sample))
    found = (
        words[Field.DATA],
        words[Field.AXES] & 0xFFFFFFFF,
        words[Field.TYPE],
        words[Field.FLAGS] & WRITEABLE,
    )
    return table if found == (sample.ctypes.data, 2, id(sample.dtype), WRITEABLE) else None


@cache
def _definitions() -> list[_MethodDefinition]:
    """Of `step` and `run`; none if NumPy's arrays cannot be read."""
    if (table := _numpy_interface()) is None:
        return []

    def generate(module: "ir.Module") -> None:
        from gatewise.backends.cpu.stream.builtin import emit_builtins

        emit_builtins(module, KernelConfig(host(), 4))

    imports = {name: address_of(getattr(ctypes.pythonapi, name)) for name in _PYTHON_FUNCTIONS}
    names = ["step", "run"]
    with jit.lock:
        code = jit.cached_object(host(), f"builtins {HEAD_WORDS}", generate)
        library = jit.link(code, names, imports | {"PyArray_NewFromDescr": table[_NEW_FROM_DESCR]})
    definitions = [_MethodDefinition(name.encode(), library[name], _METH_FASTCALL, None) for name in names]
    # A function reads its definition as it dies, which may be after this module is cleared.
    keep_for_ever((definitions, library))
    return definitions


def bind(
    kernel: int,
    words: Sequence[int],
    inputs: Sequence[tuple[type, tuple]],
    outputs: Sequence[tuple[type, tuple]],
    overlap: int,
) -> tuple[np.ndarray, list[Callable[..., Any]]]:
    """The kernel's words, which may be changed between calls, and `step` and `run` if there are such."""
    listed = [kernel, id(None), id(np.ndarray), len(inputs), len(outputs), overlap, *words]
    for kind, shape in (*inputs, *outputs):
        listed += id(np.dtype(kind)), len(shape), *shape, *[0] * (MAX_AXES - len(shape))
    context = np.array(listed, np.uint64)
    new_function = python_function(
        "PyCFunction_NewEx", ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    functions = [new_function(ctypes.addressof(definition), context, None) for definition in _definitions()]
    return context[Context.END :][: len(words)], functions
