"""The values that a cell's equations compute with. Each operation adds a node to the graph."""

import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise
from numbers import Real
from typing import Any, NoReturn

from gatewise.graph import build
from gatewise.graph.node import Node


class CellError(ValueError):
    """A cell's equations cannot be compiled. The message names the line."""


class _Tracing(threading.local):
    """Whether this thread is running a cell's equations."""

    active = False


tracing = _Tracing()

# The functions of `gatewise.ops` by name, which also answer to torch's and NumPy's spelling.
FUNCTIONS: dict[str, Callable[..., "Symbol"]] = {}


def _function(name: str) -> Callable[..., "Symbol"]:
    if name not in FUNCTIONS:
        raise CellError(f"a cell cannot use {name!r}; gatewise.ops has {', '.join(sorted(FUNCTIONS))}")
    return FUNCTIONS[name]


def _foreign(value: Any) -> CellError:
    return CellError(f"a cell cannot compute with a {type(value).__name__}; declare it with p.parameter")


def as_symbol(value: "Symbol | float") -> "Symbol":
    if isinstance(value, Symbol):
        return value
    if not isinstance(value, Real):
        raise _foreign(value)
    return Symbol(build.constant(float(value)), 0)


def elementwise(op: str, *operands: "Symbol | float") -> "Symbol":
    symbols = [as_symbol(operand) for operand in operands]
    are_tests = all(symbol.is_test for symbol in symbols)
    if op == "add" and are_tests:
        raise CellError("torch adds two tests as `or`; write a | b for that, or 1.0 * a + b to count them")
    node = build.apply(op, *(symbol.node for symbol in symbols))
    result = Symbol(node, max(symbol.ndim for symbol in symbols), max(symbol.parts for symbol in symbols))
    result.is_test = op in ("less", "less_equal", "equal") or (op == "mul" and are_tests)
    return result


def _in_place(op: str) -> Callable[["Symbol", Any], "Symbol"]:
    return lambda self, other: self.assign(elementwise(op, self, other))


def _operator(op: str, *, flipped: bool = False) -> Callable[["Symbol", Any], "Symbol"]:
    return lambda self, other: elementwise(op, *((other, self) if flipped else (self, other)))


