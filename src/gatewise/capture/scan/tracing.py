"""From a tape to the step of one row, with the source of each of its leaves."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatewise.backends.reference import evaluate
from gatewise.capture.assembly import FAILURES
from gatewise.capture.scan.recording import autocast_to
from gatewise.capture.scan.stand_ins import Layout, StandIn
from gatewise.capture.scan.tape import Entry, Outer, Tape, attach, gradient_of, mapped
from gatewise.capture.torch.custom_gradients import with_gradient
from gatewise.capture.torch.draws import Draw
from gatewise.capture.torch.tracer import Tracer, kind_of, tensors_in
from gatewise.compat import version_of
from gatewise.graph import build, views
from gatewise.graph.cell import MAX_NODES
from gatewise.graph.node import Node, leaf, walk
from gatewise.graph.ops import PER_SEQUENCE, Op
from gatewise.graph.passes.axes import AxisError, Resizer, Stride
from gatewise.graph.passes.dynamic_length import with_dynamic_length, with_length
from gatewise.graph.passes.mapping import unrolled
from gatewise.graph.step import Step
from gatewise.graph.strides import Shape
from gatewise.graph.symbol import CellError, Kind, Symbol

_MIXES_ROWS = (
    "a step has to treat each row of the batch alone, with the batch as the first axis of its results"
)
_DATA = Tensor.data.__get__  # type: ignore[attr-defined]


class Role(Enum):
    CARRY = auto()
    X = auto()
    OUTER = auto()
    NUMBER = auto()
    DRAW = auto()


class Source(NamedTuple):
    """Where a leaf's values come from. `part` is that of a complex tensor, and `stride` that of its rows."""

    role: Role
    number: int
    part: str = ""
    stride: Stride = None


@dataclass(frozen=True, eq=False)
class TracedStep:
    """`sources` has one for each state, input and parameter, and None for an input that only counts steps.

    A complex result takes two of the step's.
    """

    step: Step
    length: int
    sources: list[Source | None]
    layouts: Sequence[Layout]
    draws: list[Draw]
    # Those of the new carry, then those of one step's outputs.
    results: list[Layout]
    dtype: torch.dtype

    def tensors(
        self, values: Mapping[Role, Sequence[Any]], steps: int, rows: int, device: torch.device
    ) -> list[Tensor]:
        """Those of the step's job. Inputs and draws have time as their first axis."""
        step, found = self.step, []
        for node, source in zip(step.states + step.inputs + step.parameters, self.sources, strict=True):
            if source is None:
                found.append(torch.zeros(steps, rows, dtype=self.dtype, device=device))
                continue
            role, number, part, stride = source
            tensor = values[role][number]
            if role is Role.NUMBER:
                tensor = torch.full((), tensor, dtype=self.dtype, device=device)
            elif role is Role.OUTER:
                tensor = self.layouts[number].stored(tensor)
            tensor = getattr(tensor.resolve_conj(), part) if part else tensor
            if tensor.dtype is not self.dtype or tensor.device != device:
                tensor = tensor.to(device, self.dtype)
            if role is Role.DRAW:
                tensor = _rows_first(tensor, (steps,), rows, stride)
            elif node.op in PER_SEQUENCE:
                tensor = _rows_first(tensor, (), rows, stride)
            found.append(tensor)
        return found


def _rows_first(tensor: Tensor, leading: Shape, rows: int, stride: Stride) -> Tensor:
    flat = tensor.flatten(len(leading)) if tensor.dim() > len(leading) else tensor[..., None]
    if stride is None:
        return flat.unsqueeze(-2).expand(*leading, rows, flat.shape[-1])
    return flat.unflatten(-1, (-1, rows, stride)).transpose(-3, -2).flatten(-2)


class _StepTracer(Tracer):
    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[Node, Source] = {}
        # The user's line that made each node, and the line that is running.
        self.lines: dict[Node, str] = {}
        self.line = ""
        self.drawn: list[Tensor] = []

    def note(self, nodes: Sequence[Node], operation: str) -> None:
        self.lines.update(dict.fromkeys(walk(nodes, stop=self.lines.__contains__), self.line) | self.lines)

    def give(self, tensor: Tensor, op: Op, role: Role, number: int) -> list[Node]:
        """A complex tensor is two leaves, so that loops read each part in one piece."""
        nodes = []
        for part in ("real", "imag") if tensor.is_complex() else ("",):
            nodes.append(leaf(op, f"{role.name} {number} {part}", tensor.shape))
            self.sources[nodes[-1]] = Source(role, number, part)
        real, *imaginary = (views.reshape(node, tensor.shape) for node in nodes)
        self.track(tensor, Symbol(real, 0, kind_of(tensor), *imaginary))
        return nodes

    def draw(self, tensor: Tensor, draw: Draw) -> None:
        self.give(tensor, Op.FLAG, Role.DRAW, len(self.draws))
        self.draws[str(len(self.draws))] = draw

    def follow(self, func: Any, args: tuple, keywords: dict[str, Any]) -> Any:
        result = super().follow(func, args, keywords)
        if len(self.drawn) < len(self.draws):
            self.drawn.append(result.clone()[None])
        return result

    def parts(self, tensor: Tensor) -> list[Node]:
        value = self.read(tensor)
        return [value.node, value.imaginary] if value.imaginary else [value.node]


