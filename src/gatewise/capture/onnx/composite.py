"""Operators that stand for several others: ONNX's functions and Fourier transforms, and ONNX Runtime's
fusions."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper

from gatewise.capture.onnx import operators
from gatewise.capture.onnx.site import Site
from gatewise.graph import views
from gatewise.graph.functions import sigmoid, sqrt
from gatewise.graph.library import activations, convolution, fourier
from gatewise.graph.symbol import Symbol


def _type_of(value: Any) -> bytes:
    if not isinstance(value, Symbol | np.ndarray):
        return b""
    dtype = np.dtype((bool, np.int64, np.float32)[value.kind]) if isinstance(value, Symbol) else value.dtype
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(dtype), value.shape
    ).SerializeToString()


def definition(site: Site) -> Any:
    """The schema of an operator which ONNX defines as a function of others, or else None."""
    with suppress(onnx.defs.SchemaError):
        schema: Any = onnx.defs.get_schema(site.proto.op_type, site.version, site.proto.domain)
        return schema if schema.has_function or schema.has_context_dependent_function else None
    return None


def expanded(site: Site, schema: Any) -> tuple[onnx.GraphProto, int]:
    """The function as a graph, with the version of its operators."""
    node, types = site.proto, list(map(_type_of, site.inputs))
    body = (
        schema.function_body
        if schema.has_function
        else onnx.FunctionProto.FromString(
            schema.get_context_dependent_function(node.SerializeToString(), types)
        )
    )
    given = {name: own.default_value for name, own in schema.attributes.items() if own.default_value.type}
    given |= {own.name: own for own in node.attribute}
    for inner in body.node:
        inner.name = node.name or node.output[0]
        for own in [own for own in inner.attribute if own.ref_attr_name]:
            inner.attribute.remove(own)
            if own.ref_attr_name in given:
                inner.attribute.append(given[own.ref_attr_name])
                inner.attribute[-1].name = own.name
    inputs, outputs = (
        [onnx.ValueInfoProto(name=name) for name in names] for names in (body.input, body.output)
    )
    version = next((entry.version for entry in body.opset_import if not entry.domain), site.version)
    return helper.make_graph(body.node, "function", inputs, outputs[: len(node.output)]), version


def _transformed(site: Site, x: Symbol, length: int) -> Symbol:
    """Along the last axis but one. The last has the real part, and the imaginary one if there is such."""
    inverse = bool(site.settings.get("inverse"))
    one_sided = bool(site.settings.get("onesided", site.proto.op_type == "STFT"))
    store = partial(site.assembly.parameter, "fourier")
    y = fourier.transform(x.node, length, store, inverse=inverse, one_sided=one_sided)
    return Symbol(y) / (length if inverse else 1)


def _dft(site: Site) -> Symbol:
    axis = site.setting("axis", 2, 1 if site.version < 20 else -2)
    x = site[0].moved(lambda node: views.move_axis(node, axis, -2))
    is_to_real = site.settings.get("inverse") and site.settings.get("onesided")
    length = site.setting("dft_length", 1, 2 * (x.shape[-2] - 1) if is_to_real else x.shape[-2])
    return _transformed(site, x, length).moved(lambda node: views.move_axis(node, -2, axis))


def _stft(site: Site) -> Symbol:
    length = site.constant(3).item() if site.has(3) else site[2].shape[0]
    signal = views.move_axis(site.node(0) if site[0].ndim == 3 else views.unsqueeze(site.node(0), -1), 1, -1)
    frames = Symbol(convolution.windows(signal, [length], [site.constant(1).item()], [1]))
    frames = frames * site[2] if site.has(2) else frames
    return _transformed(site, frames.moved(lambda node: views.move_axis(node, 1, -1)), length)


def _activated(site: Site, y: Symbol) -> Symbol:
    settings = site.settings
    listed = settings.get("activation_params") or [
        settings[key] for key in ("activation_alpha", "activation_beta") if key in settings
    ]
    if (op := settings.get("activation", "Identity")) == "Identity":
        return y
    names = ("min", "max") if op == "Clip" else ("alpha", "beta")
    return operators.RULES[op](site.as_operator(op, [y], dict(zip(names, listed, strict=False))))


def _fused_convolution(site: Site) -> Symbol:
    y = operators.RULES["Conv"](site)
    return _activated(site, y + site[3] if site.has(3) else y)


def _fused_product(site: Site) -> Symbol:
    def factor(at: int, letter: str) -> Symbol:
        node = site.node(at)
        node = views.move_axis(node, 0, -2) if site.settings.get(f"transBatch{letter}") else node
        is_turned = site.settings.get(f"trans{letter}") and node.rank > 1
        return Symbol(views.move_axis(node, -1, -2) if is_turned else node)

    return operators.product(factor(0, "A"), factor(1, "B")) * site.settings.get("alpha", 1)


def _skip_layer_norm(site: Site) -> list[Any]:
    total = site[0] + site[1] + (site[4] if site.has(4) else 0)
    mean = total.mean(-1, True)
    factor = 1 / sqrt(((total - mean) ** 2).mean(-1, True) + site.settings.get("epsilon", 1e-12))
    y = (total - mean) * factor * site[2]
    return [y + site[3] if site.has(3) else y, mean, factor, total]


def _gelu(approximate: str, site: Site) -> Symbol:
    return activations.gelu(site[0] + site[1] if site.has(1) else site[0], approximate)


_FUSED: dict[str, Callable[[Site], Any]] = {
    "FusedConv": _fused_convolution,
    "FusedGemm": lambda site: _activated(site, operators.RULES["Gemm"](site)),
    "FusedMatMul": _fused_product,
    "SkipLayerNormalization": _skip_layer_norm,
    "QuickGelu": lambda site: site[0] * sigmoid(site[0] * site.settings.get("alpha", 1.702)),
    **dict.fromkeys(("Gelu", "BiasGelu"), partial(_gelu, "none")),
    "FastGelu": partial(_gelu, "tanh"),
}
RULES = {"DFT": _dft, "STFT": _stft} | {f"com.microsoft.{name}": rule for name, rule in _FUSED.items()}
