"""What the user says about a network's inputs."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gatewise.errors import InputError


def _digest(array: Any) -> str:
    return hashlib.sha256(np.asarray(array, np.float64).tobytes()).hexdigest()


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
        named = example.items() if isinstance(example, Mapping) else enumerate(example or ())
        # The values of an example count only where they are a state's start.
        shapes = [(name, np.shape(own), self._may_be_start(name) and _digest(own)) for name, own in named]
        constants = {name: np.asarray(value).tolist() for name, value in self.constants.items()}
        return repr((example is None, shapes, dict(self.state), constants, self.time_axis))

    def _may_be_start(self, key: str | int) -> bool:
        return key in self.state or (bool(self.state) and isinstance(key, int) and key > 0)

    def named_example(self, names: Sequence[str]) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs of a call, and the states' first values if it has those. `names` are the source's
        inputs.

        A tuple fills those that have no other role; a longer one also the states.
        """
        if self.example is None or isinstance(self.example, Mapping):
            found = dict(self.example or {})
        else:
            values = self.example if isinstance(self.example, tuple | list) else (self.example,)
            free = [name for name in names if name not in self.constants]
            signals = [name for name in free if name not in self.state]
            if len(values) > len(free):
                raise InputError(f"example has {len(values)} values, and the inputs are: {', '.join(free)}")
            found = dict(zip(signals if len(values) <= len(signals) else free, values, strict=False))
        for name in (*found, *self.state, *self.constants):
            if name not in names:
                raise InputError(f"there is no input {name!r}; the inputs are: {', '.join(names)}")
            if name in self.constants and (name in found or name in self.state):
                raise InputError(f"the input {name!r} is a constant, so it cannot be in example or state too")
        starts = {name: found.pop(name) for name in self.state if name in found}
        if not found and self.example is not None:
            raise InputError("example has to hold at least the frame")
        return found, starts

    def frame_lengths(self, shapes: Mapping[str, Sequence[int]]) -> list[dict[str, int]]:
        """The samples in a frame of each input that has time: one, or if that fails as many as the example
        has."""
        whole = {
            name: shapes[name][axis] for name, axis in self.time_axes(shapes).items() if axis is not None
        }
        single = dict.fromkeys(whole, 1)
        return [single] if whole == single else [single, whole]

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
