"""Lower a step to what back ends run: memory orders are chosen, and contractions become products or loops.

Each node of the result lies densely in memory in the order of its axes, if it is stored at all, and its loop
has vectors along the last one. Element-wise work with a single user is left open, and takes that user's
order.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gatewise.graph import build, views
from gatewise.graph.node import Node, Product, dependents, leaf, make, users, walk
from gatewise.graph.ops import ELEMENTWISE, REDUCTIONS, Op
from gatewise.graph.passes.mapping import over_first_axis
from gatewise.graph.passes.memory_order import Access, best_order, readable_by
from gatewise.graph.passes.sinking import sink
from gatewise.graph.step import Step
from gatewise.graph.strides import Strided, compose, dense_strides, is_dynamic, squeezed

# From these sizes on, a convolution's windows are copied with their channels side by side.
_MANY_WINDOWS, _MANY_CHANNELS = 64, 4


class Lowered(NamedTuple):
    """`step` has no arithmetic on parameters alone. `expressions` give its parameters from the original's."""

    step: Step
    expressions: tuple[Node, ...]
    # Whether those are the original's parameters as they are, in their order.
    is_direct: bool


_lowered: WeakKeyDictionary[Step, Lowered] = WeakKeyDictionary()


def lower(step: Step) -> Lowered:
    if step not in _lowered:
        roots, parameters, expressions = _folded(lower_roots(step.roots), step.parameters)
        is_direct = tuple(map(views.squeeze, expressions)) == step.parameters
        _lowered[step] = Lowered(
            replace(step.with_roots(roots), parameters=parameters), expressions, is_direct
        )
    return _lowered[step]


def lower_roots(roots: Sequence[Node]) -> list[Node]:
    """Without folding the parameters."""
    return _without_unused_rows(_Lowering(roots).run())


