"""Move a view below element-wise operations, so that they can join the loop that reads the view."""

from collections.abc import Callable

from gatewise.graph.build import apply
from gatewise.graph.node import Node, walk
from gatewise.graph.strides import Strided, compose
from gatewise.graph.views import reshape, view


def sink(root: Node, strided: Strided, is_open: Callable[[Node], bool]) -> Node | None:
    """A view of `root`, as the same operations on views of their operands; None if those would take copies.

    `is_open` accepts the element-wise nodes that may be rebuilt.
    """
    inner, new = strided.squeezed(), dict[Node, Node]()
    for node in walk([root], stop=lambda node: not is_open(node)):
        if is_open(node):
            new[node] = apply(node.op, *(new[arg] for arg in node.args))
        elif node.batched and compose(inner, node.strided) is None:
            return None
        else:
            new[node] = view(node, inner)
    return reshape(new[root], strided.shape)


def sunk_view(node: Node, strided: Strided, is_open: Callable[[Node], bool]) -> Node:
    """`view(node, strided)`, sunk if that computes nothing twice."""
    whole = compose(strided, node.strided)
    if whole is not None and is_open(node.base) and not whole.may_repeat:
        return sink(node.base, whole, is_open) or view(node, strided)
    return view(node, strided)
