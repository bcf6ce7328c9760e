"""Derive the step of a network that is written for whole sequences, where it is causal.

Each node that has the time axis is asked for a window of samples around the present frame. Padding before
the first frame becomes a delay line, and a loop over time becomes states. A node that picks the last frame,
or sums over all, gives at each step what a sequence that ended there would.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from gatewise.graph import build, views
from gatewise.graph.evaluate import with_numpy
from gatewise.graph.node import Node, dependents, leaf, make, walk
from gatewise.graph.ops import REDUCTIONS, Op
from gatewise.graph.passes.axes import AxisError, Resizer, Stride, resized_loop, through, with_size
from gatewise.graph.passes.time_axis import MIXES, OUT_OF_ORDER, Read, Time, TimeView, Window
from gatewise.graph.strides import Shape

LOOKS_AHEAD = "it is not causal: it needs frames that have not arrived yet"
_BEFORE_THE_START = (
    "it mixes in a fixed frame, as a Python loop over time does, or reaches before the first one unpadded"
)
_OTHER_FRAMES = "it cuts or pads the sequence, so its frames are not the input's"
# The one window of a node without the time axis.
_NOW = Window(0, 1)
Needs = list[tuple[Node, Window]]


class NewState(NamedTuple):
    """`maker` is the node that it stands in for. `initial` depends on no frame."""

    maker: Node
    name: str
    update: Node
    initial: Node
    backward: bool = False


class Streamer:
    """`inputs` has the stride of a frame in those leaves that have time, which all have `steps` frames.

    `weights` gives the value of a parameter.
    """

    def __init__(
        self,
        roots: Sequence[Node],
        inputs: Mapping[Node, int],
        steps: int,
        weights: Callable[[Node], np.ndarray],
    ) -> None:
        self.steps, self.weights, self.order = steps, weights, walk(roots)
        self.dependent = dependents(self.order, inputs)
        self.states: dict[Node, NewState] = {}
        self.errors: list[AxisError] = []
        self.rules: dict[Node, _Rule] = {}
        self.wanted: dict[Node, set[Window]] = defaultdict(set)
        self.built: dict[tuple[Node, Window], Node] = {}
        for node in self.order:
            if node in inputs:
                self.rules[node] = _Input(self, node, Time.of_frames(node.shape, inputs[node], steps))
            elif node in self.dependent and all(arg in self.rules for arg in self.timed_arguments(node)):
                with self._blaming(node):
                    self.rules[node] = self._kind_of_rule(node)(self, node)

    def time(self, node: Node) -> Time | None:
        return self.rules[node].time if node in self.rules else None

    def timed_arguments(self, node: Node) -> list[Node]:
        return [arg for arg in node.args if arg in self.dependent]

    def frames(self, roots: Sequence[Node]) -> list[Node]:
        """Each root at the present frame. Check `errors` before using the result."""
        present = [(root, self.rules[root].present if root in self.rules else _NOW) for root in roots]
        for root in roots:
            if (time := self.time(root)) and time.extent != self.steps * time.rate:
                self.errors.append(AxisError(root, _OTHER_FRAMES))
        if not self.errors:
            self._find_windows(present)
        for node, rule in self.rules.items():
            for window in () if self.errors else sorted(self.wanted[node]):
                with self._blaming(node):
                    self.built[node, window] = rule.build(window)
        return [self.built.get((root, window), root) for root, window in present]

    def new_state(self, maker: Node, shape: Shape, number: int = 0) -> Node:
        """The caller enters its leaf in `states`."""
        return views.reshape(leaf(Op.STATE, f"new {self.order.index(maker)} {number}", shape), shape)

    def frame_number(self) -> Node:
        """0 at the first step, then 1, and so on."""
        count = leaf(Op.STATE, "new count", ())
        self.states[count] = NewState(count, "frames", build.apply(Op.ADD, count, 1), views.constant(0))
        return count

    def value(self, node: Node, window: Window, time: Time | None) -> Node:
        """A window of an argument that is expected to have this `time`."""
        if node not in self.dependent:
            return node if time is None else self._constant(node, window, time)
        if time != self.time(node):
            raise AxisError(node, LOOKS_AHEAD if self.time(node) is None else MIXES)
        return self.built[node, window]

    @contextmanager
    def _blaming(self, node: Node) -> Iterator[None]:
        try:
            yield
        except AxisError as error:
            self.errors.append(AxisError(node, str(error) or MIXES))

    def _kind_of_rule(self, node: Node) -> type["_Rule"]:
        times = {self.time(arg) for arg in self.timed_arguments(node)}
        if node.op is Op.RESULT and isinstance(self.rules[node.args[0]], _Loop):
            return _LoopResult
        if times == {None}:
            return _Rule
        if node.op is Op.CONCAT and _padded_part(self, node) is not None:
            return _Padding
        if None in times:
            depends_on_end = "its initial state depends on the end of the sequence"
            raise AxisError(node, depends_on_end if node.op is Op.LOOP else LOOKS_AHEAD)
        if node.op is Op.VIEW:
            return _View
        if node.op is Op.LOOP:
            sequences = node.args[: node.body.sequences]
            runs_over_time = any(_is_whole_axis(arg, self.time(arg), 0) for arg in sequences)
            return _LoopOverTime if runs_over_time else _LoopInFrame
        mixed = node.axes if node.op in REDUCTIONS else (0,) if node.op is Op.CUMSUM else ()
        time = self.time(node.args[0])
        return _Running if time and time.axis(node.args[0].shape) in mixed else _Alike

    def _find_windows(self, roots: Needs) -> None:
        """From the outputs down. A window outside the present frame is blamed on the node that first asks."""
        blame: dict[tuple[Node, Window], Node] = {}
        for root, window in roots:
            self.wanted[root].add(window)
        for node, rule in reversed(self.rules.items()):
            for window in sorted(self.wanted[node]):
                is_outside = window.start < 0 or window.stop > rule.present.stop
                culprit = blame.get((node, window), node) if is_outside else node
                if is_outside and rule.has_only_the_present:
                    self.errors.append(
                        AxisError(culprit, _BEFORE_THE_START if window.start < 0 else LOOKS_AHEAD)
                    )
                    continue
                for arg, own in rule.needs(window):
                    self.wanted[arg].add(own)
                    blame.setdefault((arg, own), culprit)

    def _constant(self, node: Node, window: Window, time: Time) -> Node:
        """A value that depends on no frame has to be the same at each, or to count them."""
        with suppress(AxisError):
            return _resized_constant(node, time.stride, time.extent, window.size)
        if time.extent % time.rate:
            raise AxisError(node, MIXES)
        held = time.whole_frames(window)
        try:
            frames = _resized_constant(
                node, time.frame_stride, time.extent // time.rate, held.size // time.rate
            )
        except AxisError:
            frames = self._progression(node, held, time)
        return time.cut(frames, held, window, node.shape)

    def _progression(self, node: Node, held: Window, time: Time) -> Node:
        """A constant that grows by the same amount at each frame, such as the divisor of a running mean."""
        if node.batched or node.size * time.rate > build.MAX_TABLE * time.extent:
            raise AxisError(node, MIXES)
        (values,) = with_numpy([node], self.weights)
        values = values.reshape(-1, time.extent // time.rate, time.frame_stride)
        growth = np.diff(values, axis=1)
        if growth.shape[1] < 2 or (growth != growth[:, :1]).any():
            raise AxisError(node, MIXES)
        numbers = build.table(np.arange(held.start, held.stop, time.rate)[:, None] // time.rate)
        if growth.any():
            numbers = build.apply(Op.ADD, numbers, self.frame_number())
        grown = build.apply(Op.MUL, numbers, build.table(growth[:, :1]))
        return build.apply(Op.ADD, grown, build.table(values[:, :1]))


def _resized_constant(node: Node, stride: int, size: int, new_size: int) -> Node:
    def same_leaf(old: Node, own: Stride, shape: Shape) -> Node:
        if own is not None:
            raise AxisError(old, MIXES)
        return old

    return Resizer([], {}, size, new_size, same_leaf).get(node, stride)


def _is_whole_axis(node: Node, time: Time | None, axis: int) -> bool:
    """Whether this axis of `node` holds one sequence's samples and nothing else."""
    return time is not None and time.axis(node.shape) == axis and node.shape[axis] == time.extent


