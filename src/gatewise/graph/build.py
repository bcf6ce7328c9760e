"""Constructors that compute. They check shapes, and work on no axis along which nothing varies."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from math import prod

import numpy as np

from gatewise.graph.node import Body, Einsum, Node, dependents, leaf, make, walk
from gatewise.graph.ops import ELEMENTWISE, Op
from gatewise.graph.strides import Shape, Strided, is_dynamic, squeezed
from gatewise.graph.views import (
    ShapeError,
    broadcast_shape,
    concat,
    constant,
    expand,
    flip,
    move_axis,
    permute,
    reshape,
    spread,
    squeeze,
    varying_axes,
    view,
)

# Tables are part of the graph. Anything larger is a parameter.
MAX_TABLE = 1 << 20

_FOLDED: dict[Op, Callable[..., float]] = {
    Op.NEG: operator.neg,
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DETACH: float,
}
# The right operand that leaves the left one as it is.
_NEUTRAL = {Op.ADD: 0, Op.SUB: 0, Op.MUL: 1, Op.DIV: 1}


def compact(array: np.ndarray, store: Callable[[np.ndarray], Node]) -> Node:
    """A constant array, stored without the axes along which it does not vary."""
    core, axes = array, []
    for axis in range(array.ndim if array.size else 0):
        first, second = (core[(slice(None),) * axis + (slice(at, at + 1),)] for at in (0, 1))
        if second.size and not (np.array_equal(first, second) and (core == first).all()):
            axes.append(axis)
        else:
            core = first
    if not axes:
        return constant(array.flat[0] if array.size else 0, array.shape)
    return spread(store(core.reshape(squeezed(core.shape))), axes, array.shape)


def table(array: np.ndarray) -> Node:
    def store(core: np.ndarray) -> Node:
        if core.size > MAX_TABLE:
            raise ShapeError(f"a table of {core.size:,} constants is past the limit of {MAX_TABLE:,}")
        return make(Op.TABLE, (), core.shape, core.astype("<f8").tobytes())

    return compact(np.asarray(array), store)


def apply(op: Op, *operands: Node | float) -> Node:
    """An element-wise operation, with NumPy's broadcasting."""
    args = [arg if isinstance(arg, Node) else constant(arg) for arg in operands]
    if ELEMENTWISE.get(op) != len(args):
        raise ShapeError(f"no element-wise operation {op} takes {len(args)} arguments")
    shape = broadcast_shape([arg.shape for arg in args])
    args = [expand(arg, shape) for arg in args]
    if op in _FOLDED and all(arg.op is Op.CONSTANT for arg in args):
        return constant(_FOLDED[op](*(arg.value for arg in args)), shape)
    if op in _NEUTRAL and args[1].op is Op.CONSTANT and args[1].value == _NEUTRAL[op]:
        return args[0]
    if op is Op.WHERE and args[0].op is Op.CONSTANT:
        return args[1 if args[0].value else 2]
    axes = sorted({axis for arg in args for axis in varying_axes(arg)})
    if len(axes) == len(shape):
        return make(op, tuple(args), shape)
    inner = tuple(permute(arg, axes) for arg in args)
    return spread(make(op, inner, inner[0].shape), axes, shape)


def reduce(op: Op, node: Node, axes: Iterable[int], keepdims: bool = False) -> Node:
    """The SUM or MAX over `axes`."""
    reduced = {range(node.rank)[axis] for axis in axes}
    # A dynamic length is no number to multiply by.
    varying = sorted({*varying_axes(node), *(axis for axis in reduced if is_dynamic(node.shape[axis]))})
    inner = permute(node, varying)
    if own := tuple(at for at, axis in enumerate(varying) if axis in reduced):
        inner = make(op, (inner,), tuple(size for at, size in enumerate(inner.shape) if at not in own), own)
    if op is Op.SUM:
        inner = apply(Op.MUL, inner, prod(node.shape[axis] for axis in reduced.difference(varying)))
    shape = tuple(1 if axis in reduced else size for axis, size in enumerate(node.shape))
    result = spread(inner, [axis for axis in varying if axis not in reduced], shape)
    return result if keepdims else permute(result, [a for a in range(node.rank) if a not in reduced])


def cumsum(node: Node, axis: int) -> Node:
    if node.shape[axis] == 1:
        return node
    moved = move_axis(node, axis, 0)
    return move_axis(reshape(make(Op.CUMSUM, (squeeze(moved),), squeezed(moved.shape)), moved.shape), 0, axis)


