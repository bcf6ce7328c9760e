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
from gatewise.backends.cpu.stream.call import HEAD_WORDS, Context
from gatewise.backends.cpu.target import KernelConfig

# The words of an array after its object header, and its flags.
_DATA, _AXES, _SHAPE, _TYPE, _FLAGS = (HEAD_WORDS + field for field in (0, 1, 2, 5, 6))
_READABLE = 0x101  # C_CONTIGUOUS and ALIGNED
_WRITEABLE = _READABLE | 0x400


class _Builtin:
    def __init__(self, module: ir.Module, format: KernelConfig, name: str) -> None:
        self.code = FunctionBuilder(module, format, name, "ppi", POINTER)
        owner, self.arguments, _ = self.code.arguments
        self.context = owner.address(_DATA)

    def is_none(self, argument: int) -> Value:
        return self.arguments.word(argument).equals(self.context.word(Context.NONE))

    def matches(self, array: Pointer, expected: int, flags: int) -> Value:
        """`expected` is where the context has the type, the number of axes, and the first and last size."""
        code, context = self.code, self.context.words(expected)
        fits = code.variable(code.wrap(ir.IntType(1)(0)))
        with code.if_(array.word(HEAD_WORDS - 1).equals(self.context.word(Context.NDARRAY))):
            axes = code.wrap(code.builder.sext(array.words(_AXES).read(I32).ir, I64))
            with code.if_(axes.equals(context.word(1))):
                shape = array.address(_SHAPE)
                fits.set(
                    array.word(_TYPE).equals(context.word(0))
                    & (array.words(_FLAGS).read(I32) & flags).equals(flags)
                    & shape.word(0).equals(context.word(2))
                    & shape.word(axes - 1).equals(context.word(3))
                )
        return fits.get()

    def new_output(self) -> Pointer:
        code, context, null = self.code, self.context, self.code.null
        kind, floats = context.address(Context.NDARRAY), context.address(Context.OUTPUT_TYPE)
        # NumPy takes over a reference to the type.
        code.call("Py_IncRef", VOID, floats)
        shape = code.wrap(I32(2)), context.words(Context.OUTPUT_FIRST)
        return code.call(
            "PyArray_NewFromDescr", POINTER, kind, floats, *shape, null, null, code.wrap(I32(0)), null
        )

    def advance(self, data: list[Pointer], rows: Value, steps: Index) -> Value:
        """Whether the kernel took the frames, extras, outputs and chosen rows in `data`."""
        code, context = self.code, self.context
        memory = [context.address(field) for field in (Context.WEIGHTS, Context.SCRATCH, Context.STATE)]
        values = [value.ir for value in (*memory, *data, rows, code.integer(steps))]
        kind = ir.FunctionType(I32, [value.type for value in values])
        kernel = code.builder.inttoptr(context.word(Context.KERNEL).ir, kind.as_pointer())
        thread = code.call("PyEval_SaveThread", POINTER)
        status = code.wrap(code.builder.call(kernel, values))
        code.call("PyEval_RestoreThread", VOID, thread)
        return status.equals(0)

    def finish(self, result: Pointer) -> None:
        self.code.call("Py_IncRef", VOID, result)
        self.code.finish(result)


def _emit_step(builtin: _Builtin) -> None:
    """`step(frame, out)` returns the output. If anything is unusual it does nothing, and returns None."""
    code, context = builtin.code, builtin.context
    frame, out = builtin.arguments.address(0), builtin.arguments.address(1)
    result = code.variable(context.address(Context.NONE))

    def advance(output: Pointer) -> Value:
        data = [frame.address(_DATA), code.null, output.address(_DATA), code.null]
        return builtin.advance(data, context.word(Context.OUTPUT_FIRST), 1)

    with code.if_(builtin.matches(frame, Context.FRAME_TYPE, _READABLE)):
        with code.if_(builtin.is_none(1)):
            fresh = builtin.new_output()
            with code.if_(fresh.is_null()):
                code.builder.ret(fresh.ir)
            with code.if_(advance(fresh)):
                code.builder.ret(fresh.ir)
            code.call("Py_DecRef", VOID, fresh)
        with code.if_(builtin.matches(out, Context.OUTPUT_TYPE, _WRITEABLE)):
            # One row is read whole before its output is written; a later row would not be.
            start, end = (frame.word(_DATA) - out.word(_DATA), context.word(Context.OVERLAP_BYTES))
            with code.if_((start >= end) | (start <= -end)), code.if_(advance(out)):
                result.set(out)
    builtin.finish(result.get())


def _emit_run(builtin: _Builtin) -> None:
    """`run(frames, extras, outputs, chosen)` checks nothing. It gives `outputs`, or None for a bad token."""
    code, data = builtin.code, []
    for index in range(4):
        found = code.variable(code.null)
        with code.if_(builtin.is_none(index).equals(0)):
            found.set(builtin.arguments.address(index).address(_DATA))
        data.append(found.get())
    outputs = builtin.arguments.address(2)
    steps, rows = (outputs.address(_SHAPE).word(axis) for axis in (0, 1))
    builtin.finish(builtin.advance(data, rows, steps).select(outputs, builtin.context.address(Context.NONE)))


def emit_builtins(module: ir.Module, format: KernelConfig) -> None:
    _emit_step(_Builtin(module, format, "step"))
    _emit_run(_Builtin(module, format, "run"))
