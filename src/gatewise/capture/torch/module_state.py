"""The state that a module keeps on itself, found by calling it."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gatewise.compat import pytree, script_attributes, version_of

_OF_EVERY_MODULE = {*vars(nn.Module()), "_flat_weights", "_flat_weight_refs"}


def twin_of(module: nn.Module, memo: dict[int, Any] | None = None) -> Any:
    """A copy in eval mode with the same parameters, which may be called without changing `module`."""
    memo = {} if memo is None else memo

    def copied(value: Any) -> Any:
        if isinstance(value, nn.Module):
            return twin_of(value, memo)
        if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
            return memo.setdefault(id(value), value.detach().clone())
        is_method = getattr(value, "__self__", None) is module and hasattr(value, "__func__")
        return value.__func__.__get__(memo[id(module)]) if is_method else value

    if id(module) not in memo:
        if isinstance(module, torch.jit.ScriptModule):
            memo[id(module)] = copy.deepcopy(module).eval()
        else:
            memo[id(module)] = twin = object.__new__(type(module))
            for name, value in vars(module).items():
                vars(twin)[name] = (
                    copy.copy(value) if isinstance(value, set) else pytree.tree_map(copied, value)
                )
            twin.training = False
    return memo[id(module)]


def _attributes(module: nn.Module) -> Iterator[tuple[str, nn.Module, str, Any]]:
    for path, owner in module.named_modules():
        if isinstance(owner, torch.jit.ScriptModule):
            fixed = {name for name, _ in (*owner.named_parameters(recurse=False), *owner.named_children())}
            own = {name: value for name, value in script_attributes(owner).items() if name not in fixed}
        else:
            own = {
                name: value for name, value in vars(owner).items() if name not in _OF_EVERY_MODULE
            } | owner._buffers
        for name, value in own.items():
            yield f"{path}.{name}".lstrip("."), owner, name, value


class Snapshot(NamedTuple):
    """An attribute's structure and a copy of its leaves."""

    spec: Any
    leaves: list[Any]
    # The tensors themselves and their versions: a state may be written with the values that it had.
    marks: list[tuple[Tensor, int]]

    @classmethod
    def of(cls, value: Any) -> "Snapshot":
        leaves, spec = pytree.tree_flatten(value)
        copies = [own.detach().clone() if isinstance(own, Tensor) else own for own in leaves]
        return cls(spec, copies, [(own, version_of(own)) for own in leaves if isinstance(own, Tensor)])

    def value(self) -> Any:
        return pytree.tree_unflatten(self.leaves, self.spec)

    @property
    def outline(self) -> tuple:
        """All but the tensors' values. Other objects count only by their class."""
        simple = (bool, int, float, str, type(None))
        return self.spec, [
            own.shape if isinstance(own, Tensor) else own if isinstance(own, simple) else type(own)
            for own in self.leaves
        ]

    def equals(self, other: "Snapshot") -> bool:
        pairs = zip(self.leaves, other.leaves, strict=False)
        marks = [[(id(tensor), version) for tensor, version in own.marks] for own in (self, other)]
        return (
            self.outline == other.outline
            and marks[0] == marks[1]
            and all(((a == b) | ((a != a) & (b != b))).all() for a, b in pairs if isinstance(a, Tensor))
        )


def snapshot(module: nn.Module) -> dict[str, Snapshot]:
    return {path: Snapshot.of(value) for path, _, _, value in _attributes(module)}


def read(module: nn.Module, path: str) -> Any:
    owner, _, name = path.rpartition(".")
    return getattr(dict(module.named_modules())[owner], name)


def write(module: nn.Module, path: str, value: Any) -> None:
    owner, _, name = path.rpartition(".")
    setattr(dict(module.named_modules())[owner], name, value)


def is_number(module: nn.Module, path: str) -> bool:
    """Whether an attribute holds a Python number, and could hold a tensor instead."""
    owner = dict(module.named_modules())[path.rpartition(".")[0]]
    return type(read(module, path)) in (int, float) and not isinstance(owner, torch.jit.ScriptModule)
