"""The gates of a user's step, and the names that its code gives to them and to its carry."""

import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WATCHED = {
    "sigmoid": "sigmoid",
    "sigmoid_": "sigmoid",
    "special_expit": "sigmoid",
    "tanh": "tanh",
    "tanh_": "tanh",
}
_TORCH = str(Path(torch.__file__).parent)


class Activation(NamedTuple):
    function: str
    argument: Tensor
    result: Tensor


class Watcher(TorchFunctionMode):
    """Notes each sigmoid and tanh that has a value for each of so many rows, in order."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        self.rows, self.activations = rows, list[Activation]()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if (
            (name := _WATCHED.get(getattr(function, "__name__", "")))
            and args
            and result.shape[:1] == (self.rows,)
        ):
            self.activations.append(Activation(name, args[0], result))
        return result


class NamingWatcher(Watcher):
    """Also keeps the frames of the step's code, whose variables stay readable after it has returned."""

    def __init__(self, rows: int, outermost: Callable[..., Any]) -> None:
        super().__init__(rows)
        self._outermost, self._frames = outermost.__code__, dict[FrameType, None]()

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple = (), kwargs: Any = None
    ) -> Any:
        frame = inspect.currentframe()
        while frame and (frame := frame.f_back) and frame.f_code is not self._outermost:
            if not frame.f_code.co_filename.startswith(_TORCH):
                self._frames[frame] = None
        return super().__torch_function__(function, types, args, kwargs)

    def name_of(self, *tensors: Tensor) -> str:
        """Of a variable that held one of these when the step returned, or nothing."""
        variables = [pair for frame in self._frames for pair in frame.f_locals.items()]
        return next((name for tensor in tensors for name, value in variables if value is tensor), "")

    def activation_name(self, activation: Activation) -> str:
        inside = self.name_of(activation.argument)
        return self.name_of(activation.result) or (
            f"{activation.function}({inside})" if inside else activation.function
        )


def distinct(names: Sequence[str]) -> list[str]:
    """Those that repeat are numbered."""
    return [
        f"{name} {names[: at + 1].count(name)}" if names.count(name) > 1 else name
        for at, name in enumerate(names)
    ]
