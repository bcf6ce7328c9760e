"""Which values the forward pass keeps for the backward pass.

Backward replays a step's element-wise arithmetic, so only what follows from a product or a reduction has to
be kept. That is four floats a unit for the LSTM and the GRU, and one for the plain RNN.
"""

from gatewise.graph.node import Node, users, walk
from gatewise.graph.ops import ELEMENTWISE, REDUCTIONS, Op
from gatewise.graph.planning.gradient import differentiate
from gatewise.graph.step import Step


def choose_saved(step: Step) -> tuple[Node, ...]:
    """The same choice serves every backward kernel of `step`, whichever gradients it computes."""
    forward = set(walk(step.roots))
    gradient = differentiate(step, step.inputs + step.parameters)
    read = [node for node in walk(gradient.roots, stop=forward.__contains__) if node in forward]
    needed = list(dict.fromkeys([*read, *step.updates]))

    def is_costly(node: Node) -> bool:
        return node.op is Op.PRODUCT or node.op in REDUCTIONS

    used_by = users(walk(needed, stop=is_costly))
    saved = set()
    for node, node_users in used_by.items():
        if is_costly(node):
            only_sliced = node not in needed and all(user.op is Op.VIEW for user in node_users)
            only_sliced = only_sliced and sum(user.size for user in node_users) <= node.size
            saved.update(node_users if only_sliced else [node])

    # Keep a result in place of its arguments wherever that takes no more room: less is replayed.
    for node in used_by:
        if node.op in ELEMENTWISE:
            spent = {
                arg for arg in node.args if arg in saved and arg not in needed and used_by[arg] == [node]
            }
            if sum(arg.size for arg in spent) >= node.size:
                saved = saved - spent | {node}
    return tuple(node for node in walk(needed, stop=saved.__contains__) if node in saved)
