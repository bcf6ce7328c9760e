"""Reverse-mode differentiation of a lowered step, by a table of rules."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from gatewise.graph import build, views
from gatewise.graph.build import apply
from gatewise.graph.node import Node, Placements, Product, dependents, leaf, make, walk
from gatewise.graph.ops import DIFFERENTIABLE_INPUTS, ELEMENTWISE, Op
from gatewise.graph.passes.lowering import lower_roots
from gatewise.graph.passes.sinking import sunk_view
from gatewise.graph.step import Step
from gatewise.graph.strides import Strided

add, sub, mul, div, neg, where = (
    partial(apply, op) for op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.WHERE)
)


def _share_of_maximum(g: Node, own: Node, other: Node) -> Node:
    # A tie splits the gradient, as it does in torch.
    return where(apply(Op.LESS, own, other), 0, where(apply(Op.EQUAL, own, other), mul(g, 0.5), g))


def _over_reduced(value: Node, reduction: Node) -> Node:
    whole = reduction.args[0]
    return views.spread(
        value, [axis for axis in range(whole.rank) if axis not in reduction.axes], whole.shape
    )


def _max(g: Node, y: Node, a: Node) -> tuple[Node]:
    is_largest = apply(Op.EQUAL, a, _over_reduced(y, y))
    return (mul(is_largest, _over_reduced(div(g, build.reduce(Op.SUM, is_largest, y.axes)), y)),)


def _custom(g: Node, y: Node, value: Node, *others: Node) -> tuple[Node | None, ...]:
    # With every argument batched, the body's contractions become loops, which need no packed weights.
    leaves = {own: leaf(Op.ARGUMENT, own.index, own.shape) for own in y.body.arguments}
    lowered = lower_roots(build.substitute(y.body.results, leaves))
    found = build.substitute(lowered, dict(zip(leaves.values(), (g, *others), strict=True)))
    return None, *found, *[None] * (len(others) - len(found))


# (gradient of the result, the result, *arguments) -> the gradient of each argument, or None
RULES: dict[Op, Callable[..., tuple[Node | None, ...]]] = {
    Op.COPY: lambda g, y, a: (g,),
    Op.DETACH: lambda g, y, a: (None,),
    Op.NEG: lambda g, y, a: (neg(g),),
    Op.EXP: lambda g, y, a: (mul(g, y),),
    Op.LOG: lambda g, y, a: (div(g, a),),
    Op.SQRT: lambda g, y, a: (div(mul(g, 0.5), y),),
    Op.TANH: lambda g, y, a: (mul(g, sub(1, mul(y, y))),),
    Op.SIGMOID: lambda g, y, a: (mul(g, mul(y, sub(1, y))),),
    Op.SOFTPLUS: lambda g, y, a: (mul(g, apply(Op.SIGMOID, a)),),
    Op.ERF: lambda g, y, a: (mul(g, mul(apply(Op.EXP, neg(mul(a, a))), 2 / math.sqrt(math.pi))),),
    Op.SIN: lambda g, y, a: (mul(g, apply(Op.COS, a)),),
    Op.COS: lambda g, y, a: (neg(mul(g, apply(Op.SIN, a))),),
    Op.ATAN: lambda g, y, a: (div(g, add(mul(a, a), 1)),),
    Op.ROUND: lambda g, y, a: (None,),
    Op.ADD: lambda g, y, a, b: (g, g),
    Op.SUB: lambda g, y, a, b: (g, neg(g)),
    Op.MUL: lambda g, y, a, b: (mul(g, b), mul(g, a)),
    Op.DIV: lambda g, y, a, b: (div(g, b), neg(mul(div(g, b), y))),
    Op.MAXIMUM: lambda g, y, a, b: (_share_of_maximum(g, a, b), _share_of_maximum(g, b, a)),
    Op.LESS: lambda g, y, a, b: (None, None),
    Op.LESS_EQUAL: lambda g, y, a, b: (None, None),
    Op.EQUAL: lambda g, y, a, b: (None, None),
    Op.WHERE: lambda g, y, test, a, b: (None, where(test, g, 0), where(test, 0, g)),
    Op.SUM: lambda g, y, a: (_over_reduced(g, y),),
    Op.MAX: _max,
    Op.CUMSUM: lambda g, y, a: (views.flip(build.cumsum(views.flip(g, 0), 0), 0),),
    Op.GATHER: lambda g, y, table, index: (make(Op.SCATTER_ROWS, (g, index), table.shape), None),
    Op.CUSTOM_GRADIENT: _custom,
}


class Factors(NamedTuple):
    """A term of a weight's gradient: left.T @ right for a `product`. Without one, `left` indexes the rows."""

    left: Node
    right: Node
    product: Product | None


@dataclass(frozen=True)
class Gradient:
    """One step backwards, from OUTPUT_GRADIENT leaves and CARRY leaves (the next states' gradients).

    A parameter's gradient is the sum, over all rows and steps, of its entry in `sums` and of its
    `weight_gradient_factors`.
    """

    inputs: dict[Node, Node]
    states: tuple[Node, ...]
    sums: dict[Node, Node]
    weight_gradient_factors: dict[Node, list[Factors]]

    @property
    def roots(self) -> list[Node]:
        factors = [n for terms in self.weight_gradient_factors.values() for term in terms for n in term[:2]]
        return [*self.states, *self.inputs.values(), *self.sums.values(), *factors]


