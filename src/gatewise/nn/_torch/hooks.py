"""Weights that torch computes in a hook before `forward`, for callers that do not go through it."""

import torch
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


def refresh_weights(module: torch.nn.Module) -> None:
    """Without this, pruned and normalised weights would be those of before the optimiser's last update."""
    for hook in module._forward_pre_hooks.values():
        if isinstance(hook, _WEIGHT_HOOKS):
            hook(module, ())


def has_other_hooks(module: torch.nn.Module) -> bool:
    """Whether anything but its weights depends on `module` being called."""
    others = [hook for hook in module._forward_pre_hooks.values() if not isinstance(hook, _WEIGHT_HOOKS)]
    return bool(others or module._forward_hooks or module._backward_hooks or module._backward_pre_hooks)