class _Rule:
    """How to build windows of one node. This base class serves a node whose arguments have no time axis."""

    # True of inputs, and of nodes that carry something from frame to frame.
    has_only_the_present = False

    def __init__(self, streamer: Streamer, node: Node, time: Time | None = None) -> None:
        self.streamer, self.node, self.time = streamer, node, time

    @property
    def present(self) -> Window:
        return self.time.present if self.time else _NOW

    def needs(self, window: Window) -> Needs:
        return [(arg, window) for arg in self.streamer.timed_arguments(self.node)]

    def build(self, window: Window) -> Node:
        return build.rebuilt(self.node, [self.streamer.value(arg, window, None) for arg in self.node.args])

    def time_of(self, arg: Node) -> Time:
        time = self.streamer.time(arg)
        assert time is not None
        return time

    def from_present(self, frame: Node, window: Window) -> Node:
        return self.time.cut(frame, self.present, window, self.node.shape) if self.time else frame


class _Input(_Rule):
    has_only_the_present = True

    def build(self, window: Window) -> Node:
        time = self.time_of(self.node)
        frame = leaf(self.node.op, self.node.name, time.shape_with(self.node.shape, time.rate))
        return self.from_present(frame, window)


class _Alike(_Rule):
    """An operation that treats each sample by itself."""

    def __init__(self, streamer: Streamer, node: Node) -> None:
        times = [streamer.time(arg) for arg in node.args]
        (extent, rate), *others = {(time.extent, time.rate) for time in times if time}
        if others:
            raise AxisError(node, MIXES)
        stride, strides = through(node, None, [time and time.stride for time in times], extent)
        super().__init__(streamer, node, Time(stride or 0, extent, rate))
        self.expected = [Time(own, extent, rate) if own else None for own in strides]

    def build(self, window: Window) -> Node:
        pairs = zip(self.node.args, self.expected, strict=True)
        return build.resized(self.node, [self.streamer.value(arg, window, time) for arg, time in pairs])


