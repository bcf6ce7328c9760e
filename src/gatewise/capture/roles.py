"""What the user says about a network's inputs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gatewise.errors import InputError


@dataclass(frozen=True)
class Roles:
    """The arguments of `Stream` that have these names."""

    example: Any = None
    state: Mapping[str, Any] = field(default_factory=dict)
    constants: Mapping[str, Any] = field(default_factory=dict)
    time_axis: int | Sequence[int | None] | Mapping[str, int | None] | None = None

    def __post_init__(self) -> None:
        for name in ("state", "constants"):
            if not isinstance(getattr(self, name), Mapping):
                raise TypeError(
                    f"{name} is a dict by the names of inputs, not a {type(getattr(self, name)).__name__}"
                )
        if self.time_axis is not None and self.example is None:
            raise InputError("time_axis needs an example, which has the shapes of the inputs")

    @property
    def are_given(self) -> bool:
        return self.example is not None or bool(self.state or self.constants)

    def outline(self) -> str:
        """All that the reading of an ONNX file depends on."""
        example = self.example if isinstance(self.example, Mapping | tuple | list | None) else (self.example,)
        shapes = [
            (name, np.shape(own))
            for name, own in (example.items() if isinstance(example, Mapping) else enumerate(example or ()))
        ]
        constants = {name: np.asarray(value).tolist() for name, value in self.constants.items()}
        return repr((example is None, shapes, dict(self.state), constants, self.time_axis))

    def named_example(self, names: Sequence[str]) -> dict[str, Any]:
        """`names` are the source's inputs in order. A tuple fills those that have no other role."""
        if isinstance(self.example, Mapping):
            found = dict(self.example)
        else:
            values = self.example if isinstance(self.example, tuple | list) else (self.example,)
            free = [name for name in names if name not in self.state and name not in self.constants]
            if len(values) > len(free):
                raise InputError(f"example has {len(values)} values, and the inputs are: {', '.join(free)}")
            found = dict(zip(free, values, strict=False))
        if not found:
            raise InputError("example has to hold at least the frame")
        return found

    def check_names(self, example: Mapping[str, Any], names: Sequence[str]) -> None:
        listed = [*example, *self.state, *self.constants]
        for name in listed:
            if name not in names:
                raise InputError(f"there is no input {name!r}; the inputs are: {', '.join(names)}")
            if listed.count(name) > 1:
                raise InputError(f"the input {name!r} can be only one of example, state and constants")

    def time_axes(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, int | None]:
        """For each input of the example."""
        given = self.time_axis
        if isinstance(given, Mapping):
            is_whole, axes = given.keys() <= shapes.keys(), [given.get(name) for name in shapes]
        else:
            axes = list(given) if isinstance(given, Sequence) else [given] * len(shapes)
            is_whole = len(axes) == len(shapes)
        if not is_whole:
            raise InputError(f"time_axis is a number, or one for each of: {', '.join(shapes)}")
        found: dict[str, int | None] = {}
        for (name, shape), axis in zip(shapes.items(), axes, strict=True):
            if axis is not None and not -len(shape) <= axis < len(shape):
                raise InputError(f"{name!r} has shape {tuple(shape)}, so its time axis cannot be {axis}")
            found[name] = None if axis is None else axis % len(shape)
        return found