def _labelled(node: Node, labels: Sequence[Hashable]) -> tuple[Node, list[Hashable]]:
    """An operand of an einsum with one axis for each label along which it varies."""
    axes: dict[Hashable, tuple[int, int]] = {}
    dense = Strided.dense(node.shape)
    for axis in varying_axes(node):
        axes[labels[axis]] = node.shape[axis], dense.strides[axis] + axes.get(labels[axis], (0, 0))[1]
    return view(node, Strided.of(axes.values())), list(axes)


def contract(
    a: Node, left: Sequence[Hashable], b: Node, right: Sequence[Hashable], result: Sequence[Hashable]
) -> Node:
    """An einsum: `left`, `right` and `result` have a label for each axis. Axes of size 1 broadcast."""
    sizes: dict[Hashable, int] = {}
    for label, size in (*zip(left, a.shape, strict=True), *zip(right, b.shape, strict=True)):
        (sizes[label],) = broadcast_shape([(sizes.get(label, 1),), (size,)])
    (a, left), (b, right) = _labelled(a, left), _labelled(b, right)
    for node, own, other in ((a, left, right), (b, right, left)):
        if lone := [axis for axis, label in enumerate(own) if label not in (*other, *result)]:
            labels = [label for axis, label in enumerate(own) if axis not in lone]
            summed = reduce(Op.SUM, node, lone)
            a, left, b, right = (summed, labels, b, right) if own is left else (a, left, summed, labels)
            sizes |= {own[axis]: 1 for axis in lone}
    numbers = {label: number for number, label in enumerate(dict.fromkeys((*left, *right)))}
    kept = [label for label in result if label in numbers]
    einsum = Einsum(*(tuple(numbers[label] for label in labels) for labels in (left, right, kept)))
    inner = make(Op.CONTRACT, (a, b), tuple(sizes[label] for label in kept), einsum)
    repeats = prod(size for label, size in sizes.items() if label not in (*numbers, *result))
    shape = tuple(sizes[label] for label in result)
    return spread(apply(Op.MUL, inner, repeats), [result.index(label) for label in kept], shape)


def matmul(a: Node, b: Node) -> Node:
    """As NumPy's."""
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(2, b.rank)]:
        raise ShapeError(f"shapes {a.shape} and {b.shape} cannot be multiplied with @")
    left = [*range(2 - a.rank, 0), *"m" * (a.rank > 1), "k"]
    right = [*range(2 - b.rank, 0), "k", *"n" * (b.rank > 1)]
    result = [*range(2 - max(a.rank, b.rank), 0), *"m" * (a.rank > 1), *"n" * (b.rank > 1)]
    return contract(a, left, b, right, result)


def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    """x @ weight.T + bias."""
    product = matmul(x, permute(weight, reversed(range(weight.rank))))
    return product if bias is None else apply(Op.ADD, product, bias)


def gather(values: Node, index: Node, axis: int = 0) -> Node:
    """As NumPy's `take`, with an index that is not negative."""
    axis %= values.rank
    moved, inner = move_axis(values, axis, 0), squeeze(index)
    rest = moved.shape[1:]
    args = reshape(moved, (moved.shape[0], *squeezed(rest))), inner
    taken = reshape(make(Op.GATHER, args, inner.shape + squeezed(rest)), index.shape + rest)
    own = range(index.rank, taken.rank)
    return permute(taken, [*own[:axis], *range(index.rank), *own[axis:]])


def _closed(
    results: Sequence[Node], own: Sequence[Node], taken: Sequence[Node] = ()
) -> tuple[Body, list[Node]]:
    """`results` as a function of the `own` leaves, of the `taken` nodes, and of what else they read."""
    order = walk(results, stop=lambda node: node in taken)
    inside = dependents(order, own)
    read = [*results, *(arg for node in order if node in inside for arg in node.args)]
    others = dict.fromkeys(node for node in read if node not in inside and node.op is not Op.CONSTANT)
    captured = [*taken, *(node for node in others if node not in taken)]
    outer = [*own, *captured]
    arguments = [
        leaf(Op.ARGUMENT if node.batched else Op.PARAMETER, at, node.shape) for at, node in enumerate(outer)
    ]
    inner = {node: reshape(argument, node.shape) for node, argument in zip(outer, arguments, strict=True)}
    body = Body(tuple(arguments), tuple(map(squeeze, substitute(results, inner))))
    return body, list(map(squeeze, captured))


