"""Run a graph with an array library: NumPy folds a model's weights, and torch is the reference back end.

A value has its node's shape, after the leading axes of time and batch if the node is batched.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from string import ascii_letters
from typing import Any

import numpy as np

from gatewise.graph.node import Body, Node, walk
from gatewise.graph.ops import Op
from gatewise.graph.strides import Shape, as_slicing


class Library:
    """NumPy in float32. The methods are those in which torch differs; all else is `xp`'s."""

    xp: Any = np

    def array(self, values: Any) -> Any:
        return np.asarray(values, np.float32)

    def index(self, values: Any) -> Any:
        return np.asarray(values).astype(np.int64)

    def permute(self, a: Any, order: Shape) -> Any:
        return a.transpose(order)

    def detach(self, a: Any) -> Any:
        return a

    def sigmoid(self, a: Any) -> Any:
        return np.exp(-np.logaddexp(0, -a))

    def softplus(self, a: Any) -> Any:
        return np.logaddexp(0, a)

    def erf(self, a: Any) -> Any:
        return np.vectorize(math.erf, [np.float32])(a)

    def take(self, table: Any, index: Any) -> Any:
        """Along the second axis from the end. The other axes broadcast."""
        return np.take_along_axis(table, index, -2)

    def with_gradient(self, node: Node, *args: Any) -> Any:
        return args[0]


def _named(name: str) -> Callable[..., Any]:
    return lambda library, *args: getattr(library.xp, name)(*args)


ELEMENTWISE: dict[Op, Callable[..., Any]] = {
    **{
        op: _named(op.value)
        for op in (Op.EXP, Op.LOG, Op.SQRT, Op.TANH, Op.SIN, Op.COS, Op.ROUND, Op.MAXIMUM)
    },
    Op.COPY: lambda library, a: a,
    Op.DETACH: lambda library, a: library.detach(a),
    Op.NEG: lambda library, a: -a,
    Op.SIGMOID: lambda library, a: library.sigmoid(a),
    Op.SOFTPLUS: lambda library, a: library.softplus(a),
    Op.ERF: lambda library, a: library.erf(a),
    Op.ATAN: _named("arctan"),
    Op.ADD: lambda library, a, b: a + b,
    Op.SUB: lambda library, a, b: a - b,
    Op.MUL: lambda library, a, b: a * b,
    Op.DIV: lambda library, a, b: a / b,
    Op.LESS: lambda library, a, b: library.array(a < b),
    Op.LESS_EQUAL: lambda library, a, b: library.array(a <= b),
    Op.EQUAL: lambda library, a, b: library.array(a == b),
    Op.WHERE: lambda library, test, a, b: library.xp.where(test != 0, a, b),
}


def _leading(value: Any, node: Node) -> Shape:
    return tuple(value.shape[: value.ndim - node.rank])


def _view(library: Library, node: Node, a: Any) -> Any:
    lead, strided = _leading(a, node.base), node.strided
    if strided.is_reshape_of(node.base.size):
        return a.reshape(*lead, *node.shape) if lead or node.shape else a.reshape(())
    if (slicing := as_slicing(strided, node.base.size)) is None:
        return a.reshape(*lead, node.base.size)[..., library.index(strided.positions())]
    cut = a.reshape(*lead, *slicing.shape)[(..., *slicing.slices)]
    moved = library.permute(cut, (*range(len(lead)), *(len(lead) + axis for axis in slicing.order)))
    return library.xp.broadcast_to(moved.reshape((*lead, *slicing.sizes)), (*lead, *node.shape))


def _contract(library: Library, node: Node, a: Any, b: Any) -> Any:
    left, right, result = (
        "..." + "".join(ascii_letters[label] for label in labels) for labels in node.einsum
    )
    return library.xp.einsum(f"{left},{right}->{result}", a, b)


def _product(library: Library, node: Node, x: Any, weight: Any, addend: Any = None) -> Any:
    (rows, groups, depth, width, transposed), lead = node.product, _leading(x, node.args[0])
    if groups == 1:
        result = x.reshape(*lead, rows, depth) @ (weight.mT if transposed else weight)
    else:
        matrices = (
            weight.reshape(groups, width, depth).mT if transposed else weight.reshape(groups, depth, width)
        )
        result = library.xp.einsum("...gk,gkn->...gn", x.reshape(*lead, rows, groups, depth), matrices)
    result = result.reshape((*lead, *node.shape))
    return result if addend is None else result + addend


