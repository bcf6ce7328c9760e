"""Which of a graph's inputs are states, and the outputs that feed them."""

import re
from collections.abc import Mapping

from gatewise.capture.assembly import Assembly, sources
from gatewise.graph.node import Node, walk
from gatewise.runtime.model import UnsupportedError

_BEFORE_OR_AFTER = re.compile(r"initial|previous|prev|past|present|next|new|final|(in|out)(put)?|[\W_]")


def _likeness(first: str, second: str) -> int:
    """2 if two names differ only in words for before and after, 1 for a pair like `h0` and `hn`, else 0."""
    stems = [_BEFORE_OR_AFTER.sub("", name.lower()) for name in (first, second)]
    # Names such as input_1 and output_1 say nothing but their order.
    if not re.search("[^\\W\\d]", stems[0]):
        return 0
    return (stems[0] == stems[1]) + (re.sub("[0n]$", "", stems[0]) == re.sub("[0n]$", "", stems[1]))


def starts_a_recurrence(assembly: Assembly, node: Node) -> bool:
    return any(node.base in sources(before) for before, _ in assembly.links)


def pair_states(
    assembly: Assembly, inputs: Mapping[str, Node], outputs: Mapping[str, Node], *, all_are_states: bool
) -> dict[str, str]:
    """By the recurrent node that links the two, or by name.

    Shape alone counts only if nothing else can be meant.
    """
    remaining, pairs = dict(outputs), {}
    for name, node in reversed(list(inputs.items())):
        successors = {
            own for before, after in assembly.links if node.base in sources(before) for own in sources(after)
        }
        evidence = {
            other: (not successors.isdisjoint(sources(value)), _likeness(other, name))
            for other, value in reversed(remaining.items())
            if value.shape == node.shape
        }
        best = max(evidence, key=evidence.__getitem__, default=None)
        if best is not None and any(evidence[best]):
            pairs[name] = best
            del remaining[best]
    unpaired = {name: node for name, node in inputs.items() if name not in pairs}
    for name, node in unpaired.items():
        fitting = [other for other, value in remaining.items() if value.shape == node.shape]
        rivals = [own for own in unpaired.values() if own.shape == node.shape]
        if all_are_states and len(fitting) == len(rivals) == 1 and len(remaining) > 1:
            pairs[name] = fitting[0]
            del remaining[fitting[0]]
        elif all_are_states and not starts_a_recurrence(assembly, node):
            raise UnsupportedError(
                f"its input {name!r} needs a role: put it in example= or constants=, or name the output that "
                f"feeds it in state=. The outputs of its shape are: {', '.join(fitting) or 'none'}"
            )
        elif not (all_are_states or pairs) and len(outputs) > 1:
            # A network with other states may take a second signal. Without any, this may be its memory.
            for other in (other for other in reversed(fitting) if node.base in walk([remaining[other]])):
                raise UnsupportedError(
                    f"nothing tells whether its input {name!r} is a second signal or is fed from {other!r}; "
                    f"pass state={{{name!r}: {other!r}}}, or an example= that holds every signal"
                )
    return {name: pairs[name] for name in inputs if name in pairs}
