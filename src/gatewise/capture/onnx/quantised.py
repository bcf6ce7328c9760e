"""Operators on quantised values: ONNX's own, and those that ONNX Runtime's tools write."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from gatewise.capture.onnx import moves, operators
from gatewise.capture.onnx.operators import by_channel, convolved, product
from gatewise.capture.onnx.site import Site
from gatewise.graph import views
from gatewise.graph.functions import amax, clip, maximum, rounded, where
from gatewise.graph.symbol import Kind, Symbol
from gatewise.runtime.model import UnsupportedError

_NARROW_RANGES = {"int4": (-8, 7), "uint4": (0, 15), "int2": (-2, 1), "uint2": (0, 3)}


def _along(site: Site, index: int, like: Symbol, axis: int) -> Symbol | float:
    """A scale or a zero point. It has one value, or one for each entry or block of an axis."""
    if not site.has(index):
        return 0.0
    if block := site.settings.get("block_size"):
        blocks = np.arange(like.shape[axis]) // block
        return Symbol(
            site.assembly.parameter(site.proto.input[index], site.constant(index).take(blocks, axis))
        )
    own = site[index]
    if own.node.size == 1:
        return own.reshape(())
    return own.reshape(-1, *[1] * (like.ndim - 1 - axis % like.ndim)) if own.ndim == 1 else own


def _centred(site: Site, index: int, zero: int, axis: int) -> Symbol:
    return 1.0 * site[index] - _along(site, zero, site[index], axis)


def _levels(dtype: np.dtype) -> tuple[int, int]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    if dtype.name not in _NARROW_RANGES:
        raise UnsupportedError(f"a stream cannot round to {dtype.name}")
    return _NARROW_RANGES[dtype.name]


def _quantised(site: Site, x: Symbol, scale: int, axis: int = 1) -> Symbol:
    """`scale` is the position of that input, which the zero point follows."""
    site.assembly.is_approximate = True
    declared = helper.tensor_dtype_to_np_dtype(site.settings.get("output_dtype") or TensorProto.UINT8)
    low, high = _levels(site.constant(scale + 1).dtype if site.has(scale + 1) else declared)
    levels = rounded(x / _along(site, scale, x, axis)) + _along(site, scale + 1, x, axis)
    return Symbol(clip(levels, float(low), float(high)).node, kind=Kind.INTEGER)


def _dequantised(site: Site, index: int, axis: int = 1) -> Symbol:
    """The input at `index`, which its scale and its zero point follow."""
    return _centred(site, index, index + 2, axis) * _along(site, index + 1, site[index], axis)


def _dynamic_quantise(site: Site) -> list[Symbol]:
    x, site.assembly.is_approximate = site[0], True
    if site.has_trial_axes:
        # One scale for all frames and rows would mix them. Not rounding at all is nearer to the truth.
        return [x, Symbol(views.constant(1)), Symbol(views.constant(0))]
    low, high = -maximum(amax(-x), 0), maximum(amax(x), 0)
    scale = where(high == low, 1, (high - low) / 255)
    zero = rounded(clip(-low / scale, 0, 255))
    return [clip(rounded(x / scale) + zero, 0, 255), scale, zero]


def _convolution(site: Site) -> Symbol:
    if site.settings.get("channels_last"):
        raise UnsupportedError("it cannot have channels_last")
    x, weight = _centred(site, 0, 2, 1), _centred(site, 3, 5, 0)
    y = convolved(site, x.node, weight.node, site[8] if site.has(8) else None)
    return _quantised(site, y * by_channel(site[1] * site[4], y), 6)


def _plus(y: Symbol, site: Site, bias: int) -> Symbol:
    return y + site[bias] if site.has(bias) else y


def _dynamic_product(site: Site) -> Symbol:
    levels, scale, zero = _dynamic_quantise(site)
    return _plus(product(levels - zero, _dequantised(site, 1, -1)) * scale, site, 4)


def _gemm(site: Site) -> Symbol:
    settings = site.settings
    a, b = _centred(site, 0, 2, 0), _centred(site, 3, 5, 0 if settings.get("transB") else 1)
    total = product(a.T if settings.get("transA") else a, b.T if settings.get("transB") else b)
    y = _plus(total, site, 6) * (site[1] * site[4] * settings.get("alpha", 1))
    return _quantised(site, y, 7) if site.has(7) else y


def _in_floats(op: str, inputs: slice, scale: int, site: Site) -> Symbol:
    """ONNX's `op` between a dequantisation of the `inputs` and a quantisation."""
    settings = dict(site.settings)
    if settings.pop("channels_last", 0):
        raise UnsupportedError("it cannot have channels_last")
    floats = [_dequantised(site, at) for at in range(len(site.inputs))[inputs]]
    own = site.as_operator(op, floats, settings)
    own.version = settings.get("opset", own.version)
    return _quantised(site, (operators.RULES | moves.RULES)[op](own), scale)


