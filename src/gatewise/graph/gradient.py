"""Reverse-mode differentiation of a step, by a table of rules."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial, reduce

from gatewise.graph import build
from gatewise.graph.build import apply
from gatewise.graph.node import Node, Shape, leaf, walk
from gatewise.graph.step import Step

add, sub, mul, div, neg, where = (partial(apply, op) for op in ("add", "sub", "mul", "div", "neg", "where"))


def _share_of_maximum(g: Node, own: Node, other: Node) -> Node:
    # A tie splits the gradient, as it does in torch.
    return where(apply("less", own, other), 0, where(apply("equal", own, other), mul(g, 0.5), g))


# (gradient of the result, the result, *arguments) -> the gradient of each argument, or None
RULES: dict[str, Callable[..., tuple[Node | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, neg(g)),
    "mul": lambda g, y, a, b: (mul(g, b), mul(g, a)),
    "div": lambda g, y, a, b: (div(g, b), neg(mul(div(g, b), y))),
    "neg": lambda g, y, a: (neg(g),),
    "exp": lambda g, y, a: (mul(g, y),),
    "log": lambda g, y, a: (div(g, a),),
    "sqrt": lambda g, y, a: (div(mul(g, 0.5), y),),
    "tanh": lambda g, y, a: (mul(g, sub(1, mul(y, y))),),
    "sigmoid": lambda g, y, a: (mul(g, mul(y, sub(1, y))),),
    "softplus": lambda g, y, a: (mul(g, apply("sigmoid", a)),),
    "maximum": lambda g, y, a, b: (_share_of_maximum(g, a, b), _share_of_maximum(g, b, a)),
    "where": lambda g, y, test, a, b: (None, where(test, g, 0), where(test, 0, g)),
    "less": lambda g, y, a, b: (None, None),
    "less_equal": lambda g, y, a, b: (None, None),
    "equal": lambda g, y, a, b: (None, None),
    "broadcast": lambda g, y, a: (g,),
    "transpose": lambda g, y, a: (build.transpose(g),),
    "sum": lambda g, y, a: (build.broadcast(build.transpose(g) if y.attr == 1 else g, a.shape),),
    "concat": lambda g, y, *_: tuple(build.columns(g, at, at + part.width) for at, part in build.pieces(y)),
}


@dataclass(frozen=True)
class Gradient:
    """One step backwards, from "output_gradient" leaves and "carry" leaves (the next states' gradients).

    A parameter's gradient is the sum, over all rows and steps, of its entry in `sums` and of the outer
    products of the pairs in `weight_gradient_factors`.
    """

    inputs: dict[Node, Node]
    states: tuple[Node, ...]
    sums: dict[Node, Node]
    weight_gradient_factors: dict[Node, list[tuple[Node, Node]]]

    @property
    def roots(self) -> list[Node]:
        factors = [
            factor for pairs in self.weight_gradient_factors.values() for pair in pairs for factor in pair
        ]
        return [*self.states, *self.inputs.values(), *self.sums.values(), *factors]


class _Contributions:
    """What the users of one node send back to it."""

    def __init__(self) -> None:
        self.whole: list[Node] = []
        self.slices: list[tuple[int, Node]] = []
        self.products: list[tuple[Node, Node, bool]] = []

    def total(self, shape: Shape) -> Node:
        terms = self.whole + list(_joined(self.slices, shape))
        result = reduce(add, terms) if terms else None
        # A product starts from the sum so far, which saves a pass over its result.
        for gradient, weight, transposed in self.products:
            result = build.product(gradient, weight, result, transposed=transposed)
        return _zeros(shape) if result is None else result


def _zeros(shape: Shape) -> Node:
    return build.broadcast(build.constant(0), shape)


def _joined(slices: list[tuple[int, Node]], shape: Shape) -> Iterable[Node]:
    """Gradients of slices laid side by side, with zeros in the gaps; overlapping ones go to further terms."""
    while slices:
        parts, overlapping, end = [], [], 0
        for start, part in sorted(slices, key=lambda item: item[0]):
            if start < end:
                overlapping.append((start, part))
                continue
            parts += [_zeros((shape[0], start - end)), part] if start > end else [part]
            end = start + part.width
        yield build.concat(parts + ([_zeros((shape[0], shape[1] - end))] if end < shape[1] else []))
        slices = overlapping


def _unbroadcast(gradient: Node, shape: Shape) -> Node:
    for axis in (0, 1):
        if shape[axis] == 1:
            gradient = build.total(gradient, axis)
    return gradient


def differentiate(step: Step, wanted: Iterable[Node]) -> Gradient:
    """The gradient of a folded step with respect to its states and the `wanted` inputs and parameters."""
    wanted = list(wanted)
    order = walk(step.roots)
    active = {*wanted, *step.states}
    for node in order:
        if not active.isdisjoint(node.args):
            active.add(node)

    received: dict[Node, _Contributions] = defaultdict(_Contributions)
    weight_gradient_factors: dict[Node, list[tuple[Node, Node]]] = defaultdict(list)
    for op, results in (("output_gradient", step.outputs), ("carry", step.updates)):
        for index, result in enumerate(results):
            received[result].whole.append(leaf(op, index, result.shape))

    for node in reversed(order):
        if not node.args or node not in received or node not in active:
            continue
        gradient = received[node].total(node.shape)
        if node.op == "slice":
            received[node.args[0]].slices.append((node.attr, gradient))
        elif node.op == "product":
            x, weight, *addend = node.args
            received[x].products.append((gradient, weight, not node.attr))
            if weight in active:
                weight_gradient_factors[weight].append((gradient, x) if node.attr else (x, gradient))
            for arg in addend:
                received[arg].whole.append(gradient)
        else:
            for arg, part in zip(node.args, RULES[node.op](gradient, node, *node.args), strict=True):
                if part is not None:
                    received[arg].whole.append(_unbroadcast(part, arg.shape))

    summed = [node for node in wanted if node.op == "parameter" and node in received]
    return Gradient(
        inputs={node: received[node].total(node.shape) for node in wanted if node.op == "input"},
        states=tuple(received[node].total(node.shape) for node in step.states),
        sums={node: received[node].total(node.shape) for node in summed},
        weight_gradient_factors=dict(weight_gradient_factors),
    )
