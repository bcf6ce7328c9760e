"""Swap torch's and transformers' recurrences for ours and back, leaving modules and parameters as they
are."""

import logging
from functools import cache
from typing import TypeVar

import torch
from torch.nn.utils import parametrize

from gatewise.nn._torch.classes import change_class, restore, torch_class_of
from gatewise.nn.cells import GRUCell, LSTMCell, RNNCell, SingleStep
from gatewise.nn.layer import Layer
from gatewise.nn.rnn import GRU, LSTM, RNN, Stock
from gatewise.nn.transformers import swap

log = logging.getLogger("gatewise")

_Model = TypeVar("_Model", bound=torch.nn.Module)
_OURS: dict[type, type] = {ours.torch_class: ours for ours in (RNN, LSTM, GRU, RNNCell, LSTMCell, GRUCell)}
# What torch's forward goes through and ours does not.
_FORWARD_METHODS = ("forward", "check_input", "check_forward_args", "permute_hidden", "_update_flat_weights")


@cache
def _accelerated(original: type, ours: type) -> type:
    """A user's subclass with ours put between it and torch's class."""

    def reduce(module: torch.nn.Module, protocol: int) -> tuple:
        return accelerated_subclass_instance, (original, ours), module.__getstate__()

    members = {"torch_subclass": original, "__reduce_ex__": reduce, "__module__": original.__module__}
    return type(original.__name__, (original, ours), members)


def accelerated_subclass_instance(original: type, ours: type) -> object:
    """An empty module of a subclass that `accelerate` has changed. Pickles of such modules call this."""
    return object.__new__(_accelerated(original, ours))


def accelerate(model: _Model) -> _Model:
    """Put each of torch's recurrent modules in `model` on our kernels, in place, and return `model`.

    Modules and parameters stay the same objects, so optimisers, hooks and tied weights keep working. A module
    with a `forward` of its own is left alone. The "gatewise" logger tells what was swapped (INFO) and skipped
    (WARNING).

    Example:
        model = gatewise.accelerate(model)
    """
    if not any(
        isinstance(module, (*_OURS, Layer)) or swap.is_recurrent(module) for module in model.modules()
    ):
        is_scripted = any(isinstance(module, torch.jit.ScriptModule) for module in model.modules())
        reason = (
            "TorchScript modules cannot be changed" if is_scripted else "it has no recurrent layer of torch's"
        )
        log.warning("swapped nothing in %s: %s", type(model).__name__, reason)
    _accelerate_transformers(model)
    for name, module in model.named_modules():
        stock = next((kind for kind in _OURS if isinstance(module, kind)), None)
        if stock is None or isinstance(module, Stock | SingleStep):
            continue
        kind, ours, name = parametrize.type_before_parametrizations(module), _OURS[stock], name or "the model"
        own = [
            key
            for key in _FORWARD_METHODS
            if key in vars(module) or getattr(kind, key, None) is not getattr(stock, key, None)
        ]
        own += [key for key in dir(ours) if not hasattr(stock, key) and hasattr(module, key)]
        if own:
            log.warning("skipped %s (%s): it has its own %s", name, kind.__name__, own[0])
        else:
            change_class(module, ours if kind is stock else _accelerated(kind, ours))
            log.info("swapped %s (%s)", name, kind.__name__)
    return model


def _accelerate_transformers(model: torch.nn.Module) -> None:
    swapper = swap.Swapper()
    for name, module in model.named_modules():
        if swap.is_recurrent(module) and not swap.is_swapped(module):
            if reason := swapper.swap(module):
                log.warning("skipped %s (%s): %s", name or "the model", type(module).__name__, reason)
            else:
                log.info("swapped %s (%s)", name or "the model", type(module).__name__)


def to_torch(model: _Model) -> _Model:
    """Turn our layers in `model` back into torch's, in place, and return `model`.

    If a layer needs what torch's lack, this raises and changes nothing.

    Example:
        torch.ao.quantization.quantize_dynamic(gatewise.to_torch(model))
    """
    changes = [
        (name or "the model", module, torch_class_of(module, name or "the model"))
        for name, module in model.named_modules()
        if isinstance(module, Layer | SingleStep)
    ]
    for name, module, original in changes:
        restore(module, original)
        log.info("restored %s (%s)", name, original.__name__)
    for name, module in model.named_modules():
        if swap.is_swapped(module):
            swap.restore(module)
            log.info("restored %s (%s)", name or "the model", type(module).__name__)
    return model