def loop(
    sequences: Mapping[Node, Node],
    states: Mapping[Node, Node],
    outputs: Sequence[Node],
    updates: Sequence[Node],
    reverse: bool = False,
    names: Sequence[str] = (),
) -> list[Node]:
    """A recurrence: each output for all steps, then each final state.

    `outputs` and `updates` are functions of leaves that `sequences` and `states` map to their values: for all
    steps along a first axis, and at the start. They may also read any other node.
    """
    (steps,) = {values.shape[0] for values in sequences.values()}
    if [node.size for node in updates] != [node.size for node in states]:
        raise ShapeError("a loop's next states do not have the sizes of its states")
    if all(values.strided.strides[0] < 0 for values in sequences.values()):
        # A loop over reversed sequences is one that runs backwards.
        turned = {own: flip(values, 0) for own, values in sequences.items()}
        results = loop(turned, states, outputs, updates, not reverse, names)
        return [flip(result, 0) for result in results[: len(outputs)]] + results[len(outputs) :]
    if steps == 1:
        given = {own: reshape(value, own.shape) for own, value in {**sequences, **states}.items()}
        results = substitute([*outputs, *updates], given)
    else:
        updates = [reshape(new, old.shape) for new, old in zip(updates, states, strict=True)]
        body, captured = _closed([*outputs, *updates], [*sequences, *states])
        body = body._replace(
            sequences=len(sequences), states=len(states), reverse=reverse, names=tuple(names)
        )
        args = [reshape(value, (steps, *own.shape)) for own, value in sequences.items()]
        args += [reshape(value, own.shape) for own, value in states.items()]
        results = loop_results(make(Op.LOOP, (*args, *captured), (), body))
    shapes = [(steps, *node.shape) for node in outputs] + [value.shape for value in states.values()]
    return [reshape(result, shape) for result, shape in zip(results, shapes, strict=True)]


def loop_results(node: Node) -> list[Node]:
    steps, body = node.args[0].shape[0], node.body
    return [
        make(Op.RESULT, (node,), (steps,) * (index < body.outputs) + result.shape, index)
        for index, result in enumerate(body.results)
    ]


def with_gradient(value: Node, gradient: Node, inputs: Sequence[Node], gradients: Sequence[Node]) -> Node:
    """`value`, through which `inputs` get `gradients`. Those are functions of the leaf `gradient`."""
    body, captured = _closed(gradients, [gradient], inputs)
    inner = squeeze(apply(Op.DETACH, value))
    return reshape(make(Op.CUSTOM_GRADIENT, (inner, *captured), inner.shape, body), value.shape)


def resized(node: Node, args: Sequence[Node]) -> Node:
    """`node` on arguments that have other sizes along some axes. It is no view, and has no body."""
    if node.op in ELEMENTWISE:
        return args[0] if node.op is Op.COPY else apply(node.op, *args)
    match node.op:
        case Op.SUM | Op.MAX:
            return reduce(node.op, args[0], node.axes)
        case Op.CUMSUM:
            return cumsum(args[0], 0)
        case Op.CONCAT:
            return concat(args, *node.axes)
        case Op.CONTRACT:
            return contract(args[0], node.einsum.left, args[1], node.einsum.right, node.einsum.result)
    return gather(*args)  # type: ignore[arg-type]


def rebuilt(node: Node, args: Sequence[Node]) -> Node:
    """`node` on other arguments of the same shapes."""
    if node.op is Op.VIEW:
        return view(args[0], node.strided)
    if node.op in ELEMENTWISE and node.op is not Op.COPY:
        return apply(node.op, *args)
    if node.op is Op.CONCAT:
        return concat(args, *node.axes)
    return make(node.op, tuple(args), node.shape, node.attribute)


def substitute(
    roots: Iterable[Node], replace: Mapping[Node, Node], visit: Callable[[Node, Node], Node] | None = None
) -> list[Node]:
    """Rebuild `roots` with nodes replaced by others of the same shape.

    `visit(old, rebuilt)` sees each remaining node, arguments first, and returns the node to use.
    """
    roots = list(roots)
    new = dict(replace)
    for node in walk(roots, stop=replace.__contains__):
        if node not in new:
            args = tuple(new[arg] for arg in node.args)
            fresh = node if args == node.args else rebuilt(node, args)
            new[node] = visit(node, fresh) if visit else fresh
    return [new[root] for root in roots]


def call(body: Body, args: Sequence[Node]) -> list[Node]:
    return substitute(body.results, dict(zip(body.arguments, args, strict=True)))


def as_shape(shape: Shape) -> Shape:
    if not all(type(size) is int and size > 0 for size in shape):
        raise ShapeError(f"a shape is made of positive integers, unlike {shape}")
    return shape
