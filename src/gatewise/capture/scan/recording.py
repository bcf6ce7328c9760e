"""Write a step's tape, by running each of its calls on examples."""

import pickle
import random
import traceback
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from itertools import count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise.capture.scan.stand_ins import KEPT_OUTSIDE, Concrete, Layout, StandIn, on_examples
from gatewise.capture.scan.tape import Call, Entry, Follower, Outer, Run, Tape, gradient_of, mapped, returning
from gatewise.capture.torch.tracer import tensors_in
from gatewise.compat import has_storage, version_of
from gatewise.graph.cell import user_line
from gatewise.graph.symbol import NO_BRANCHES, CellError

_REFUSALS = {
    **dict.fromkeys(("__bool__", "equal", "allclose", "is_nonzero", "__contains__"), NO_BRANCHES),
    **dict.fromkeys(
        ("item", "tolist", "numpy", "__array__", "__int__", "__float__", "__complex__", "__index__"),
        "a value inside a step cannot leave torch; return it in the step's output",
    ),
    **dict.fromkeys(
        ("grad", "backward", "register_hook", "retain_grad", "requires_grad_", "__set__"),
        "a step cannot call autograd or set a tensor's attributes; use an autograd.Function",
    ),
}
_NOT_REPEATABLE = (
    "the step does something else each time that it is called; pass what changes in xs or in the carry"
)


def autocast_to(dtype: torch.dtype | None, device: torch.device) -> Any:
    return torch.autocast(device.type, dtype) if dtype else nullcontext()


class _Again(BaseException):
    """The recording has to start again, with one more call taken into the step."""