class _Lowering:
    def __init__(self, roots: Sequence[Node]) -> None:
        self.roots = roots
        self.users = users(walk(roots))
        # Element-wise nodes whose order is settled, and products that only one node will read.
        self.closed: set[Node] = set()
        self.unshared: set[Node] = set()

    def run(self) -> list[Node]:
        new: dict[Node, Node] = {}
        for node, own_users in self.users.items():
            if not (node.batched and node.args):
                new[node] = node
                continue
            result = self._lowered(node, [new[arg] for arg in node.args])
            is_root = node in self.roots
            if len(own_users) + is_root > 1:
                self.unshared.discard(result.base)
            is_cut_up = (
                all(user.op is Op.VIEW for user in own_users) and sum(u.size for u in own_users) <= node.size
            )
            stays_open = not is_root and (len(own_users) == 1 or is_cut_up)
            new[node] = result if stays_open else self._close(result, is_root=is_root)
        return [new[root] for root in self.roots]

    def _lowered(self, node: Node, args: list[Node]) -> Node:
        if node.op is Op.VIEW:
            return self._view(args[0], node.strided)
        if node.op is Op.COPY:
            return args[0]
        if node.op in ELEMENTWISE:
            return (node.op is Op.ADD and self._with_addend(*args)) or build.apply(node.op, *args)
        if node.op in REDUCTIONS:
            return self._reduce(node.op, args[0], node.axes)
        if node.op is Op.CONTRACT:
            return self._contract(node, *args)
        if node.op is Op.CONCAT:
            order = best_order([self._access(part) for part in args])
            parts = [self._permuted(part, order) for part in args]
            self.closed.update(part.base for part in parts)
            return views.unpermute(views.concat(parts, order.index(*node.axes)), order)
        if node.op is Op.LOOP:
            return self._loop(node, args)
        if node.op is Op.GATHER:
            return make(node.op, (self._close(args[0]), self._dense(args[1])), node.shape)
        return make(node.op, tuple(map(self._dense, args)), node.shape, node.attribute)

    def _is_open(self, node: Node) -> bool:
        return node.batched and node.op in ELEMENTWISE and node not in self.closed

    def _access(self, node: Node) -> Access:
        """What a loop that computes `node` reads."""
        base, strided = node.base, node.strided
        read = [n for n in walk([base], stop=lambda n: not self._is_open(n)) if not self._is_open(n)]
        found = [(n.batched, compose(strided, n.strided)) for n in read if n.op is not Op.CONSTANT]
        return Access(node.shape, *([own for kind, own in found if own and kind is b] for b in (True, False)))

    def _permuted(self, node: Node, order: Iterable[int]) -> Node:
        return self._view(node, Strided.dense(node.shape).permuted(order))

    def _view(self, node: Node, strided: Strided) -> Node:
        whole = compose(strided, node.strided)
        if not node.batched or (whole is not None and not self._is_open(node.base)):
            return views.view(node, strided)
        if whole is not None and not whole.may_repeat and (sunk := sink(node.base, whole, self._is_open)):
            return sunk
        closed = self._close(node)
        if compose(strided, closed.strided) is None:
            inner = views.squeeze(node)
            closed = self._stored(inner, readable_by(best_order([self._access(inner)]), inner.shape, strided))
        return views.view(closed, strided)

    def _stored(self, node: Node, order: Sequence[int]) -> Node:
        """`node`, read from memory in which its axes have this order."""
        moved = self._permuted(node, order)
        if moved.op is Op.VIEW and not moved.strided.is_reshape_of(moved.base.size):
            moved = self._joined_in_order(moved) or views.copy(moved)
        self.closed.add(moved.base)
        return views.unpermute(moved, order)

    def _joined_in_order(self, node: Node) -> Node | None:
        """A concatenation with permuted axes, joined straight in that order."""
        joined, order = node.base, node.strided.memory_order()
        if joined.op is not Op.CONCAT or node.strided.permuted(order) != Strided.dense(joined.shape):
            return None
        parts = [views.unpermute(part, order) for part in joined.args]
        return make(Op.CONCAT, tuple(parts), node.shape, (order[joined.axes[0]],))

    def _close(self, node: Node, *, is_root: bool = False) -> Node:
        base = node.base
        if not self._is_open(base):
            return node
        access = self._access(base)
        if is_root and base is node:
            access.batched.append(Strided.dense(base.shape))
        order = best_order([access])
        if (
            compose(
                node.strided,
                Strided.dense([base.shape[a] for a in order]).permuted(map(order.index, range(base.rank))),
            )
            is None
        ):
            order = readable_by(order, base.shape, node.strided)
        return views.view(self._stored(base, order), node.strided)

    def _dense(self, node: Node) -> Node:
        if not node.batched or node.op is Op.LOOP:
            return node
        inner = views.squeeze(node)
        return views.reshape(self._stored(inner, range(inner.rank)), node.shape)

    def _reduce(self, op: Op, node: Node, axes: Sequence[int]) -> Node:
        order = best_order([self._access(node)])
        moved = self._permuted(node, order)
        self.closed.add(moved.base)
        reduced = build.reduce(op, moved, map(order.index, axes), keepdims=True)
        return views.permute(views.unpermute(reduced, order), [a for a in range(node.rank) if a not in axes])

    def _contract(self, node: Node, x: Node, weight: Node) -> Node:
        left, right, result = node.einsum
        sizes = dict(zip(left + right, x.shape + weight.shape, strict=True))
        if weight.batched:
            x, weight, left, right = weight, x, right, left
        summed = [label for label in left if label not in result]
        groups = [label for label in result if label in left and label in right]
        rows, columns = ([label for label in result if label not in other] for other in (right, left))
        m, g, k, n = (prod(sizes[label] for label in labels) for labels in (rows, groups, summed, columns))
        # With so few columns, the matrix routines would leave most lanes idle.
        is_narrow = m * g > 1 and (n <= 2 or k == 1 or (g > 1 and n < 4))
        if weight.batched or is_narrow or is_dynamic(weight.size):
            labels = [*result[:-1], *summed, *result[-1:]]
            shape = tuple(sizes[label] for label in labels)
            spread = [
                self._view(
                    operand,
                    views.spread(
                        leaf(Op.ARGUMENT, 0, operand.shape), [labels.index(a) for a in own], shape
                    ).strided,
                )
                for operand, own in ((x, left), (weight, right))
            ]
            return self._reduce(Op.SUM, build.apply(Op.MUL, *spread), [labels.index(a) for a in summed])

        x = self._close(x)
        has_windows = x.strided.may_repeat and m >= _MANY_WINDOWS
        if has_windows:
            x = self._channels_last(x, list(map(left.index, summed)))
        strides = dict(zip(left, x.strided.strides, strict=True))
        for labels in (rows, summed):
            labels.sort(key=lambda label: -abs(strides[label]))
        x, matrix_shape = self._permuted(x, map(left.index, rows + groups + summed)), squeezed((m, g, k))
        if has_windows and compose(Strided.dense(matrix_shape), x.strided) is None:
            x = self._dense(x)
        x = self._view(x, Strided.dense(matrix_shape))
        matrices = [
            (views.reshape(views.permute(weight, map(right.index, groups + a + b)), shape), transposed)
            for a, b, shape, transposed in (
                (columns, summed, (g * n, k), True),
                (summed, columns, (g * k, n), False),
            )
        ]
        # The form that is a parameter as it lies, if either is.
        matrix, transposed = min(matrices, key=lambda pair: not _lies_whole(pair[0]))
        product = make(
            Op.PRODUCT, (self._close(x), matrix), squeezed((m, g, n)), Product(m, g, k, n, transposed)
        )
        self.unshared.add(product)
        labels = rows + groups + columns
        return views.permute(views.reshape(product, [sizes[a] for a in labels]), map(labels.index, result))

    def _channels_last(self, windows: Node, summed: Sequence[int]) -> Node:
        """Windows overlap, so it is cheaper to transpose what they slide over than all of them."""
        base, channels = windows.base, max(summed, key=lambda axis: windows.shape[axis])
        stride, dense = windows.strided.strides[channels], dense_strides(base.shape)
        if stride not in dense or windows.shape[channels] < _MANY_CHANNELS:
            return windows
        stored = self._stored(base, sorted(range(base.rank), key=lambda axis: dense[axis] == stride))
        return views.view(stored, windows.strided) if compose(windows.strided, stored.strided) else windows

    def _with_addend(self, a: Node, b: Node) -> Node | None:
        """A product that starts from its bias."""
        a, b = (a, b) if a.batched else (b, a)
        product, order = a.base, a.strided.memory_order()
        if (
            b.batched
            or product not in self.unshared
            or not a.strided.permuted(order).is_reshape_of(product.size)
        ):
            return None
        rows = product.product.rows
        bias = views.permute(b, order)
        if any(prod(bias.shape[:axis]) < rows for axis in views.varying_axes(bias)):
            return None
        shape = product.shape[rows > 1 :]
        first = Strided.dense([prod(shape)])
        addend = views.reshape(views.view(bias, first), shape)
        return views.view(
            make(Op.PRODUCT, (*product.args, addend), product.shape, product.attribute), a.strided
        )

    def _loop(self, node: Node, args: list[Node]) -> Node:
        """What needs no state is done before the loop, for all its steps at once."""
        body = node.body
        count, own = body.sequences, body.arguments
        states, order = own[count : count + body.states], walk(body.results)
        stepwise, varying = dependents(order, states), dependents(order, own[:count])
        read = [*body.results, *(arg for below in order if below in stepwise for arg in below.args)]
        early = list(dict.fromkeys(n.base for n in read if n in varying and n not in stepwise)) or [own[0]]
        outer = [
            leaf(Op.ARGUMENT, f"outer {at}", arg.shape) if arg.batched else arg for at, arg in enumerate(args)
        ]
        fixed = build.substitute(early, dict(zip(own[count:], outer[count:], strict=True)))
        sequences = over_first_axis(fixed, dict(zip(own[:count], outer, strict=False)), args[0].shape[0])
        given = {name: self._close(arg) for name, arg in zip(outer, args, strict=True) if arg.batched}
        sequences = self._continued(sequences, given)

        leaves = {below: leaf(Op.ARGUMENT, f"step {at}", below.shape) for at, below in enumerate(early)}
        captured = dict(zip(own[count + body.states :], args[count + body.states :], strict=True))
        inlined = {name: arg for name, arg in captured.items() if not arg.batched}
        results = lower_roots(build.substitute(body.results, leaves | inlined))
        results, parameters, expressions = _folded(results, ())
        batched = {name: self._dense(arg) for name, arg in captured.items() if arg.batched}
        arguments = (*leaves.values(), *states, *batched, *parameters)
        initial = map(self._dense, args[count : count + body.states])
        lowered = body._replace(arguments=arguments, results=tuple(results), sequences=len(early))
        return make(
            Op.LOOP, (*map(self._dense, sequences), *initial, *batched.values(), *expressions), (), lowered
        )

    def _continued(self, roots: Sequence[Node], given: dict[Node, Node]) -> list[Node]:
        """Lower more nodes, whose leaves stand for the `given` lowered ones."""
        new = dict(given)
        for node in walk(roots):
            if node not in new:
                is_computed = node.batched and node.args
                new[node] = (
                    self._close(self._lowered(node, [new[a] for a in node.args])) if is_computed else node
                )
        return [new[root] for root in roots]


