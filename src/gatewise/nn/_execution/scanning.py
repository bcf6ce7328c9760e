"""A call of `scan` with all its checks: from nested arguments to a job, and back."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatewise.backends.batch import Batch
from gatewise.capture.scan.cache import Captured, Loop, capture
from gatewise.capture.scan.tracing import Role, TracedStep
from gatewise.capture.torch.draws import draw_steps
from gatewise.capture.torch.tracer import is_tracing, kind_of, tensors_in
from gatewise.compat import has_storage, hint_of, is_placeholder, pytree, untraced
from gatewise.graph.cell import user_line
from gatewise.graph.node import walk
from gatewise.graph.ops import Op
from gatewise.graph.passes.dynamic_length import with_length
from gatewise.graph.passes.options import with_padding, with_resets
from gatewise.graph.step import Step
from gatewise.graph.symbol import CellError, Kind
from gatewise.nn._execution.launch.dispatch import launch_for
from gatewise.nn._execution.launch.job import Job
from gatewise.nn._execution.options import check_backend
from gatewise.nn._execution.precision import asks_for_bfloat16
from gatewise.nn._execution.sequences import Sequences, SymbolicBatch
from gatewise.nn._torch.operators import OperatorLaunch


class ScanOptions(NamedTuple):
    lengths: Any
    resets: Tensor | None
    reverse: bool
    steps: int | None
    backend: str | None


class Tree(NamedTuple):
    """The structure of nested tensors, and which of its leaves are None."""

    spec: Any
    absent: tuple[bool, ...]

    def filled(self, tensors: Sequence[Any]) -> Any:
        if self.spec is Tensor or self.spec is tuple:
            return tensors[0] if self.spec is Tensor else tuple(tensors)
        given = iter(tensors)
        return pytree.tree_unflatten([None if absent else next(given) for absent in self.absent], self.spec)


def flatten(value: Any, name: str) -> tuple[list[Tensor], Tree]:
    # torch's trees would take a third of a short call.
    if isinstance(value, Tensor):
        return [value], Tree(Tensor, (False,))
    if type(value) is tuple and all(isinstance(own, Tensor) for own in value):
        return list(value), Tree(tuple, (False,) * len(value))
    leaves, spec = pytree.tree_flatten(value)
    for own in leaves:
        if own is not None and not isinstance(own, Tensor):
            raise TypeError(f"{name} holds tensors, in tuples, lists or dicts, not a {type(own).__name__}")
    return [own for own in leaves if own is not None], Tree(spec, tuple([own is None for own in leaves]))


def ordered_like(value: Any, model: Any) -> Any:
    """`value` in the containers of `model`: a loop does not mind a list for a tuple, or the order of keys."""
    if isinstance(model, dict) and isinstance(value, dict) and model.keys() == value.keys():
        return type(model)([(key, ordered_like(value[key], model[key])) for key in model])
    if isinstance(model, tuple | list) and isinstance(value, tuple | list) and len(model) == len(value):
        parts = [ordered_like(part, like) for part, like in zip(value, model, strict=True)]
        return type(model)(*parts) if hasattr(model, "_fields") else type(model)(parts)
    return value


class _Structure:
    """A `Tree` as one leaf of a tape."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Structure) and self.tree == other.tree


def _sizes(carry: Sequence[Tensor], xs: Sequence[Tensor], steps: int | None) -> tuple[int, int]:
    """Of time and of the batch."""
    if not xs and (steps is None or not carry):
        raise ValueError("without xs, scan needs a carry and steps=")
    if any(x.dim() < 2 for x in xs) or any(state.dim() < 1 for state in carry):
        raise ValueError("init has to be (batch, ...), and xs (time, batch, ...)")
    steps, rows = xs[0].shape[0] if steps is None else steps, (xs[0].shape[1] if xs else carry[0].shape[0])
    for name, tensors, leading in (("xs", xs, (steps, rows)), ("init", carry, (rows,))):
        for tensor in tensors:
            if tensor.shape[: len(leading)] != leading:
                axes = ", ".join(map(str, leading))
                raise ValueError(
                    f"{name} has to be ({axes}, ...), with time before the batch, not {tuple(tensor.shape)}"
                )
    return steps, rows


