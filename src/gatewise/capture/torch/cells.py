"""torch's functions and methods on the symbols of a cell, which run on stand-ins under a tracer."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch import Tensor

from gatewise.capture.torch.custom_gradients import apply_traced, with_gradient
from gatewise.capture.torch.tracer import Tracer, tensors_in
from gatewise.compat import DispatchMode, intercepting_functions, plain_operators, pytree
from gatewise.graph import views
from gatewise.graph.node import Node, leaf
from gatewise.graph.ops import Op
from gatewise.graph.symbol import CellError, Kind, Symbol, as_symbol, context

_TYPES = {Kind.BOOL: torch.bool, Kind.INTEGER: torch.int64}
_ESCAPES = {"numpy", "tolist", "backward", "register_hook"}
_serials = count()


class _NoDraws(DispatchMode):
    """Sees what a cell computes on real tensors, which happens once and not at every step."""

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise CellError(
                "a random tensor would be drawn only once; draw it like a value, as torch.randn_like(h) does"
            )
        return func(*args, **kwargs or {})


class _CellTracer(Tracer):
    def constant(self, tensor: Tensor) -> Node:
        if tensor.requires_grad:
            raise CellError(
                "a cell cannot train a tensor from outside; declare it with p.parameter, or use gatewise.scan"
            )
        return super().constant(tensor)


class _Current(threading.local):
    tracer: Tracer | None = None


def _stand_in(symbol: Symbol) -> Tensor:
    """Values that every operator accepts. A square matrix is positive definite."""
    dtype = (
        torch.promote_types(torch.get_default_dtype(), torch.complex64)
        if symbol.imaginary
        else _TYPES.get(symbol.kind)
    )
    if symbol.kind is not Kind.FLOAT:
        return torch.zeros(symbol.shape, dtype=dtype, device="cpu")
    tensor = torch.full(symbol.shape, 0.25, dtype=dtype, device="cpu")
    return (
        tensor + torch.eye(symbol.shape[-1], device="cpu") / 2
        if symbol.shape[-1:] * 2 == symbol.shape[-2:] and symbol.ndim
        else tensor
    )


class TorchForCells:
    """The `TorchFrontEnd` of `graph/symbol.py`, and the `Values` of a custom gradient."""

    def __init__(self) -> None:
        self._current = _Current()

    @contextmanager
    def tracing(self) -> Iterator[dict[str, Any]]:
        before, self._current.tracer = self._current.tracer, _CellTracer()
        try:
            with (
                torch.inference_mode(False),
                torch.enable_grad(),
                intercepting_functions(self._custom),
                _NoDraws(),
            ):
                yield self._current.tracer.draws
        finally:
            self._current.tracer = before

    def keeps_gradients(self) -> bool:
        return torch.is_grad_enabled()

    def method(self, value: Symbol, name: str) -> Any:
        if name in _ESCAPES or not hasattr(Tensor, name):
            return None
        if name == "data":
            return value.detach()
        if not callable(getattr(Tensor, name)):
            return self.call(lambda tensor: getattr(tensor, name), [value], {})
        return lambda *args, **keywords: self.call(getattr(Tensor, name), (value, *args), keywords)

    def call(self, function: Callable[..., Any], args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        tracer, in_cell, context.in_cell = self._current.tracer or _CellTracer(), context.in_cell, False
        symbols = {id(v): v for v in pytree.tree_leaves((args, keywords)) if isinstance(v, Symbol)}
        try:
            with plain_operators(), torch.random.fork_rng([]):
                tensors = {key: _stand_in(symbol) for key, symbol in symbols.items()}
                for key, tensor in tensors.items():
                    tracer.track(tensor, symbols[key])
                before = {key: tracer.read(tensor).node for key, tensor in tensors.items()}
                given, named = pytree.tree_map_only(
                    Symbol, lambda symbol: tensors[id(symbol)], (tuple(args), keywords)
                )
                with tracer:
                    result = function(*given, **named)
                changed = {
                    key: own
                    for key, tensor in tensors.items()
                    if (own := tracer.read(tensor)).node is not before[key]
                }
                found = {id(tensor): tracer.read(tensor) for tensor in tensors_in(result)}
        finally:
            context.in_cell = in_cell
        # Made again, so that `torch.no_grad` takes effect.
        found = {key: Symbol(own.node, 0, own.kind, own.imaginary) for key, own in found.items()}
        for key, tensor in tensors.items():
            if key in changed:
                symbols[key].assign(changed[key])
            found[id(tensor)] = symbols[key]
            views_of = [
                own
                for own in tensors_in(result)
                if own is not tensor and own.untyped_storage() is tensor.untyped_storage()
            ]
            symbols[key].viewed_by(*(found[id(own)] for own in views_of))
        if isinstance(result, Tensor) and all(
            result.shape == symbol.shape for symbol in symbols.values() if symbol.parts
        ):
            found[id(result)].parts = max((symbol.parts for symbol in symbols.values()), default=0)
        return pytree.tree_map_only(Tensor, lambda tensor: found[id(tensor)], result)

    def _custom(self, function: type, args: tuple) -> Any:
        return (
            apply_traced(function, args, self)
            if any(isinstance(arg, Symbol) for arg in args)
            else NotImplemented
        )

    def is_differentiable(self, value: Any) -> bool:
        return isinstance(value, Symbol) and value.kind is Kind.FLOAT

    def zeros_like(self, value: Any) -> Any:
        return Symbol(views.constant(0, value.shape)) if isinstance(value, Symbol) else None

    def gradient_of(self, output: Symbol) -> Symbol:
        return Symbol(
            views.reshape(leaf(Op.ARGUMENT, f"gradient {next(_serials)}", output.shape), output.shape)
        )

    def attach(
        self, output: Symbol, gradient: Symbol, inputs: Sequence[Any], shares: Sequence[Any]
    ) -> Symbol:
        return with_gradient(output, gradient, inputs, list(map(as_symbol, shares)))