def _lies_whole(node: Node) -> bool:
    return (
        node.base.op is not Op.COPY
        and len(node.strided.coalesced().strides) < 2
        and max(node.strided.coalesced().strides, default=1) == 1
    )


def _without_unused_rows(roots: Sequence[Node]) -> list[Node]:
    """Narrow each product of which only a part is read to the rows of its weight that this needs."""
    narrowed = {}
    for node, own_users in users(walk(roots)).items():
        is_cut = node.op is Op.PRODUCT and node not in roots and all(user.op is Op.VIEW for user in own_users)
        if is_cut and node.product.is_plain and node.product.transposed:
            lows, highs = zip(*(user.strided.bounds for user in own_users), strict=True)
            if max(highs) + 1 - min(lows) < node.size:
                narrowed[node] = min(lows), max(highs) + 1 - min(lows)

    def narrow(old: Node, node: Node) -> Node:
        if old.op is not Op.VIEW or old.base not in narrowed:
            return node
        (start, width), (x, weight, *addend) = narrowed[old.base], node.base.args
        args = (
            x,
            views.narrow(weight, 0, start, width),
            *(views.squeeze(views.narrow(a, 0, start, width)) for a in addend),
        )
        part = make(Op.PRODUCT, args, squeezed([width]), old.base.product._replace(width=width))
        return views.view(part, old.strided._replace(offset=old.strided.offset - start))

    return build.substitute(roots, {}, narrow) if narrowed else list(roots)


