"""A thin layer over llvmlite's builder, so that generators read like the code that they write."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir

from gatewise.backends.cpu.target import KernelConfig

I32, I64, POINTER, VOID = ir.IntType(32), ir.IntType(64), ir.PointerType(), ir.VoidType()


def _element(kind: ir.Type) -> ir.Type:
    return kind.element if isinstance(kind, ir.VectorType) else kind


def _arithmetic(integer: str, real: str, *, flipped: bool = False) -> Callable[["Value", Any], "Value"]:
    def operator(self: "Value", other: Any) -> "Value":
        operands = (self.ir, self.like(other).ir)[:: -1 if flipped else 1]
        if self.is_integer:
            return self.code.wrap(getattr(self.code.builder, integer)(*operands))
        return self.code.wrap(getattr(self.code.builder, real)(*operands, flags=("contract",)))

    return operator


def _comparison(symbol: str) -> Callable[["Value", Any], "Value"]:
    def operator(self: "Value", other: Any) -> "Value":
        compare = self.code.builder.icmp_signed if self.is_integer else self.code.builder.fcmp_ordered
        return self.code.wrap(compare(symbol, self.ir, self.like(other).ir))

    return operator


class Value:
    """An integer, a float or a vector of either. Python numbers take the type of the other operand."""

    def __init__(self, code: "FunctionBuilder", value: ir.Value) -> None:
        self.code, self.ir = code, value

    @property
    def is_integer(self) -> bool:
        return isinstance(_element(self.ir.type), ir.IntType)

    @property
    def width(self) -> int:
        return self.ir.type.count

    def like(self, other: "Value | float") -> "Value":
        if isinstance(other, Value):
            return other
        number = int(other) if self.is_integer else float(other)
        return self.code.wrap(ir.Constant(self.ir.type, number))

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __sub__, __rsub__ = _arithmetic("sub", "fsub"), _arithmetic("sub", "fsub", flipped=True)
    __truediv__, __rtruediv__ = _arithmetic("", "fdiv"), _arithmetic("", "fdiv", flipped=True)
    __floordiv__, __mod__ = _arithmetic("udiv", ""), _arithmetic("urem", "")
    __lshift__, __rshift__ = _arithmetic("shl", ""), _arithmetic("ashr", "")
    __and__, __or__ = _arithmetic("and_", ""), _arithmetic("or_", "")
    __lt__, __le__, __gt__, __ge__, equals = map(_comparison, ("<", "<=", ">", ">=", "=="))

    def __neg__(self) -> "Value":
        return 0 - self if self.is_integer else self.code.wrap(self.code.builder.fneg(self.ir))

    def select(self, chosen: Any, other: Any) -> Any:
        """`chosen` where this condition holds, else `other`."""
        model = next((v for v in (chosen, other) if isinstance(v, Value | Pointer)), self.code.integer(0))
        return self.code.wrap(self.code.builder.select(self.ir, model.like(chosen).ir, model.like(other).ir))

    def at_least(self, bound: "Value | float") -> "Value":
        """A NaN in this value passes."""
        return (self < bound).select(bound, self)

    def at_most(self, bound: "Value | float") -> "Value":
        return (self > bound).select(bound, self)

    def bits(self) -> "Value":
        """The same bits as integers if these are floats, and as floats if these are integers."""
        element = self.code.real if self.is_integer else ir.IntType(8 * self.code.format.itemsize)
        return self.code.wrap(self.code.builder.bitcast(self.ir, ir.VectorType(element, self.width)))

    def shuffle(self, lanes: Sequence[int], other: "Value | None" = None) -> "Value":
        mask = ir.Constant(ir.VectorType(I32, len(lanes)), list(lanes))
        return self.code.wrap(self.code.builder.shuffle_vector(self.ir, (other or self).ir, mask))

    def spread(self, width: int) -> "Value":
        """This value, or its first lane, in each of `width` lanes."""
        if isinstance(self.ir.type, ir.VectorType):
            return self.shuffle([0] * width)
        empty = ir.Constant(ir.VectorType(self.ir.type, 1), ir.Undefined)
        return self.code.wrap(self.code.builder.insert_element(empty, self.ir, I32(0))).spread(width)


Index = Value | int


class Pointer:
    """An address. `+` counts floats; `word` and `address` read tables of 64-bit entries."""

    def __init__(self, code: "FunctionBuilder", value: ir.Value) -> None:
        self.code, self.ir = code, value

    def like(self, other: "Pointer") -> "Pointer":
        return other

    def _moved(self, by: Index, element: ir.Type) -> "Pointer":
        if isinstance(by, int) and by == 0:
            return self
        return self.code.wrap(
            self.code.builder.gep(self.ir, [self.code.integer(by).ir], source_etype=element)
        )

    def __add__(self, floats: Index) -> "Pointer":
        return self._moved(floats, self.code.real)

    def words(self, count: Index) -> "Pointer":
        return self._moved(count, I64)

    def word(self, index: Index) -> Value:
        return self.words(index).read(I64)

    def address(self, index: Index) -> "Pointer":
        return self.code.wrap(self.code.builder.inttoptr(self.word(index).ir, POINTER))

    def is_null(self) -> Value:
        return self.code.wrap(self.code.builder.icmp_unsigned("==", self.ir, self.code.null.ir))

    def read(self, kind: ir.Type) -> Any:
        return self.code.wrap(self.code.builder.load(self.ir, typ=kind, align=self.code.format.itemsize))

    def load(self, width: int) -> Value:
        return self.read(ir.VectorType(self.code.real, width))

    def load_first(self, count: Value, width: int) -> Value:
        """`count` floats, then zeros. Memory past them is not touched."""
        lanes = self.code.wrap(ir.Constant(ir.VectorType(I32, width), list(range(width))))
        mask = lanes < self.code.wrap(self.code.builder.trunc(count.ir, I32)).spread(width)
        zeros = self.code.floats(0, width)
        return self.code.call(
            f"llvm.masked.load.{_suffix(zeros.ir.type)}.p0", zeros.ir.type, self, mask, zeros
        )

    def store(self, value: Value) -> None:
        self.code.builder.store(value.ir, self.ir, align=self.code.format.itemsize)

    def prefetch(self) -> None:
        """Ask for this line in the L2 cache."""
        hints = (self.code.wrap(I32(hint)) for hint in (0, 2, 1))
        self.code.call("llvm.prefetch.p0", VOID, self, *hints)


class Variable:
    def __init__(self, code: "FunctionBuilder", initial: Value | Pointer) -> None:
        self.code, self.kind = code, initial.ir.type
        self.slot = code.stack(self.kind)
        self.set(initial)

    def get(self) -> Any:
        return self.code.wrap(self.code.builder.load(self.slot.ir, typ=self.kind))

    def set(self, value: Value | Pointer | int) -> None:
        self.code.builder.store(
            (self.code.integer(value) if isinstance(value, int) else value).ir, self.slot.ir
        )


def _suffix(kind: ir.VectorType) -> str:
    return f"v{kind.count}{kind.element.intrinsic_name}"


class FunctionBuilder:
    """One function being written. In `signature`, "p" is a pointer, "i" a 64-bit integer, a type itself."""

    def __init__(
        self,
        module: ir.Module,
        format: KernelConfig,
        name: str,
        signature: Sequence[Any],
        result: ir.Type = VOID,
    ) -> None:
        self.module, self.format = module, format
        self.real = ir.FloatType() if format.itemsize == 4 else ir.DoubleType()
        kinds = [POINTER if kind == "p" else I64 if kind == "i" else kind for kind in signature]
        self.function = ir.Function(module, ir.FunctionType(result, kinds), name)
        self.function.attributes.add("nounwind")
        self._frame = ir.IRBuilder(self.function.append_basic_block())
        self._body = self.function.append_basic_block()
        self.builder = ir.IRBuilder(self._body)
        self.arguments: list[Any] = [self.wrap(argument) for argument in self.function.args]
        self.null: Pointer = self.wrap(ir.Constant(POINTER, None))

    def finish(self, result: Value | Pointer | None = None) -> None:
        self._frame.branch(self._body)
        if result is None:
            self.builder.ret_void()
        else:
            self.builder.ret(result.ir)

    def wrap(self, value: ir.Value) -> Any:
        return (Pointer if isinstance(value.type, ir.PointerType) else Value)(self, value)

    def integer(self, value: Index) -> Value:
        return value if isinstance(value, Value) else Value(self, I64(value))

    def floats(self, value: float, width: int) -> Value:
        return Value(self, ir.Constant(ir.VectorType(self.real, width), float(value)))

    def stack(self, kind: ir.Type) -> Pointer:
        slot = self._frame.alloca(kind)
        slot.type = POINTER
        return Pointer(self, slot)

    def variable(self, initial: Value | Pointer | int) -> Variable:
        return Variable(self, self.integer(initial) if isinstance(initial, int) else initial)

    def call(self, name: str, result: ir.Type, *arguments: Value | Pointer | int) -> Any:
        values = [(self.integer(arg) if isinstance(arg, int) else arg).ir for arg in arguments]
        function = self.module.globals.get(name) or ir.Function(
            self.module, ir.FunctionType(result, [value.type for value in values]), name
        )
        return self.wrap(self.builder.call(function, values))

    def intrinsic(self, name: str, first: Value, *rest: Value | float) -> Value:
        """One of LLVM's lane-by-lane functions, such as "fmuladd" or "sqrt"."""
        return self.call(
            f"llvm.{name}.{_suffix(first.ir.type)}", first.ir.type, first, *map(first.like, rest)
        )

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        body, after = self.function.append_basic_block(), self.function.append_basic_block()
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(body)
        yield
        self.builder.cbranch(condition().ir, body, after)
        self.builder.position_at_end(after)

    @contextmanager
    def loop(self, start: Index, stop: Index, step: Index = 1) -> Iterator[Value]:
        index = self.variable(start)
        with self.while_(lambda: index.get() < stop):
            current = index.get()
            yield current
            index.set(current + step)

    @contextmanager
    def if_(self, condition: Value) -> Iterator[None]:
        with self.builder.if_then(condition.ir):
            yield

    def cases(self, selector: Value, values: Sequence[int]) -> Iterator[int]:
        """Use in a `for` loop: its body is written once for each value, and runs if `selector` equals it."""
        after = self.function.append_basic_block()
        switch = self.builder.switch(selector.ir, after)
        for value in values:
            self.builder.position_at_end(self.function.append_basic_block())
            switch.add_case(I64(value), self.builder.block)
            yield value
            self.builder.branch(after)
        self.builder.position_at_end(after)

    def spans(self, size: int, width: int) -> Iterator[tuple[Index, int]]:
        """Use in a `for` loop: covers `size` floats exactly, as (start, lanes) of vectors and a rest."""
        whole = size - size % width
        if whole > width:
            with self.loop(0, whole, width) as start:
                yield start, width
        elif whole:
            yield 0, width
        if size > whole:
            yield whole, size - whole