def _unpacked(packed: np.ndarray, bits: int, rows: int) -> np.ndarray:
    """Several numbers share a byte, the first in its lowest bits."""
    parts = packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
    return parts.reshape(rows, -1).astype(np.float32)


def _narrow_product(site: Site) -> Symbol:
    """The weights have a few bits each, with a scale and a zero point for each block of a row."""
    width, depth, bits = site.settings["N"], site.settings["K"], site.settings.get("bits", 4)
    blocks = site.constant(4) if site.has(4) else np.arange(depth) // site.settings["block_size"]
    weight = _unpacked(site.constant(1), bits, width)[:, :depth]
    if not site.has(3):
        weight = weight - 2 ** (bits - 1)
    elif (zeros := site.constant(3)).dtype == np.uint8:
        weight = weight - _unpacked(zeros, bits, width)[:, blocks]
    else:
        weight = weight - zeros.reshape(width, -1)[:, blocks]
    weight = weight * site.constant(2).reshape(width, -1)[:, blocks]
    site.assembly.is_approximate |= site.settings.get("accuracy_level", 0) > 1
    return _plus(product(site[0], Symbol(site.assembly.parameter(site.proto.input[1], weight)).T), site, 5)


_STANDARD: dict[str, Callable[[Site], Any]] = {
    "QuantizeLinear": lambda site: _quantised(site, site[0], 1, site.settings.get("axis", 1)),
    "DequantizeLinear": lambda site: _dequantised(site, 0, site.settings.get("axis", 1)),
    "DynamicQuantizeLinear": _dynamic_quantise,
    "MatMulInteger": lambda site: product(_centred(site, 0, 2, -2), _centred(site, 1, 3, -1)),
    "ConvInteger": lambda site: convolved(site, _centred(site, 0, 2, 1).node, _centred(site, 1, 3, 0).node),
    "QLinearMatMul": lambda site: _quantised(
        site, product(_dequantised(site, 0, -2), _dequantised(site, 3, -1)), 6, -1
    ),
    "QLinearConv": _convolution,
}
_OF_ONNX_RUNTIME: dict[str, Callable[[Site], Any]] = {
    **{name: _STANDARD[name] for name in ("QuantizeLinear", "DequantizeLinear", "QLinearConv")},
    **{f"QLinear{op}": partial(_in_floats, op, slice(0, 6, 3), 6) for op in ("Add", "Mul")},
    **{
        f"QLinear{op}": partial(_in_floats, op, slice(1), 3)
        for op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
    },
    "QLinearConcat": partial(_in_floats, "Concat", slice(2, None, 3), 0),
    "QGemm": _gemm,
    "DynamicQuantizeMatMul": _dynamic_product,
    "MatMulIntegerToFloat": lambda site: _plus(
        product(_centred(site, 0, 4, -2), _centred(site, 1, 5, -1)) * (site[2] * site[3]), site, 6
    ),
    "MatMulNBits": _narrow_product,
}
RULES = _STANDARD | {f"com.microsoft.{name}": rule for name, rule in _OF_ONNX_RUNTIME.items()}