@untraced
def run_scan(
    step: Callable[..., Any], init: Any, xs: Any, static: Any, options: ScanOptions
) -> tuple[Any, Any]:
    check_backend(options.backend)
    if torch.jit.is_tracing():
        raise RuntimeError("torch.jit.trace cannot follow gatewise.scan; use torch.export")
    (carry, carry_tree), (inputs, input_tree) = flatten(init, "init"), flatten(xs, "xs")
    steps, rows = _sizes(carry, inputs, options.steps)
    fixed, like = () if static is None else (static,), (*inputs, *carry)[0]
    if any(tensor.device != like.device for tensor in (*inputs, *carry)):
        raise RuntimeError("init and xs have to be on one device")

    def body(given: Sequence[Tensor]) -> tuple:
        result = step(carry_tree.filled(given[: len(carry)]), input_tree.filled(given[len(carry) :]), *fixed)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise CellError(
                f"a step returns a pair: the next carry, and its output or None\n{user_line([], step)}"
            )
        new, tree = flatten(ordered_like(result[0], init), "the carry")
        outputs, output_tree = flatten(result[1], "a step's output")
        if tree != carry_tree:
            raise CellError(
                f"the carry that a step returns has to be nested as init is\n{user_line([], step)}"
            )
        _check_results(given[: len(carry)], new, outputs, given[0].shape[0], step)
        return _Structure(output_tree), *new, *outputs

    if rows == 0:
        structure, *results = body([*carry, *(x.new_empty(x.shape[1:]) for x in inputs)])
        return init, structure.tree.filled([y.new_empty(steps, *y.shape) for y in results[len(carry) :]])
    tensors = [] if static is None else tensors_in(static)
    loop = Loop(body, step, carry, inputs, tensors, rows, like.device)
    captured = _capture_symbolic(loop) if any(map(is_placeholder, (*carry, *inputs))) else capture(loop)
    finals, outputs = _run(captured, loop, steps, options)
    return carry_tree.filled(finals), captured.structure.tree.filled(outputs)


def _check_results(
    old: Sequence[Tensor], new: Sequence[Tensor], outputs: Sequence[Tensor], rows: int, step: Any
) -> None:
    for before, after in zip(old, new, strict=True):
        if before.shape != after.shape or (
            before.dtype != after.dtype
            and (kind_of(before), before.is_complex()) != (kind_of(after), after.is_complex())
        ):
            raise CellError(
                f"the carry goes from {before.dtype} {tuple(before.shape)} to {after.dtype} "
                f"{tuple(after.shape)}; init has to be as the step returns it\n{user_line([], step)}"
            )
    for output in outputs:
        if output.shape[:1] != (rows,):
            raise CellError(
                f"an output of shape {tuple(output.shape)} does not have the batch as its first axis; "
                f"a step cannot mix rows\n{user_line([], step)}"
            )


