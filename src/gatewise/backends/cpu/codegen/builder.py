"""A thin layer over llvmlite's builder, so that generators read like the code that they write."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from llvmlite import ir
from llvmlite.binding import llvm_version_info

from gatewise.backends.cpu.target import KernelConfig
from gatewise.graph.strides import coefficients, is_dynamic

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
POINTER, VOID = ir.PointerType(), ir.VoidType()
# Older versions of LLVM take the alignment of a masked access as an argument.
_TAKES_ALIGNMENT = llvm_version_info[0] < 22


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
        if self.ir.type == I64:
            return self.code.integer(int(other))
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

    def converted(self, instruction: str, element: ir.Type) -> "Value":
        """Each lane through one of LLVM's casts, such as "sext" or "fptosi"."""
        kind = ir.VectorType(element, self.width) if isinstance(self.ir.type, ir.VectorType) else element
        return self.code.wrap(getattr(self.code.builder, instruction)(self.ir, kind))

    def cast(self, kind: ir.Type) -> "Value":
        """The same bits as another type."""
        return self.code.wrap(self.code.builder.bitcast(self.ir, kind))

    def lane(self, index: int) -> "Value":
        return self.code.wrap(self.code.builder.extract_element(self.ir, I32(index)))

    def bits(self) -> "Value":
        """The same bits as integers if these are floats, and as floats if these are integers."""
        element = self.code.real if self.is_integer else ir.IntType(8 * self.code.config.itemsize)
        return self.cast(ir.VectorType(element, self.width))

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

    def moved(self, by: Index, element: ir.Type) -> "Pointer":
        if isinstance(by, int) and by == 0:
            return self
        return self.code.wrap(
            self.code.builder.gep(self.ir, [self.code.integer(by).ir], source_etype=element)
        )

    def __add__(self, floats: Index) -> "Pointer":
        return self.moved(floats, self.code.real)

    def words(self, count: Index) -> "Pointer":
        return self.moved(count, I64)

    def word(self, index: Index) -> Value:
        return self.words(index).read(I64)

    def address(self, index: Index) -> "Pointer":
        return self.code.wrap(self.code.builder.inttoptr(self.word(index).ir, POINTER))

    def is_null(self) -> Value:
        return self.code.wrap(self.code.builder.icmp_unsigned("==", self.ir, self.code.null.ir))

    def as_integer(self) -> Value:
        return self.code.wrap(self.code.builder.ptrtoint(self.ir, I64))

    def read(self, kind: ir.Type, align: int = 0) -> Any:
        return self.code.wrap(
            self.code.builder.load(self.ir, typ=kind, align=align or self.code.config.itemsize)
        )

    def load(self, width: int, count: Value | None = None) -> Value:
        """With `count`, so many floats and then zeros. Memory past them is not touched."""
        zeros = self.code.floats(0, width)
        if count is None:
            return self.read(zeros.ir.type)
        name = f"llvm.masked.load.{_suffix(zeros.ir.type)}.p0"
        return self.code.call(name, zeros.ir.type, self, *self._masked(count, width), zeros)

    def store(self, value: Value, count: Value | None = None, align: int = 0) -> None:
        if count is None:
            self.code.builder.store(value.ir, self.ir, align=align or self.code.config.itemsize)
        else:
            name = f"llvm.masked.store.{_suffix(value.ir.type)}.p0"
            self.code.call(name, VOID, value, self, *self._masked(count, value.width))

    def _masked(self, count: Value, width: int) -> list[Value]:
        return [self.code.wrap(I32(1))] * _TAKES_ALIGNMENT + [self.code.first_lanes(count, width)]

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


class Span(NamedTuple):
    """A vector of `width` floats from `start` on. If `valid` is given, only so many of them exist."""

    start: Index
    width: int
    valid: Value | None = None


class Rows(NamedTuple):
    """A matrix: its first row and the distance between rows."""

    start: Pointer
    stride: Index

    def at(self, row: Index) -> Pointer:
        return self.start + row * self.stride

    def moved(self, floats: Index) -> "Rows":
        return Rows(self.start + floats, self.stride)


class FunctionBuilder:
    """One function being written. `signature` has the name and the type of each argument."""

    # The dynamic length of the graph, if it has one. Integers that depend on it are worked out from this.
    length: Value

    def __init__(
        self,
        module: ir.Module,
        config: KernelConfig,
        name: str,
        result: ir.Type = VOID,
        /,
        **signature: ir.Type,
    ) -> None:
        self.module, self.config = module, config
        self.real = ir.FloatType() if config.itemsize == 4 else ir.DoubleType()
        self.function = ir.Function(module, ir.FunctionType(result, list(signature.values())), name)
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
        if isinstance(value, Value):
            return value
        if not is_dynamic(value):
            return Value(self, I64(int(value)))
        *lower, total = (Value(self, I64(coefficient)) for coefficient in coefficients(value))
        for coefficient in reversed(lower):
            total = total * self.length + coefficient
        return total

    def first_lanes(self, count: Value, width: int) -> Value:
        """True in the first `count` lanes."""
        lanes = self.wrap(ir.Constant(ir.VectorType(I32, width), list(range(width))))
        return lanes < count.converted("trunc", I32).spread(width)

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

    def call_address(self, address: Value, result: ir.Type, *arguments: Value | Pointer | int) -> Any:
        values = [(self.integer(arg) if isinstance(arg, int) else arg).ir for arg in arguments]
        kind = ir.FunctionType(result, [value.type for value in values])
        return self.wrap(self.builder.call(self.builder.inttoptr(address.ir, kind.as_pointer()), values))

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

    def either(self, condition: Value) -> Iterator[bool]:
        """As `cases`, for a condition."""
        return (bool(value) for value in self.cases(condition.select(1, 0), (0, 1)))

    def pieces(self, size: int, most: int) -> Iterator[tuple[Index, int]]:
        """Use in a `for` loop: covers a constant `size` exactly, as (start, size) of equal pieces and a
        rest."""
        whole = size - size % most
        if whole > most:
            with self.loop(0, whole, most) as start:
                yield start, most
        elif whole:
            yield 0, most
        if size > whole:
            yield whole, size - whole

    def spans(self, size: int, width: int) -> Iterator[Span]:
        """As `pieces`, for vectors, and also of a dynamic `size`."""
        if not is_dynamic(size):
            yield from (Span(*piece) for piece in self.pieces(size, width))
            return
        total, width = self.integer(size), min(width, self.config.lanes)
        with self.loop(0, total - total % width, width) as start:
            yield Span(start, width)
        if width > 1:
            with self.if_(total % width > 0):
                yield Span(total - total % width, width, total % width)

    def move(self, size: int, to: Pointer, source: Pointer | float, *, adding: bool = False) -> None:
        """Copy or add `size` floats, or fill them with a number."""
        for at, width, count in self.spans(size, 2 * self.config.lanes):
            value = (
                (source + at).load(width, count)
                if isinstance(source, Pointer)
                else self.floats(source, width)
            )
            (to + at).store(value + (to + at).load(width, count) if adding else value, count)
