"""Every private interface of torch that gatewise uses. Without one, a slower route takes its place."""

import pkgutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These two are documented by torch, though their modules' names are private.
__all__ = ["TorchDispatchMode", "pytree"]

PATHS = {
    "TensorGuards": "torch._C._dynamo.guards:TensorGuards",
    "empty_on_cpu": "torch._C._dynamo.guards:_empty_strided_cpu",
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
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "without_transforms": "torch._C:_DisableFuncTorch",
    "without_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "without_functions": "torch._C:DisableTorchFunction",
    "decompositions": "torch._decomp:decomposition_table",
    "onednn_linear": "torch:ops.mkldnn._linear_pointwise",
    "script_members": "torch._C:_jit_debug_module_iterators",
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


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """By the operator that torch.compile uses. Unlike `to_mkldnn`, it copies neither input nor result."""
    if private.onednn_linear is None:
        return torch.nn.functional.linear(x, weight, bias)
    return private.onednn_linear(x, weight, bias, "none", [], "")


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


def allocator(shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], Tensor]:
    """Makes uninitialised tensors on the CPU, if possible without the cost of torch's dispatcher."""
    if private.empty_on_cpu is None:
        return partial(torch.empty, shape, dtype=dtype, device="cpu")
    strides = tuple([prod(shape[axis + 1 :]) for axis in range(len(shape))])
    return partial(private.empty_on_cpu, tuple(shape), strides, dtype)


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


class DispatchMode(TorchDispatchMode):
    """A mode that does not load torch's compiler, which would take a second."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextmanager
def plain_operators() -> Iterator[None]:
    """Operators run on real tensors, unseen by any transform, and reach a new mode before torch splits
    them up."""
    with ExitStack() as stack:
        for guard in (
            private.without_modes,
            private.without_transforms,
            private.below_autograd or torch.inference_mode,
        ):
            if guard:
                stack.enter_context(guard())
        stack.enter_context(torch.autocast("cpu", enabled=False) if may_autocast() else ExitStack())
        yield


def plain_functions() -> Any:
    """A context in which no `__torch_function__` runs."""
    return (private.without_functions or ExitStack)()


def decomposition(operator: Any) -> Callable[..., Any] | None:
    """`operator` in terms of others, as torch's compiler has it."""
    return getattr(operator, "impl_aten", None) or (private.decompositions or {}).get(operator)


def is_mutating(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def script_attributes(module: torch.jit.ScriptModule) -> dict[str, Any]:
    """Without the private interface, only its buffers; a state elsewhere then fails the check against the
    source."""
    if private.script_members is None:
        return dict(module.named_buffers(recurse=False))
    return dict(private.script_members(module._c)["named_attributes"])


_interceptors = threading.local()
_intercepting = [0, threading.Lock()]


def _intercepted_apply(function: type, *args: Any, **keywords: Any) -> Any:
    handle = getattr(_interceptors, "handle", None)
    found = handle(function, args) if handle else NotImplemented
    return plain_apply(function)(*args, **keywords) if found is NotImplemented else found


@contextmanager
def intercepting_functions(handle: Callable[[type, tuple], Any]) -> Iterator[None]:
    """On this thread, `handle` runs in place of any `autograd.Function`, unless it gives NotImplemented.

    torch has no hook for this. Each `apply` goes on to that of a base class, which gets one for the while.
    """
    base, before = torch.autograd.Function.__mro__[1], getattr(_interceptors, "handle", None)
    if private.FunctionBase is None or base is private.FunctionBase:
        raise RuntimeError(
            "this version of torch is not supported: gatewise cannot follow autograd.Function in it"
        )

    def count(change: int) -> None:
        with _intercepting[1]:  # type: ignore[attr-defined]
            _intercepting[0] += change  # type: ignore[operator]
            if not _intercepting[0]:
                delattr(base, "apply")
            elif change > 0:
                base.apply = classmethod(_intercepted_apply)  # type: ignore[attr-defined]

    count(1)
    _interceptors.handle = handle
    try:
        yield
    finally:
        _interceptors.handle = before
        count(-1)


def scan_operator() -> Callable[..., Any]:
    """What `torch.onnx.export` writes as a Scan. It is looked up late, since its module is slow to load."""
    if (found := _find("torch._higher_order_ops.scan:scan_op")) is None:
        raise RuntimeError("this version of torch cannot export the layer to ONNX; use gatewise.save")
    return found


def version_of(tensor: Tensor) -> int:
    """A count that every update in place raises; without it, only changes of value are seen."""
    return 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def hint_of(size: Any) -> int:
    """The value that a symbolic size has in this call, if possible without making the compiler rely on it."""
    hint = getattr(getattr(size, "node", None), "hint", None)
    return int(size if hint is None else hint)


def graph_wrapper() -> Callable[..., Any] | None:
    """Has `torch.compile` trace a function into a graph, and call a wrapper on that.

    Without it, graphs break.
    """
    return _find("torch._higher_order_ops.wrap:dynamo_bypassing_wrapper")
