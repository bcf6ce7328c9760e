"""Regroup products so that vectors meet before matrices do. Only the rounding changes."""

from itertools import permutations

from gatewise.graph import build, views
from gatewise.graph.node import Node, users, walk
from gatewise.graph.ops import Op
from gatewise.graph.step import Step


def _outer_as_product(node: Node) -> Node:
    if node.op is not Op.CONTRACT or {*node.einsum.left, *node.einsum.right} != {*node.einsum.result}:
        return node
    axes = (list(map(node.einsum.result.index, labels)) for labels in node.einsum[:2])
    return build.apply(Op.MUL, *map(views.spread, node.args, axes, [node.shape] * 2))


def _through_outer(node: Node) -> Node:
    """`S @ (a[:, None] * b)` as `(S @ a)[:, None] * b`."""
    result = node.einsum.result
    for way in (1, -1):
        (matrix, outer), (own, labels) = node.args[::way], node.einsum[:2][::way]
        factors = [views.view(arg, outer.strided) for arg in outer.base.args if outer.base.op is Op.MUL]
        for inner, last in permutations(factors, 2):
            first, second = (
                [labels[axis] for axis in views.varying_axes(factor)] for factor in (inner, last)
            )
            if (
                first
                and second
                and set(first) <= set(own) - set(result)
                and set(second).isdisjoint(own)
                and len(first + second) == len(labels)
            ):
                kept = [label for label in own if label in result]
                vector, factor = (
                    views.permute(factor, views.varying_axes(factor)) for factor in (inner, last)
                )
                return _outer_as_product(
                    build.contract(
                        build.contract(matrix, own, vector, first, kept), kept, factor, second, result
                    )
                )
    return node


def _scale_outside(total: Node) -> Node | None:
    """`((decay * S) * k).sum()` as `decay * (S * k).sum()`, for one `decay` that all elements share."""
    terms = total.args[0]
    for scaled, other in permutations(terms.args, 2) if terms.op is Op.MUL else ():
        for scale, matrix in permutations(scaled.args, 2) if scaled.op is Op.MUL else ():
            if not views.varying_axes(scale):
                inner = build.reduce(Op.SUM, build.apply(Op.MUL, matrix, other), total.axes)
                return build.apply(Op.MUL, views.permute(scale, []), inner)
    return None


def with_small_factors_first(step: Step) -> Step:
    used_by = users(walk(step.roots))

    def visit(old: Node, node: Node) -> Node:
        node = _outer_as_product(node)
        if node.op is Op.CONTRACT:
            return _through_outer(node)
        if old.op is node.op is Op.SUM and (outside := _scale_outside(node)):
            return outside
        # `gate * (k[:, None] * v)` as `(gate * k)[:, None] * v`.
        for way in (1, -1) if old.op is node.op is Op.MUL else ():
            scale, product = node.args[::way]
            if product.op is Op.MUL and len(used_by[old.args[::way][1]]) == 1:
                for small, other in (product.args[::-1], product.args):
                    if len({*views.varying_axes(scale), *views.varying_axes(small)}) < node.rank:
                        return build.apply(Op.MUL, build.apply(Op.MUL, scale, small), other)
        return node

    return step.rewritten({}, visit)
