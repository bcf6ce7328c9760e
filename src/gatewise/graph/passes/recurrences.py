"""Take a model's step apart again: into the recurrences that can run through a sequence one after another."""

from collections.abc import Iterable
from typing import NamedTuple

from gatewise.graph.node import Node, walk
from gatewise.graph.ops import ELEMENTWISE, Op
from gatewise.graph.step import Step


class Recurrence(NamedTuple):
    """States that depend on each other. It reads `inputs` at each step, and later work reads `outputs`."""

    states: tuple[Node, ...]
    updates: tuple[Node, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]


def state_groups(step: Step) -> list[tuple[Node, ...]]:
    """The strongly connected sets of states, each after those that it depends on."""
    updates = dict(zip(step.states, step.updates, strict=True))
    direct = {state: {n for n in walk([update]) if n.op is Op.STATE} for state, update in updates.items()}
    reach = {}
    for state in step.states:
        reached, fresh = {state}, {state}
        while fresh := {source for other in fresh for source in direct[other]} - reached:
            reached |= fresh
        reach[state] = frozenset(reached)
    return [
        tuple(state for state in step.states if reach[state] == reached)
        for reached in sorted(dict.fromkeys(reach.values()), key=len)
    ]


def _is_matrix(node: Node) -> bool:
    return node.batched and node.base.rank > 1


def _expands(node: Node) -> bool:
    """Whether it is a matrix made from vectors."""
    return (
        node.op in ELEMENTWISE
        and node.rank > 1
        and node.size > sum(arg.base.size for arg in node.args if arg.batched) > 0
    )


def _batched_arguments(users: Iterable[Node]) -> dict[Node, None]:
    return dict.fromkeys(arg for node in users for arg in node.args if arg.batched)


def recurrences(step: Step) -> list[Recurrence]:
    nodes, found = walk(step.states + step.roots), []
    updates = dict(zip(step.states, step.updates, strict=True))
    known: set[Node] = set()
    for states in state_groups(step):
        own_updates = tuple(updates[state] for state in states)
        needed = set(walk(own_updates))
        body, later = dict.fromkeys(states), set[Node]()
        for node in nodes:
            if node in known or node in body:
                continue
            if node.op is Op.STATE or not later.isdisjoint(node.args):
                later.add(node)
            # What no step waits for is done for all steps at once, unless that takes a matrix for each.
            elif not any(arg in body for arg in node.args) and not (node in needed and _expands(node)):
                known.add(node)
            elif node in needed or any(_is_matrix(arg) and arg in body for arg in node.args):
                body[node] = None
            else:
                later.add(node)
        read = _batched_arguments(body) | dict.fromkeys(node for node in own_updates if node.batched)
        others = (update for state, update in updates.items() if state not in states)
        used = _batched_arguments(node for node in nodes if node not in body)
        used |= dict.fromkeys((*step.outputs, *others))
        inputs = dict.fromkeys(node.base for node in read if node not in body)
        outputs = (node for node in used if node in body)
        found.append(Recurrence(states, own_updates, tuple(inputs), tuple(outputs)))
        known.update(body)
    return found