def _folded(
    roots: Sequence[Node], original: Sequence[Node]
) -> tuple[list[Node], tuple[Node, ...], tuple[Node, ...]]:
    """The roots with all arithmetic on parameters alone taken out; their new parameters; and what those
    are."""

    def source(arg: Node, whole: bool) -> tuple[Node, Strided | None]:
        """The expression that a kernel is given, and the view through which it reads that."""
        if whole:
            return arg, None
        strided = arg.strided.squeezed()
        if strided.shape and strided.shape[-1] >= 4 and strided.strides[-1] not in (0, 1):
            varying = views.varying_axes(arg)
            arg = views.spread(views.copy(views.permute(arg, varying)), varying, arg.shape)
        return arg.base, arg.strided

    def is_whole(node: Node, at: int) -> bool:
        return (node.op is Op.PRODUCT and at > 0) or node.op in (Op.LOOP, Op.GATHER)

    def needs_memory(arg: Node, whole: bool) -> bool:
        return not arg.batched and (whole or arg.op is not Op.CONSTANT)

    order = walk(roots, stop=lambda node: not node.batched)
    uses = [(root, False) for root in roots]
    uses += [(arg, is_whole(n, at)) for n in order if n.batched for at, arg in enumerate(n.args)]
    sources = {use: source(*use) for use in uses if needs_memory(*use)}
    # Parameters that pass unchanged keep their order, so most steps take their values as given.
    rank = {node: at for at, node in enumerate(original)}
    expressions = sorted(
        dict.fromkeys(e for e, _ in sources.values()), key=lambda e: rank.get(views.squeeze(e), len(rank))
    )
    leaves = {e: make(Op.PARAMETER, (), e.shape, at) for at, e in enumerate(expressions)}
    new: dict[Node, Node] = {}

    def operand(arg: Node, whole: bool) -> Node:
        if not needs_memory(arg, whole):
            return new.get(arg, arg)
        expression, strided = sources[arg, whole]
        return leaves[expression] if strided is None else views.view(leaves[expression], strided)

    for node in order:
        if node.batched and node.args:
            args = tuple(operand(arg, is_whole(node, at)) for at, arg in enumerate(node.args))
            new[node] = make(node.op, args, node.shape, node.attribute)
    return [operand(root, False) for root in roots], tuple(leaves.values()), tuple(expressions)