class _Replay:
    """A tape's calls on examples, under a tracer."""

    def __init__(
        self, tracer: _StepTracer, arguments: Sequence[Tensor], outer: Sequence[Tensor], device: torch.device
    ) -> None:
        self.tracer, self.outer, self.device = tracer, outer, device
        self.values = dict(enumerate(arguments))
        self._without_gradient: set[int] = set()

    def arguments(self, entry: Entry, numbers: Mapping[int, Tensor]) -> Any:
        floats = count()

        def example(value: Any) -> Any:
            if isinstance(value, float):
                return numbers.get(next(floats), value)
            if isinstance(value, Outer):
                return self.outer[value.number]
            return self.values[value.slot] if isinstance(value, StandIn) else value

        return mapped(entry.arguments, example)

    def _detached(self, value: Any) -> Any:
        is_open = isinstance(value, Tensor) and id(value) not in self._without_gradient
        return value.detach() if is_open and kind_of(value) is Kind.FLOAT else value

    def _call(self, entry: Entry, args: tuple, keywords: dict[str, Any]) -> Any:
        tracer, function = self.tracer, Tensor.detach if entry.function == _DATA else entry.function
        if function is gradient_of or function is attach:
            result = function(*args)
            if function is gradient_of:
                tracer.track_leaf(result, Op.ARGUMENT, f"gradient {len(self.values)}")
            else:
                tracer.track(result, with_gradient(*mapped(args, tracer.read)))
            return result
        with tracer, autocast_to(entry.autocast, self.device):
            if entry.keeps_gradients:
                return function(*args, **keywords)
            given, named = mapped((args, keywords), self._detached)
            pairs = zip(tensors_in((args, keywords)), tensors_in((given, named)), strict=True)
            copies = [(new, version_of(new)) for old, new in pairs if new is not old]
            result = function(*given, **named)
        if any(version_of(copy) != version for copy, version in copies):
            raise ValueError(
                "under no_grad, a step cannot change a value in place; write x + (y - x).detach()"
            )
        self._without_gradient.update(map(id, tensors_in(result)))
        return result

    def run(self, entry: Entry, numbers: Mapping[int, Tensor]) -> None:
        self.tracer.line = entry.line
        try:
            result = self._call(entry, *self.arguments(entry, numbers))
        except FAILURES as error:
            raise CellError(f"{error}\n{entry.line}") from error
        for stand_in, value in zip(tensors_in(entry.result), tensors_in(result), strict=True):
            self.values[stand_in.slot] = value  # type: ignore[attr-defined]
            self.tracer.note(self.tracer.parts(value) if self.tracer.is_tracked(value) else [], "")


class Examples(NamedTuple):
    """The values that a tape is traced on.

    `static` has the numbers of outer tensors that come from `static=`.
    """

    carry: Sequence[Tensor]
    x: Sequence[Tensor]
    outer: Sequence[Tensor]
    static: Collection[int]
    rows: int
    device: torch.device


