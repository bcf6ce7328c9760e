"""Convolutions and pools over any number of axes, as sliding windows under a contraction or a reduction.

Values are (..., channels, *axes), as in torch and ONNX. Padding is a pair for each axis: before and after.
"""

from collections.abc import Sequence
from math import prod

import numpy as np

from gatewise.graph import build, views
from gatewise.graph.node import Node
from gatewise.graph.ops import Op
from gatewise.graph.strides import Strided
from gatewise.graph.symbol import Symbol, as_symbol

Padding = Sequence[tuple[int, int]]


def pad(x: Node, padding: Padding, value: float = 0.0) -> Node:
    """Along the last axes. A negative amount cuts."""
    for axis, (before, after) in enumerate(padding, x.rank - len(padding)):
        cut = views.narrow(x, axis, max(0, -before), x.shape[axis] + min(0, before) + min(0, after))
        ends = [
            views.constant(value, (*x.shape[:axis], max(0, n), *x.shape[axis + 1 :])) for n in (before, after)
        ]
        x = views.concat([ends[0], cut, ends[1]], axis)
    return x


def pad_with_edges(x: Node, padding: Padding) -> Node:
    """Along the last axes, with copies of the first and the last element."""
    for axis, amounts in enumerate(padding, x.rank - len(padding)):
        before, after = (
            views.expand(views.narrow(x, axis, end, 1), (*x.shape[:axis], max(0, n), *x.shape[axis + 1 :]))
            for end, n in zip((0, x.shape[axis] - 1), amounts, strict=True)
        )
        x = views.concat([before, x, after], axis)
    return pad(x, [(min(0, before), min(0, after)) for before, after in padding])


