"""`p`, the first argument of a cell: it declares parameters as the equations use them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from gatewise.graph import build, views
from gatewise.graph.functions import einsum, normalise
from gatewise.graph.node import Node, leaf
from gatewise.graph.ops import Op
from gatewise.graph.symbol import CellError, Symbol, as_symbol

# A constant, the bounds of a uniform draw, or a function of a NumPy array drawn uniformly from [0, 1).
Initialiser = float | tuple[float, float] | Callable[[Any], Any]


@dataclass(frozen=True)
class Parameter:
    name: str
    shape: tuple[int, ...]
    init: Initialiser
    # Parameters are ordered by this and then by first use, which gives torch's order for its cells.
    rank: int


def check_heads(heads: int, *sizes: int) -> None:
    for size in sizes:
        if not isinstance(heads, int) or heads < 1 or size % heads:
            raise CellError(f"heads must be a whole number that divides {size}, not {heads!r}")


class Parameters:
    """Using a name again gives the same parameter."""

    def __init__(self, input_size: int, hidden_size: int, bias: bool) -> None:
        self.input_size, self.hidden_size, self.bias = input_size, hidden_size, bias
        self.declared: dict[str, Parameter] = {}
        self.shown: dict[str, Symbol] = {}

    def _declare(self, name: str, shape: tuple[int, ...], init: Initialiser | None, rank: int) -> Node:
        if not name.isidentifier():
            raise CellError(f"a parameter's name must be an identifier, not {name!r}")
        is_range = isinstance(init, tuple) and len(init) == 2
        if not (init is None or is_range or isinstance(init, int | float) or callable(init)):
            raise CellError(f"init is a number, a pair of bounds or a function, not {init!r}")
        bound = 1 / math.sqrt(self.hidden_size)
        known = self.declared.setdefault(
            name, Parameter(name, shape, (-bound, bound) if init is None else init, rank)
        )
        if known.shape != shape:
            raise CellError(f"the parameter {name} has shape {known.shape}, and here it would need {shape}")
        return views.reshape(leaf(Op.PARAMETER, name, build.as_shape(shape)), shape)

    def parameter(
        self, name: str, shape: int | tuple[int, ...] | None = None, init: Initialiser | None = None
    ) -> Symbol:
        """A vector of `hidden_size`, or any `shape`; by default uniform within 1 / sqrt(hidden_size)."""
        sizes = (self.hidden_size,) if shape is None else (shape,) if isinstance(shape, int) else tuple(shape)
        return Symbol(self._declare(name, sizes, init, 2))

    def linear(
        self,
        name: str,
        x: Symbol,
        parts: int = 1,
        *,
        size: int | None = None,
        bias: bool = True,
        init: Initialiser | None = None,
        heads: int = 1,
    ) -> Symbol:
        """weight_<name> @ x + bias_<name>, with `parts` of `size` (by default `hidden_size`) rows each.

        Parts at either end that are never used are not computed. `init` is the weight's initialiser. With
        `heads`, a head of each part sees only the same head of `x`, and the weight has only those columns.
        """
        node, width = as_symbol(x).node, parts * (self.hidden_size if size is None else size)
        node = node if node.rank else views.reshape(node, [1])
        *leading, depth = node.shape
        check_heads(heads, depth, width // parts)
        weight = self._declare(f"weight_{name}", (width, depth // heads), init, 0)
        addend = self._declare(f"bias_{name}", (width,), None, 1) if bias and self.bias else None
        if heads == 1:
            return Symbol(build.linear(node, weight, addend), parts if parts > 1 else 0)
        blocks = Symbol(weight).reshape(parts, heads, -1, depth // heads)
        y = einsum("...hi,phoi->...pho", Symbol(node).reshape(*leading, heads, -1), blocks)
        y = y.reshape(*leading, width)
        return Symbol((y + Symbol(addend) if addend else y).node, parts if parts > 1 else 0)

    def layer_norm(self, name: str, x: Symbol, *, bias: bool = True, eps: float = 1e-5) -> Symbol:
        """`normalise(x)` times gain_<name>, plus shift_<name>."""
        scaled = normalise(x, eps) * self.parameter(f"gain_{name}", x.shape[-1], 1.0)
        return scaled + self.parameter(f"shift_{name}", x.shape[-1], 0.0) if bias and self.bias else scaled

    def show(self, **values: Symbol) -> Any:
        """Name values for `layer.trace`, which shows the states anyway. Returns them, or the only one."""
        self.shown.update({name: as_symbol(value) for name, value in values.items()})
        return next(iter(values.values())) if len(values) == 1 else tuple(values.values())

    def project(self, x: Node, size: int) -> Node:
        return build.linear(x, self._declare("weight_hr", (size, x.shape[-1]), None, 3))
