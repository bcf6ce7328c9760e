"""Change a module from our class to torch's, in place or as a twin for TorchScript."""

import torch
from torch.nn.utils import parametrize


def change_class(module: torch.nn.Module, new: type) -> None:
    if parametrize.is_parametrized(module):
        # A parametrised module has a class of its own, which holds the weights' properties.
        new = type(type(module).__name__, (new,), dict(vars(type(module))))
    module.__class__ = new


def torch_class_of(module: torch.nn.Module, name: str) -> type:
    kind = parametrize.type_before_parametrizations(module)
    original = vars(kind).get("torch_subclass") or vars(kind).get("torch_class")
    if original is None:
        raise ValueError(f"torch has no layer like {name} ({kind.__name__}); torch.export takes any layer")
    if (options := vars(module).get("options")) and (active := options.beyond_torch(training=True)):
        raise ValueError(f"torch's layers have no {active[0]}; set it to 0 on {name} first")
    return original


def restore(module: torch.nn.Module, original: type) -> None:
    vars(module).pop("options", None)
    change_class(module, original)
    if isinstance(module, torch.nn.RNNBase):
        module._init_flat_weights()


def scriptable(module: torch.nn.Module) -> torch.nn.Module:
    """torch's module on the same parameters and hooks, for TorchScript, which puts it in our place."""
    original = torch_class_of(module, "this layer")
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    restore(twin, original)
    return twin