def windows(x: Node, taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> Node:
    """(..., *axes) as (..., *positions, *taps)."""
    axes = Strided.dense(x.shape).axes
    leading, spatial = (
        axes[: -len(taps)],
        list(zip(axes[-len(taps) :], taps, strides, dilations, strict=True)),
    )
    counts = [
        ((size - (tap - 1) * gap - 1) // step + 1, stride * step)
        for (size, stride), tap, step, gap in spatial
    ]
    if any(count < 1 for count, _ in counts):
        raise views.ShapeError(f"a window of {tuple(taps)} does not fit a value of shape {x.shape}")
    return views.view(
        x, Strided.of([*leading, *counts, *((tap, stride * gap) for (_, stride), tap, _, gap in spatial)])
    )


def convolution(
    x: Node, weight: Node, padding: Padding, strides: Sequence[int], dilations: Sequence[int], groups: int = 1
) -> Node:
    """`weight` is (outputs, channels / groups, *taps)."""
    rank, padding = len(padding), list(padding)
    if (
        weight.rank != rank + 2
        or x.rank <= rank
        or x.shape[-rank - 1] != groups * weight.shape[1]
        or weight.shape[0] % groups
    ):
        raise views.ShapeError(
            f"a convolution's weight of shape {weight.shape} does not fit a value of shape {x.shape}"
        )
    for at, ((before, after), step, gap) in enumerate(zip(padding, strides, dilations, strict=True)):
        # On a short axis, some taps meet nothing but padding.
        size, taps = x.shape[at - rank], weight.shape[2 + at]
        last = (size + before + after - (taps - 1) * gap - 1) // step * step
        useful = [tap for tap in range(taps) if before - last <= tap * gap < before + size]
        if useful and last >= 0 and views.lengths.are_final:
            weight = views.narrow(weight, 2 + at, useful[0], len(useful))
            padding[at] = before - useful[0] * gap, after - (taps - 1 - useful[-1]) * gap
    lead, (outputs, channels, *taps_) = x.shape[: -rank - 1], weight.shape
    padded = pad(x, padding)
    patches = windows(
        views.reshape(padded, (*lead, groups, channels, *padded.shape[-rank:])), taps_, strides, dilations
    )
    front, positions, own = range(-len(lead), 0), range(rank), range(rank, 2 * rank)
    grouped = views.reshape(weight, (groups, outputs // groups, channels, *taps_))
    y = build.contract(
        patches, [*front, *"gc", *positions, *own], grouped, [*"goc", *own], [*front, *"go", *positions]
    )
    return views.reshape(y, (*lead, outputs, *y.shape[-rank:]))


def transposed_convolution(
    x: Node, weight: Node, padding: Padding, strides: Sequence[int], dilations: Sequence[int], groups: int = 1
) -> Node:
    """`weight` is (channels, outputs / groups, *taps), and `padding` is cut from the result."""
    channels, outputs, *taps = weight.shape
    swapped = views.move_axis(views.reshape(weight, (groups, channels // groups, outputs, *taps)), 1, 2)
    kernel = views.reshape(swapped, (groups * outputs, channels // groups, *taps))
    rank = len(taps)

    def phases(kernel: Node, own: list[tuple[int, int]], gaps: list[int]) -> Node:
        """Along each axis, the results that are a stride apart are a plain convolution with some of the
        taps."""
        at = len(own)
        if at == rank:
            return convolution(x, kernel, own, [1] * rank, gaps, groups)
        (before, after), step, gap, size = padding[at], strides[at], dilations[at], x.shape[at - rank]
        length = (size - 1) * step + (taps[at] - 1) * gap + 1 - before - after
        count, parts = -(-length // step), []
        for phase in range(before, before + step):
            used = [tap for tap in range(taps[at]) if (phase - tap * gap) % step == 0] or [0]
            apart = used[1] - used[0] if len(used) > 1 else 1
            chosen = views.narrow(kernel, 2 + at, used[-1], len(used), -apart)
            if (phase - used[0] * gap) % step:
                chosen = views.constant(0, chosen.shape)
            first, last = ((phase - tap * gap) // step for tap in (used[-1], used[0]))
            parts.append(
                phases(chosen, [*own, (-first, last + count - size)], [*gaps, max(1, apart * gap // step)])
            )
        axis, shape = x.rank - rank + at, parts[0].shape
        woven = views.reshape(views.stack(parts, axis + 1), (*shape[:axis], count * step, *shape[axis + 1 :]))
        return views.narrow(woven, axis, 0, length)

    return phases(kernel, [], [])


def overlap_add(
    x: Node,
    sizes: Sequence[int],
    taps: Sequence[int],
    padding: Padding,
    strides: Sequence[int],
    dilations: Sequence[int],
) -> Node:
    """The adjoint of `windows`, as torch's `fold`: (..., channels * taps, positions) to (..., channels,
    *sizes)."""
    counts, cut = [], []
    for size, tap, (before, after), step, gap in zip(sizes, taps, padding, strides, dilations, strict=True):
        whole, rest = divmod(size + before + after - (tap - 1) * gap - 1, step)
        counts.append(whole + 1)
        cut.append((before, after - rest))
    lead = (*x.shape[:-2], x.shape[-2] // prod(taps))
    ones = build.table(np.eye(prod(taps)).reshape(-1, 1, *taps))
    y = transposed_convolution(views.reshape(x, (*lead, prod(taps), *counts)), ones, cut, strides, dilations)
    return views.reshape(y, (*lead, *sizes))


def pool(
    op: Op,
    x: Node,
    taps: Sequence[int],
    padding: Padding,
    strides: Sequence[int],
    dilations: Sequence[int],
    *,
    ceil_mode: bool = False,
    counts_padding: bool = True,
) -> Node:
    """The MAX of each window, or for SUM its mean."""
    overhang = []
    for size, tap, (before, after), step, gap in zip(
        x.shape[-len(taps) :], taps, padding, strides, dilations, strict=True
    ):
        rest = -(size + before + after - (tap - 1) * gap - 1) % step
        # A last window has to start before the padding does.
        overhang.append((0, rest if ceil_mode and size + after + rest - (tap - 1) * gap - 1 < size else 0))

    def reduced(values: Node, filler: float, beyond: float) -> Node:
        patches = windows(pad(pad(values, padding, filler), overhang, beyond), taps, strides, dilations)
        return build.reduce(op, patches, range(-len(taps), 0))

    if op is Op.MAX:
        return reduced(x, -float("inf"), -float("inf"))
    counts = reduced(views.constant(1, x.shape[-len(taps) :]), counts_padding, 0)
    return build.apply(Op.DIV, reduced(x, 0, 0), counts)


def per_channel(values: Node, spatial_rank: int) -> Node:
    """`values`, shaped to meet the channels of a value with so many axes after them."""
    return views.reshape(values, (prod(values.shape), *[1] * spatial_rank))


def convolve(x: Symbol, weight: Symbol) -> Symbol:
    """A convolution of `x`, (channels, *axes), by `weight`, (outputs, channels, *taps), padded with zeros to
    keep its size.

    Example:
        h = tanh(x + convolve(h, p.parameter("kernel", (4, 4, 3, 3))))
    """
    kernel = as_symbol(weight).node
    ones, padding = [1] * (kernel.rank - 2), [((taps - 1) // 2, taps // 2) for taps in kernel.shape[2:]]
    return Symbol(convolution(as_symbol(x).node, kernel, padding, ones, ones))
