"""Follow one axis through a graph, and give it another size.

An axis is known by its size and, in each node, by its stride: so it is found again after any reshape. Size 1
takes a batch out of a traced graph. Other sizes split a state into heads or tiles, or make a length dynamic.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence

from gatewise.graph import build, views
from gatewise.graph.node import Body, Node, dependents, leaf, walk
from gatewise.graph.ops import ELEMENTWISE, REDUCTIONS, Op
from gatewise.graph.strides import Shape, Strided, dense_strides

# The stride of the axis in a node, or None if the node does not have it.
Stride = int | None


class AxisError(views.ShapeError):
    """`node` mixes different entries of the axis, or does not treat them alike."""

    def __init__(self, node: Node, reason: str = "") -> None:
        super().__init__(reason)
        self.node = node


def locate(shape: Shape, stride: int, size: int) -> tuple[int, int] | None:
    """Which axis of `shape` holds the one with this stride and size, and its stride within that."""
    for axis, own in enumerate(dense_strides(shape)):
        if stride % own == 0 and shape[axis] * own % (stride * size) == 0:
            return axis, stride // own
    return None


def with_size(shape: Shape, stride: Stride, size: int, new_size: int) -> Shape:
    found = None if stride is None else locate(shape, stride, size)
    return tuple(n // size * new_size if found and axis == found[0] else n for axis, n in enumerate(shape))


def axis_labels(node: Node) -> tuple[list[Sequence[Hashable]], Sequence[Hashable]]:
    """As in an einsum, for each argument and the result. None stands for an axis whose entries are mixed."""
    own = range(node.rank)
    if node.op in ELEMENTWISE or node.op is Op.CONCAT:
        return [own] * len(node.args), own
    if node.op in REDUCTIONS:
        whole = range(node.args[0].rank)
        return [whole], [axis for axis in whole if axis not in node.axes]
    if node.op is Op.CONTRACT:
        return list(node.einsum[:2]), node.einsum.result
    if node.op is Op.CUMSUM:
        return [[None, *own[1:]]], [None, *own[1:]]
    return [[None, *own[node.args[1].rank :]], own[: node.args[1].rank]], own


def _view_axis(strided: Strided, stride: int, size: int) -> tuple[int, int] | None:
    """The axis of a view that runs through that of its base, and the stride within it, if no other touches
    it."""
    period, found = stride * size, None
    low = high = strided.offset % period
    for axis, (count, step) in enumerate(strided.axes):
        if found is None and step > 0 and stride % step == 0 and count * step % period == 0:
            found, high = (axis, stride // step), high + stride - step
        elif step % period:
            low, high = low + min(0, (count - 1) * step), high + max(0, (count - 1) * step)
    return found if low >= 0 and high < stride else None


def through(
    node: Node, own: Stride, args: Sequence[Stride], size: int, sums: bool = False
) -> tuple[Stride, list[Stride]]:
    """The axis in `node` and in all its arguments, from where it is in some of them.

    `sums` lets it be reduced.
    """
    if node.op is Op.VIEW:
        return _through_view(node, own, args[0], size)
    labels, result = axis_labels(node)
    parts = [*zip(node.args, labels, args, strict=True), (node, result, own)]
    known = set()
    for part, names, stride in parts:
        if stride is not None:
            if (found := locate(part.shape, stride, size)) is None:
                raise AxisError(node)
            known.add((names[found[0]], found[1]))
    if not known:
        return None, list(args)
    (label, inner), strides = known.pop(), list[Stride]()
    if known or label is None or not (sums or label in result):
        raise AxisError(node)
    for part, names, _ in parts:
        axis = list(names).index(label) if label in names else None
        if axis is not None and part.shape[axis] % (inner * size):
            raise AxisError(node)
        strides.append(None if axis is None else dense_strides(part.shape)[axis] * inner)
    return strides[-1], strides[:-1]


def _through_view(node: Node, own: Stride, base: Stride, size: int) -> tuple[Stride, list[Stride]]:
    strided = node.strided
    if base is None and own is not None:
        if (found := locate(node.shape, own, size)) is None:
            raise AxisError(node)
        base = strided.strides[found[0]] * found[1] or None
    if base is None:
        return own, [None]
    found = _view_axis(strided, base, size) if base > 0 and node.base.size % (base * size) == 0 else None
    if found is None or own not in (None, dense_strides(node.shape)[found[0]] * found[1]):
        raise AxisError(node)
    return dense_strides(node.shape)[found[0]] * found[1], [base]


def resized_view(node: Node, base: Node, own: Stride, stride: Stride, size: int, new_size: int) -> Node:
    shape, strided = with_size(node.shape, own, size, new_size), node.strided
    if stride is None:
        return views.view(base, Strided.of(zip(shape, strided.strides, strict=True), strided.offset))
    period = stride * size
    steps = [step if step % period else step // size * new_size for step in strided.strides]
    offset = strided.offset // period * stride * new_size + strided.offset % period
    return views.view(base, Strided.of(zip(shape, steps, strict=True), offset))


class Resizer:
    """Gives the axis `new_size` in the graph below `roots`. `seeds` has its stride in some of the leaves.

    Other leaves turn out to have the axis where they meet it. `rename(leaf, stride, shape)` makes each new
    leaf. With `sums`, the axis may be reduced. Where the axis cannot be followed into a part of the graph
    that does not depend on the seeds, `cut` makes a leaf of that part.
    """

    def __init__(
        self,
        roots: Sequence[Node],
        seeds: Mapping[Node, int],
        size: int,
        new_size: int,
        rename: Callable[[Node, Stride, Shape], Node] | None = None,
        *,
        sums: bool = False,
        cut: bool = False,
    ) -> None:
        self.size, self.new_size, self.sums, self.cut = size, new_size, sums, cut
        self.rename = rename or (lambda node, stride, shape: leaf(node.op, node.name, shape))
        order = walk(roots)
        self.dependent = dependents(order, seeds)
        self.strides: dict[Node, Stride] = dict(seeds)
        # The new node for each old one, by where that has the axis; and among those, the new leaves.
        self.built: dict[tuple[Node, Stride], Node] = {}
        self.leaves: dict[tuple[Node, Stride], Node] = {}
        self.errors: list[AxisError] = []
        self._loops: dict[Node, list[tuple[Stride, Node]]] = {}
        failed: set[Node] = set()
        for node in order:
            if not failed.isdisjoint(node.args):
                failed.add(node)
            elif node in self.dependent:
                try:
                    self._forward(node)
                except AxisError as error:
                    failed.add(node)
                    self.errors.append(AxisError(node, str(error)))

    def checked(self) -> "Resizer":
        if self.errors:
            raise self.errors[0]
        return self

    def get(self, node: Node, stride: Stride) -> Node:
        """`node`, which has the axis at `stride`, at the new size."""
        if node in self.dependent:
            if (node, stride) not in self.built:
                if node.op is not Op.VIEW or self.strides[node] is not None:
                    raise AxisError(node)
                self.built[node, stride] = self._free(node, stride)
            return self.built[node, stride]
        if (node, stride) not in self.built:
            self.built[node, stride] = self._free_or_cut(node, stride)
        return self.built[node, stride]

    def _leaf(self, node: Node, stride: Stride) -> Node:
        node_shape = node.shape
        if stride is not None and locate(node.shape, stride, self.size) is None:
            node_shape = (node.size // (stride * self.size), self.size, stride)
        shape = with_size(node_shape, stride, self.size, self.new_size)
        self.leaves[node, stride] = self.rename(node, stride, shape)
        return views.reshape(self.leaves[node, stride], shape)

    def _free_or_cut(self, node: Node, stride: Stride) -> Node:
        if not self.cut or node.op in (Op.VIEW, Op.CONSTANT):
            return self._free(node, stride)
        known = dict(self.built), dict(self.leaves)
        try:
            return self._free(node, stride)
        except AxisError:
            self.built, self.leaves = known
        return self._leaf(node, stride)

    def _free(self, node: Node, stride: Stride) -> Node:
        if node.op is Op.CONSTANT:
            return views.constant(node.value, with_size(node.shape, stride, self.size, self.new_size))
        if node.op is Op.TABLE or node.op in (Op.RESULT, Op.CUSTOM_GRADIENT):
            if stride is not None and node.op is not Op.CUSTOM_GRADIENT:
                raise AxisError(node)
            if node.op is Op.CUSTOM_GRADIENT:
                return self._custom_gradient(node, stride)
            return build.substitute(
                [node], {n: self.get(n, None) for n in walk([node]) if not n.args and n is not node}
            )[0]
        if not node.args:
            return self._leaf(node, stride)
        return self._build(node, *through(node, stride, [None] * len(node.args), self.size))

    def _build(self, node: Node, own: Stride, strides: Sequence[Stride]) -> Node:
        args = [self.get(arg, stride) for arg, stride in zip(node.args, strides, strict=True)]
        if node.op is Op.VIEW:
            return resized_view(node, args[0], own, strides[0], self.size, self.new_size)
        return build.resized(node, args)

    def _forward(self, node: Node) -> None:
        known = [self.strides.get(arg) for arg in node.args]
        if not node.args:
            own, new = self.strides[node], self._leaf(node, self.strides[node])
        elif node.op is Op.LOOP:
            self._loops[node] = resized_loop(node, known, self.size, self.new_size, self.get)
            return
        elif node.op is Op.RESULT:
            own, new = self._loops[node.args[0]][node.index]
        elif node.op is Op.CUSTOM_GRADIENT:
            own, new = known[0], self._custom_gradient(node, known[0])
        else:
            own, strides = through(node, None, known, self.size, self.sums)
            new = self._build(node, own, strides)
        self.strides[node], self.built[node, own] = own, new

    def _custom_gradient(self, node: Node, own: Stride) -> Node:
        """The gradient of a value that all entries share is a sum over them, which their shares add up to."""
        body, known = node.body, [own, *(self.strides.get(arg) for arg in node.args[1:])]
        inner, known = _resized_body(
            body,
            known,
            self.size,
            self.new_size,
            lambda r: list(enumerate(map(r.strides.get, body.results), 1)),
            sums=True,
        )
        summed = [
            n
            for n in inner.dependent
            if inner.strides[n] is None and any(inner.strides.get(a) for a in n.args)
        ]
        if not self.sums and any(inner.strides.get(n) for n in dependents(walk(body.results), summed)):
            raise AxisError(node)
        args = [self.get(arg, stride) for arg, stride in zip(node.args, known, strict=True)]
        gradient = leaf(Op.ARGUMENT, "gradient", args[0].shape)
        given = {
            inner.get(a, s).base: views.squeeze(v)
            for a, s, v in zip(body.arguments, known, [gradient, *args[1:]], strict=True)
        }
        shares = build.substitute(
            [inner.get(r, s) for r, s in zip(body.results, known[1:], strict=False)], given
        )
        return build.with_gradient(args[0], gradient, args[1 : 1 + len(shares)], shares)


def _resized_body(
    body: Body,
    known: Sequence[Stride],
    size: int,
    new_size: int,
    implied: Callable[[Resizer], list[tuple[int, Stride]]],
    sums: bool = False,
) -> tuple[Resizer, list[Stride]]:
    """Also where each argument has the axis. `implied` gives what the results say of the arguments."""
    strides = list(known)
    while True:
        seeds = {argument: stride for argument, stride in zip(body.arguments, strides, strict=True) if stride}
        inner = Resizer([*body.arguments, *body.results], seeds, size, new_size, sums=sums).checked()
        found = [(body.arguments.index(node), stride) for node, stride in inner.leaves] + implied(inner)
        fresh = {at: stride for at, stride in found if stride is not None and strides[at] is None}
        if not fresh:
            return inner, strides
        strides = [fresh.get(at, stride) for at, stride in enumerate(strides)]


def resized_loop(
    node: Node, known: Sequence[Stride], size: int, new_size: int, get: Callable[[Node, Stride], Node]
) -> list[tuple[Stride, Node]]:
    """Each result of a LOOP that runs along another axis, with the stride that it had."""
    body, count = node.body, node.body.sequences
    for arg, stride in zip(node.args[:count], known, strict=False):
        if stride is not None and arg.size // arg.shape[0] % (stride * size):
            raise AxisError(node)
    updates = body.results[body.outputs :]
    inner, strides = _resized_body(
        body, known, size, new_size, lambda r: list(enumerate(map(r.strides.get, updates), count))
    )
    own = [*map(inner.strides.get, body.results[: body.outputs]), *strides[count : count + body.states]]
    args = [get(arg, stride) for arg, stride in zip(node.args, strides, strict=True)]
    leaves = [
        inner.get(argument, stride).base for argument, stride in zip(body.arguments, strides, strict=True)
    ]
    # Names that no outer node has, since the values that stay the same go back into the body.
    fresh = [
        leaf(Op.ARGUMENT, f"inner {at}", old.shape) for at, old in enumerate(leaves[: count + body.states])
    ]
    given = dict(zip(leaves, [*fresh, *map(views.squeeze, args[len(fresh) :])], strict=True))
    results = build.substitute([inner.get(*pair) for pair in zip(body.results, own, strict=True)], given)
    pairs = list(zip(fresh, args, strict=False))
    found = build.loop(
        dict(pairs[:count]),
        dict(pairs[count:]),
        results[: body.outputs],
        results[body.outputs :],
        body.reverse,
        body.names,
    )
    shapes = [
        with_size(r.shape, s, size, new_size) for r, s in zip(build.loop_results(node), own, strict=True)
    ]
    return [
        (stride, views.reshape(new, shape)) for stride, new, shape in zip(own, found, shapes, strict=True)
    ]
