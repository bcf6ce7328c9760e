"""Every private interface of torch that gatewise uses. Without one, a slower route takes its place."""

import pkgutil
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])

PATHS = {
    "TensorGuards": "torch._C._dynamo.guards:TensorGuards",
    "eval_frame": "torch._C._dynamo:eval_frame",
    "transforms_active": "torch._C:_are_functorch_transforms_active",
    "dispatch_modes": "torch._C:_len_torch_dispatch_stack",
    "is_tracing": "torch._C:_is_tracing",
    "any_autocast": "torch._C:_is_any_autocast_enabled",
    "has_storage": "torch._C:_has_storage",
    "is_functional": "torch:_is_functional_tensor",
    "is_zero": "torch:Tensor._is_zerotensor",
    "is_fake": "torch._subclasses.fake_tensor:is_fake",
    "functorch": "torch._C:_functorch",
    "FunctionBase": "torch._C:_FunctionBase",
}


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


private = SimpleNamespace(**{name: _find(path) for name, path in PATHS.items()})
_forward_ad = vars(torch.autograd.forward_ad)


def is_forward_mode() -> bool:
    return _forward_ad.get("_current_level", 0) >= 0


def is_transformed() -> bool:
    """Whether a transform or tracer is watching torch's operations, and would not see what a kernel does."""
    try:
        return (
            private.transforms_active()
            or _forward_ad["_current_level"] >= 0
            or private.dispatch_modes() > 0
            or private.is_tracing()
        )
    except (TypeError, KeyError):
        return True


def may_autocast() -> bool:
    return private.any_autocast is None or private.any_autocast()


def has_storage(tensor: Tensor | None) -> bool:
    """Whether a kernel can be given this tensor's address."""
    try:
        return tensor is None or (
            type(tensor) in (Tensor, torch.nn.Parameter)
            and private.has_storage(tensor)
            and not (private.is_zero(tensor) or private.is_functional(tensor))
        )
    except TypeError:
        return False


def is_placeholder(value: Any) -> bool:
    """Whether `value` stands for a tensor of a graph that is being compiled or exported."""
    if type(value) is Tensor or not isinstance(value, Tensor):
        return False
    return private.is_fake(value) if private.is_fake else torch.compiler.is_compiling()


def is_vmapped(value: Any) -> bool:
    """Whether each sample under `vmap` has a `value` of its own."""
    if not isinstance(value, Tensor):
        return False
    try:
        while private.functorch.is_functorch_wrapped_tensor(value):
            if private.functorch.is_batchedtensor(value):
                return True
            value = private.functorch.get_unwrapped(value)
    except AttributeError:
        return True
    return False


def tensor_guards(tensors: Sequence[Tensor], sizes: list, strides: list) -> Callable[..., bool] | None:
    """A quick test that tensors have these ones' class, type, device and dispatch state, or None.

    They must also have the `sizes` and `strides`, where those are not None.
    """
    try:
        return private.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    except (TypeError, AttributeError):
        return None


def plain_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` without its search for transforms, for a caller that has ruled them out."""
    return (
        vars(private.FunctionBase)["apply"].__get__(None, function)
        if private.FunctionBase
        else function.apply
    )


def untraced(function: _Function) -> _Function:
    """Keep `torch.compile` out of `function` and all that it calls.

    `torch.compiler.disable` does the same, but imports the compiler and slows each call down.
    """
    try:
        frames = private.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):
        return torch.compiler.disable(function)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
