"""torch's operators for layers: convolutions, pools, norms, attention and recurrences."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gatewise import cells
from gatewise.capture.recurrent import run_step
from gatewise.capture.torch.rules import current
from gatewise.graph import views
from gatewise.graph.cell import Cell
from gatewise.graph.functions import concat, einsum, normalise, relu, softmax, sqrt, where
from gatewise.graph.library import activations, convolution
from gatewise.graph.node import Node
from gatewise.graph.ops import PER_SEQUENCE, Op
from gatewise.graph.step import Step
from gatewise.graph.symbol import Symbol
from gatewise.runtime import stored_graph


def _each(values: Sequence[int] | int, rank: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * (rank // len(listed))


def _affine(x: Symbol, weight: Any, bias: Any, spatial_rank: int | None = None) -> Symbol:
    """With `spatial_rank`, each has a value for each channel."""
    weight, bias = (
        v if v is None or spatial_rank is None else Symbol(convolution.per_channel(v.node, spatial_rank))
        for v in (weight, bias)
    )
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _convolution(
    x: Symbol,
    weight: Symbol,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    extra: Any,
    groups: int,
    *_: Any,
) -> Symbol:
    rank = weight.ndim - 2
    pairs = [
        (own, own - more * transposed)
        for own, more in zip(_each(padding, rank), _each(extra, rank), strict=True)
    ]
    function = convolution.transposed_convolution if transposed else convolution.convolution
    return _affine(
        Symbol(function(x.node, weight.node, pairs, _each(stride, rank), _each(dilation, rank), groups)),
        None,
        bias,
        rank,
    )


def _max_pool(
    rank: int,
    x: Symbol,
    taps: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> Symbol:
    pairs = [(own, own) for own in _each(padding, rank)]
    window = _each(taps, rank), pairs, _each(stride or taps, rank), _each(dilation, rank)
    return Symbol(convolution.pool(Op.MAX, x.node, *window, ceil_mode=ceil_mode))


def _average_pool(
    rank: int,
    x: Symbol,
    taps: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    counts_padding: bool = True,
) -> Symbol:
    window = (
        _each(taps, rank),
        [(own, own) for own in _each(padding, rank)],
        _each(stride or taps, rank),
        [1] * rank,
    )
    return Symbol(
        convolution.pool(Op.SUM, x.node, *window, ceil_mode=ceil_mode, counts_padding=counts_padding)
    )


def _adaptive_average_pool(x: Symbol, sizes: Sequence[int]) -> Symbol:
    for axis, count in enumerate(sizes, x.ndim - len(sizes)):
        bounds = [
            slice(at * x.shape[axis] // count, -(-(at + 1) * x.shape[axis] // count)) for at in range(count)
        ]
        x = concat([x[(*[slice(None)] * axis, own)].mean(axis, True) for own in bounds], axis)
    return x


def _layer_norm(
    x: Symbol, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Symbol:
    return _affine(normalise(x, eps, range(-len(shape), 0)), weight, bias)


def _rms_norm(x: Symbol, shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Symbol:
    eps = torch.finfo(current.result.dtype).eps if eps is None else eps
    return _affine(x * (1 / sqrt((x * x).mean(range(-len(shape), 0), True) + eps)), weight, None)


def _group_norm(
    x: Symbol, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> Symbol:
    grouped = normalise(x.reshape(x.shape[0], groups, -1, *x.shape[2:]), eps, range(2, x.ndim + 1))
    return _affine(grouped.reshape(x.shape), weight, bias, x.ndim - 2)


def _batch_norm(
    x: Symbol,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    training: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Symbol:
    if training:
        raise ValueError("in training, or without running statistics, it mixes different rows")
    scale = (1 if weight is None else weight) / sqrt(variance + eps)
    return _affine(x, scale, (0 if bias is None else bias) - mean * scale, x.ndim - 2)


def _instance_norm(
    x: Symbol,
    weight: Any,
    bias: Any,
    mean: Any,
    variance: Any,
    own: bool,
    momentum: float,
    eps: float,
    *_: Any,
) -> Symbol:
    if own and mean is not None:
        raise ValueError("it updates running statistics")
    return (
        _group_norm(x, x.shape[1], weight, bias, eps)
        if own
        else _batch_norm(x, weight, bias, mean, variance, False, 0, eps)
    )


def _replicate(x: Symbol, amounts: Sequence[int]) -> Symbol:
    padding = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    return x.moved(lambda node: convolution.pad_with_edges(node, padding))


def _fold(x: Symbol, sizes: Any, taps: Any, dilation: Any, padding: Any, stride: Any) -> Symbol:
    pairs = [(own, own) for own in padding]
    return Symbol(convolution.overlap_add(x.node, sizes, taps, pairs, stride, dilation))


def _attention(
    query: Symbol, key: Symbol, value: Symbol, size: int, heads: int, *arguments: Any, **_: Any
) -> list[Symbol]:
    """What `MultiheadAttention` becomes when it is scripted."""
    weight, bias, out_weight, out_bias, *options = arguments
    mask, _needs_weights, averages, mask_type = options + [None, True, True, None][len(options) :]
    q, k, v = (
        (x @ w.T + b).reshape(*x.shape[:2], heads, -1)
        for x, w, b in zip((query, key, value), weight.chunk(3, 0), bias.chunk(3, 0), strict=True)
    )
    scores = einsum("bqhd,bkhd->bhqk", q, k) / (size // heads) ** 0.5
    if mask is not None:
        scores = where((mask[:, None, None] if mask_type == 1 else mask) != 0, -math.inf, scores)
    shares = softmax(scores, -1)
    y = einsum("bhqk,bkhd->bqhd", shares, v).reshape(query.shape) @ out_weight.T + out_bias
    return [y, shares.mean(1) if averages else shares]


def _encoder_layer(x: Symbol, size: int, heads: int, *arguments: Any) -> Symbol:
    """What `TransformerEncoderLayer` becomes when it is scripted."""
    (is_gelu, norm_first, eps), norms, (w1, b1, w2, b2) = arguments[4:7], arguments[7:11], arguments[11:15]
    mask, mask_type = [*arguments[15:], None, None][:2]
    activation = activations.gelu if is_gelu else relu
    blocks = (
        lambda y: _attention(y, y, y, size, heads, *arguments[:4], mask, False, False, mask_type)[0],
        lambda y: activation(y @ w1.T + b1) @ w2.T + b2,
    )
    for block, gain, shift in zip(blocks, norms[::2], norms[1::2], strict=True):
        norm = partial(_layer_norm, shape=[size], weight=gain, bias=shift, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x


def _one_direction(
    step: Step,
    inputs: Sequence[Node],
    initial: Sequence[Node],
    weights: Sequence[Node],
    direction: int,
    reverse: bool,
) -> list[Node]:
    names = current.tracer.state_names([state.name for state in step.states], direction)
    results = run_step(
        step, inputs, initial, dict(zip(step.parameters, weights, strict=True)), reverse, names
    )
    current.tracer.link(initial, results[len(step.outputs) :])
    return [
        views.reshape(y, (*y.shape[:2], node.size)) for y, node in zip(results, step.outputs, strict=False)
    ] + results[len(step.outputs) :]


def _stock_step(cell: Cell, weights: Sequence[Symbol], hidden_size: int, bias: bool) -> Step:
    projected = weights[-1].shape[0] if len(weights) % 2 else 0
    step = cell.trace(weights[0].shape[1], hidden_size, bias, projected).step
    return replace(step, outputs=step.outputs[:1])


def _stock_layer(
    cell: Cell,
    x: Symbol,
    hx: Any,
    weights: Any,
    bias: bool,
    layers: int,
    dropout: float,
    train: bool,
    both: bool,
    batch_first: bool,
) -> list[Symbol]:
    if isinstance(weights, Symbol) or (dropout and train and layers > 1):
        raise ValueError("gatewise cannot follow a packed sequence, or dropout between layers")
    states, each, finals = (
        hx if isinstance(hx, list) else [hx],
        len(weights) // (layers * (1 + both)),
        list[list[Node]](),
    )
    node = views.move_axis(x.node, int(batch_first), 0)
    for _ in range(layers):
        outputs = []
        for direction in range(1 + both):
            own, initial = weights[len(finals) * each :][:each], [state[len(finals)].node for state in states]
            step = _stock_step(cell, own, states[-1].shape[-1], bias)
            y, *ends = _one_direction(
                step, [node], initial, [weight.node for weight in own], direction, direction == 1
            )
            outputs.append(y)
            finals.append(ends)
        node = views.concat(outputs)
    return list(
        map(
            Symbol, (views.move_axis(node, 0, int(batch_first)), *map(views.stack, zip(*finals, strict=True)))
        )
    )


def _stock_cell(cell: Cell, x: Symbol, hx: Any, *given: Symbol | None) -> list[Symbol]:
    states, weights = hx if isinstance(hx, list) else [hx], [weight for weight in given if weight is not None]
    if len(weights) % 2:
        raise ValueError("it has only one of its two biases")
    step = _stock_step(cell, weights, states[0].shape[-1], len(weights) > 2)
    found = _one_direction(
        step, [x[None].node], [s.node for s in states], [w.node for w in weights], 0, False
    )
    return list(map(Symbol, found[1:]))


def _our_layer(text: str, lengths: Any, tensors: Sequence[Symbol]) -> list[Symbol]:
    if lengths is not None:
        raise ValueError("a stream has no lengths=; it has step(rows=) and reset(rows)")
    settings = json.loads(text)
    step, time = stored_graph.from_data(settings["step"]), int(settings["batch_first"])
    count, each = len(step.states), len(step.inputs) + len(step.parameters)
    leading, runs = tensors[count].shape[:2], []
    for direction in range(settings["directions"]):
        own = [tensor.node for tensor in tensors[count + direction * each :][:each]]
        inputs = [
            value
            if node.op in PER_SEQUENCE
            else views.move_axis(views.reshape(value, (*leading, *node.shape)), time, 0)
            for node, value in zip(step.inputs, own, strict=False)
        ]
        initial = [state[direction].node for state in tensors[:count]]
        runs.append(
            _one_direction(
                step,
                inputs,
                initial,
                own[len(inputs) :],
                direction,
                direction == 1 or settings.get("reverse", False),
            )
        )
    results = list(zip(*runs, strict=True))
    outputs = [views.move_axis(views.concat(sides), 0, time) for sides in results[: len(step.outputs)]]
    return list(map(Symbol, [*outputs, *map(views.stack, results[len(step.outputs) :])]))


_STOCK = {"lstm": cells.lstm, "gru": cells.gru, "rnn_tanh": cells.rnn, "rnn_relu": cells.rnn_relu}
RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    **{f"max_pool{rank}d": partial(_max_pool, rank) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": partial(_average_pool, rank) for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": _adaptive_average_pool for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": _replicate for rank in (1, 2, 3)},
    "col2im": _fold,
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    **{name: partial(_stock_layer, cell) for name, cell in _STOCK.items()},
    **{f"{name}_cell": partial(_stock_cell, cell) for name, cell in _STOCK.items()},
    "scan": _our_layer,
}
