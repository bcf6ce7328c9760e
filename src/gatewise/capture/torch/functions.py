"""What torch's functions and tensor methods do to tracked tensors, by name."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from gatewise.capture.tracker import Tokens, Tracked, Tracker
from gatewise.graph import activations, functions
from gatewise.graph.symbol import FUNCTIONS, Symbol
from gatewise.runtime.model import UnsupportedError

# These only move elements, so torch itself runs them on the labels.
_MOVES = {
    *("getitem", "narrow", "select", "chunk", "split", "unbind"),
    *("cat", "concat", "concatenate", "stack", "pad"),
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as", "repeat"),
    *("transpose", "permute", "swapaxes", "movedim", "flip", "contiguous", "clone", "detach"),
}
# These ask for a shape, a type or a device, and make constants of them.
_QUERIES = {"size", "dim", "new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "getattr"}
_WITHOUT_EFFECT = {"dropout", "dropout1d", "dropout2d", "alpha_dropout", "float", "type_as"}


def _softplus(x: Symbol, beta: float = 1, threshold: float = 20) -> Symbol:
    return functions.where(x * beta > threshold, x, functions.softplus(x * beta) / beta)


_ELEMENTWISE: dict[str, Callable[..., Symbol]] = {
    **{name: FUNCTIONS[name] for name in ("sigmoid", "tanh", "exp", "log", "sqrt", "relu", "silu", "abs")},
    **{name: FUNCTIONS[name] for name in ("maximum", "minimum", "log_sigmoid")},
    **{name: getattr(operator, name) for name in ("mul", "truediv", "neg", "pow")},
    **{name: getattr(activations, name) for name in ("gelu", "mish", "softsign", "selu")},
    "add": lambda x, y, *, alpha=1: x + (y if alpha == 1 else alpha * y),
    "sub": lambda x, y, *, alpha=1: x - (y if alpha == 1 else alpha * y),
    "div": operator.truediv,
    "multiply": operator.mul,
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / functions.sqrt(x),
    "clamp": activations.clamp,
    "clip": activations.clamp,
    "softplus": _softplus,
    "elu": lambda x, alpha=1.0: activations.elu(x, alpha),
    "leaky_relu": lambda x, negative_slope=0.01: activations.leaky_relu(x, negative_slope),
    "hardtanh": lambda x, min_val=-1.0, max_val=1.0: functions.clip(x, min_val, max_val),
    "relu6": lambda x: functions.clip(x, 0, 6),
    "hardsigmoid": activations.hard_sigmoid,
    "hardswish": lambda x: x * activations.hard_sigmoid(x),
}
_ALONG_AN_AXIS: dict[str, Callable[[Symbol], Symbol]] = {
    "softmax": activations.softmax,
    "log_softmax": activations.log_softmax,
    "glu": lambda x: x.chunk(2)[0] * functions.sigmoid(x.chunk(2)[1]),
}


def as_array(value: Any) -> Any:
    """A tensor's values as float32; anything else as it is."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_complex() or value.is_meta:
        raise UnsupportedError("it has complex weights, or weights without values")
    return value.detach().to("cpu", torch.float32).numpy()