class Symbol:
    """One row's value at one step: a number, a vector or a matrix, broadcast as in NumPy.

    Unpacking one made by `p.linear(..., parts=n)`, or by arithmetic on it, gives its n equal parts.
    """

    def __init__(self, node: Node, ndim: int = 1, parts: int = 0) -> None:
        if (torch := sys.modules.get("torch")) and tracing.active and not torch.is_grad_enabled():
            raise CellError("a cell cannot stop a gradient with torch.no_grad()")
        self._node: Node | None = node
        self.ndim, self.parts, self.is_test = ndim, parts, False
        # The values that would share memory with this one, were they torch's.
        self._aliases: list[Symbol] = []

    @property
    def node(self) -> Node:
        if self._node is None:
            raise CellError("this value overlaps one that was changed in place; write x = x + y for x += y")
        return self._node

    def assign(self, value: "Symbol") -> "Symbol":
        """An update in place: every name for this value sees it."""
        for alias in self._aliases:
            alias._node = None
        self._node, self.ndim, self.parts, self.is_test = value.node, value.ndim, value.parts, value.is_test
        self._aliases = []
        return self

    def _viewed_by(self, *views: "Symbol") -> list["Symbol"]:
        """Note that `views`, which do not overlap each other, are parts of this value."""
        for other in [self, *self._aliases]:
            for view in views:
                view._aliases.append(other)
                other._aliases.append(view)
        return list(views)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.node.shape[2 - self.ndim :]

    __add__, __radd__ = _operator("add"), _operator("add", flipped=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", flipped=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", flipped=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", flipped=True)
    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ("add", "sub", "mul", "div"))
    __lt__, __gt__ = _operator("less"), _operator("less", flipped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", flipped=True)

    def __eq__(self, other: Any) -> "Symbol":  # type: ignore[override]
        return elementwise("equal", self, other)

    def __ne__(self, other: Any) -> "Symbol":  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> "Symbol":
        return self == 0

    def __and__(self, other: "Symbol") -> "Symbol":
        return (self != 0) * (other != 0)

    def __or__(self, other: "Symbol") -> "Symbol":
        return ~(~self * (other == 0))

    def __neg__(self) -> "Symbol":
        return elementwise("neg", self)

    def __abs__(self) -> "Symbol":
        return elementwise("maximum", self, -self)

    def __pow__(self, exponent: float) -> "Symbol":
        if not isinstance(exponent, int | float):
            raise CellError("an exponent must be a plain number; write exp(y * log(x)) for x ** y")
        if exponent <= 0:
            return 1 / self**-exponent if exponent else elementwise("where", self, 1, 1)
        if exponent == 0.5:
            return elementwise("sqrt", self)
        if exponent % 1:
            # The logarithm never sees a 0, which would turn the gradient there into NaN.
            logarithm = elementwise("log", elementwise("where", self, self, 1))
            return elementwise("where", self, elementwise("exp", exponent * logarithm), 0)
        if exponent == 1:
            return self
        return (self * self) ** (exponent // 2) * self if exponent % 2 else (self * self) ** (exponent // 2)

    def __rpow__(self, base: float) -> "Symbol":
        return elementwise("exp", self * math.log(base))

    def __matmul__(self, other: "Symbol") -> "Symbol":
        left, right = self, as_symbol(other)
        if not left.ndim or not right.ndim or left.shape[-1] != right.shape[0]:
            raise CellError(f"shapes {left.shape} and {right.shape} cannot be multiplied with @")
        if left.ndim == right.ndim == 2:
            raise CellError("@ needs a vector on one side; apply the matrices to it one after the other")
        if right.ndim == 2:
            if right.node.batched:
                return (left[:, None] * right).sum(0)
            return Symbol(build.product(left.node, right.node, transposed=False))
        if left.ndim == 1 or left.node.batched:
            return (left * right).sum(-1)
        return Symbol(build.product(right.node, left.node))

    @property
    def T(self) -> "Symbol":
        return self._viewed_by(Symbol(build.transpose(self.node), 2))[0] if self.ndim == 2 else self

    def __getitem__(self, key: Any) -> "Symbol":
        """x[a:b], x[i], m[:, a:b], and x[:, None] or x[None, :] to broadcast against a matrix."""
        return self._viewed_by(self._indexed(key))[0]

    def _indexed(self, key: Any) -> "Symbol":
        whole = slice(None)
        keys = [whole if k is Ellipsis else k for k in (key if isinstance(key, tuple) else (key,))]
        if self.ndim == 1 and keys == [whole, None]:
            return Symbol(build.transpose(self.node), 2)
        if self.ndim == 1 and keys in ([None], [None, whole]):
            return Symbol(self.node, 2)
        if self.ndim == 1 and type(key) is int:
            start = range(self.node.width)[key]
            return Symbol(build.columns(self.node, start, start + 1), 0)
        if self.ndim == 1 and isinstance(key, tuple) and key[0] is Ellipsis:
            keys = keys[1:]
        if not 0 < len(keys) <= self.ndim or not all(
            isinstance(k, slice) and k.step in (None, 1) for k in keys
        ):
            raise CellError(
                f"a value of shape {self.shape}, which has no batch axis here, cannot take the index {key}"
            )
        down, across = ([whole, *keys] if self.ndim == 1 else [*keys, whole])[:2]
        node = self.node if down == whole else build.rows(self.node, *down.indices(self.node.shape[0])[:2])
        return Symbol(build.columns(node, *across.indices(node.width)[:2]), self.ndim)

    def split(self, size: int | Sequence[int], dim: int = 0) -> list["Symbol"]:
        """As in torch: parts of `size`, the last perhaps smaller, or parts of the listed sizes."""
        whole = self.shape[dim]
        sizes = [min(size, whole - at) for at in range(0, whole, size)] if isinstance(size, int) else size
        if sum(sizes) != whole:
            raise CellError(f"a value of size {whole} has no parts of sizes {list(sizes)}")
        before = (slice(None),) * (dim % self.ndim)
        bounds = pairwise(accumulate(sizes, initial=0))
        return self._viewed_by(*(self._indexed((*before, slice(*ends))) for ends in bounds))

    def chunk(self, chunks: int, dim: int = 0) -> list["Symbol"]:
        """As in torch: at most `chunks` parts, of which only the last may be smaller."""
        return self.split(-(-self.shape[dim] // chunks), dim)

    def __iter__(self) -> Iterator["Symbol"]:
        if not self.parts:
            raise CellError("only a value made with parts= can be unpacked; use value.chunk(n)")
        return iter(self.chunk(self.parts, -1))

    def sum(self, axis: int | None = None, keepdims: bool = False) -> "Symbol":
        if axis is not None and not -self.ndim <= axis < self.ndim:
            raise CellError(
                f"a value of shape {self.shape}, which has no batch axis here, has no axis {axis}"
            )
        if axis is None or self.ndim == 1:
            return Symbol(build.total(build.total(self.node, 0), 1), self.ndim * keepdims)
        node = build.total(self.node, axis % 2)
        return Symbol(node, 2) if keepdims else Symbol(build.transpose(node) if axis % 2 else node)

    def mean(self, axis: int | None = None, keepdims: bool = False) -> "Symbol":
        total = self.sum(axis, keepdims)
        return total * (total.node.size / self.node.size)

    def where(self, condition: "Symbol", other: "Symbol | float") -> "Symbol":
        """As torch's method: this value where the condition holds, else `other`."""
        return elementwise("where", condition, self, other)

    def __bool__(self) -> NoReturn:
        raise CellError(
            "Python's `if`, `and`, `max` and the like cannot see a traced value; use where or maximum"
        )

    def __float__(self) -> NoReturn:
        raise CellError("a traced value is no Python number; use the functions of gatewise.ops")

    def __getattr__(self, name: str) -> Callable[..., "Symbol"]:
        if name.startswith("_"):
            raise AttributeError(name)
        function = _function(name)
        return lambda *args, **keywords: function(self, *args, **keywords)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: tuple = (), kwargs: Any = None) -> "Symbol":
        if args and not isinstance(args[0], Symbol) and hasattr(args[0], "__torch_function__"):
            raise _foreign(args[0])
        keywords = {name: value for name, value in (kwargs or {}).items() if name != "inplace"}
        if function.__name__ == "concat" and any(as_symbol(part).ndim > 1 for part in args[0]):
            raise CellError("torch.concat joins matrices along their first axis; use gatewise.ops.concat")
        result = _function(function.__name__)(*args, **keywords)
        return args[0].assign(result) if (kwargs or {}).get("inplace") else result

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any) -> "Symbol":
        if method != "__call__":
            raise CellError(f"a cell cannot use np.{ufunc.__name__}.{method}")
        # NumPy hands over its scalars as arrays without axes.
        args = tuple(
            arg if isinstance(arg, Symbol) or getattr(arg, "ndim", True) else arg.item() for arg in args
        )
        arithmetic = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}.get(ufunc.__name__)
        return elementwise(arithmetic, *args) if arithmetic else _function(ufunc.__name__)(*args)
