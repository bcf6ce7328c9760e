"""A layer's call as one node of `torch.compile`'s graph, which guards on all that the node is given."""

from dataclasses import fields
from typing import Any

import torch

from gatewise.nn._execution.config import find_config
from gatewise.nn._execution.options import Options
from gatewise.nn._execution.stack import Call, Stack

_OPTIONS = tuple(field.name for field in fields(Options))


def _fixed(values: tuple) -> list[Any]:
    """Settings as plain numbers, where `dynamic=True` has made symbols of them."""
    plain = {torch.SymInt: int, torch.SymFloat: float}
    return [plain[type(value)](value) if type(value) in plain else value for value in values]


@torch.compiler.allow_in_graph
def _forward(key: tuple, options: tuple, weights: list, settings: tuple, arguments: tuple) -> Any:
    layers = find_config(*_fixed(key)).layers
    return Stack(layers, Options(*_fixed(options)), weights, *_fixed(settings)).forward(Call(*arguments))


def forward_in_graph(key: tuple, options: Options, weights: list, settings: tuple, arguments: tuple) -> Any:
    return _forward(key, tuple(getattr(options, name) for name in _OPTIONS), weights, settings, arguments)
