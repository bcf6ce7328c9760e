"""A tape: the calls of torch that a step makes, in order.

Following a step along its tape is cheap, since nothing is computed but what the step does with other tensors
alone. Every call of `scan` does it. That finds the tensors which the step closes over, and any change in it.
"""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from gatewise.capture.scan.stand_ins import DESCRIPTIONS, Concrete, Layout, StandIn
from gatewise.capture.torch.custom_gradients import apply_traced
from gatewise.capture.torch.tracer import showing_operators
from gatewise.compat import intercepting_functions, may_autocast, pytree

# The commonest arguments, which are compared as they are.
_PLAIN = {int, bool, str, type(None), type(...)}


class Outer(NamedTuple):
    """In an entry's arguments: a tensor that the step has from outside, by the order of first use."""

    number: int


class AnyFloat:
    """Takes the place of a number that may change from call to call."""

    def __eq__(self, other: object) -> bool:
        return True


class Call(NamedTuple):
    """One call as the tape compares it: `key` is all but its floats and the tensors from outside."""

    key: list[Any]
    floats: list[Any]
    outer: list[Tensor]
    has_stand_ins: bool


class Entry(NamedTuple):
    """A call that is `hoisted` is the same at every step, and torch runs it, once."""

    key: list[Any]
    floats: list[Any]
    is_hoisted: bool
    outer: list[tuple[int, Layout]]
    arguments: Any = None
    result: Any = None
    # The user's line, for messages.
    line: str = ""

    @property
    def function(self) -> Callable[..., Any]:
        return self.key[0]

    @property
    def keeps_gradients(self) -> bool:
        return self.key[1]

    @property
    def autocast(self) -> torch.dtype | None:
        return self.key[2]


@dataclass(eq=False)
class Tape:
    """`arguments` are the step's carry and input. The last entry has what it returns."""

    arguments: list[StandIn]
    entries: list[Entry] = field(default_factory=list)
    layouts: list[Layout] = field(default_factory=list)

    def changed_floats(self, other: "Tape") -> list[tuple[int, int]] | None:
        """By entry and position, if the two tapes differ in nothing else."""
        outlines = [[(e.key, e.is_hoisted, e.outer) for e in tape.entries] for tape in (self, other)]
        if outlines[0] != outlines[1]:
            return None
        return [
            (position, at)
            for position, (entry, twin) in enumerate(zip(self.entries, other.entries, strict=True))
            for at, (number, was) in enumerate(zip(entry.floats, twin.floats, strict=True))
            if isinstance(was, AnyFloat) or [number] != [was]
        ]


