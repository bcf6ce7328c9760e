"""The traced form of a step as it is now: from a known tape if the step still follows one, or else anew."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from gatewise.capture.scan.recording import Recorder, record
from gatewise.capture.scan.stand_ins import Concrete, Layout, on_examples
from gatewise.capture.scan.tape import AnyFloat, Follower, Tape
from gatewise.capture.scan.tracing import Examples, TracedStep, trace
from gatewise.capture.torch.tracer import kind_of, tensors_in
from gatewise.compat import has_storage
from gatewise.graph.symbol import CellError, Kind

_MOST_TAPES = 64


class Loop(NamedTuple):
    """A call of `scan`. `body` takes the carry's and one step's tensors, and calls the user's `source`."""

    body: Callable[[Sequence[Tensor]], Any]
    source: Callable[..., Any]
    carry: Sequence[Tensor]
    xs: Sequence[Tensor]
    static: Sequence[Tensor]
    rows: int
    device: torch.device


class Captured(NamedTuple):
    """A step with the values that it has from outside in this call, and the structure of its output."""

    traced: TracedStep
    outer: Sequence[Tensor]
    numbers: Sequence[float]
    structure: Any


class _Traced(NamedTuple):
    traced: TracedStep
    lifted: Sequence[tuple[int, int]]
    # The outer tensors that are constants in it, by their numbers.
    fixed: dict[int, Tensor]


_traced: WeakKeyDictionary[Tape, _Traced] = WeakKeyDictionary()


@lru_cache(maxsize=512)
def _tapes(key: tuple) -> list[Tape]:
    """Newest first. The key only narrows the search: a tape compares all that matters."""
    return []


def _code_of(function: Any) -> Any:
    function = getattr(function, "func", function)
    return getattr(function, "__code__", type(function))


def capture(loop: Loop, concrete: Concrete | None = None) -> Captured:
    """With `concrete`, sizes may be symbols."""
    shapes = [(own.shape, own.dtype) for own in (*loop.carry, *loop.static)]
    shapes += [(own.shape[1:], own.dtype) for own in loop.xs]
    tapes = (
        [] if concrete else _tapes((_code_of(loop.source), len(loop.carry), loop.rows, loop.device, *shapes))
    )
    follower = Follower(list(tapes), loop.device, concrete)
    if tapes and tapes[0].arguments and tapes[0].arguments[0].depth != follower.depth:
        follower.tapes = []
    follower.follow(loop.body)
    tape = next((own for own in follower.tapes if _has_values(follower.outer, _traced[own].fixed)), None)
    if tape is None:
        tape, follower = _record(loop, concrete, tapes)
        tapes[:] = [tape, *tapes[: _MOST_TAPES - 1]]
    traced, lifted, _ = _traced[tape]
    numbers = [follower.floats[position][at] for position, at in lifted]
    return Captured(traced, follower.outer, numbers, tape.entries[-1].arguments[0][0])


def _has_values(outer: Sequence[Tensor], fixed: dict[int, Tensor]) -> bool:
    return all(has_storage(outer[at]) and torch.equal(outer[at], known) for at, known in fixed.items())


def _record(loop: Loop, concrete: Concrete | None, known: Sequence[Tape]) -> tuple[Tape, Follower]:
    size = concrete or int
    rows, has_steps = size(loop.rows), [has_storage(own) and len(own) > 0 for own in loop.xs]
    layouts = [Layout(tuple(map(size, own.shape)), own.dtype, own.device, None) for own in loop.carry]
    layouts += [Layout(tuple(map(size, own.shape[1:])), own.dtype, own.device, None) for own in loop.xs]
    with on_examples(loop.device):
        given = [
            *loop.carry,
            *(own[0] if real else None for own, real in zip(loop.xs, has_steps, strict=True)),
        ]
        first = [layout.example(tensor).contiguous() for layout, tensor in zip(layouts, given, strict=True)]
    recorder, follower = record(loop.body, loop.source, first, rows, loop.device, concrete)
    tape, count = recorder.tape, len(loop.carry)
    changed = next(filter(None, map(tape.changed_floats, known)), [])
    indices = [
        at for at, own in enumerate(recorder.outer) if kind_of(own) is not Kind.FLOAT and has_storage(own)
    ]
    with on_examples(loop.device):
        static, outer = recorder.derived_from(loop.static), recorder.outer_examples
        examples = Examples(
            _second_carry(recorder, first[:count]), first[count:], outer, static, rows, loop.device
        )
        lifted = [(position, at) for position, at in changed if not tape.entries[position].is_hoisted]
        constants = {at: outer[at] for at in indices if _may_be_constant(outer[at], rows)}
        _traced[tape] = _first_that_works(tape, examples, lifted, constants)
    for position, at in changed:
        if tape.entries[position].is_hoisted or _traced[tape].lifted:
            tape.entries[position].floats[at] = AnyFloat()
    return tape, follower


def _second_carry(recorder: Recorder, first: Sequence[Tensor]) -> list[Tensor]:
    """The carry after one step: the first is often zeros, on which any graph agrees with torch."""
    returned = tensors_in(recorder.tape.entries[-1].arguments)
    if len(returned) < len(first) or recorder.tape.entries[-1].outer:
        return list(first)
    values = (recorder.values[own.slot] for own in returned)  # type: ignore[attr-defined]
    return [new.to(old.dtype).contiguous() for old, new in zip(first, values, strict=False)]


def _may_be_constant(index: Tensor, rows: int) -> bool:
    """Integers with a value for each row are data, unless they count the rows."""
    return index.shape[:1] != (rows,) or index.flatten().tolist() == list(range(rows))


def _first_that_works(
    tape: Tape, examples: Examples, lifted: Sequence[tuple[int, int]], constants: dict[int, Tensor]
) -> _Traced:
    """The less is constant, the less is compiled again. But some operators take only constants."""
    attempts = list(product([lifted, []] if lifted else [[]], [{}, constants] if constants else [constants]))
    for own, fixed in attempts[:-1]:
        with suppress(CellError):
            return _Traced(trace(tape, examples, own, fixed), own, fixed)
    return _Traced(trace(tape, examples, *attempts[-1]), *attempts[-1])