def trace(
    tape: Tape, examples: Examples, lifted: Sequence[tuple[int, int]] = (), fixed: Collection[int] = ()
) -> TracedStep:
    """The floats at the `lifted` entries and positions become parameters, and the `fixed` outer tensors
    constants."""
    tracer, rows = _StepTracer(), examples.rows
    given = [tensor.clone() for tensor in (*examples.carry, *examples.x)]
    states = [
        n
        for at, own in enumerate(given[: len(examples.carry)])
        for n in tracer.give(own, Op.STATE, Role.CARRY, at)
    ]
    for at, tensor in enumerate(given[len(examples.carry) :]):
        tracer.give(tensor, Op.INPUT if kind_of(tensor) is Kind.FLOAT else Op.FLAG, Role.X, at)
    seeds = {node: node.size // rows for node in tracer.sources}
    outer = []
    for at, (tensor, layout) in enumerate(zip(examples.outer, tape.layouts, strict=True)):
        stored = layout.stored(tensor).clone(memory_format=torch.contiguous_format)
        if at not in fixed and stored.numel():
            # In a batch of one, nothing else shows what belongs to the row.
            tracer.give(
                stored, Op.STATIC if rows == 1 and at in examples.static else Op.PARAMETER, Role.OUTER, at
            )
        outer.append(layout.restored(stored))
    floats = [tape.entries[position].floats[at] for position, at in lifted]
    numbers = [torch.tensor(number, dtype=torch.float64) for number in floats]
    for at, number in enumerate(numbers):
        tracer.give(number, Op.PARAMETER, Role.NUMBER, at)

    replay = _Replay(tracer, given, outer, examples.device)
    for position, entry in enumerate(tape.entries[:-1]):
        if entry.arguments is not None:
            replay.run(
                entry,
                {at: own for (where, at), own in zip(lifted, numbers, strict=True) if where == position},
            )
    results, last_line = tensors_in(replay.arguments(tape.entries[-1], {})), tape.entries[-1].line
    try:
        roots = [part for tensor in results for part in tracer.parts(tensor)]
        sources = dict(tracer.sources)
        if rows > 1:
            states, roots, sources = _one_row(states, roots, seeds, sources, rows)
    except AxisError as error:
        raise CellError(f"{_MIXES_ROWS}\n{tracer.lines.get(error.node) or last_line}") from error
    except ValueError as error:
        raise CellError(f"{error}\n{last_line}") from error
    step, length, listed = _as_step(states, unrolled(roots), sources)
    if len(walk(step.roots)) > MAX_NODES:
        raise CellError(f"a step has more than the limit of {MAX_NODES:,} operations\n{last_line}")
    types = {tensor.dtype for tensor in (*given, *outer, *results)}
    dtype = torch.float64 if types & {torch.float64, torch.complex128} else torch.float32
    layouts = [Layout.of(tensor, None) for tensor in results]
    traced = TracedStep(step, length, listed, tape.layouts, list(tracer.draws.values()), layouts, dtype)

    values = {Role.CARRY: examples.carry, Role.X: [x[None] for x in examples.x], Role.OUTER: examples.outer}
    is_rounded = any(own.dtype.itemsize < 4 for own in replay.values.values() if own.is_floating_point())
    if not _agrees(
        traced,
        values | {Role.NUMBER: floats, Role.DRAW: tracer.drawn},
        results,
        rows,
        0.2 if is_rounded else 0.01,
    ):
        raise CellError(f"gatewise would compute other values for this step than torch does\n{last_line}")
    return traced


def _one_row(
    states: Sequence[Node],
    roots: Sequence[Node],
    seeds: Mapping[Node, int],
    sources: Mapping[Node, Source],
    rows: int,
) -> tuple[list[Node], list[Node], dict[Node, Source]]:
    """An outer tensor or a draw shows that it has rows where it meets those of the carry or the input."""
    found: dict[Node, Source] = {}

    def rename(node: Node, stride: Stride, shape: Shape) -> Node:
        op = Op.STATIC if node.op is Op.PARAMETER and stride is not None else node.op
        new = leaf(op, f"{node.name} {stride}", shape)
        found[new] = sources[node]._replace(stride=stride)
        return new

    resizer = Resizer([*states, *roots], seeds, rows, 1, rename).checked()
    own = [resizer.get(node, node.size // rows) for node in (*states, *roots)]
    return [node.base for node in own[: len(states)]], own[len(states) :], found


def _as_step(
    states: Sequence[Node], roots: Sequence[Node], sources: Mapping[Node, Source]
) -> tuple[Step, int, list[Source | None]]:
    """With names that depend on no size, so that other batches and lengths give the same step."""
    read = [node for node in walk(roots) if node in sources]
    per_step = [node for node in read if node.op in (Op.INPUT, Op.FLAG)] or [leaf(Op.FLAG, "steps", ())]
    inputs = per_step + [node for node in read if node.op is Op.STATIC]
    parameters = [node for node in read if node.op is Op.PARAMETER]
    named = {
        node: leaf(node.op, f"{prefix}{at}", node.shape)
        for prefix, nodes in (("carry", states), ("x", inputs), ("weight", parameters))
        for at, node in enumerate(nodes)
    }
    results = tuple(map(views.squeeze, build.substitute(roots, named)))
    leaves = (tuple(map(named.__getitem__, nodes)) for nodes in (inputs, states, parameters))
    step = Step(*leaves, results[len(states) :], results[: len(states)], (0.0,) * len(states))  # type: ignore[call-arg,arg-type]
    step, length = with_dynamic_length(step)
    return (
        _interned(tuple(vars(step).values())),
        length,
        list(map(sources.get, (*states, *inputs, *parameters))),
    )


@lru_cache(maxsize=512)
def _interned(fields: tuple) -> Step:
    """Kernels are found by the identity of their step."""
    return Step(*fields)


def _agrees(
    traced: TracedStep,
    values: Mapping[Role, Sequence[Any]],
    results: Sequence[Tensor],
    rows: int,
    tolerance: float,
) -> bool:
    """Whether the graph gives what torch gave. Rounding may tip a threshold, so a few elements may differ."""
    step, device = with_length(traced.step, traced.length), results[0].device
    leaves, tensors = step.states + step.inputs + step.parameters, traced.tensors(values, 1, rows, device)
    known = {n: own.reshape((rows,) * n.batched + n.shape) for n, own in zip(leaves, tensors, strict=True)}
    evaluate(walk(step.roots), known, tensors[len(step.states)])
    expected = [part for own in results for part in ((own.real, own.imag) if own.is_complex() else (own,))]
    for node, theirs in zip(step.updates + step.outputs, expected, strict=True):
        ours = known[node].expand(rows, *node.shape).reshape(theirs.shape)
        theirs = theirs.resolve_neg().to(ours.dtype)
        scale = theirs.abs().nan_to_num(0, 0).max().clamp(min=0.01)
        if (((ours - theirs).abs() > tolerance * scale) & theirs.isfinite()).float().mean() > 0.25:
            return False
    return True
