"""Follows torch's functions as a network calls them, and notes each as operations of a `Graph`."""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gatewise.tasks.inference.graph import Operation

# These say nothing that varies between batches.
_QUESTIONS = {"dim", "ndim", "dtype", "device", "is_cpu", "is_floating_point", "requires_grad", "layout"}


class NotRecordableError(Exception):
    """A network does something that a graph cannot. The message names it."""


def _arithmetic(function: Callable[[int, int], int], op: str, *, swapped: bool = False) -> Any:
    def method(size: "Size", other: Any) -> Any:
        if not isinstance(other, int):
            return NotImplemented
        a, b = (other, size) if swapped else (size, other)
        return size.recorder.emit(function(int(a), int(b)), op, a, b)

    return method


class Size(int):
    """A size of the example, which stands for that size of any batch."""

    recorder: "Recorder"

    __add__ = __radd__ = _arithmetic(operator.add, "Add")
    __mul__ = __rmul__ = _arithmetic(operator.mul, "Mul")
    __sub__, __rsub__ = _arithmetic(operator.sub, "Sub"), _arithmetic(operator.sub, "Sub", swapped=True)
    __floordiv__ = _arithmetic(operator.floordiv, "FloorDiv")
    __rfloordiv__ = _arithmetic(operator.floordiv, "FloorDiv", swapped=True)
    __mod__, __rmod__ = _arithmetic(operator.mod, "Mod"), _arithmetic(operator.mod, "Mod", swapped=True)

    def __neg__(self) -> int:
        return 0 - self


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, slice):
        value = (value.start, value.stop)
    if isinstance(value, tuple | list):
        for part in value:
            yield from _flat(part)
    else:
        yield value


class Recorder(TorchFunctionMode):
    """A rule of `primitives` is given the recorder, a function's result and its arguments, and emits
    operations. One of `composites` is given the arguments, and computes the result with other torch
    functions.
    """

    def __init__(self, primitives: Mapping[str, Callable], composites: Mapping[str, Callable]) -> None:
        super().__init__()
        self._primitives, self._composites = primitives, composites
        self.operations: list[Operation] = []
        # By `id`. Each value is kept, so that no other can take its `id`.
        self._places: dict[int, tuple[int, Any]] = {}
        self._varying: set[int] = set()

    def emit(self, result: Any, op: str, *args: Any, **attributes: Any) -> Any:
        """Notes that `result` comes from this operation, and returns it. A whole number becomes a `Size`."""
        places = tuple(None if arg is None else self.place(arg) for arg in args)
        if isinstance(result, int):
            result = Size(result)
            result.recorder = self
        if op == "Input" or not self._varying.isdisjoint(places):
            self._varying.add(len(self.operations))
        self._places[id(result)] = len(self.operations), result
        self.operations.append(Operation(op, places, attributes))
        return result

    def place(self, value: Any) -> int:
        """Whatever was not seen to be computed is a constant."""
        if id(value) not in self._places:
            array = value.numpy(force=True) if isinstance(value, Tensor) else np.array(value)
            values = [repr(each + 0) for each in array.ravel().tolist()]
            value = value if isinstance(value, Tensor) else array
            self.emit(value, "Constant", values=values, shape=list(array.shape), dtype=array.dtype.name)
        return self._places[id(value)][0]

    def cast(self, value: Any, dtype: torch.dtype) -> Any:
        if not isinstance(value, Tensor | Size):
            return torch.tensor(value, dtype=dtype)
        if getattr(value, "dtype", torch.int64) == dtype:
            return value
        return self.emit(torch.as_tensor(value).to(dtype), "Cast", value, to=dtype_name(dtype))

    def varies(self, value: Any) -> bool:
        return id(value) in self._places and self.place(value) in self._varying

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = function.__self__.__name__ if function.__name__ == "__get__" else function.__name__
        is_known = (id(each) in self._places for each in _flat([args, list(kwargs.values())]))
        if name in _QUESTIONS or not (any(is_known) or name.startswith("rand")):
            return function(*args, **kwargs)
        if name.endswith("_") and not name.endswith("__"):
            # In place: the tensor's name now stands for the result.
            with self:
                result = getattr(args[0], name[:-1])(*args[1:], **kwargs)
            self._places[id(args[0])] = self.place(result), args[0]
            return function(*args, **kwargs)
        name = name.strip("_")
        if name in self._composites:
            with self:
                return self._composites[name](*args, **kwargs)
        result = function(*args, **kwargs)
        if name in self._primitives:
            return self._primitives[name](self, result, *args, **kwargs)
        if args and result is args[0]:
            return result
        raise NotRecordableError(f"it uses torch's {name}")