def layer_norm(
    tracker: Tracker,
    name: str,
    x: Tracked,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tracked:
    if tuple(normalized_shape) != x.labels.shape[-1:]:
        raise UnsupportedError(f"it normalises over {tuple(normalized_shape)}, not over a frame's features")
    normalised = tracker.along(lambda v: functions.normalise(v, eps), x)
    return tracker.affine(name, normalised, as_array(weight), as_array(bias))


def _matmul(tracker: Tracker, name: str, x: Any, matrix: Any) -> Tracked:
    if not isinstance(x, Tracked) or not isinstance(matrix, torch.Tensor) or matrix.dim() != 2:
        raise UnsupportedError("a product has to be of the frame and a matrix of weights")
    return tracker.linear(name, x, as_array(matrix).T, None)


def _reduction(function: Callable[[Symbol], Symbol]) -> Callable[..., Tracked]:
    return lambda tracker, name, x, dim, keepdim=False: tracker.reduce(function, x, dim, keepdim)


def _to(tracker: Tracker, name: str, x: Tracked, *args: Any, **keywords: Any) -> Tracked:
    if not torch.empty(0).to(*args, **keywords).is_floating_point():
        raise UnsupportedError("a stream computes in float32")
    return x


_OTHERS: dict[str, Callable[..., Tracked]] = {
    "linear": lambda tracker, name, x, weight, bias=None: tracker.linear(
        name, x, as_array(weight), as_array(bias)
    ),
    "matmul": _matmul,
    "layer_norm": layer_norm,
    "prelu": lambda tracker, name, x, weight: tracker.map(
        name, activations.leaky_relu, x, x.per_channel(as_array(weight))
    ),
    "sum": _reduction(Symbol.sum),
    "mean": _reduction(Symbol.mean),
    "to": _to,
}


def _check_bounds(shape: tuple[int, ...], key: Any) -> None:
    """A slice such as `[-100:]` leaves the short trial sequence whole, and would cut a real one."""
    keys = [part for part in (key if isinstance(key, tuple) else (key,)) if part is not None]
    rest = next((at for at, part in enumerate(keys) if part is Ellipsis), len(keys))
    for at, part in enumerate(keys):
        if isinstance(part, slice):
            size = shape[at if at < rest else at - len(keys)]
            if max(abs(part.start or 0), abs(part.stop or 0)) > size:
                raise UnsupportedError(
                    "it cuts the sequence at a fixed length, or reaches past a frame's end"
                )


def _moved(tracker: Tracker, op: str, call: Callable[..., Any], args: tuple, keywords: dict) -> Any:
    kinds = {type(value) for value in tree_leaves((args, keywords)) if isinstance(value, Tracked | Tokens)}
    if len(kinds) > 1 or (op == "getitem" and not isinstance(args[0], Tracked | Tokens)):
        raise UnsupportedError("token ids can only go into an Embedding")
    if op == "getitem" and any(isinstance(key, Tracked | Tokens) for key in tree_leaves(args[1:])):
        raise UnsupportedError("an index cannot depend on the input")
    if op == "getitem":
        _check_bounds(args[0].labels.shape, args[1])
    if op == "split" and isinstance(size := [*args, *keywords.values()][1], int):
        axis = args[2] if len(args) > 2 else keywords.get("dim", 0)
        _check_bounds(args[0].labels.shape[axis:], slice(size))
    if op == "pad" and (keywords.get("value") or any(args[3:])):
        raise UnsupportedError("it pads with something other than zeros")

    def labelled(value: Any) -> Any:
        is_joined = isinstance(value, torch.Tensor) and value.is_floating_point()
        if is_joined or isinstance(value, Tracked | Tokens):
            return torch.from_numpy(tracker.labels(as_array(value)))
        return value

    args, keywords = tree_map(labelled, (args, keywords))
    kind = kinds.pop()
    return tree_map_only(torch.Tensor, lambda labels: kind(labels.numpy()), call(*args, **keywords))


def _elementwise(tracker: Tracker, name: str, op: str, args: tuple, keywords: dict) -> Tracked:
    values = [*args, *keywords.values()]
    is_operand = [isinstance(value, Tracked | torch.Tensor) for value in values]

    def function(*symbols: Symbol) -> Symbol:
        supply = iter(symbols)
        filled = [next(supply) if used else value for value, used in zip(values, is_operand, strict=True)]
        return _ELEMENTWISE[op](*filled[: len(args)], **dict(zip(keywords, filled[len(args) :], strict=True)))

    return tracker.map(
        name, function, *(as_array(v) for v, used in zip(values, is_operand, strict=True) if used)
    )


def apply(tracker: Tracker, name: str, op: str, call: Callable[..., Any], args: tuple, keywords: dict) -> Any:
    """`call`, which torch names `op`, on arguments of which some are tracked. New weights go under `name`."""
    if op in _MOVES or (op == "getattr" and args[1] in ("T", "mT", "data")):
        return _moved(tracker, op, call, args, keywords)
    if op in _QUERIES:
        blanks = tree_map_only((Tracked, Tokens), lambda value: torch.zeros(value.labels.shape), args)
        return call(*blanks, **keywords)
    if any(isinstance(value, Tokens) for value in args):
        raise UnsupportedError("token ids can only go into an Embedding")
    if op in _WITHOUT_EFFECT:
        if "dropout" in op and keywords.get("training", op != "alpha_dropout"):
            raise UnsupportedError("it drops values at random even in eval mode; pass training=self.training")
        return args[0]
    keywords = dict(keywords)
    in_place, plain = keywords.pop("inplace", False) or op.endswith("_"), op.removesuffix("_")
    if op in ("iadd", "isub", "imul", "itruediv"):
        in_place, plain = isinstance(args[0], Tracked), op[1:]
    if plain in _ELEMENTWISE:
        result = _elementwise(tracker, name, plain, args, keywords)
        if not in_place:
            return result
        args[0].labels[...] = result.labels
        return args[0]
    if op in _ALONG_AN_AXIS:
        axis = args[1] if len(args) > 1 else keywords.get("dim")
        if axis is None:
            raise UnsupportedError("it needs dim=")
        return tracker.along(_ALONG_AN_AXIS[op], args[0], axis)
    if op in _OTHERS:
        return _OTHERS[op](tracker, f"{name}.", *args, **keywords)
    raise UnsupportedError("a stream has no such operation")
