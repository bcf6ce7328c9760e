"""ONNX's operators that move elements."""

import operator
from collections.abc import Callable
from functools import reduce
from math import prod
from typing import Any

import numpy as np

from gatewise.capture.onnx.site import Site
from gatewise.graph import build, views
from gatewise.graph.functions import concat, maximum, minimum, where
from gatewise.graph.library.convolution import overlap_add, pad, pad_with_edges
from gatewise.graph.library.indexing import picked, scattered
from gatewise.graph.library.rearranging import combined_at
from gatewise.graph.node import Node
from gatewise.graph.strides import Shape, dense_strides
from gatewise.graph.symbol import Symbol
from gatewise.runtime.model import UnsupportedError

# Exporters write an open end as some large number.
_ENDLESS = 10**9
_COMBINATIONS: dict[str, Callable[[Symbol, Symbol], Symbol] | None] = {
    "none": None,
    "add": operator.add,
    "mul": operator.mul,
    "max": maximum,
    "min": minimum,
}


def _reshape(site: Site) -> Symbol:
    x, sizes = site[0], site.setting("shape", 1)
    return x.reshape(
        [
            x.shape[at] if size == 0 and not site.settings.get("allowzero") else size
            for at, size in enumerate(sizes)
        ]
    )


def _squeeze(site: Site) -> Symbol:
    x = site[0]
    axes = site.setting("axes", 1) or [axis for axis, size in enumerate(x.shape) if size == 1]
    return x.reshape(
        [size for axis, size in enumerate(x.shape) if axis not in axes and axis - x.ndim not in axes]
    )


def _unsqueeze(site: Site) -> Symbol:
    x, axes = site[0], np.ravel(site.setting("axes", 1)).tolist()
    rank, sizes = x.ndim + len(axes), iter(x.shape)
    return x.reshape([1 if axis in axes or axis - rank in axes else next(sizes) for axis in range(rank)])


def _flatten(site: Site) -> Symbol:
    x, axis = site[0], site.settings.get("axis", 1)
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


def _slice(site: Site) -> Symbol:
    x, starts, ends = site[0], site.setting("starts", 1), site.setting("ends", 2)
    axes, steps = site.setting("axes", 3, range(len(starts))), site.setting("steps", 4, [1] * len(starts))
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        # Such a slice leaves a short trial sequence whole, and would cut a real one.
        if site.has_trial_axes and any(size + (step < 0) < abs(bound) < _ENDLESS for bound in (start, end)):
            site.assembly.clamped.append((x.node, axis % x.ndim, site.label))
        x = x[(*[slice(None)] * (axis % x.ndim), slice(max(start, -size) if step < 0 else start, end, step))]
    return x


def _split(site: Site) -> list[Symbol]:
    x, axis, sizes = site[0], site.settings.get("axis", 0), site.setting("split", 1)
    return x.split(sizes, axis) if sizes else x.chunk(len(site.proto.output), axis)


def _pad(site: Site) -> Any:
    x, amounts, mode = site[0], site.setting("pads", 1), site.settings.get("mode", "constant")
    if mode not in ("constant", "edge"):
        return site.moved(0)
    axes = [axis % x.ndim for axis in site.setting("axes", 3, range(x.ndim))]
    by_axis = dict(zip(axes, zip(amounts[: len(axes)], amounts[len(axes) :], strict=True), strict=True))
    padding = [by_axis.get(axis, (0, 0)) for axis in range(x.ndim)]
    if mode == "edge":
        return x.moved(lambda node: pad_with_edges(node, padding))
    value = np.ravel(site.setting("value", 2, 0.0))
    return x.moved(lambda node: pad(node, padding, value[0] if value.size else 0))


def _wrapped(index: Symbol, size: int) -> Symbol:
    """A negative index counts from the end. One that the caller gives is checked instead."""
    return index if not index.node.base.args else where(index < 0, index + size, index)


def _gather(site: Site) -> Any:
    x, axis = site[0], site.settings.get("axis", 0)
    if isinstance(site.inputs[1], Symbol):
        return x.moved(lambda node: build.gather(node, _wrapped(site[1], x.shape[axis]).node, axis))
    if site.inputs[1].ndim == 0:
        return x[(*[slice(None)] * (axis % x.ndim), int(site.inputs[1]))]
    return site.moved(0)


def _gather_elements(site: Site) -> Any:
    if not isinstance(site.inputs[1], Symbol):
        return site.moved(0)
    x, index, axis = site[0], site[1], site.settings.get("axis", 0)
    return picked(x, where(index < 0, index + x.shape[axis], index), axis)


def _flat_index(index: Symbol, sizes: Shape) -> Symbol:
    """From a last axis that has one for each of `sizes`."""
    parts = [where((own := index[..., axis]) < 0, own + size, own) for axis, size in enumerate(sizes)]
    return reduce(
        operator.add, (part * stride for part, stride in zip(parts, dense_strides(sizes), strict=True))
    )


