"""Code for the CPython built-in functions that call `advance`. Each is bound to a table of `Context` words.

Through ctypes, a call would take ten times as long as a small model's step. The functions use CPython's
stable ABI, and the leading fields of NumPy's `PyArrayObject`, which are part of NumPy's.
"""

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
from gatewise.backends.cpu.stream.array_layout import (
    HEAD_WORDS,
    MAX_ARRAYS,
    READABLE,
    WRITEABLE,
    Context,
    Expected,
    Field,
)
from gatewise.backends.cpu.stream.program import CALL_SIZES, Word
from gatewise.backends.cpu.target import KernelConfig


class _Builtin:
    def __init__(self, module: ir.Module, config: KernelConfig, name: str) -> None:
        self.code = code = FunctionBuilder(
            module, config, name, POINTER, owner=POINTER, arguments=POINTER, count=I64
        )
        owner, self.arguments, self.count = code.arguments
        self.context = owner.address(Field.DATA)
        self.none = self.context.address(Context.NONE)
        self.inputs, self.outputs = self.context.word(Context.INPUTS), self.context.word(Context.OUTPUTS)
        self.words = code.stack(ir.ArrayType(I64, Word.END + MAX_ARRAYS))
        for word in range(Word.END):
            self.words.words(word).store(self.context.word(Context.END + word))

    def expected(self, index: Index) -> Pointer:
        return self.context.words(index * Expected.END + (Context.END + Word.END))

    def is_none(self, argument: Index) -> Value:
        return self.arguments.word(argument).equals(self.context.word(Context.NONE))

    def give(self, result: Pointer) -> None:
        self.code.call("Py_IncRef", VOID, result)
        self.code.builder.ret(result.ir)

    def require(self, condition: Value) -> None:
        with self.code.if_(condition.equals(0)):
            self.give(self.none)

    def take(self, array: Pointer, index: Index, flags: int) -> None:
        """Pass on the address of an array that is just as expected, or else return None."""
        code, expected = self.code, self.expected(index)
        self.require(array.word(HEAD_WORDS - 1).equals(self.context.word(Context.NDARRAY)))
        axes = array.words(Field.AXES).read(I32).converted("sext", I64)
        self.require(
            axes.equals(expected.word(Expected.AXES))
            & array.word(Field.TYPE).equals(expected.word(Expected.TYPE))
            & (array.words(Field.FLAGS).read(I32) & flags).equals(flags)
        )
        with code.loop(0, axes) as axis:
            self.require(array.address(Field.SHAPE).word(axis).equals(expected.word(axis + Expected.SHAPE)))
        self.words.words(index + Word.END).store(array.word(Field.DATA))

    def new_output(self, index: Index) -> Pointer:
        code, expected, null = self.code, self.expected(self.inputs + index), self.code.null
        # NumPy takes over a reference to the type.
        code.call("Py_IncRef", VOID, expected.address(Expected.TYPE))
        kind, shape = (
            self.context.address(Context.NDARRAY),
            (expected.word(Expected.AXES).converted("trunc", I32), expected.words(Expected.SHAPE)),
        )
        array = code.call(
            "PyArray_NewFromDescr",
            POINTER,
            kind,
            expected.address(Expected.TYPE),
            *shape,
            null,
            null,
            code.wrap(I32(0)),
            null,
        )
        with code.if_(array.is_null().equals(0)):
            self.words.words(self.inputs + index + Word.END).store(array.word(Field.DATA))
        return array

    def advance(self) -> Value:
        """Whether the kernel took its inputs."""
        thread = self.code.call("PyEval_SaveThread", POINTER)
        status = self.code.call_address(self.context.word(Context.KERNEL), I32, self.words)
        self.code.call("PyEval_RestoreThread", VOID, thread)
        return status.equals(0)


def _emit_step(builtin: _Builtin) -> None:
    """`step(out, *inputs)` returns the output, or a tuple of them. If anything is unusual it returns None.

    Inputs that are left off have their defaults.
    """
    code, arguments, words = builtin.code, builtin.arguments, builtin.words
    with code.loop(0, builtin.inputs) as index:
        words.words(index + Word.END).store(code.integer(0))
        with code.if_(index + 1 < builtin.count):
            builtin.take(arguments.address(index + 1), index, READABLE)
    with code.if_(builtin.is_none(0).equals(0)):
        builtin.require(builtin.outputs.equals(1))
        builtin.take(arguments.address(0), builtin.inputs, WRITEABLE)
        # One row is read whole before its output is written; a later row would not be.
        with code.loop(0, builtin.inputs) as index:
            start, end = (
                words.word(index + Word.END) - words.word(builtin.inputs + Word.END),
                builtin.context.word(Context.OVERLAP_BYTES),
            )
            builtin.require((start >= end) | (start <= -end))
        builtin.require(builtin.advance())
        builtin.give(arguments.address(0))
    result = code.variable(code.null)
    for is_one in code.either(builtin.outputs.equals(1)):
        result.set(builtin.new_output(0) if is_one else code.call("PyTuple_New", POINTER, builtin.outputs))
    with code.if_(result.get().is_null()):
        code.builder.ret(code.null.ir)
    with code.if_(builtin.outputs > 1), code.loop(0, builtin.outputs) as index:
        array = builtin.new_output(index)
        with code.if_(array.is_null()):
            code.call("Py_DecRef", VOID, result.get())
            code.builder.ret(code.null.ir)
        code.call("PyTuple_SetItem", I32, result.get(), index, array)
    with code.if_(builtin.advance().equals(0)):
        code.call("Py_DecRef", VOID, result.get())
        builtin.give(builtin.none)
    code.finish(result.get())


def _emit_run(builtin: _Builtin) -> None:
    """`run(sizes, chosen, *inputs, *outputs)` checks nothing. It gives `sizes`, or None for a bad integer.

    `sizes` has the words of `CALL_SIZES`.
    """
    code, sizes = builtin.code, builtin.arguments.address(0)
    with code.loop(1, builtin.count) as index:
        to = builtin.words.words(index.equals(1).select(int(Word.CHOSEN), index + (Word.END - 2)))
        for is_none in code.either(builtin.is_none(index)):
            to.store(code.integer(0) if is_none else builtin.arguments.address(index).word(Field.DATA))
    for at, word in enumerate(CALL_SIZES):
        builtin.words.words(word).store(sizes.address(Field.DATA).word(at))
    builtin.require(builtin.advance())
    code.call("Py_IncRef", VOID, sizes)
    code.finish(sizes)


def emit_builtins(module: ir.Module, config: KernelConfig) -> None:
    _emit_step(_Builtin(module, config, "step"))
    _emit_run(_Builtin(module, config, "run"))
