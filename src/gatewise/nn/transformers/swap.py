"""Put our recurrences into one of transformers' modules, and take them out again.

A mixer has its own table of the functions that a kernel may replace, which the library's `kernelize` fills
from the Hub. We fill it in the same way. RWKV has no such table, and so gets a subclass.
"""

import sys
from collections.abc import Callable
from functools import cache, partial
from inspect import unwrap
from types import FunctionType, MethodType
from typing import Any

from torch.nn import Module
from torch.nn.utils import parametrize

from gatewise.nn._torch.classes import change_class
from gatewise.nn.scan import scan
from gatewise.nn.transformers import recurrences
from gatewise.nn.transformers.comparison import difference

_RECURRENCES = {
    "selective_scan_fn": recurrences.mamba_scan,
    "mamba_chunk_scan_combined": recurrences.mamba2_scan,
    "chunk_gated_delta_rule": recurrences.gated_delta_rule,
}
_FORWARDS = _RECURRENCES | {
    "causal_conv1d_fn": recurrences.causal_convolution,
    "mamba_scan_forward": recurrences.mamba_layer_scan,
}
_RWKV, _RWKV_FUNCTION = "RwkvSelfAttention", "rwkv_linear_attention"
_MIXERS = ("MambaMixer", "Mamba2Mixer", "Qwen3NextGatedDeltaNet")


def _is_one_of(module: Module, *names: str) -> bool:
    return any(
        kind.__name__ in names and kind.__module__.startswith("transformers.")
        for kind in type(module).__mro__
    )


def _wrappers(module: Module) -> dict[str, Module]:
    return {name: own for name, own in vars(module).get("_kernel_funcs", {}).items() if name in _FORWARDS}


def is_recurrent(module: Module) -> bool:
    return bool(_wrappers(module).keys() & _RECURRENCES.keys()) or _is_one_of(module, _RWKV, *_MIXERS)


def is_swapped(module: Module) -> bool:
    ours = (
        getattr(own.forward, "__func__", None) is _FORWARDS[name] for name, own in _wrappers(module).items()
    )
    return hasattr(module, "transformers_class") or any(ours)


class Swapper:
    """Compares each of the library's functions once, however many layers use it."""

    def __init__(self) -> None:
        self._differences: dict[Any, str | None] = {}

    def swap(self, module: Module) -> str | None:
        """Returns the reason, if `module` is left alone."""
        if _is_one_of(module, _RWKV):
            kind: Any = parametrize.type_before_parametrizations(module)
            if reason := self._rwkv_obstacle(kind):
                return reason
            if "forward" in vars(module):
                return "it has its own forward"
            change_class(module, _with_scan(kind, kind.forward))
            return None
        wrappers = _wrappers(module)
        if not wrappers.keys() & _RECURRENCES.keys():
            return "this version of transformers does not let its recurrence be replaced"
        for name, wrapper in wrappers.items():
            if reason := self._obstacle(name, wrapper):
                return f"its {name} {reason}"
        for name, wrapper in wrappers.items():
            wrapper.forward = MethodType(_FORWARDS[name], wrapper)
        return None

    def _obstacle(self, name: str, wrapper: Module) -> str | None:
        kind = type(wrapper)
        is_in_use = any(type(own) is kind for own in vars(sys.modules[kind.__module__]).values())
        if "forward" in vars(wrapper) or not is_in_use:
            return "has been replaced already"
        return self._compared(kind, wrapper, wrapper.forward, unwrap(_FORWARDS[name]))

    def _rwkv_obstacle(self, kind: Any) -> str | None:
        if _RWKV_FUNCTION not in kind.forward.__code__.co_names:
            return "it has its own forward"
        theirs = kind.forward.__globals__[_RWKV_FUNCTION]
        reason = self._compared(theirs, theirs, theirs, recurrences.weighted_key_value)
        return reason and f"its {_RWKV_FUNCTION} {reason}"

    def _compared(self, key: Any, *functions: Callable[..., Any]) -> str | None:
        if key not in self._differences:
            self._differences[key] = difference(*functions)
        return self._differences[key]


def restore(module: Module) -> None:
    if original := getattr(module, "transformers_class", None):
        change_class(module, original)
    for wrapper in _wrappers(module).values():
        vars(wrapper).pop("forward", None)


@cache
def _with_scan(original: type, theirs: Any) -> type:
    """RWKV's class, with its own `forward` finding our function under the name of the library's."""

    def attention(time_decay: Any, time_first: Any, key: Any, *args: Any, **keywords: Any) -> Any:
        # For one token, a few of torch's operations take less time than setting a scan up.
        fuses = recurrences.can_fuse(key, keywords) and key.shape[1] > 1
        function = (
            partial(recurrences.weighted_key_value, scan) if fuses else theirs.__globals__[_RWKV_FUNCTION]
        )
        return function(time_decay, time_first, key, *args, **keywords)

    def reduce(module: Module, protocol: int) -> tuple:
        return accelerated_rwkv_instance, (original,), module.__getstate__()

    names = theirs.__globals__ | {_RWKV_FUNCTION: attention}
    forward = FunctionType(theirs.__code__, names, theirs.__name__, theirs.__defaults__, theirs.__closure__)
    forward.__kwdefaults__ = theirs.__kwdefaults__
    members = {"forward": forward, "__reduce_ex__": reduce, "__module__": original.__module__}
    return type(original.__name__, (original,), members | {"transformers_class": original})


def accelerated_rwkv_instance(original: Any) -> object:
    """An empty RWKV module that `accelerate` has changed. Pickles of such modules call this."""
    return object.__new__(_with_scan(original, original.forward))
