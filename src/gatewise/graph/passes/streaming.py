"""Derive the step of a network that is written for whole sequences, where it is causal.

Each node that has the time axis is asked for its element at "now plus a shift". Padding before the first
frame becomes a delay line, and a loop over time becomes states. A node that picks the last frame, or sums
over all, gives at each step what a sequence that ended there would.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from math import prod
from typing import NamedTuple

from gatewise.graph import build, views
from gatewise.graph.node import Node, dependents, leaf, walk
from gatewise.graph.ops import REDUCTIONS, Op
from gatewise.graph.passes.axes import AxisError, Resizer, Stride, locate, resized_loop, through, with_size
from gatewise.graph.strides import Shape, Strided, dense_strides

MIXES = "it mixes different frames, or does not treat them alike"
LOOKS_AHEAD = "it is not causal: it needs frames that have not arrived yet"
_BEFORE_THE_START = "it mixes in a fixed frame, or reaches before the first one without padding"
_ORDER = "it does not run through the frames in the order of their arrival"


class Time(NamedTuple):
    """The time axis in one node. Padding and cutting change its extent."""

    stride: int
    extent: int


class NewState(NamedTuple):
    """`maker` is the node that it stands in for. `initial` depends on no frame."""

    maker: Node
    name: str
    update: Node
    initial: Node
    backward: bool = False


class _Window(NamedTuple):
    """A view over time: its own time axis, the axes that pick other frames, and what is left of it."""

    own: Time | None
    start: int
    taps: dict[int, int]
    within: Strided


def _window(node: Node, base: Time, steps: int) -> _Window:
    (stride, extent), strided = base, node.strided
    period, own, taps, axes = stride * extent, None, {}, []
    for axis, (count, step) in enumerate(strided.axes):
        inner = stride // step if step > 0 and stride % step == 0 else 0
        if own is None and inner and count % inner == 0 and count > inner:
            frames = min(count // inner, extent)
            if count // inner % frames:
                raise AxisError(node, MIXES)
            own = Time(dense_strides(node.shape)[axis] * inner, frames)
            axes.append((count // frames, step))
        elif step % stride == 0 and step % period:
            taps[axis] = step // stride
            axes.append((1, 0))
        else:
            axes.append((count, step if step % period else step // extent))
    if own is None and any(step < 0 for step in taps.values()):
        raise AxisError(node, _ORDER)
    lower = Strided.of(
        (n, s) for (n, s), old in zip(axes, strided.strides, strict=True) if old % period and n * s <= stride
    )
    inside = lower._replace(offset=strided.offset % stride).bounds
    crossing = [
        n
        for (n, s), old in zip(axes, strided.strides, strict=True)
        if old % period and n * s > stride and (not own or stride % s)
    ]
    if (
        inside[0] < 0
        or inside[1] >= stride
        or (crossing and Strided.of(axes).bounds[1] >= node.base.size // extent)
    ):
        raise AxisError(node, MIXES)
    start = strided.offset % period // stride - (0 if own else steps - 1)
    return _Window(
        own, start, taps, Strided.of(axes, strided.offset // period * stride + strided.offset % stride)
    )


class Streamer:
    """`inputs` has the stride of time in those leaves that have it, which all have `steps` frames."""

    def __init__(self, roots: Sequence[Node], inputs: Mapping[Node, int], steps: int) -> None:
        self.steps, self.order = steps, walk(roots)
        self.dependent = dependents(self.order, inputs)
        self.times: dict[Node, Time | None] = {node: Time(stride, steps) for node, stride in inputs.items()}
        self.states: dict[Node, NewState] = {}
        self.errors: list[AxisError] = []
        # For each node: how to build it at a shift, and which of its arguments at which shifts that takes.
        self._rules: dict[Node, tuple[Callable[[int], Node], Callable[[int], list[tuple[Node, int]]]]] = {}
        self._built: dict[tuple[Node, int], Node] = {}
        self._shifts: dict[Node, set[int]] = defaultdict(set)
        self._loops: dict[tuple[Node, int], list[Node]] = {}
        self._loop_times: dict[Node, list[Time | None]] = {}
        for node in self.order:
            if node in self.dependent and all(
                arg in self._rules for arg in node.args if arg in self.dependent
            ):
                with self._blaming(node):
                    self._study(node)

    @contextmanager
    def _blaming(self, node: Node) -> Iterator[None]:
        try:
            yield
        except AxisError as error:
            self.errors.append(AxisError(node, str(error) or MIXES))

    def frames(self, roots: Sequence[Node]) -> list[Node]:
        """Each root at the present frame. Check `errors` before using the result."""
        blame: dict[tuple[Node, int], Node] = {}
        for root in roots:
            self._shifts[root].add(0)
            if (time := self.times.get(root)) and time.extent != self.steps:
                self.errors.append(
                    AxisError(root, "it cuts or pads the sequence, so its frames are not the input's")
                )
        for node in reversed(self.order) if not self.errors else ():
            for shift in self._shifts[node] if node in self._rules else ():
                if shift and (not node.args or self._is_over_time(node)):
                    self.errors.append(
                        AxisError(blame[node, shift], LOOKS_AHEAD if shift > 0 else _BEFORE_THE_START)
                    )
                    continue
                for arg, own in self._rules[node][1](shift):
                    self._shifts[arg].add(own)
                    blame.setdefault((arg, own), blame.get((node, shift), node) if shift else node)
        for node in self.order if not self.errors else ():
            for shift in sorted(self._shifts[node]) if node in self._rules and not self.errors else ():
                with self._blaming(node):
                    self._built[node, shift] = self._rules[node][0](shift)
        return [self._built.get((root, 0), root) for root in roots]

    def _is_over_time(self, node: Node) -> bool:
        """Whether `node` carries something from frame to frame."""
        times = [(arg, self.times.get(arg)) for arg in node.args]
        if node.op is Op.LOOP:
            return any(
                time and time.stride * time.extent == arg.size
                for arg, time in times[: node.body.sequences]
                if arg.shape[0] == (time and time.extent)
            )
        if (node.op is not Op.CUMSUM and node.op not in REDUCTIONS) or (time := times[0][1]) is None:
            return False
        found = locate(node.args[0].shape, *time)
        return found is not None and found[0] in (node.axes if node.op in REDUCTIONS else (0,))

    def _at(self, node: Node, shift: int, time: Time | None) -> Node:
        """An argument's value at one frame. One that depends on no frame has to be the same for all."""
        if node in self.dependent:
            if time != self.times[node]:
                raise AxisError(node, LOOKS_AHEAD if self.times[node] is None else MIXES)
            return self._built[node, shift]
        if time is None:
            return node

        def refuse(old: Node, stride: Stride, shape: Shape) -> Node:
            if stride is not None:
                raise AxisError(old, MIXES)
            return old

        return Resizer([], {}, time.extent, 1, refuse).get(node, time.stride)

    def _study(self, node: Node) -> None:
        own = [arg for arg in node.args if arg in self.dependent]
        times = {self.times[arg] for arg in own}

        def same(shift: int) -> list[tuple[Node, int]]:
            return [(arg, shift) for arg in own]

        def unchanged(shift: int) -> Node:
            return build.rebuilt(node, [self._at(arg, shift, None) for arg in node.args])

        if not node.args:
            time = self.times[node]
            shape = with_size(node.shape, time and time.stride, self.steps, 1)
            self._rules[node] = lambda shift: views.reshape(leaf(node.op, node.name, shape), shape), same
        elif node.op is Op.RESULT and node.args[0] in self._loop_times:
            self.times[node] = self._loop_times[node.args[0]][node.index]
            self._rules[node] = lambda shift: self._result(node, shift), same
        elif times == {None}:
            self.times[node], self._rules[node] = None, (unchanged, same)
        elif None in times:
            is_start = node.op is Op.LOOP
            raise AxisError(
                node, "its initial state depends on the end of the sequence" if is_start else LOOKS_AHEAD
            )
        elif node.op is Op.VIEW:
            self._study_view(node)
        elif node.op is Op.LOOP:
            self.times[node], self._rules[node] = None, (self._study_loop(node), same)
        elif self._is_over_time(node):
            self._rules[node] = self._study_running(node), same
        elif node.op is Op.CONCAT and len(own) == 1 and self._is_padding(node, own[0]):
            self._study_padding(node, own[0])
        else:
            extents = {time.extent for time in times if time}
            if len(extents) > 1:
                raise AxisError(node, MIXES)
            extent = extents.pop()
            stride, strides = through(
                node, None, [t and t.stride for t in map(self.times.get, node.args)], extent
            )
            wanted = [(arg, s and Time(s, extent)) for arg, s in zip(node.args, strides, strict=True)]
            self.times[node] = Time(stride or 0, extent)
            self._rules[node] = (
                lambda shift: build.resized(node, [self._at(arg, shift, t or None) for arg, t in wanted]),
                same,
            )

    def _study_view(self, node: Node) -> None:
        time = self.times[node.base]
        assert time is not None
        window = _window(node, time, self.steps)
        counts = [node.shape[axis] for axis in window.taps]

        def shifts(shift: int) -> list[int]:
            reaches = product(
                *(
                    range(0, count * step, step)
                    for count, step in zip(counts, window.taps.values(), strict=True)
                )
            )
            return [shift + window.start + sum(reach) for reach in reaches]

        def frame(shift: int) -> Node:
            parts = [views.view(self._built[node.base, at], window.within) for at in shifts(shift)]
            for axis, count in reversed(list(zip(window.taps, counts, strict=True))):
                parts = [views.concat(parts[at : at + count], axis) for at in range(0, len(parts), count)]
            return parts[0]

        self.times[node], self._rules[node] = (
            window.own,
            (frame, lambda shift: [(node.base, at) for at in shifts(shift)]),
        )

    def _is_padding(self, node: Node, part: Node) -> bool:
        time = self.times[part]
        found = time and locate(part.shape, *time)
        return bool(
            time and found and found[0] in node.axes and part.shape[found[0]] == found[1] * time.extent
        )

    def _study_padding(self, node: Node, part: Node) -> None:
        """What comes before the frames is what a delay line starts with."""
        (axis,), time, before = node.axes, self.times[part], node.args[: node.args.index(part)]
        assert time is not None
        inner = part.shape[axis] // time.extent
        delay, rest = divmod(sum(piece.shape[axis] for piece in before), inner)
        if rest or node.shape[axis] % inner:
            raise AxisError(node, MIXES)
        shape = with_size(part.shape, time.stride, time.extent, 1)

        def frame(shift: int) -> Node:
            if shift >= delay:
                return self._built[part, shift - delay]
            lowest = min(self._shifts[node])
            if lowest < 0:
                raise AxisError(node, _BEFORE_THE_START)
            count, newest = delay - lowest, views.unsqueeze(self._built[part, 0], 0)
            line = views.reshape(
                leaf(Op.STATE, f"new {self.order.index(node)}", [count * prod(shape)]), (count, *shape)
            )
            padding = views.reshape(views.concat(before, axis), (*shape[:axis], delay, *shape[axis:]))
            initial = views.narrow(views.move_axis(padding, axis, 0), 0, lowest, count)
            update = views.concat([views.narrow(line, 0, 1, count - 1), newest], 0)
            self.states[line.base] = NewState(node, "window", update, initial)
            return views.select(line, 0, shift - lowest)

        self.times[node] = Time(time.stride, node.shape[axis] // inner)
        self._rules[node] = frame, lambda shift: [(part, max(0, shift - delay))]

    def _study_running(self, node: Node) -> Callable[[int], Node]:
        (arg,), time = node.args, self.times[node.args[0]]
        assert time is not None
        if time.extent != self.steps or (node.op is Op.CUMSUM and arg.shape[0] != time.extent):
            raise AxisError(node, MIXES)
        self.times[node] = time if node.op is Op.CUMSUM else None

        def frame(shift: int) -> Node:
            own = build.resized(node, [self._built[arg, 0]])
            state = views.reshape(leaf(Op.STATE, f"new {self.order.index(node)}", own.shape), own.shape)
            update = build.apply(Op.MAXIMUM if node.op is Op.MAX else Op.ADD, state, own)
            initial = views.constant(-float("inf") if node.op is Op.MAX else 0, own.shape)
            self.states[state.base] = NewState(node, node.op.value, update, initial)
            return update

        return frame

    def _study_loop(self, node: Node) -> Callable[[int], Node]:
        body, count, times = node.body, node.body.sequences, list(map(self.times.get, node.args))
        if not self._is_over_time(node):
            # Frames are rows of this loop.
            (extent,) = {time.extent for time in times if time}
            strides = [time and time.stride for time in times]

            def blank(arg: Node, stride: Stride) -> Node:
                shape = with_size(arg.shape, stride, extent, 1)
                return views.reshape(leaf(Op.INPUT, node.args.index(arg), shape), shape)

            def rows(shift: int) -> Node:
                found = resized_loop(
                    node,
                    strides,
                    extent,
                    1,
                    lambda arg, s: self._at(arg, shift, Time(s, extent) if s else None),
                )
                self._loops[node, shift] = [new for _, new in found]
                return node

            self._loop_times[node] = [
                Time(s, extent) if s else None for s, _ in resized_loop(node, strides, extent, 1, blank)
            ]
            return rows
        if any(times[count:]) or node.args[0].shape[0] != self.steps:
            raise AxisError(node, _ORDER)
        self._loop_times[node] = [
            Time(r.size, self.steps) if at < body.outputs else None for at, r in enumerate(body.results)
        ]

        def step(shift: int) -> Node:
            frames = [self._at(arg, 0, Time(arg.size // self.steps, self.steps)) for arg in node.args[:count]]
            starts = node.args[count : count + body.states]
            states = [
                leaf(Op.STATE, f"new {self.order.index(node)} {at}", s.shape) for at, s in enumerate(starts)
            ]
            results = build.call(
                body, [*map(views.squeeze, frames), *states, *node.args[count + body.states :]]
            )
            names = body.names or [f"state{at}" for at in range(body.states)]
            for state, name, update, start in zip(
                states, names, results[body.outputs :], starts, strict=True
            ):
                self.states[state] = NewState(node, name, update, start, body.reverse)
            self._loops[node, 0] = [
                views.unsqueeze(r, 0) if at < body.outputs else r for at, r in enumerate(results)
            ]
            return node

        return step

    def _result(self, node: Node, shift: int) -> Node:
        (loop,) = node.args
        if self._is_over_time(loop) and loop.body.reverse and self.times[node] is None:
            raise AxisError(node, LOOKS_AHEAD)
        return self._loops[loop, shift][node.index]
