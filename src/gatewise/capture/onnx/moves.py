"""ONNX's operators that move elements."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from gatewise.capture.onnx.site import Site
from gatewise.graph import build, views
from gatewise.graph.functions import concat, where
from gatewise.graph.library.convolution import pad
from gatewise.graph.library.indexing import picked
from gatewise.graph.node import Node
from gatewise.graph.symbol import Symbol
from gatewise.runtime.model import UnsupportedError

# Exporters write an open end as some large number.
_ENDLESS = 10**9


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
    if site.settings.get("mode", "constant") != "constant":
        return site.moved(0)
    x, amounts = site[0], site.setting("pads", 1)
    axes = [axis % x.ndim for axis in site.setting("axes", 3, range(x.ndim))]
    padding = dict(zip(axes, zip(amounts[: len(axes)], amounts[len(axes) :], strict=True), strict=True))
    value = np.ravel(site.setting("value", 2, 0.0))
    return x.moved(
        lambda node: pad(
            node, [padding.get(axis, (0, 0)) for axis in range(x.ndim)], value[0] if value.size else 0
        )
    )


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


def _scatter(site: Site) -> list[Symbol]:
    if site.settings.get("reduction", "none") != "none":
        raise UnsupportedError("a scatter can only replace elements")
    return site.moved(0, 2)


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
    **dict.fromkeys(("ScatterND", "ScatterElements"), _scatter),
    **dict.fromkeys(
        ("Tile", "GatherND", "DepthToSpace", "SpaceToDepth", "Trilu", "ReverseSequence"),
        lambda site: site.moved(0),
    ),
}