def mapped(value: Any, function: Callable[[Any], Any]) -> Any:
    """Arguments or results with `function` applied to each leaf, in the order of `Run.describe`."""
    if isinstance(value, list | tuple) and not isinstance(value, Outer):
        parts = [mapped(part, function) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else type(value)(parts)
    if isinstance(value, dict):
        return {name: mapped(part, function) for name, part in value.items()}
    if isinstance(value, slice):
        return slice(*mapped((value.start, value.stop, value.step), function))
    return function(value)


# These three stand on a tape for what is no call of torch's.
def returning(*results: Any) -> None:
    pass


def gradient_of(output: Tensor) -> Tensor:
    return torch.ones_like(output)


def attach(output: Tensor, gradient: Tensor, inputs: Sequence[Tensor], shares: Sequence[Tensor]) -> Tensor:
    return output.clone()


class _Nesting(threading.local):
    depth = 0


_nesting = _Nesting()


class Run(TorchFunctionMode):
    """One call of a step, which sees each of its calls of torch.

    It is also the `Values` of custom gradients.
    """

    def __init__(self, device: torch.device, concrete: Concrete | None) -> None:
        super().__init__()
        self.device, self.concrete, self.depth = device, concrete, _nesting.depth + 1
        self.has_gradients = torch.is_grad_enabled()
        self.outer: list[Tensor] = []
        self._numbers: dict[int, tuple[int, Layout]] = {}

    def handle(self, function: Callable[..., Any], args: tuple, keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func in DESCRIPTIONS:
            return func(*args, **kwargs or {})
        return self.handle(func, args, kwargs or {})

    @contextmanager
    def _watching(self) -> Iterator[None]:
        _nesting.depth += 1
        try:
            # A run may be abandoned at the very call by which a step leaves `no_grad`.
            with (
                torch.set_grad_enabled(self.has_gradients),
                showing_operators(),
                intercepting_functions(self._custom),
                self,
            ):
                yield
        finally:
            _nesting.depth -= 1

    def run(self, step: Callable[[Sequence[Tensor]], Any], arguments: Sequence[StandIn]) -> None:
        """`step` takes the stand-ins, and returns the structure of its results and then their leaves."""
        with self._watching():
            results = step(arguments)
        self.handle(returning, results, {})

    def is_own(self, value: Any) -> bool:
        return type(value) is StandIn and value.depth == self.depth

    def describe(self, function: Callable[..., Any], args: tuple, keywords: dict[str, Any]) -> Call:
        autocast, kind = None, self.device.type
        if may_autocast() and torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            autocast = torch.get_autocast_dtype(kind)
        key: list[Any] = [function, torch.is_grad_enabled() or not self.has_gradients, autocast, *keywords]
        floats: list[Any] = []
        outer: list[Tensor] = []
        has_stand_ins, pending = False, [*args, *keywords.values()][::-1]
        while pending:
            value = pending.pop()
            if (own := type(value)) is StandIn and value.depth == self.depth:
                key += StandIn, value.slot
                has_stand_ins = True
            elif own in _PLAIN:
                key += own, value
            elif isinstance(value, (list, tuple)):
                key += own, len(value)
                pending += reversed(value)
            elif isinstance(value, Tensor):
                key.append(Tensor)
                outer.append(value)
            elif isinstance(value, (float, torch.SymFloat)):
                key.append(float)
                floats.append(float(value) if value == value else math.nan)
            elif isinstance(value, slice):
                key.append(slice)
                pending += value.step, value.stop, value.start
            elif isinstance(value, dict):
                key += dict, *value
                pending += reversed(value.values())
            elif isinstance(value, np.ndarray):
                key += value.dtype.str, value.shape, value.tobytes()
            elif isinstance(value, torch.SymInt):
                key += int, (self.concrete or int)(value)
            else:
                key += type(value), value
        return Call(key, floats, outer, has_stand_ins)

    def numbered(self, tensor: Tensor) -> tuple[int, Layout]:
        """For a tensor from outside that enters the step's own work."""
        if id(tensor) not in self._numbers:
            self._numbers[id(tensor)] = len(self.outer), Layout.of(tensor, self.concrete)
            self.outer.append(tensor)
        return self._numbers[id(tensor)]

    def _custom(self, function: type, args: tuple) -> Any:
        is_own = any(map(self.is_own, pytree.tree_leaves(args)))
        return apply_traced(function, args, self) if is_own else NotImplemented

    def is_differentiable(self, value: Any) -> bool:
        return isinstance(value, Tensor) and (value.dtype.is_floating_point or value.dtype.is_complex)

    def zeros_like(self, value: Any) -> Any:
        return torch.zeros_like(value) if isinstance(value, Tensor) else None

    def gradient_of(self, output: Tensor) -> Tensor:
        return torch.overrides.handle_torch_function(gradient_of, (), output)

    def attach(
        self, output: Tensor, gradient: Tensor, inputs: Sequence[Any], shares: Sequence[Any]
    ) -> Tensor:
        return torch.overrides.handle_torch_function(attach, (), output, gradient, inputs, shares)


class _Departure(BaseException):
    """No `except Exception` in a step must stop it."""


class Follower(Run):
    """Runs a step along those of `tapes` that it agrees with. It leaves none if the step has changed."""

    def __init__(self, tapes: Sequence[Tape], device: torch.device, concrete: Concrete | None) -> None:
        super().__init__(device, concrete)
        self.tapes = tapes
        # Those of each call so far.
        self.floats: list[list[float]] = []

    def follow(self, step: Callable[[Sequence[Tensor]], Any]) -> None:
        try:
            if self.tapes:
                self.run(step, self.tapes[0].arguments)
        except _Departure:
            self.tapes = []

    def handle(self, function: Callable[..., Any], args: tuple, keywords: dict[str, Any]) -> Any:
        call, position = self.describe(function, args, keywords), len(self.floats)
        self.floats.append(call.floats)
        agreeing, first, outer = [], None, []
        for tape in self.tapes:
            entry = tape.entries[position]
            if entry.key == call.key and entry.floats == call.floats:
                if first is None:
                    first, outer = entry, [] if entry.is_hoisted else list(map(self.numbered, call.outer))
                if entry.is_hoisted == first.is_hoisted and entry.outer == outer:
                    agreeing.append(tape)
        if not agreeing:
            raise _Departure
        self.tapes, entry = agreeing, agreeing[0].entries[position]
        if entry.is_hoisted:
            return function(*args, **keywords)
        return entry.result if type(entry.result) is StandIn else mapped(entry.result, lambda value: value)
