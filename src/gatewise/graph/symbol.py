"""The values that equations compute with: nodes with NumPy's operators, indexing and methods."""

import math
import operator as operators
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from enum import IntEnum
from functools import partial
from itertools import accumulate, pairwise
from numbers import Integral, Real
from typing import Any, NoReturn, Protocol

import numpy as np

from gatewise.graph import build, views
from gatewise.graph.node import Node
from gatewise.graph.ops import Op
from gatewise.graph.strides import Strided


class CellError(ValueError):
    """A cell's equations, or the step of a scan, cannot be compiled. The message names the line.

    Example:
        try:
            layer = nn.Recurrent(my_cell, 32, 64)
        except gatewise.CellError as error:
            print(error)
    """


class Kind(IntEnum):
    """What a value would be in torch. The graph itself holds floats only."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2


class TorchFrontEnd(Protocol):
    """Serves what is spelled as in torch. `gatewise.nn` installs it, so that this package needs no torch."""

    def tracing(self) -> AbstractContextManager[dict[str, Any]]:
        """Entered while a user's cell runs. Gives the random draws that it makes, by their inputs' names."""

    def keeps_gradients(self) -> bool: ...

    def method(self, value: "Symbol", name: str) -> Any: ...

    def call(self, function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any: ...


class _Context(threading.local):
    torch: TorchFrontEnd | None = None
    # Whether this thread is running a user's equations.
    in_cell = False


context = _Context()
# The functions of `gatewise.ops` by name, which also answer to NumPy's spelling.
FUNCTIONS: dict[str, Callable[..., "Symbol"]] = {}


def install(front_end: TorchFrontEnd) -> None:
    _Context.torch = front_end


def _function(name: str) -> Callable[..., "Symbol"]:
    if name not in FUNCTIONS:
        raise CellError(f"a cell cannot use {name!r}; gatewise.ops has {', '.join(sorted(FUNCTIONS))}")
    return FUNCTIONS[name]


def _needs_torch(value: Any) -> bool:
    if isinstance(value, Symbol):
        return value.imaginary is not None
    return isinstance(value, complex) or hasattr(value, "__torch_function__")


def as_symbol(value: Any) -> "Symbol":
    if isinstance(value, Symbol):
        return value
    if isinstance(value, Real):
        kind = (
            Kind.BOOL
            if isinstance(value, bool)
            else Kind.INTEGER
            if isinstance(value, Integral)
            else Kind.FLOAT
        )
        return Symbol(views.constant(float(value)), kind=kind)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return Symbol(build.table(value))
    if context.torch and _needs_torch(value):
        return context.torch.call(lambda tensor: tensor.clone(), [value], {})
    raise CellError(f"a cell cannot compute with a {type(value).__name__}")


def elementwise(op: Op, *operands: Any) -> "Symbol":
    symbols = [as_symbol(operand) for operand in operands]
    if any(symbol.imaginary is not None for symbol in symbols):
        raise CellError("gatewise.ops takes real values; use torch's functions on complex ones")
    kind = max(symbol.kind for symbol in symbols[op is Op.WHERE :])
    if op is Op.ADD and kind is Kind.BOOL and context.in_cell:
        raise CellError("torch adds two tests as `or`; write a | b for that, or 1.0 * a + b to count them")
    if op in (Op.LESS, Op.LESS_EQUAL, Op.EQUAL):
        kind = Kind.BOOL
    elif op in (Op.SUB, Op.NEG):
        kind = max(kind, Kind.INTEGER)
    elif op not in (Op.ADD, Op.MUL, Op.MAXIMUM, Op.WHERE, Op.DETACH):
        kind = Kind.FLOAT
    node = build.apply(op, *(symbol.node for symbol in symbols))
    return Symbol(node, max(symbol.parts for symbol in symbols), kind)


def _operator(
    name: str, function: Callable[..., "Symbol"], *, flipped: bool = False
) -> Callable[..., "Symbol"]:
    def operator(self: "Symbol", other: Any) -> "Symbol":
        a, b = (other, self) if flipped else (self, other)
        if context.torch and (_needs_torch(a) or _needs_torch(b)):
            return context.torch.call(getattr(operators, name), (a, b), {})
        return function(a, b)

    return operator


def _arithmetic(name: str, function: Callable[..., "Symbol"] | Op) -> tuple[Callable[..., "Symbol"], ...]:
    """An operator, its reflection, and its form that works in place."""
    compute = partial(elementwise, function) if isinstance(function, Op) else function
    plain = _operator(name, compute)
    return plain, _operator(name, compute, flipped=True), lambda self, other: self.assign(plain(self, other))


def _power(base: Any, exponent: Any) -> "Symbol":
    if isinstance(base, Real) and float(base) > 0:
        return elementwise(Op.EXP, exponent * math.log(base))
    x, y = as_symbol(base), as_symbol(exponent)
    if y.node.op is not Op.CONSTANT or abs(y.node.value) == math.inf:
        size = elementwise(Op.EXP, y * elementwise(Op.LOG, abs(x.where(x != 0, 1))))
        is_odd = elementwise(Op.ROUND, y * 0.5) * 2 != y
        signed = (-size).where(is_odd, size).where(elementwise(Op.ROUND, y) == y, math.nan)
        return signed.where(x < 0, size).where(x != 0, elementwise(Op.WHERE, y < 0, math.inf, y == 0))
    x, n = x.broadcast_to(views.broadcast_shape([x.shape, y.shape])), y.node.value
    if n <= 0:
        return 1 / x**-n if n else elementwise(Op.WHERE, x, 1, 1)
    if n == 0.5:
        return elementwise(Op.SQRT, x)
    if n % 1:
        # The logarithm never sees a 0, which would turn the gradient there into NaN.
        return elementwise(Op.EXP, n * elementwise(Op.LOG, x.where(x, 1))).where(x, 0)
    return x if n == 1 else (x * x) ** (n // 2) * x if n % 2 else (x * x) ** (n // 2)


def _matmul(left: Any, right: Any) -> "Symbol":
    a, b = as_symbol(left), as_symbol(right)
    # These are no products by a matrix of weights, which the dropouts look for.
    if b.ndim == 1 and (a.ndim == 1 or a.node.batched) and a.shape[-1:] == b.shape:
        return (a * b).sum(-1)
    if a.ndim == 1 and b.ndim == 2 and b.node.batched and a.shape[0] == b.shape[0]:
        return (a[:, None] * b).sum(0)
    return Symbol(build.matmul(a.node, b.node))


def _is_basic(key: Any) -> bool:
    return (
        key is None
        or key is Ellipsis
        or isinstance(key, slice)
        or (isinstance(key, Integral) and key is not True and key is not False)
    )


class Symbol:
    """One row's value at one step, of any shape. It broadcasts as in NumPy.

    Unpacking one made by `p.linear(..., parts=n)`, or by arithmetic on it, gives its n equal parts.
    """

    def __init__(
        self, node: Node, parts: int = 0, kind: Kind = Kind.FLOAT, imaginary: Node | None = None
    ) -> None:
        if context.in_cell and context.torch and not context.torch.keeps_gradients():
            node, imaginary = (part and build.apply(Op.DETACH, part) for part in (node, imaginary))  # type: ignore[assignment]
        self._node: Node | None = node
        self.parts, self.kind, self.imaginary = parts, kind, imaginary
        # The values that would share memory with this one, were they torch's.
        self._aliases: list[Symbol] = []

    @property
    def node(self) -> Node:
        if self._node is None:
            raise CellError("this value overlaps one that was changed in place; write x = x + y for x += y")
        return self._node

    @property
    def shape(self) -> tuple[int, ...]:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return self.node.rank

    def assign(self, value: "Symbol") -> "Symbol":
        """An update in place: every name for this value sees it."""
        for alias in self._aliases:
            alias._node = None
        self._node, self.kind, self.imaginary, self._aliases = value.node, value.kind, value.imaginary, []
        return self

    def viewed_by(self, *parts: "Symbol") -> list["Symbol"]:
        """Note that `parts`, which do not overlap each other, are views of this value."""
        for other in [self, *self._aliases] if context.in_cell else ():
            for part in parts:
                part._aliases.append(other)
                other._aliases.append(part)
        return list(parts)

    def moved(self, function: Callable[[Node], Node]) -> "Symbol":
        """The same elements in another arrangement."""
        return Symbol(function(self.node), 0, self.kind, self.imaginary and function(self.imaginary))

    __add__, __radd__, __iadd__ = _arithmetic("add", Op.ADD)
    __sub__, __rsub__, __isub__ = _arithmetic("sub", Op.SUB)
    __mul__, __rmul__, __imul__ = _arithmetic("mul", Op.MUL)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic("truediv", Op.DIV)
    __pow__, __rpow__, __ipow__ = _arithmetic("pow", _power)
    __mod__, __rmod__, __imod__ = _arithmetic("mod", lambda a, b: FUNCTIONS["remainder"](a, b))
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(
        "floordiv", lambda a, b: FUNCTIONS["floor_divide"](a, b)
    )
    __matmul__, __rmatmul__, _ = _arithmetic("matmul", _matmul)
    __lt__, __gt__, _ = _arithmetic("lt", Op.LESS)
    __le__, __ge__, _ = _arithmetic("le", Op.LESS_EQUAL)

    def __eq__(self, other: Any) -> "Symbol":  # type: ignore[override]
        return elementwise(Op.EQUAL, self, other)

    def __ne__(self, other: Any) -> "Symbol":  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> "Symbol":
        return self == 0

    def __and__(self, other: "Symbol") -> "Symbol":
        return (self != 0) * (other != 0)

    def __or__(self, other: "Symbol") -> "Symbol":
        return ~(~self * (other == 0))

    def __neg__(self) -> "Symbol":
        return self * -1 if self.imaginary else elementwise(Op.NEG, self)

    def __abs__(self) -> "Symbol":
        return self.abs() if self.imaginary else elementwise(Op.MAXIMUM, self, -self)

    @property
    def T(self) -> "Symbol":
        return self.viewed_by(self.moved(lambda node: views.permute(node, reversed(range(node.rank)))))[0]

    def broadcast_to(self, shape: Sequence[int]) -> "Symbol":
        return self.moved(lambda node: views.expand(node, tuple(shape)))

    def reshape(self, *shape: Any) -> "Symbol":
        sizes = shape[0] if len(shape) == 1 and not isinstance(shape[0], int) else shape
        known = math.prod(size for size in sizes if size != -1)
        sizes = [self.node.size // known if size == -1 else size for size in sizes]
        return self.viewed_by(self.moved(lambda node: views.reshape(node, sizes)))[0]

    def __getitem__(self, key: Any) -> "Symbol":
        keys = key if isinstance(key, tuple) else (key,)
        if all(map(_is_basic, keys)):
            return self.viewed_by(self._indexed(keys))[0]
        if isinstance(key, Symbol) and key.kind is Kind.INTEGER and not key.ndim:
            # torch would read such an index as a Python number.
            return self.moved(lambda node: build.gather(node, key.where(key >= 0, key + self.shape[0]).node))
        if context.torch is None:
            raise CellError(f"a value cannot take the index {key}")
        return context.torch.call(operators.getitem, (self, key), {})

    def _indexed(self, keys: tuple) -> "Symbol":
        missing = self.ndim - sum(key is not None and key is not Ellipsis for key in keys)
        if missing < 0:
            raise CellError(
                f"a value of shape {self.shape}, which has no batch axis here, cannot take the index {keys}"
            )
        at = keys.index(Ellipsis) if Ellipsis in keys else len(keys)
        old, axes, offset = iter(Strided.dense(self.shape).axes), [], 0
        for key in (*keys[:at], *[slice(None)] * missing, *keys[at + 1 :]):
            size, stride = (1, 0) if key is None else next(old)
            chosen = range(size)[slice(None) if key is None else key]
            offset += stride * (chosen.start if isinstance(chosen, range) else chosen)
            axes += [(len(chosen), stride * chosen.step)] if isinstance(chosen, range) else []
        return self.moved(lambda node: views.view(node, Strided.of(axes, offset)))

    def split(self, size: int | Sequence[int], dim: int = 0) -> list["Symbol"]:
        """As in torch: parts of `size`, the last perhaps smaller, or parts of the listed sizes."""
        whole = self.shape[dim]
        sizes = [min(size, whole - at) for at in range(0, whole, size)] if isinstance(size, int) else size
        if sum(sizes) != whole:
            raise CellError(f"a value of size {whole} has no parts of sizes {list(sizes)}")
        before = (slice(None),) * (dim % self.ndim)
        bounds = pairwise(accumulate(sizes, initial=0))
        return self.viewed_by(*(self._indexed((*before, slice(*ends))) for ends in bounds))

    def chunk(self, chunks: int, dim: int = 0) -> list["Symbol"]:
        """As in torch: at most `chunks` parts, of which only the last may be smaller."""
        return self.split(-(-self.shape[dim] // chunks), dim)

    def __iter__(self) -> Iterator["Symbol"]:
        if not self.parts:
            raise CellError("only a value made with parts= can be unpacked; use value.chunk(n)")
        return iter(self.chunk(self.parts, -1))

    def reduced(self, op: Op, axis: int | Sequence[int] | None, keepdims: bool) -> "Symbol":
        axes = range(self.ndim) if axis is None else [axis] if isinstance(axis, int) else axis
        for own in axes:
            if not -self.ndim <= own < self.ndim:
                raise CellError(
                    f"a value of shape {self.shape}, which has no batch axis here, has no axis {own}"
                )
        result = self.moved(lambda node: build.reduce(op, node, axes, keepdims))
        result.kind = max(self.kind, Kind.INTEGER) if op is Op.SUM else self.kind
        return result

    def sum(
        self, axis: Any = None, keepdims: bool = False, *, dim: Any = None, keepdim: bool = False
    ) -> "Symbol":
        return self.reduced(Op.SUM, axis if dim is None else dim, keepdims or keepdim)

    def mean(self, *args: Any, **keywords: Any) -> "Symbol":
        total = self.sum(*args, **keywords)
        return total * (total.node.size / self.node.size)

    def where(self, condition: Any, other: Any) -> "Symbol":
        """As torch's method: this value where the condition holds, else `other`."""
        return elementwise(Op.WHERE, condition, self, other)

    def detach(self) -> "Symbol":
        return self.moved(lambda node: build.apply(Op.DETACH, node))

    def __bool__(self) -> NoReturn:
        raise CellError(NO_BRANCHES)

    def __float__(self) -> NoReturn:
        raise CellError("a traced value is no Python number; use torch's functions, or those of gatewise.ops")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if context.torch and (found := context.torch.method(self, name)) is not None:
            return found
        return partial(_function(name), self)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if context.torch is None:
            raise CellError("torch's functions work in a cell once gatewise.nn has been imported")
        return context.torch.call(function, args, kwargs or {})

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any) -> "Symbol":
        if method != "__call__":
            raise CellError(f"a cell cannot use np.{ufunc.__name__}.{method}")
        name = _UFUNCS.get(ufunc.__name__, ufunc.__name__)
        function = FUNCTIONS.get(name) or getattr(operators, name, None) or _function(name)
        return function(*map(as_symbol, args))


NO_BRANCHES = "Python's `if`, `and`, `max` and the like cannot see a traced value; use where or maximum"
_UFUNCS = {
    "subtract": "sub",
    "multiply": "mul",
    "divide": "truediv",
    "power": "pow",
    "absolute": "abs",
    "negative": "neg",
}