class _View(_Rule):
    def __init__(self, streamer: Streamer, node: Node) -> None:
        super().__init__(streamer, node)
        self.base = self.time_of(node.base)
        self.view = TimeView(node, self.base, streamer.steps)
        self.time = self.view.time

    def _tap_axis(self, read: Read) -> int | None:
        """Taps on single frames are read one by one, so that what a dilation skips is never built."""
        if self.base.rate > 1:
            return None
        strides = read.positions.strides
        return next(
            (axis for axis, step in enumerate(strides) if step and step % self.base.stride == 0), None
        )

    def _taps(self, read: Read, axis: int) -> list[Read]:
        return [read.sliced(axis, tap, 1) for tap in range(read.positions.shape[axis])]

    def _windows(self, read: Read) -> list[Window]:
        if (axis := self._tap_axis(read)) is None:
            return [read.window(self.base)]
        return [window for tap in self._taps(read, axis) for window in self._windows(tap)]

    def _values(self, read: Read) -> Node:
        if (axis := self._tap_axis(read)) is None:
            samples = self.streamer.built[self.node.base, read.window(self.base)]
            return views.view(samples, read.strided(self.base))
        return views.concat([self._values(tap) for tap in self._taps(read, axis)], axis)

    def needs(self, window: Window) -> Needs:
        return [(self.node.base, own) for own in self._windows(self.view.read(window))]

    def build(self, window: Window) -> Node:
        shape = self.time.shape_with(self.node.shape, window.size) if self.time else self.node.shape
        return views.reshape(self._values(self.view.read(window)), shape)


def _padded_part(streamer: Streamer, node: Node) -> Node | None:
    """The sequence, if a CONCAT only pads one: with constants, or with copies of its first sample."""
    (axis,) = node.axes
    *copies, part = streamer.timed_arguments(node)
    if not _is_whole_axis(part, streamer.time(part), axis):
        return None
    is_padding = not copies or node.args[:2] == (_first_sample_like(node.args[0], part, axis), part)
    return part if is_padding and len(copies) < 2 else None