def _alike(library: Library, nodes: Sequence[Node], values: Sequence[Any]) -> list[Any]:
    """The values, each with the leading axes that any of them has."""
    lead = max((_leading(*pair) for pair in zip(values, nodes, strict=True)), key=len)
    return [library.xp.broadcast_to(v, (*lead, *n.shape)) for v, n in zip(values, nodes, strict=True)]


def _gather(library: Library, node: Node, table: Any, index: Any) -> Any:
    entries, count = node.args[0].shape[0], node.args[1].size
    is_valid = (index >= 0) & (index < entries)
    chosen, rest = library.index(library.xp.where(is_valid, index, 0)), node.size // count
    if node.args[0].batched:
        table, chosen = _alike(library, node.args, [table, chosen])
        lead = _leading(table, node.args[0])
        taken = library.take(table.reshape(*lead, entries, rest), chosen.reshape(*lead, count, 1))
        taken = taken.reshape((*lead, *node.shape))
    else:
        taken = table[chosen[..., None]].reshape((*chosen.shape, *table.shape[1:]))
    return library.xp.where(is_valid[(..., *[None] * (node.rank - node.args[1].rank))], taken, math.nan)


def call(library: Library, body: Body, args: Sequence[Any]) -> list[Any]:
    values = evaluate(library, walk(body.results), dict(zip(body.arguments, args, strict=True)))
    return [values[result] for result in body.results]


def _loop(library: Library, node: Node, *args: Any) -> list[Any]:
    body, count = node.body, node.body.sequences
    sequences = [
        library.xp.moveaxis(a, -arg.rank, 0) for a, arg in zip(args[:count], node.args, strict=False)
    ]
    states, fixed, steps = args[count : count + body.states], args[count + body.states :], []
    for time in range(len(sequences[0]))[:: -1 if body.reverse else 1]:
        results = call(library, body, [*(sequence[time] for sequence in sequences), *states, *fixed])
        steps.append(results[: body.outputs])
        states = tuple(results[body.outputs :])
    outputs = [
        library.xp.stack(_alike(library, [result] * len(steps), own), -1 - result.rank)
        for result, own in zip(
            body.results, zip(*steps[:: -1 if body.reverse else 1], strict=True), strict=False
        )
    ]
    return [*outputs, *states]


def _from_end(node: Node) -> Shape:
    return tuple(axis - node.args[0].rank for axis in node.axes)


STRUCTURAL: dict[Op, Callable[..., Any]] = {
    Op.CONSTANT: lambda library, node: library.xp.broadcast_to(library.array(node.value), node.shape),
    Op.TABLE: lambda library, node: library.array(node.array.copy()),
    Op.VIEW: _view,
    Op.SUM: lambda library, node, a: a.sum(_from_end(node)),
    Op.MAX: lambda library, node, a: library.xp.amax(a, _from_end(node)),
    Op.CUMSUM: lambda library, node, a: a.cumsum(-node.rank),
    Op.CONTRACT: _contract,
    Op.PRODUCT: _product,
    Op.CONCAT: lambda library, node, *parts: library.xp.concatenate(
        _alike(library, node.args, parts), *_from_end(node)
    ),
    Op.GATHER: _gather,
    Op.LOOP: _loop,
    Op.RESULT: lambda library, node, results: results[node.index],
    Op.CUSTOM_GRADIENT: lambda library, node, *args: library.with_gradient(node, *args),
}


def evaluate(library: Library, order: Iterable[Node], values: dict[Node, Any]) -> dict[Node, Any]:
    """Add the nodes of `order` to `values`."""
    for node in order:
        if node not in values:
            args = [values[arg] for arg in node.args]
            if node.op in ELEMENTWISE:
                values[node] = ELEMENTWISE[node.op](library, *args)
            else:
                values[node] = STRUCTURAL[node.op](library, node, *args)
    return values


def with_numpy(roots: Sequence[Node], leaves: Callable[[Node], np.ndarray]) -> list[np.ndarray]:
    """The values of `roots` in float32. `leaves` gives those of inputs, states and parameters."""
    order = walk(roots)
    values = {node: leaves(node) for node in order if not node.args and node.op not in STRUCTURAL}
    with np.errstate(all="ignore"):
        evaluate(Library(), order, values)
    return [np.asarray(values[root], np.float32) for root in roots]
