"""Each of torch's functions that a network may use, by its name, as operations of a `Graph`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise.tasks.inference.recorder import NotRecordableError, Recorder, dtype_name

Rule = Callable[..., Any]
_ALL = slice(None)


def _listed(sizes: Sequence[Any]) -> Sequence[Any]:
    """torch takes sizes one by one, or in a tuple."""
    return sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes


def _elementwise(op: str) -> Rule:
    def rule(r: Recorder, y: Tensor, *operands: Any) -> Tensor:
        compares = y.dtype == torch.bool and len(operands) == 2
        dtype = torch.result_type(*operands) if compares else operands[0].dtype if op == "IsNaN" else y.dtype
        return r.emit(y, op, *(r.cast(each, dtype) for each in operands))

    return rule


def _swapped(rule: Rule) -> Rule:
    return lambda r, y, a, b: rule(r, y, b, a)


def _reduction(op: str) -> Rule:
    def rule(
        r: Recorder, y: Tensor, x: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
    ) -> Tensor:
        axes = range(x.dim()) if dim is None else [axis % x.dim() for axis in _listed([dim])]
        return r.emit(y, op, r.cast(x, y.dtype), axes=list(axes), keepdims=int(keepdim))

    return rule


def _along(op: str) -> Rule:
    return lambda r, y, x, dim, **_: r.emit(y, op, r.cast(x, y.dtype), axis=dim % x.dim())


def _converted(r: Recorder, y: Tensor, x: Any, *_: Any, **__: Any) -> Tensor:
    return y if y is x else r.emit(y, "Cast", x, to=dtype_name(y.dtype))


def _shape(r: Recorder, y: Any, x: Tensor) -> Any:
    return tuple(r.emit(size, "Size", x, axis=axis) for axis, size in enumerate(y)) if r.varies(x) else y


def _length(r: Recorder, y: int, x: Tensor) -> int:
    if r.varies(x):
        raise NotRecordableError("it takes len(x), which would fix the size; x.shape[0] does not")
    return y


def _where(r: Recorder, y: Tensor, first: Tensor, second: Any, other: Any) -> Tensor:
    # `x.where(condition, y)` and `torch.where(condition, x, y)` have one name.
    condition, x = (first, second) if first.dtype == torch.bool else (second, first)
    return r.emit(y, "Where", condition, r.cast(x, y.dtype), r.cast(other, y.dtype))


def _arange(r: Recorder, y: Tensor, *bounds: int, **_: Any) -> Tensor:
    start, stop, step = (*[0] * (len(bounds) == 1), *bounds, 1)[:3]
    return r.cast(r.emit(y.long(), "Range", start, stop, step), y.dtype)


def _filled(value: float | None = None, *, has_source: bool = False) -> Rule:
    """For `zeros`, `new_full` and the like. Without `value`, it is the last argument."""

    def rule(r: Recorder, y: Tensor, *args: Any, **_: Any) -> Tensor:
        sizes, fill = (args[has_source:-1], args[-1]) if value is None else (args[has_source:], value)
        return r.emit(y, "Expand", r.cast(fill, y.dtype), *_listed(sizes))

    return rule


def _expand(r: Recorder, y: Tensor, x: Tensor, *sizes: int) -> Tensor:
    listed, own = _listed(sizes), _shape(r, x.shape, x)
    return r.emit(
        y, "Expand", x, *(own[at - len(listed)] if size == -1 else size for at, size in enumerate(listed))
    )


def _gelu(r: Recorder, y: Tensor, x: Tensor) -> Tensor:
    return r.emit(y, "Gelu", x)


def _embedding_bag(
    r: Recorder, y: Tensor, members: Tensor, table: Tensor, offsets: Tensor | None = None, **options: Any
) -> Tensor:
    others = [options.get(name) is not None for name in ("max_norm", "per_sample_weights", "padding_idx")]
    if options.get("mode") != "sum" or options.get("include_last_offset") or any(others):
        raise NotRecordableError("it uses an embedding_bag that is not a plain sum")
    if offsets is None:
        with r:
            members, offsets = members.flatten(), torch.arange(members.shape[0]) * members.shape[1]
    return r.emit(y, "BagSum", table, members, offsets)


def _getitem(r: Recorder, y: Tensor, x: Tensor, index: Any) -> Tensor:
    parts = [
        torch.as_tensor(part, dtype=None if len(part) else torch.int64)
        if isinstance(part, list | np.ndarray)
        else part
        for part in (index if isinstance(index, tuple) else [index])
    ]
    if any(isinstance(part, Tensor) and part.dtype == torch.bool for part in parts):
        raise NotRecordableError("it indexes by a mask, whose result has no known size")
    skipped = [_ALL] * (x.dim() - sum(part is not None and part is not ... for part in parts))
    parts = [each for part in parts for each in (skipped if part is ... else [part])]
    axis, tensors = 0, {}
    for part in parts:
        if part is None:
            x = r.emit(x.unsqueeze(axis), "Unsqueeze", x, axis=axis)
        elif isinstance(part, int):
            x = r.emit(x.select(axis, part), "Gather", x, part, axis=axis)
            continue
        elif isinstance(part, Tensor):
            tensors[axis] = part
        elif part != _ALL:
            sliced = _at(x, axis, part)
            x = r.emit(sliced, "Slice", x, part.start, part.stop, axis=axis, step=part.step or 1)
        axis += 1
    if not tensors:
        return x
    first, *others = tensors
    if others != list(range(first + 1, first + len(tensors))):
        raise NotRecordableError("it indexes by tensors along axes that are not neighbours")
    with r:
        places = tensors[first]
        for axis in others:
            places = places * x.shape[axis] + tensors[axis] % x.shape[axis]
        x = x.flatten(first, others[-1]) if others else x
    return r.emit(y, "Gather", x, r.cast(places, torch.int64), axis=first)


def _flip(r: Recorder, y: Tensor, x: Tensor, *dims: int) -> Tensor:
    for dim in _listed(dims):
        x = r.emit(x.flip(dim), "Slice", x, None, None, axis=dim % x.dim(), step=-1)
    return x


# Each operation, and torch's names for it besides its own in lower case.
_ELEMENTWISE = {
    **dict.fromkeys(("Pow", "Neg", "Abs", "Sign", "Floor", "Ceil", "Round", "IsNaN", "Exp", "Log"), ""),
    **dict.fromkeys(("Sub", "Sqrt", "Sin", "Cos", "Asinh", "Tanh", "Sigmoid", "Softplus"), ""),
    **{"Add": "radd", "Mul": "rmul", "Div": "truediv", "FloorDiv": "floor_divide", "Mod": "remainder"},
    **{"Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"},
    **{"And": "logical_and", "Or": "logical_or", "Not": "invert"},
}

PRIMITIVES: dict[str, Rule] = {
    **{name: _elementwise(op) for op, other in _ELEMENTWISE.items() for name in (op.lower(), other) if name},
    "eq": _elementwise("Equal"),
    "minimum": _elementwise("Min"),
    "maximum": _elementwise("Max"),
    **dict.fromkeys(("to", "float", "double", "long", "int", "bool", "type_as", "as_tensor"), _converted),
    **dict.fromkeys(("contiguous", "clone", "detach"), _converted),
    **dict.fromkeys(("reshape", "view"), lambda r, y, x, *sizes: r.emit(y, "Reshape", x, *_listed(sizes))),
    "rsub": _swapped(_elementwise("Sub")),
    "rdiv": _swapped(_elementwise("Div")),
    "rpow": _swapped(_elementwise("Pow")),
    "where": _where,
    "gelu": _gelu,
    "sum": _reduction("ReduceSum"),
    "mean": _reduction("ReduceMean"),
    "amax": _reduction("ReduceMax"),
    "amin": _reduction("ReduceMin"),
    "argmax": lambda r, y, x, dim, keepdim=False: r.emit(y, "ArgMax", x, axis=dim, keepdims=int(keepdim)),
    "cumsum": _along("CumSum"),
    "softmax": _along("Softmax"),
    "log_softmax": _along("LogSoftmax"),
    "shape": _shape,
    "len": _length,
    "arange": _arange,
    "zeros": _filled(0),
    "ones": _filled(1),
    "full": _filled(),
    "new_zeros": _filled(0, has_source=True),
    "new_ones": _filled(1, has_source=True),
    "new_full": _filled(has_source=True),
    "expand": _expand,
    "unsqueeze": lambda r, y, x, dim: r.emit(y, "Unsqueeze", x, axis=dim % y.dim()),
    "permute": lambda r, y, x, *dims: r.emit(y, "Transpose", x, perm=[d % x.dim() for d in _listed(dims)]),
    "cat": lambda r, y, parts, dim=0: r.emit(y, "Concat", *(r.cast(p, y.dtype) for p in parts), axis=dim),
    "getitem": _getitem,
    "flip": _flip,
    "gather": lambda r, y, x, dim, index: r.emit(y, "GatherElements", x, index, axis=dim),
    "matmul": lambda r, y, a, b: r.emit(y, "MatMul", a, b),
    "linear": lambda r, y, x, weight, bias=None: r.emit(y, "Linear", x, weight, bias),
    "embedding_bag": _embedding_bag,
}


def _at(x: Tensor, dim: int, index: Any) -> Tensor:
    return x[(_ALL,) * (dim % x.dim()) + (index,)]


def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    for function, bound in ((torch.maximum, min), (torch.minimum, max)):
        x = x if bound is None else function(x, torch.as_tensor(bound, dtype=x.dtype))
    return x


def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape, start, stop = x.shape, start_dim % x.dim(), end_dim % x.dim() + 1
    return x.reshape(*shape[:start], math.prod(shape[start:stop]), *shape[stop:])


def _transpose(x: Tensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(x.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return x.permute(order)


def _pad(x: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None) -> Tensor:
    if mode != "constant":
        raise NotRecordableError(f"it pads by {mode}")
    for dim, sizes in zip(reversed(range(x.dim())), zip(pad[::2], pad[1::2], strict=True), strict=False):
        if any(type(size) is not int or size for size in sizes):
            before, after = (
                x.new_full((*x.shape[:dim], size, *x.shape[dim + 1 :]), value or 0) for size in sizes
            )
            x = torch.cat([before, x, after], dim)
    return x


def _split(x: Tensor, sizes: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    listed = [sizes] * -(-int(x.shape[dim]) // sizes) if isinstance(sizes, int) else sizes
    return tuple(_at(x, dim, slice(sum(listed[:at]), sum(listed[: at + 1]))) for at in range(len(listed)))


def _layer_norm(
    x: Tensor, shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    dims = list(range(-len(shape), 0))
    x = x - x.mean(dims, keepdim=True)
    x = x / (x.square().mean(dims, keepdim=True) + eps).sqrt()
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _repeat_interleave(x: Tensor, repeats: int, dim: int) -> Tensor:
    return _at(x, dim, torch.arange(x.shape[dim] * repeats) // repeats)


def _logsumexp(x: Tensor, dim: int, keepdim: bool = False) -> Tensor:
    return (x - x.amax(dim, keepdim=True)).exp().sum(dim, keepdim=keepdim).log() + x.amax(
        dim, keepdim=keepdim
    )


COMPOSITES: dict[str, Rule] = {
    "size": lambda x, dim=_ALL: x.shape[dim],
    "numel": lambda x: math.prod(x.shape),
    "ne": lambda a, b: ~(a == b),
    "square": lambda x: x * x,
    "rsqrt": lambda x: 1 / x.sqrt(),
    "reciprocal": lambda x: 1 / x,
    "log1p": lambda x: (1 + x).log(),
    "lerp": lambda a, b, weight: a + weight * (b - a),
    "relu": lambda x, inplace=False: x.clamp(min=0),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "clamp": _clamp,
    "clip": _clamp,
    "nan_to_num": lambda x, nan=0.0: torch.where(x.isnan(), nan, x).clamp(
        torch.finfo(x.dtype).min, torch.finfo(x.dtype).max
    ),
    "masked_fill": lambda x, mask, value: torch.where(mask, value, x),
    "any": lambda x, dim, keepdim=False: x.sum(dim, keepdim=keepdim) > 0,
    "all": lambda x, dim, keepdim=False: (~x).sum(dim, keepdim=keepdim) == 0,
    "logsumexp": _logsumexp,
    "layer_norm": _layer_norm,
    "diff": lambda x, dim=-1: _at(x, dim, slice(1, None)) - _at(x, dim, slice(-1)),
    "zeros_like": lambda x: x.new_zeros(x.shape),
    "ones_like": lambda x: x.new_ones(x.shape),
    "full_like": lambda x, value: x.new_full(x.shape, value),
    "expand_as": lambda x, other: x.expand(other.shape),
    "view_as": lambda x, other: x.reshape(other.shape),
    "flatten": _flatten,
    "unflatten": lambda x, dim, sizes: x.reshape(
        *x.shape[: dim % x.dim()], *sizes, *x.shape[dim % x.dim() + 1 :]
    ),
    "squeeze": lambda x, dim: _at(x, dim, 0) if x.shape[dim] == 1 else x,
    "transpose": _transpose,
    "T": lambda x: x.permute(*reversed(range(x.dim()))),
    "mT": lambda x: x.transpose(-1, -2),
    "stack": lambda parts, dim=0: torch.cat([part.unsqueeze(dim) for part in parts], dim),
    "pad": _pad,
    "split": _split,
    "chunk": lambda x, chunks, dim=0: x.split(-(-int(x.shape[dim]) // chunks), dim),
    "unbind": lambda x, dim=0: tuple(_at(x, dim, at) for at in range(x.shape[dim])),
    "narrow": lambda x, dim, start, length: _at(x, dim, slice(start, start + length)),
    "index_select": lambda x, dim, index: _at(x, dim, index),
    "repeat_interleave": _repeat_interleave,
    "embedding": lambda index, table, **_: table[index],
    "bmm": lambda a, b: a @ b,
}