def _first_sample_like(padding: Node, part: Node, axis: int) -> Node:
    return views.expand(views.narrow(part, axis, 0, 1), padding.shape)


class _Padding(_Rule):
    """What comes before the frames is what a delay line starts with. The line is (samples, ...)."""

    def __init__(self, streamer: Streamer, node: Node) -> None:
        (self.axis,), self.part = node.axes, streamer.timed_arguments(node)[-1]
        super().__init__(streamer, node)
        self.time = self.time_of(self.part)._replace(extent=node.shape[self.axis])
        self.before = node.args[: node.args.index(self.part)]
        self.delay = sum(piece.shape[self.axis] for piece in self.before)

    def needs(self, window: Window) -> Needs:
        if window.start >= self.delay:
            return [(self.part, Window(window.start - self.delay, window.size))]
        # A window that also reaches past the present frame is refused below.
        return [
            (self.part, self.present),
            (self.part, Window(0, max(self.present.size, window.stop - self.delay))),
        ]

    def build(self, window: Window) -> Node:
        if window.start >= self.delay:
            return self.streamer.built[self.part, Window(window.start - self.delay, window.size)]
        oldest = min(self.streamer.wanted[self.node]).start
        if oldest < 0:
            raise AxisError(self.node, _BEFORE_THE_START)
        newest = views.move_axis(self.streamer.built[self.needs(window)[-1]], self.axis, 0)
        line = self._line(oldest, views.narrow(newest, 0, 0, self.present.size))
        samples = views.narrow(views.concat([line, newest], 0), 0, window.start - oldest, window.size)
        return views.move_axis(samples, 0, self.axis)

    def _line(self, oldest: int, frame: Node) -> Node:
        streamer, count = self.streamer, self.delay - oldest
        state = line = streamer.new_state(self.node, (count, *frame.shape[1:]))
        if self.before[0] in streamer.dependent:
            initial = views.constant(0, state.shape)
            line = build.apply(Op.WHERE, streamer.frame_number(), state, views.narrow(frame, 0, 0, 1))
        else:
            padding = views.move_axis(views.concat(self.before, self.axis), self.axis, 0)
            initial = views.narrow(padding, 0, oldest, count)
        update = views.narrow(views.concat([line, frame], 0), 0, frame.shape[0], count)
        streamer.states[state.base] = NewState(self.node, "window", update, initial)
        return line


class _Running(_Rule):
    """A running sum over time, or a sum or maximum over all frames so far."""

    has_only_the_present = True

    def __init__(self, streamer: Streamer, node: Node) -> None:
        super().__init__(streamer, node)
        (self.arg,) = node.args
        time = self.time_of(self.arg)
        is_running = node.op is Op.CUMSUM
        if time.extent != streamer.steps * time.rate or (is_running and self.arg.shape[0] != time.extent):
            raise AxisError(node, MIXES)
        self.time = time if is_running else None

    def needs(self, window: Window) -> Needs:
        return [(self.arg, self.time_of(self.arg).present)]

    def build(self, window: Window) -> Node:
        node, is_maximum = self.node, self.node.op is Op.MAX
        own = build.resized(node, [self.streamer.built[self.needs(window)[0]]])
        state = self.streamer.new_state(node, own.shape[1:] if self.time else own.shape)
        total = build.apply(Op.MAXIMUM if is_maximum else Op.ADD, state, own)
        update = views.select(total, 0, total.shape[0] - 1) if self.time else total
        initial = views.constant(-np.inf if is_maximum else 0, state.shape)
        self.streamer.states[state.base] = NewState(node, node.op.value, update, initial)
        return self.from_present(total, window)


class _Loop(_Rule):
    """A LOOP. Its windows count whole frames, and `results` has its results for each of them."""

    result_times: list[Time | None]

    def __init__(self, streamer: Streamer, node: Node) -> None:
        super().__init__(streamer, node)
        self.results: dict[Window, list[Node]] = {}
        times = [self.time_of(arg) for arg in streamer.timed_arguments(node)]
        self.frames = times[0].extent // times[0].rate
        if any(time.extent != self.frames * time.rate for time in times):
            raise AxisError(node, MIXES)

    def samples(self, time: Time, frames: Window) -> Window:
        return Window(frames.start * time.rate, frames.size * time.rate)

    def needs(self, window: Window) -> Needs:
        timed = self.streamer.timed_arguments(self.node)
        return [(arg, self.samples(self.time_of(arg), window)) for arg in timed]


