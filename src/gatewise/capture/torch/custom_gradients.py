"""An `autograd.Function` on traced values: its own forward and backward are both traced."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from gatewise.graph import build, views
from gatewise.graph.symbol import Symbol


class Values(Protocol):
    """How one front end's values take part."""

    def is_differentiable(self, value: Any) -> bool: ...

    def zeros_like(self, value: Any) -> Any: ...

    def gradient_of(self, output: Any) -> Any:
        """A value that stands for the gradient of `output`."""

    def attach(self, output: Any, gradient: Any, inputs: Sequence[Any], shares: Sequence[Any]) -> Any:
        """`output`, through which `inputs` get their `shares` of `gradient`."""


class _Context:
    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad, self.saved_tensors, self.without_gradient = needs_input_grad, (), list[Any]()

    def save_for_backward(self, *tensors: Any) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.without_gradient += tensors

    def save_for_forward(self, *tensors: Any) -> None:
        pass

    def set_materialize_grads(self, value: bool) -> None:
        pass


def apply_traced(function: Any, args: tuple, values: Values) -> Any:
    context = _Context(tuple(map(values.is_differentiable, args)))
    if function.setup_context is torch.autograd.Function.setup_context:
        result = function.forward(context, *args)
    else:
        result = function.forward(*args)
        function.setup_context(context, args, result)
    outputs = list(result) if isinstance(result, tuple) else [result]
    backward: Callable[..., Any] = getattr(function.backward, "__wrapped__", function.backward)
    attached = list(outputs)
    for at, output in enumerate(outputs):
        if not values.is_differentiable(output):
            continue
        gradient, pairs = values.gradient_of(output), []
        if not any(output is other for other in context.without_gradient):
            # Gradients add up, so each output's can be followed alone.
            found = backward(
                context,
                *(gradient if own == at else values.zeros_like(other) for own, other in enumerate(outputs)),
            )
            shares = zip(
                args, found if isinstance(found, tuple) else (found,), context.needs_input_grad, strict=False
            )
            pairs = [(arg, share) for arg, share, needed in shares if needed and share is not None]
        attached[at] = values.attach(
            output, gradient, [arg for arg, _ in pairs], [share for _, share in pairs]
        )
    return tuple(attached) if isinstance(result, tuple) else attached[0]


def with_gradient(
    output: Symbol, gradient: Symbol, inputs: Sequence[Symbol], shares: Sequence[Symbol]
) -> Symbol:
    if any(value.imaginary for value in (output, *inputs)):
        raise ValueError("gatewise cannot follow an autograd.Function on complex values")
    fitted = []
    for value, share in zip(inputs, shares, strict=True):
        # Autograd sums a gradient over the axes along which its input was broadcast.
        extra = max(0, share.ndim - value.ndim)
        axes = [
            *range(extra),
            *(
                extra + axis
                for axis, size in enumerate(value.shape[-share.ndim :] if share.ndim else ())
                if size == 1
            ),
        ]
        summed = share.sum(axes, True).node
        fitted.append(
            views.reshape(summed, value.shape)
            if summed.size == value.node.size
            else views.expand(summed, value.shape)
        )
    return Symbol(
        build.with_gradient(output.node, gradient.node.base, [value.node for value in inputs], fitted)
    )