class Recorder(Run):
    """`tracked` has the positions of calls on outer tensors alone whose results the step goes on to
    change."""

    def __init__(
        self,
        examples: Sequence[Tensor],
        rows: int,
        device: torch.device,
        concrete: Concrete | None,
        source: Callable[..., Any],
        tracked: set[int],
    ) -> None:
        super().__init__(device, concrete)
        self.rows, self.source, self.tracked = rows, source, tracked
        self.values: list[Tensor] = []
        self._stand_ins: dict[int, StandIn] = {}
        with on_examples(device):
            self.tape = Tape([self._stand_in(example.clone()) for example in examples])
        # By the identity of an outer tensor: itself, its example, and the hoisted call that made its memory.
        self._examples: dict[int, tuple[Tensor, Tensor]] = {}
        self._makers: dict[int, tuple[Tensor, int]] = {}
        # For each hoisted call, the tensors that it read and those that it gave.
        self.hoisted: list[tuple[list[Tensor], list[Tensor]]] = []

    @property
    def outer_examples(self) -> list[Tensor]:
        return [self._examples[id(tensor)][1] for tensor in self.outer]

    def refusal(self, reason: str) -> CellError:
        return CellError(f"{reason}\n{self._line()}")

    def _line(self) -> str:
        frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
        inside = next((at for at, frame in enumerate(frames) if frame.name == "run"), 0)
        return user_line(reversed(frames[:inside]), self.source)

    def _stand_in(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self._stand_ins:
            self._stand_ins[id(value)] = StandIn.like(value, len(self.values), self.depth)
            self.values.append(value)
        if self._stand_ins[id(value)].size() != value.size():
            raise self.refusal(
                "a step cannot change a shape in place; write x = x.unsqueeze(...) and the like"
            )
        return self._stand_ins[id(value)]

    def _example(self, value: Any) -> Any:
        if self.is_own(value):
            if value.slot >= len(self.values) or self._stand_ins[id(self.values[value.slot])] is not value:
                raise self.refusal(KEPT_OUTSIDE)
            return self.values[value.slot]
        return self._examples[id(value)][1] if isinstance(value, Tensor) else self._plain(value)

    def _plain(self, value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return (self.concrete or int)(value)
        return float(value) if isinstance(value, torch.SymFloat) else value

    def _try(self, call: Call, args: tuple, keywords: dict[str, Any]) -> tuple[Any, bool]:
        """The result on examples, and whether it is random."""
        function, _, autocast = call.key[:3]
        layouts = [Layout.of(tensor, self.concrete) for tensor in call.outer]
        with on_examples(self.device):
            for tensor, layout in zip(call.outer, layouts, strict=True):
                if id(tensor) not in self._examples:
                    self._examples[id(tensor)] = tensor, layout.example(tensor)
            given, named = mapped((args, keywords), self._example)
            versions = [version_of(self._example(tensor)) for tensor in call.outer]
            generator = named.get("generator") or torch.default_generator
            seeds, result = _seeds(generator, self.device), None
            try:
                # A hoisted call gets real values afterwards, and can raise then.
                with autocast_to(autocast, self.device), suppress(*[Exception] * (not call.has_stand_ins)):
                    result = function(*given, **named)
                is_random = not all(map(torch.equal, seeds, _seeds(generator, self.device)))
            finally:
                generator.set_state(seeds[0])
            for tensor, version in zip(call.outer, versions, strict=True):
                if version_of(self._example(tensor)) != version:
                    self._changed_in_place(tensor)
        return result, is_random

    def _changed_in_place(self, tensor: Tensor) -> None:
        if id(tensor) not in self._makers:
            raise self.refusal("a step cannot change a tensor from outside in place; put it in the carry")
        self.tracked.add(self._makers[id(tensor)][1])
        raise _Again

    def handle(self, function: Callable[..., Any], args: tuple, keywords: dict[str, Any]) -> Any:
        call, entries = self.describe(function, args, keywords), self.tape.entries
        name = getattr(function, "__name__", "")
        if call.has_stand_ins and (name == "_is_all_true" or (name == "__bool__" and _is_validating())):
            # `torch.distributions` checks its arguments so. A kernel cannot raise, and gives NaN instead.
            entries.append(Entry(call.key, call.floats, False, [], None, True))
            return True
        if call.has_stand_ins and name in _REFUSALS:
            raise self.refusal(_REFUSALS[name])
        result, is_random = self._try(call, args, keywords)
        is_tracked = call.has_stand_ins or is_random or len(entries) in self.tracked
        if not (is_tracked or function in (returning, gradient_of) or self._counts_rows(name, result)):
            entries.append(Entry(call.key, call.floats, True, []))
            return self._hoist(function, args, keywords, call.outer)

        def marked(value: Any) -> Any:
            is_outer = isinstance(value, Tensor) and not self.is_own(value)
            return Outer(self.numbered(value)[0]) if is_outer else self._plain(value)

        outer, arguments = list(map(self.numbered, call.outer)), mapped((args, keywords), marked)
        with on_examples(self.device):
            examples = {id(self._example(tensor)) for tensor in call.outer}
            result = mapped(result, lambda own: self._stand_in(own.clone() if id(own) in examples else own))
        entries.append(Entry(call.key, call.floats, False, outer, arguments, result, self._line()))
        return mapped(result, lambda value: value)

    def _counts_rows(self, name: str, result: Any) -> bool:
        """The index in `x[arange(batch), chosen]` has to be known as a constant."""
        return (
            name == "arange"
            and result is not None
            and result.shape == (self.rows,)
            and result.dtype is torch.int64
        )

    def _hoist(
        self, function: Callable[..., Any], args: tuple, keywords: dict[str, Any], read: list[Tensor]
    ) -> Any:
        result = function(*args, **keywords)
        made = [tensor for tensor in tensors_in(result) if not any(tensor is other for other in read)]
        self.hoisted.append((read, made))
        for tensor in made:
            source = next((other for other in read if _share_memory(tensor, other)), None)
            if source is None:
                self._makers[id(tensor)] = tensor, len(self.tape.entries) - 1
            elif id(source) in self._makers:
                self._makers[id(tensor)] = tensor, self._makers[id(source)][1]
        return result

    def derived_from(self, tensors: Sequence[Tensor]) -> set[int]:
        """The numbers of the outer tensors that are among `tensors`, or are made from them."""
        found = set(map(id, tensors))
        for read, made in self.hoisted:
            found.update(map(id, made) if not found.isdisjoint(map(id, read)) else ())
        return {number for number, tensor in enumerate(self.outer) if id(tensor) in found}


def _is_validating() -> bool:
    return any(
        frame.f_globals is vars(torch.distributions.constraints) for frame, _ in traceback.walk_stack(None)
    )


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return has_storage(a) and has_storage(b) and a.untyped_storage() is b.untyped_storage()


def _seeds(generator: torch.Generator, device: torch.device) -> list[Tensor]:
    is_accelerator = device.type not in ("cpu", "meta")
    return [
        generator.get_state(),
        *([torch.get_device_module(device).get_rng_state(device)] if is_accelerator else []),
    ]


def _python_state(source: Callable[..., Any]) -> list[Any]:
    """Python's and NumPy's generators, and the numbers that `source` closes over."""
    found: list[Any] = [random.getstate(), pickle.dumps(np.random.get_state())]
    for cell in getattr(source, "__closure__", None) or ():
        with suppress(ValueError):
            found.append(repr(cell.cell_contents) if type(cell.cell_contents) in (int, float) else None)
    return found


def _hold_the_same(first: Sequence[Tensor], second: Sequence[Tensor], device: torch.device) -> bool:
    with on_examples(device):
        return all(
            a is b or not (has_storage(a) and has_storage(b)) or ((a == b) | ((a != a) & (b != b))).all()
            for a, b in zip(first, second, strict=True)
        )


def record(
    step: Callable[[Sequence[Tensor]], Any],
    source: Callable[..., Any],
    examples: Sequence[Tensor],
    rows: int,
    device: torch.device,
    concrete: Concrete | None,
) -> tuple[Recorder, Follower]:
    """A recording, and a second run that has followed it. `source` is the user's function."""
    tracked, attempts = set[int](), count(1)
    while True:
        recorder = Recorder(examples, rows, device, concrete, source, tracked)
        try:
            recorder.run(step, recorder.tape.arguments)
        except _Again:
            continue
        recorder.tape.layouts = [recorder.numbered(tensor)[1] for tensor in recorder.outer]
        before, follower = _python_state(source), Follower([recorder.tape], device, concrete)
        follower.follow(step)
        is_pure = before == _python_state(source)
        if is_pure and follower.tapes and _hold_the_same(recorder.outer, follower.outer, device):
            return recorder, follower
        # A first call may fill a cache.
        if next(attempts) > 1:
            entries = recorder.tape.entries[len(follower.floats) - 1 :] if is_pure else []
            line = next((entry.line for entry in entries if entry.line), user_line([], source))
            raise CellError(f"{_NOT_REPEATABLE}\n{line}")
        tracked = set()
