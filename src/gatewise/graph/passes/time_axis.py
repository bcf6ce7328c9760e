"""The time axis in the nodes of a network that is written for whole sequences, and how views move it.

A sample is one index along the axis that holds time. A frame is what one step of a stream takes: `rate`
samples, which strided and transposed convolutions change from node to node.
"""

from typing import NamedTuple

from gatewise.graph import views
from gatewise.graph.node import Node
from gatewise.graph.passes.axes import AxisError, locate, with_size
from gatewise.graph.strides import Shape, Strided, dense_strides

MIXES = "it mixes different frames, or does not treat them alike"
OUT_OF_ORDER = "it does not run through the frames in the order of their arrival"
_STRIDED = "it strides over the frames; give an example as long as all its strides together, which is a frame"


class Window(NamedTuple):
    """Some samples, counted from the first one of the present frame."""

    start: int
    size: int

    @property
    def stop(self) -> int:
        return self.start + self.size


class Time(NamedTuple):
    """`extent` samples that lie `stride` apart. Padding and cutting change the extent."""

    stride: int
    extent: int
    rate: int

    @classmethod
    def of_frames(cls, shape: Shape, stride: int, frames: int) -> "Time":
        """From the stride and the number of whole frames."""
        _, rate = locate(shape, stride, frames) or (0, 1)
        return cls(stride // rate, frames * rate, rate)

    @property
    def frame_stride(self) -> int:
        return self.stride * self.rate

    @property
    def period(self) -> int:
        """The elements from one sequence to the next."""
        return self.stride * self.extent

    @property
    def present(self) -> Window:
        return Window(0, self.rate)

    def axis(self, shape: Shape) -> int | None:
        found = locate(shape, self.stride, self.extent)
        return found and found[0]

    def shape_with(self, shape: Shape, samples: int) -> Shape:
        return with_size(shape, self.stride, self.extent, samples)

    def whole_frames(self, window: Window) -> Window:
        start = window.start // self.rate * self.rate
        return Window(start, -(-window.stop // self.rate) * self.rate - start)

    def by_sample(self, value: Node, samples: int) -> Node:
        """A value that holds so many samples, as (sequences, samples, elements)."""
        return views.reshape(value, (value.size // (samples * self.stride), samples, self.stride))

    def cut(self, value: Node, held: Window, wanted: Window, shape: Shape) -> Node:
        """Some of the samples in `value`, which is a window of a node that has `shape`."""
        if wanted != held:
            value = views.narrow(self.by_sample(value, held.size), 1, wanted.start - held.start, wanted.size)
        return views.reshape(value, self.shape_with(shape, wanted.size))


class Read(NamedTuple):
    """What a view reads of a base that has the time axis: in which of its sequences, and where in those."""

    sequences: Strided
    positions: Strided

    def sliced(self, axis: int, start: int, count: int) -> "Read":
        return Read(*(part.sliced(axis, start, count) for part in self))

    def window(self, base: Time) -> Window:
        first, last = (position // base.stride for position in self.positions.bounds)
        return Window(first, last - first + 1)

    def strided(self, base: Time) -> Strided:
        """The view over just that window of the base."""
        window = self.window(base)
        period = window.size * base.stride
        pairs = zip(self.sequences.strides, self.positions.strides, strict=True)
        strides = [sequence * period + position for sequence, position in pairs]
        offset = self.sequences.offset * period + self.positions.offset - window.start * base.stride
        return Strided.of(zip(self.positions.shape, strides, strict=True), offset)


class TimeView:
    """A view of a node that has the time axis.

    Its own `time` is None if it picks samples at fixed places. Those then count from the sequence's end.
    """

    def __init__(self, node: Node, base: Time, steps: int) -> None:
        self.base, self.time = base, None
        self._axis = _running_axis(node, base, steps)
        axes = node.strided.axes
        if self._axis is not None:
            count, step = axes[self._axis]
            # The axis may run on from one sequence into the next.
            extent = count if (count - 1) * step < base.period else base.period // step
            if count % extent or (count > extent and base.period % step):
                raise AxisError(node, MIXES)
            axes[self._axis : self._axis + 1] = (count // extent, base.period), (extent, step)
            self.time = Time(dense_strides(node.shape)[self._axis], extent, base.frame_stride // step)
        sequence, position = divmod(node.strided.offset, base.period)
        across = [(count, 0 if step % base.period else step // base.period) for count, step in axes]
        within = [(count, step if step % base.period else 0) for count, step in axes]
        low, high = Strided.of(within, position).bounds
        if self.time is None and any(step <= -base.frame_stride for _, step in within):
            raise AxisError(node, OUT_OF_ORDER)
        if low < 0 or high >= base.period:
            raise AxisError(node, MIXES)
        if self.time is None:
            position -= (steps - 1) * base.frame_stride
        self._whole = Read(Strided.of(across, sequence), Strided.of(within, position))

    def read(self, window: Window) -> Read:
        """For a window of the view itself."""
        return self._whole if self._axis is None else self._whole.sliced(self._axis + 1, *window)


def _running_axis(node: Node, base: Time, steps: int) -> int | None:
    """The axis of a view that goes through the frames. A convolution's taps do too, but not through all."""
    frames = {
        axis: count * step / base.frame_stride
        for axis, (count, step) in enumerate(node.strided.axes)
        if 0 < step < base.period
    }
    fitting = [axis for axis in frames if base.frame_stride % node.strided.strides[axis] == 0]
    for axis in fitting:
        if frames[axis] >= steps:
            return axis
    if any(frames[axis] >= steps - 1 for axis in frames if axis not in fitting):
        raise AxisError(node, _STRIDED)
    return next((axis for axis in fitting if frames[axis] > 1), None)