class _LoopInFrame(_Loop):
    """It runs along another axis, and the frames are among its rows."""

    def __init__(self, streamer: Streamer, node: Node) -> None:
        super().__init__(streamer, node)
        self.strides = [time and time.frame_stride for time in map(streamer.time, node.args)]

        def stand_in(arg: Node, stride: Stride) -> Node:
            shape = with_size(arg.shape, stride, self.frames, 1)
            return views.reshape(leaf(Op.INPUT, node.args.index(arg), shape), shape)

        resized = resized_loop(node, self.strides, self.frames, 1, stand_in)
        self.result_times = [
            Time.of_frames(result.shape, stride, self.frames) if stride else None
            for result, (stride, _) in zip(build.loop_results(node), resized, strict=True)
        ]

    def build(self, window: Window) -> Node:
        def argument(arg: Node, stride: Stride) -> Node:
            time = Time.of_frames(arg.shape, stride, self.frames) if stride else None
            return self.streamer.value(arg, self.samples(time, window) if time else _NOW, time)

        resized = resized_loop(self.node, self.strides, self.frames, window.size, argument)
        self.results[window] = [result for _, result in resized]
        return self.node


class _LoopOverTime(_Loop):
    has_only_the_present = True

    def __init__(self, streamer: Streamer, node: Node) -> None:
        super().__init__(streamer, node)
        body, length = node.body, node.args[0].shape[0]
        if self.frames != streamer.steps or any(map(streamer.time, node.args[body.sequences :])):
            raise AxisError(node, OUT_OF_ORDER)
        self.rate = length // self.frames
        if body.reverse and self.rate > 1:
            raise AxisError(node, LOOKS_AHEAD)
        outputs = [Time(result.size, length, self.rate) for result in body.results[: body.outputs]]
        self.result_times = [*outputs, *[None] * body.states]

    def _frame(self, sequence: Node) -> Node:
        length = sequence.shape[0]
        time = Time(sequence.size // length, length, self.rate)
        return self.streamer.value(sequence, time.present, time)

    def build(self, window: Window) -> Node:
        node, body = self.node, self.node.body
        frames = [self._frame(arg) for arg in node.args[: body.sequences]]
        starts = node.args[body.sequences :][: body.states]
        fixed = node.args[body.sequences + body.states :]
        states = [self.streamer.new_state(node, start.shape, at) for at, start in enumerate(starts)]
        if self.rate == 1:
            results = build.call(body, [*map(views.squeeze, frames), *states, *fixed])
        else:
            results = build.loop_results(make(Op.LOOP, (*frames, *states, *fixed), (), body))
        names = body.names or [f"state{at}" for at in range(body.states)]
        for state, name, update, start in zip(states, names, results[body.outputs :], starts, strict=True):
            self.streamer.states[state] = NewState(node, name, update, start, body.reverse)
        self.results[window] = results
        return node


class _LoopResult(_Rule):
    def __init__(self, streamer: Streamer, node: Node) -> None:
        loop = streamer.rules[node.args[0]]
        assert isinstance(loop, _Loop)
        super().__init__(streamer, node, loop.result_times[node.index])
        self.loop = loop

    def _frames(self, window: Window) -> Window:
        rate = self.present.size
        held = self.time.whole_frames(window) if self.time else window
        return Window(held.start // rate, held.size // rate)

    def needs(self, window: Window) -> Needs:
        return [(self.loop.node, self._frames(window))]

    def build(self, window: Window) -> Node:
        result = self.loop.results[self._frames(window)][self.node.index]
        if self.time:
            return self.time.cut(result, self.time.whole_frames(window), window, self.node.shape)
        if isinstance(self.loop, _LoopOverTime) and self.loop.node.body.reverse:
            raise AxisError(self.node, LOOKS_AHEAD)
        return result
