"""A graph's inputs besides the frame: states that a caller would feed back, or values for each step."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gatewise.capture.tracker import NOWHERE, Tracked, Tracker
from gatewise.graph import build
from gatewise.graph.node import Node, walk
from gatewise.runtime.model import UnsupportedError

# In a model's metadata, followed by an input's name: JSON for one row's value at the start, or by default.
START_KEY = "gatewise.start."
_BEFORE_OR_AFTER = re.compile(r"initial|previous|prev|past|present|next|new|final|(in|out)(put)?|[\W_]")


class _Side(NamedTuple):
    name: str
    value: Tracked
    # The axes of time and batch, then the features'; the largest is last, so that it lies in one piece.
    order: list[int]
    is_per_step: bool
    start: np.ndarray | None


def _likeness(first: str, second: str) -> int:
    """2 if two names differ only in words for before and after, 1 for a pair like `h0` and `hn`, else 0."""
    stems = {_BEFORE_OR_AFTER.sub("", name.lower()) for name in (first, second)}
    return (len(stems) == 1) + (len({re.sub("[0n]$", "", stem) for stem in stems}) == 1)


class SideInputs:
    def __init__(self, tracker: Tracker, metadata: Mapping[str, str]) -> None:
        self.tracker, self.metadata = tracker, metadata
        self._sides: dict[Node, _Side] = {}
        self.fed_from: dict[str, str] = {}
        self.returned: dict[str, Tracked] = {}
        self._successors: dict[Node, set[int]] = defaultdict(set)

    def add(self, name: str, shape: Sequence[int], dynamic: Sequence[int]) -> Tracked:
        places, axes = self.tracker.places, range(len(shape))
        is_per_step = tuple(shape[: places.ndim]) == places.shape
        rows = list(axes[: places.ndim])
        if not is_per_step:
            rows = [axis for axis in (*dynamic, *axes) if shape[axis] == places.size > 1][:1]
            places = places.ravel() if rows or places.size == 1 else np.array(NOWHERE)
            rows = rows or list(dynamic[:1])
            places = np.broadcast_to(places, [shape[axis] for axis in rows] or [1])
        order = rows + sorted((axis for axis in axes if axis not in rows), key=lambda axis: shape[axis])
        size = int(np.prod([shape[axis] for axis in order[len(rows) :]]))
        text = self.metadata.get(START_KEY + name)
        start = None if text is None else np.broadcast_to(np.ravel(json.loads(text)).astype("f4"), size)
        node = self.tracker.assembly.state(name, (1, size), 0.0 if start is None else start)
        labels = self.tracker.put_state(node, places).labels.reshape([shape[axis] for axis in order])
        value = Tracked(labels.transpose(np.argsort(order)))
        self._sides[node] = _Side(name, value, order, is_per_step, start)
        return value

    def first_values(self) -> dict[str, np.ndarray]:
        """What each input holds at the start of a stream."""
        found = {}
        for side in self._sides.values():
            columns = side.value.slots - side.value.slots.min()
            found[side.name] = np.zeros(columns.shape, "f4") if side.start is None else side.start[columns]
        return found

    def starts(self, value: Tracked) -> np.ndarray:
        """What a (batch, ...) tensor holds before the first step. It has to be cut from these inputs."""
        sources = [self.tracker.source(slot) for slot in value.slots[0].ravel().tolist()]
        if not all(node in self._sides or node.op == "constant" for node, _ in sources):
            raise UnsupportedError("its initial state has to be a constant, or a part of the graph's inputs")
        starts = (
            (node.attr if node.op == "constant" else self._sides[node].start, at) for node, at in sources
        )
        return np.array([start[at] if isinstance(start, np.ndarray) else start or 0 for start, at in starts])

    def link(self, before: Tracked, after: Tracked) -> None:
        """Note that a node takes `before` as its state, and gives `after`."""
        for node in {self.tracker.source(slot)[0] for slot in np.unique(before.slots).tolist()}:
            self._successors[node].update(after.slots.ravel().tolist())

    def _is_used(self, node: Node, roots: Sequence[Node]) -> bool:
        return node in walk([*roots, *self.tracker.assembly.updates.values()])

    def _partner(self, node: Node, outputs: Mapping[str, Tracked]) -> str | None:
        """The output that an input is fed from: as a recurrent node links them, or by name."""
        side = self._sides[node]
        evidence = {
            name: (not self._successors[node].isdisjoint(value.slots.flat), _likeness(name, side.name))
            for name, value in reversed(list(outputs.items()))
            if value.labels.shape == side.value.labels.shape
        }
        best = max(evidence, key=evidence.__getitem__, default=None)
        if best is None or any(evidence[best]):
            return best
        # The input may be a second signal, unless it is the only one that could keep the network's memory.
        is_fed = node in walk([self.tracker.flattened(outputs[best])[0]])
        if len(outputs) == 1 or any(self._successors.values()) or not is_fed:
            return None
        raise UnsupportedError(
            f"nothing tells whether its input {side.name!r} is a second signal or is fed from {best!r}; "
            "give a state's input and output like names, such as h_in and h_out"
        )

    def resolve(self, outputs: Mapping[str, Tracked]) -> Node:
        """Give each input its role, and return the stream's output."""
        tracker, assembly, remaining = self.tracker, self.tracker.assembly, dict(outputs)
        # Only a graph that takes one frame a call may compute with its state outside the recurrent nodes.
        is_one_frame = tracker.places.ndim == 1 or 1 in tracker.places.shape
        is_one_frame = is_one_frame if tracker.grid is None else len(tracker.grid) == 1
        for node, side in reversed(self._sides.items()) if is_one_frame else ():
            if (name := self._partner(node, remaining)) is not None:
                self.fed_from[side.name] = name
                labels = remaining.pop(name).labels.transpose(side.order)
                assembly.updates[node] = tracker.vectors(Tracked(labels.reshape(-1, node.size)))[0]
        returned = [name for name, value in remaining.items() if not tracker.is_state(value)]
        self.returned = {name: outputs[name] for name in returned or list(remaining or outputs)[:1]}
        output = tracker.output(list(self.returned.values()))
        extras = {}
        for node, side in self._sides.items():
            if node not in assembly.updates and self._is_used(node, [output]):
                if not side.is_per_step:
                    raise UnsupportedError(
                        f"its input {side.name!r} is neither a state nor given for each step"
                    )
                default = None if side.start is None else float(side.start[0])
                extras[node] = assembly.extra_input(side.name, node.shape, default)
        output, *updates = build.substitute([output, *assembly.updates.values()], extras)
        assembly.updates = dict(zip(assembly.updates, updates, strict=True))
        return output
