"""Turn a torch module into a `Model`: by an example of its inputs, or by trying the usual layouts."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gatewise.capture import calls
from gatewise.capture.assembly import (
    FAILURES,
    Assembly,
    ObstacleError,
    first_that_streams,
    furthest,
    unused_name,
)
from gatewise.capture.calls import Array, State, TracedCall
from gatewise.capture.checking import Source, check_against_source
from gatewise.capture.roles import Roles
from gatewise.capture.torch import module_state
from gatewise.capture.torch.caller import Caller, cause_of, parameters_of
from gatewise.capture.torch.module_state import Snapshot, snapshot
from gatewise.capture.torch.module_tracer import ModuleTracer, NoEscapes, class_name
from gatewise.capture.torch.tracer import as_array, kind_of, tensors_in, without_kernels
from gatewise.compat import plain_operators, pytree
from gatewise.errors import InputError
from gatewise.graph import build, views
from gatewise.graph.node import Node, leaf
from gatewise.graph.ops import Op
from gatewise.graph.strides import Shape
from gatewise.graph.symbol import Kind, Symbol
from gatewise.runtime.model import Model, UnsupportedError

_TYPES = {Kind.BOOL: "bool", Kind.INTEGER: "int64", Kind.FLOAT: "float32"}
# The sizes of the batch and of time in two trials.
_TRIALS = ((2, 9), (3, 13))


class _Input(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    batch_axis: int | None = None
    time_axis: int | None = None
    samples: int = 1

    @property
    def steps(self) -> int:
        return 1 if self.time_axis is None else self.shape[self.time_axis] // self.samples

    def random(self, like: Tensor) -> Tensor:
        values = torch.rand(self.shape) + 0.5 if self.dtype.is_floating_point else torch.zeros(self.shape)
        return values.to(like.device, like.dtype if self.dtype.is_floating_point else self.dtype)


class _Attribute(NamedTuple):
    """One that changes from call to call: at the start, if it was there, and after a few calls."""

    path: str
    start: Snapshot | None
    now: Snapshot

    def tensors(self) -> Iterator[tuple[str, Tensor, np.ndarray]]:
        """Each with its name as a state, and its initial value."""
        leaves = self.now.leaves
        known = self.start.leaves if self.start and self.start.spec == self.now.spec else [None] * len(leaves)
        for at, (before, tensor) in enumerate(zip(known, leaves, strict=True)):
            if isinstance(tensor, Tensor):
                name = self.path.removeprefix("module.") + f".{at}" * (len(leaves) > 1)
                if self.path == "fed" and all(isinstance(own, Tensor) for own in self.now.value().values()):
                    name = list(self.now.value())[at]
                elif self.path == "fed":
                    name = "hc"[at] if len(leaves) <= 2 else f"state.{at}"
                start = torch.zeros_like(tensor)
                if isinstance(before, Tensor) and before.numel() and before.dim() <= tensor.dim():
                    start.copy_(before)
                yield name, tensor, as_array(start).astype(np.float32)


class _Reader:
    def __init__(self, module: nn.Module, roles: Roles, weights: dict[str, np.ndarray], prefix: str) -> None:
        self.module, self.roles, self.weights, self.prefix = module, roles, weights, prefix
        self.constants, self.starts = dict(roles.constants), dict[str, Any]()
        # Attributes that hold a Python number which changes. While it is traced, a module has tensors there.
        self.counters: list[str] = []
        self.like = next((own for own in module.parameters() if own.is_floating_point()), torch.zeros(()))
        self.label = f"{class_name(module)} {prefix}".rstrip(". ")

    def _plain_caller(self) -> Caller:
        return Caller(self.module, self.constants, self.roles.state, self.starts)

    def _caller(self) -> Caller:
        caller = self._plain_caller()
        for path in self.counters:
            module_state.write(caller, path, torch.tensor(module_state.read(caller, path)))
        return caller

    def _states(self, inputs: Mapping[str, _Input]) -> tuple[Caller, dict[str, _Attribute]]:
        """A caller that is under way, and each attribute that its calls change."""
        caller = self._caller()
        taken = [snapshot(caller)]
        for _ in range(3):
            caller({name: own.random(self.like) for name, own in inputs.items()})
            taken.append(snapshot(caller))
        start, first, _, last = taken
        changing = [
            path
            for path, now in last.items()
            if not all(path in own and own[path].equals(now) for own in taken[1:3])
        ]
        counters = [path for path in changing if path in start and module_state.is_number(caller, path)]
        if counters and not self.counters:
            self.counters = counters
            return self._states(inputs)
        for path in changing:
            if path not in first or first[path].outline != last[path].outline:
                reason = "it changes from call to call, and is not a fixed set of tensors"
                raise ObstacleError([(f"the attribute {path.removeprefix('module.')}", reason)], calls.RAN)
        return caller, {path: _Attribute(path, start.get(path), last[path]) for path in changing}

    def _traced_call(
        self,
        caller: Caller,
        inputs: Mapping[str, _Input],
        assembly: Assembly,
        attributes: Iterable[_Attribute],
        *,
        is_first: bool,
    ) -> tuple[list[Symbol], list[Node]]:
        """The outputs, and the tensors of the `attributes` afterwards.

        The first call finds those as they are.
        """
        tracer = ModuleTracer(caller.module, assembly, self.prefix)
        given = {name: own.random(self.like) for name, own in inputs.items()}
        for name, tensor in given.items():
            tracer.track_leaf(tensor, Op.INPUT, name)
        for attribute in () if is_first else attributes:
            for name, tensor, _ in attribute.tensors():
                tracer.track_leaf(tensor, Op.STATE, name)
            module_state.write(caller, attribute.path, attribute.now.value())
        with ExitStack() as stack:
            tracer.watch(caller.module, stack)
            with NoEscapes(tracer), tracer:
                returned = caller(given)
        if any(tensor.is_complex() for tensor in returned):
            tracer.obstacle("its output", "a stream's outputs are real; return torch.view_as_real of it")
        after = tensors_in([module_state.read(caller, attribute.path) for attribute in attributes])
        return list(map(tracer.read, returned)), list(map(tracer.read_real, after))

    def _trace(self, inputs: Mapping[str, _Input], *, flags_first_call: bool) -> tuple[TracedCall, bool]:
        """Also whether the module keeps anything from one call to the next."""
        caller, changing = self._states(inputs)
        extras, attributes = caller.setup.extras, list(changing.values())
        inputs = dict(inputs) | {
            name: _Input(extra.shape, self.like.dtype, None, extra.time_axis)
            for name, extra in extras.items()
        }
        first = next(iter(inputs.values()))
        rows = 1 if first.batch_axis is None else first.shape[first.batch_axis]
        steps = max(own.steps for own in inputs.values())
        assembly, states = Assembly(self.weights), dict[str, State]()
        assembly.is_approximate = self.like.element_size() < 4
        if steps > 1:
            # The first call on a sequence shows all: its recurrences and its padding become the states.
            with views.at_a_trial_length():
                outputs, _ = self._traced_call(self._caller(), inputs, assembly, (), is_first=True)
            nodes = [output.node for output in outputs]
        else:
            outputs, updates = self._traced_call(caller, inputs, assembly, attributes, is_first=False)
            nodes = [output.node for output in outputs]
            if flags_first_call:
                opening = self._traced_call(self._caller(), inputs, assembly, attributes, is_first=True)
                started = leaf(Op.STATE, "started", ())
                nodes, updates = (
                    [build.apply(Op.WHERE, started, *pair) for pair in zip(later, own, strict=True)]
                    for later, own in ((nodes, [output.node for output in opening[0]]), (updates, opening[1]))
                )
                states[f"{self.prefix}started"] = State(started, views.constant(1), np.zeros(()))
            kept = [own for attribute in attributes for own in attribute.tensors()]
            for (name, _, start), update in zip(kept, updates, strict=True):
                states[unused_name(self.prefix + name, states)] = State(
                    leaf(Op.STATE, name, start.shape), update, start
                )
        arrays = {
            name: Array(
                leaf(Op.INPUT, name, own.shape),
                own.shape,
                _TYPES[kind_of(torch.empty(0, dtype=own.dtype))],
                extras[name].default if name in extras else None,
            ).along(own.batch_axis, own.time_axis if steps > 1 else None, steps)
            for name, own in inputs.items()
        }
        returned = {
            f"output{at or ''}": Array(node, node.shape, _TYPES[own.kind])
            for at, (node, own) in enumerate(zip(nodes, outputs, strict=True))
        }
        if self.roles.example is None or steps > 1:
            returned = {name: own for name, own in returned.items() if own.node.batched} or returned
            proper = {name: own for name, own in returned.items() if not assembly.is_state(own.node)}
            returned = proper or dict(list(returned.items())[:1])
        if not returned:
            raise UnsupportedError("it returns no tensor")
        return TracedCall(assembly, arrays, returned, states, rows, steps), bool(attributes)

    def _source(self, names: Sequence[str], inputs: Mapping[str, _Input]) -> Source:
        caller = self._plain_caller()

        def source(arrays: Mapping[str, np.ndarray]) -> list[np.ndarray]:
            types = {name: own.dtype for name, own in inputs.items() if not own.dtype.is_floating_point}
            returned = caller(
                {
                    name: torch.from_numpy(own).to(self.like.device, types.get(name, self.like.dtype))
                    for name, own in arrays.items()
                }
            )
            return [as_array(returned[int(name.removeprefix("output") or 0)]) for name in names]

        return source

    def attempt(self, trials: Sequence[Mapping[str, _Input]], *, flags_first_call: bool = False) -> Model:
        models = []
        for inputs in trials:
            try:
                whole, remembers = self._trace(inputs, flags_first_call=flags_first_call)
            except UnsupportedError:
                raise
            except FAILURES as error:
                raise ObstacleError([(self.label, f"calling it fails: {cause_of(error)}")], 0) from error
            call = calls.one_frame(whole)
            models.append(calls.as_model(call, shaped=self.roles.example is not None))
        calls.require_same(models[0], models[-1])
        try:
            count = 5 if call.steps == 1 else 2 if remembers else 1
            check_against_source(models[-1], call, partial(self._source, list(call.outputs), inputs), count)
        except ObstacleError:
            # A state that starts as None may be treated otherwise than zeros would.
            if flags_first_call or call.steps > 1 or not whole.states:
                raise
            return self.attempt(trials, flags_first_call=True)
        return models[0]

    def _frame_by_frame(self, frame: Mapping[str, _Input], sequence: Mapping[str, _Input]) -> Model:
        """For a module that loops over time in Python, or whose cache is no plain padding.

        If it carries its state from call to call, a call on one frame is its step.
        """
        model, steps = self.attempt([frame]), max(own.steps for own in sequence.values())
        returned = self._plain_caller()({name: own.random(self.like) for name, own in sequence.items()})
        axes = [
            next((axis for axis, size in enumerate(own.shape) if size != port.shape[axis]), None)
            for port, own in zip(model.outputs, returned, strict=True)
        ]
        model = replace(
            model,
            inputs=tuple(port._replace(time_axis=sequence[port.name].time_axis) for port in model.inputs),
            outputs=tuple(
                port._replace(time_axis=axis) for port, axis in zip(model.outputs, axes, strict=True)
            ),
        )
        inputs, outputs = (
            {
                port.name: Array(node, tuple(own.shape), port.dtype).along(None, port.time_axis, steps)
                for port, node, own in zip(*side, strict=True)
            }
            for side in (
                (model.inputs, model.step.inputs, sequence.values()),
                (model.outputs, model.step.outputs, returned),
            )
        )
        call = TracedCall(Assembly(), inputs, outputs, steps=steps)
        check_against_source(model, call, partial(self._source, list(outputs), sequence), 2)
        return model

    def by_example(self, batch: int) -> Model:
        names = list(parameters_of(self.module))
        example, starts = self.roles.named_example(names)
        self.starts = pytree.tree_map_only(np.ndarray, torch.tensor, starts)
        self.constants |= {
            name: value for name, value in example.items() if not isinstance(value, Tensor | np.ndarray)
        }
        tensors = {
            name: torch.as_tensor(value) for name, value in example.items() if name not in self.constants
        }
        if not tensors:
            raise InputError("example has to hold at least one array")
        shapes = calls.of_one_row({name: tuple(own.shape) for name, own in tensors.items()}, batch, starts)
        time = self.roles.time_axes(shapes)

        def of_length(samples: Mapping[str, int], steps: int) -> dict[str, _Input]:
            def one(name: str, own: int) -> _Input:
                shape = tuple(steps * own if axis == time[name] else n for axis, n in enumerate(shapes[name]))
                return _Input(shape, tensors[name].dtype, None, time[name], own)

            return {name: one(name, samples.get(name, 1)) for name in shapes}

        def attempt(samples: Mapping[str, int]) -> Model:
            trials = [of_length(samples, steps) for _, steps in _TRIALS]
            try:
                return self.attempt(trials if samples else trials[:1])
            except ObstacleError as failure:
                if samples and failure.progress:
                    with suppress(*FAILURES):
                        return self._frame_by_frame(of_length(samples, 1), trials[0])
                raise

        return first_that_streams(attempt, self.roles.frame_lengths(shapes))

    def _layouts(self, size: int | None) -> Iterator[Callable[[int, int], _Input]]:
        """Each takes the rows and the steps. Without a size, frames are token ids."""
        dtype, features = (torch.int64, ()) if size is None else (torch.float32, (size,))
        yield lambda rows, steps: _Input((steps, rows, *features), dtype, 1, 0)
        yield lambda rows, steps: _Input((rows, steps, *features), dtype, 0, 1)
        if size is not None:
            yield lambda rows, steps: _Input((rows, size, steps), dtype, 0, 2)
        yield lambda rows, steps: _Input((rows, *features), dtype, 0)

    def by_trying(self, sizes: Sequence[int | None]) -> Model:
        names, failures = list(parameters_of(self.module)), []
        self.roles.named_example(names)
        # A module whose state has room for one row cannot be tried on more.
        for most_rows in (max(_TRIALS)[0], 1):
            for layout in (layout for size in sizes for layout in self._layouts(size)):
                try:
                    return self.attempt(
                        [{names[0]: layout(min(rows, most_rows), steps)} for rows, steps in _TRIALS]
                    )
                except ObstacleError as failure:
                    failures.append(failure)
            if any(failure.progress for failure in failures):
                break
        raise furthest(failures)


def capture(
    module: nn.Module,
    roles: Roles,
    sizes: Sequence[int | None],
    batch: int = 1,
    weights: dict | None = None,
    prefix: str = "",
) -> Model:
    """What `module` computes in eval mode. Without an example, its frames have one of `sizes`."""
    with (
        torch.inference_mode(False),
        plain_operators(),
        torch.no_grad(),
        torch.random.fork_rng([]),
        torch.jit.optimized_execution(False),
        without_kernels(),
    ):
        torch.default_generator.manual_seed(0)
        reader = _Reader(module, roles, {} if weights is None else weights, prefix)
        return reader.by_example(batch) if roles.example is not None else reader.by_trying(sizes)