def _gather_nd(site: Site) -> Any:
    if not isinstance(site.inputs[1], Symbol):
        return site.moved(0)
    x, index, shared = site[0], site[1], site.settings.get("batch_dims", 0)
    stop = shared + index.shape[-1]
    lead, sizes = x.shape[:shared], x.shape[shared:stop]
    starts = np.arange(prod(lead)).reshape(*lead, *[1] * (index.ndim - 1 - shared)) * prod(sizes)
    flat = _flat_index(index, sizes) + Symbol(build.table(starts))
    return x.reshape(-1, *x.shape[stop:]).moved(lambda node: build.gather(node, flat.node))


def _scatter(site: Site) -> Any:
    x, values, axis = site[0], site[2], site.settings.get("axis", 0)
    reduction, is_nd = site.settings.get("reduction", "none"), site.proto.op_type == "ScatterND"
    if isinstance(index := site.inputs[1], np.ndarray):
        places = np.arange(x.node.size).reshape(x.shape)
        if is_nd:
            places = places[tuple(np.moveaxis(index, -1, 0))]
        else:
            cut = [slice(None if own == axis % x.ndim else size) for own, size in enumerate(index.shape)]
            places = np.take_along_axis(places[tuple(cut)], index, axis)
        if reduction not in _COMBINATIONS:
            raise UnsupportedError(f"it cannot have the reduction {reduction!r}")
        return x.moved(lambda node: combined_at(node, places, values.node, _COMBINATIONS[reduction]))
    if reduction not in ("none", "add"):
        raise UnsupportedError("with indices that depend on the input, it can only replace or add")
    if not is_nd:
        return scattered(
            x, where(index < 0, index + x.shape[axis], index), values, axis, adding=reduction == "add"
        )
    sizes = x.shape[: index.shape[-1]]
    flat = _flat_index(index, sizes).reshape(-1, 1)
    rows = values.reshape(flat.shape[0], -1)
    found = scattered(
        x.reshape(prod(sizes), -1), flat.broadcast_to(rows.shape), rows, 0, adding=reduction == "add"
    )
    return found.reshape(x.shape)


def _columns_to_image(site: Site) -> Symbol:
    x, sizes, taps = site[0], site.setting("", 1), site.setting("", 2)
    strides, gaps = (site.settings.get(key, [1] * len(taps)) for key in ("strides", "dilations"))
    pads = site.settings.get("pads", [0] * 2 * len(taps))
    padding = list(zip(pads[: len(taps)], pads[len(taps) :], strict=True))
    return Symbol(overlap_add(x.node, sizes, taps, padding, strides, gaps))


def _resize(site: Site) -> Any:
    if site.settings.get("mode", "nearest") == "nearest":
        return site.moved(0)
    # Interpolation is linear in each axis, so ONNX's own implementation can give each axis's matrix.
    x, others = site[0], [site.constant(at) for at in range(1, len(site.inputs))]
    (whole,) = site.evaluate([np.zeros(x.shape, np.float32), *others])
    for axis, (old, new) in enumerate(zip(x.shape, whole.shape, strict=True)):
        if old != new:
            units = np.eye(old, dtype=np.float32).reshape(
                old, *[old if own == axis else 1 for own in range(x.ndim)]
            )
            first = tuple(slice(None) if own == axis else 0 for own in range(x.ndim))
            matrix = np.stack(
                [site.evaluate([np.broadcast_to(unit, site[0].shape), *others])[0][first] for unit in units]
            )
            weight = site.assembly.parameter(f"{site.name}.{axis}", matrix)
            x = Symbol(views.move_axis(build.matmul(views.move_axis(x.node, axis, -1), weight), -1, axis))
    return x


def _on_node(function: Callable[[Site, Node], Node]) -> Callable[[Site], Symbol]:
    return lambda site: site[0].moved(lambda node: function(site, node))


RULES: dict[str, Callable[[Site], Any]] = {
    "Identity": lambda site: site[0],
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Unsqueeze": _unsqueeze,
    "Flatten": _flatten,
    "Transpose": _on_node(lambda site, x: views.permute(x, site.settings.get("perm", range(x.rank)[::-1]))),
    "Expand": _on_node(
        lambda site, x: views.expand(x, views.broadcast_shape([x.shape, tuple(site.setting("shape", 1))]))
    ),
    "Slice": _slice,
    "Split": _split,
    "Concat": lambda site: concat(site.symbols, site.settings["axis"]),
    "Pad": _pad,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Resize": _resize,
    "Upsample": _resize,
    "GatherND": _gather_nd,
    "Col2Im": _columns_to_image,
    **dict.fromkeys(("Scatter", "ScatterND", "ScatterElements"), _scatter),
    **dict.fromkeys(
        ("Tile", "Compress", "DepthToSpace", "SpaceToDepth", "Trilu", "ReverseSequence"),
        lambda site: site.moved(0),
    ),
}