def _capture_symbolic(loop: Loop) -> Captured:
    """The size of the batch stays open if two sizes give the same step. All other sizes become constants."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    def with_rows(rows: int) -> Captured:
        return capture(
            loop,
            lambda size: (
                rows if not isinstance(size, int) and statically_known_true(size == loop.rows) else int(size)
            ),
        )

    captured = with_rows(hint_of(loop.rows))
    if not isinstance(loop.rows, int):
        try:
            is_open = with_rows(hint_of(loop.rows) + 1).traced.step is captured.traced.step
        except (RuntimeError, ValueError):
            is_open = False
        if not is_open or captured.traced.draws:
            int(loop.rows)
    return captured


@lru_cache(maxsize=256)
def _with_options(step: Step, resets: bool, padding: bool) -> Step:
    step = with_resets(step, given=Op.STATIC) if resets else step
    return with_padding(step) if padding else step


def _check_integers(traced: TracedStep, given: dict[Role, Sequence[Any]], has_padding: bool) -> None:
    """Kernels hold integers as floats, and cannot raise for an index out of range."""
    step, largest = traced.step, round(2 / torch.finfo(traced.dtype).eps)
    for node, source in zip(step.states + step.inputs + step.parameters, traced.sources, strict=True):
        tensor = (
            given[source.role][source.number]
            if source and source.role in (Role.CARRY, Role.X, Role.OUTER)
            else None
        )
        if (
            tensor is None
            or kind_of(tensor) is not Kind.INTEGER
            or not (has_storage(tensor) and tensor.numel())
            or is_tracing()
        ):
            continue
        low, high = (own.item() for own in torch.aminmax(tensor))
        if max(-low, high) > largest:
            raise ValueError(
                f"integers in a scan in {traced.dtype} go up to {largest:,}, not {max(low, high, key=abs):,}"
            )
        tables = [n.args[0] for n in walk(step.roots) if n.op is Op.GATHER and n.args[1] is node]
        if tables and not has_padding and not 0 <= low <= high < tables[0].shape[0]:
            raise IndexError(
                f"index {low if low < 0 else high} is out of range for {tables[0].shape[0]} entries"
            )


def _run(
    captured: Captured, loop: Loop, steps: int, options: ScanOptions
) -> tuple[list[Tensor], list[Tensor]]:
    traced, rows, device = captured.traced, loop.rows, loop.device
    drawn = draw_steps(traced.draws, steps, device) if traced.draws else []
    given: dict[Role, Sequence[Any]] = {
        Role.CARRY: loop.carry,
        Role.X: loop.xs,
        Role.OUTER: captured.outer,
        Role.NUMBER: captured.numbers,
        Role.DRAW: [own.flip(0) for own in drawn] if options.reverse else drawn,
    }
    if not all(map(Tensor.is_floating_point, (*loop.carry, *loop.xs, *captured.outer))):
        _check_integers(traced, given, options.lengths is not None)
    tensors, count = traced.tensors(given, steps, rows, device), len(traced.step.states)
    batch, unpadded = _batch(tensors[count], tensors, options)
    step = _with_options(traced.step, options.resets is not None, unpadded is not None)
    added = {"resets.": _reset_flags(options, tensors[count]), "unpadded.": unpadded}
    added |= {f"reset_state.{node.name}": own for node, own in zip(step.states, tensors, strict=False)}
    known = len(traced.step.inputs)
    tensors[count + known : count + known] = [added[node.name] for node in step.inputs[known:]]  # type: ignore[misc]

    like = next((own for own in (*loop.xs, *loop.carry) if own.is_floating_point()), tensors[count])
    job = Job(
        step,
        batch,
        1,
        [own.shape for own in tensors[:count]],
        asks_for_bfloat16(like),
        traced.length,
        options.reverse,
    )
    if isinstance(batch, SymbolicBatch):
        # An operator's states have an axis for the directions.
        job = job._replace(step=with_length(step, traced.length), length=0)
        results = OperatorLaunch(job)([*(state[None] for state in tensors[:count]), *tensors[count:]])
    else:
        results = launch_for(job, tensors, options.backend)(tensors)
    parts, found = iter((*results[len(step.outputs) :], *results[: len(step.outputs)])), []
    for at, layout in enumerate(traced.results):
        shape = (*[steps] * (at >= len(loop.carry)), rows, *layout.shape[1:])
        value = torch.complex(next(parts), next(parts)) if layout.dtype.is_complex else next(parts)
        found.append((value if value.shape == shape else value.reshape(shape)).to(layout.dtype))
    return found[: len(loop.carry)], found[len(loop.carry) :]


def _batch(x: Tensor, tensors: Sequence[Tensor], options: ScanOptions) -> tuple[Any, Tensor | None]:
    """Also flags for the real steps, if the batch has to run over its padding."""
    lengths, is_deferred = options.lengths, is_tracing() or any(map(is_placeholder, tensors))
    if lengths is None and not is_deferred:
        return Batch.dense((x.shape[0], x.shape[1]), False), None
    frames = x.new_empty(x.shape[0], x.shape[1], 0)
    sequences = Sequences(frames, lengths, False, "scan", defer=not options.backend)
    hidden = sequences.unpadded
    return sequences.batch, hidden if hidden is None else hidden.to(x.dtype).view(x.shape[:2])


def _reset_flags(options: ScanOptions, x: Tensor) -> Tensor | None:
    """Backwards, a segment starts just before the next one's flag."""
    if options.resets is None:
        return None
    resets = torch.as_tensor(options.resets, device=x.device)
    if resets.shape != x.shape[:2]:
        raise ValueError(
            f"resets has to be (time, batch), here {tuple(x.shape[:2])}, not {tuple(resets.shape)}"
        )
    return ((resets.roll(-1, 0) if options.reverse else resets) != 0).to(x.dtype)