class _Contributions:
    """What the users of one node send back to it."""

    def __init__(self) -> None:
        self.whole: list[Node] = []
        self.parts: list[tuple[Strided, Node]] = []
        self.products: list[tuple[Node, Node, Product]] = []

    def total(self, node: Node) -> Node:
        terms = self.whole + list(_scattered(self.parts, node))
        result = reduce(add, terms) if terms else None
        # A product starts from the sum so far, which saves a pass over its result.
        for gradient, weight, product in self.products:
            result = make(Op.PRODUCT, (gradient, weight, *filter(None, [result])), node.shape, product)
        return views.constant(0, node.shape) if result is None else result


def _columns(strided: Strided, size: int) -> tuple[int, int, int] | None:
    """If the view is a range of columns of its base as a matrix: that matrix's rows, and the range."""
    run = strided.permuted(strided.memory_order()).coalesced()
    axes = run.axes if run.strides[-1:] == (1,) else [*run.axes, (1, 1)]
    (rows, pitch), (width, _) = [(1, size), *axes][-2:]
    fits = len(axes) <= 2 and rows * pitch == size and run.offset + width <= pitch
    return (rows, run.offset, run.offset + width) if fits else None


def _scattered(parts: list[tuple[Strided, Node]], node: Node) -> Iterable[Node]:
    """Gradients of slices side by side, with zeros in the gaps. Overlapping ones go to further terms."""
    ranges = [(_columns(strided, node.size), strided, part) for strided, part in parts]
    if irregular := [(strided, part) for columns, strided, part in ranges if columns is None]:
        yield _scatter(irregular, node, accumulate=True)
    pending = sorted((entry for entry in ranges if entry[0]), key=lambda entry: entry[0] or ())
    while pending:
        placed, later, end = [], [], 0
        rows = (pending[0][0] or (1,))[0]
        pitch = node.size // rows
        for entry in [*pending, ((rows, pitch, pitch), None, None)]:
            own_rows, start, stop = entry[0] or (0, 0, 0)
            if own_rows != rows or start < end:
                later.append(entry)
                continue
            if start > end:
                gap = Strided.of([(rows, pitch), (start - end, 1)], end).squeezed()
                placed.append((gap, views.constant(0, gap.shape)))
            placed += [entry[1:]] if entry[1] else []  # type: ignore[list-item]
            end = stop
        yield _scatter(placed, node, accumulate=False)
        pending = later  # type: ignore[assignment]


def _scatter(parts: list[tuple[Strided, Node]], node: Node, *, accumulate: bool) -> Node:
    positions, values = zip(*parts, strict=True)
    return make(Op.SCATTER, values, node.shape, Placements(positions, accumulate))


def differentiate(step: Step, wanted: Iterable[Node]) -> Gradient:
    """The gradient of a lowered step with respect to its states and the `wanted` inputs and parameters."""
    wanted = list(wanted)
    order = walk(step.roots)
    forward, active = set(order), dependents(order, [*wanted, *step.states])

    def is_open(node: Node) -> bool:
        return node.op in ELEMENTWISE and node not in forward

    received: dict[Node, _Contributions] = defaultdict(_Contributions)
    factors: dict[Node, list[Factors]] = defaultdict(list)
    for op, results in ((Op.OUTPUT_GRADIENT, step.outputs), (Op.CARRY, step.updates)):
        for index, result in enumerate(results):
            received[result].whole.append(views.reshape(leaf(op, index, result.shape), result.shape))

    def through_view(node: Node, gradient: Node) -> None:
        varying = views.varying_axes(node)
        gradient = build.reduce(Op.SUM, gradient, set(range(node.rank)).difference(varying))
        strided = node.strided.permuted(varying)
        moved = strided.memory_order()
        if strided.permuted(moved).is_reshape_of(node.base.size):
            gradient = sunk_view(gradient, Strided.dense(gradient.shape).permuted(moved), is_open)
            received[node.base].whole.append(sunk_view(gradient, Strided.dense(node.base.shape), is_open))
        else:
            received[node.base].parts.append((strided, gradient))

    def through_product(node: Node, gradient: Node) -> None:
        (x, weight, *addend), product = node.args, node.product
        backward = product._replace(
            depth=product.width, width=product.depth, transposed=not product.transposed
        )
        received[x].products.append((gradient, weight, backward))
        if weight in active:
            factors[weight].append(
                Factors(*((gradient, x) if product.transposed else (x, gradient)), product)
            )
        for arg in addend:
            received[arg].whole.append(build.reduce(Op.SUM, gradient, range(node.rank - arg.rank)))

    for node in reversed(order):
        if not node.args or node not in received or node not in active:
            continue
        gradient = received[node].total(node)
        if node.op is Op.VIEW:
            through_view(node, gradient)
        elif node.op is Op.PRODUCT:
            through_product(node, gradient)
        elif node.op is Op.GATHER and not node.args[0].batched:
            if node.args[0] in active:
                factors[node.args[0]].append(Factors(node.args[1], gradient, None))
        elif node.op is Op.CONCAT:
            start, (axis,) = 0, node.axes
            for part in node.args:
                position = Strided.dense(node.shape).sliced(axis, start, part.shape[axis])
                received[part].whole.append(sunk_view(gradient, position, is_open))
                start += part.shape[axis]
        else:
            for arg, share in zip(node.args, RULES[node.op](gradient, node, *node.args), strict=True):
                if share is not None:
                    received[arg].whole.append(share)

    summed = [node for node in wanted if node.op is Op.PARAMETER and node in received]
    return Gradient(
        inputs={node: received[node].total(node) for node in wanted if node.op in DIFFERENTIABLE_INPUTS},
        states=tuple(received[node].total(node) for node in step.states),
        sums={node: received[node].total(node) for node in summed},
        weight_gradient_factors=dict(factors),
    )
