"""ONNX's operators that have a state or a body: the recurrent nodes, Scan, Loop and If."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import onnx

from gatewise.capture.onnx.recurrent_nodes import OPERATORS, read_node
from gatewise.capture.onnx.site import Site, as_symbol
from gatewise.capture.recurrent import run_step
from gatewise.graph import build, views
from gatewise.graph.functions import where
from gatewise.graph.node import Node, leaf
from gatewise.graph.ops import Op
from gatewise.graph.symbol import Kind, Symbol
from gatewise.runtime.model import UnsupportedError

# (a subgraph, the values of its inputs) -> those of its outputs
RunGraph = Callable[[onnx.GraphProto, list[Any]], list[Any]]
_MOST_UNROLLED = 64
_serials = count()


def _stand_in(like: Symbol) -> Symbol:
    return like.moved(
        lambda node: views.reshape(leaf(Op.ARGUMENT, f"body {next(_serials)}", node.shape), node.shape)
    )


def _recurrent(site: Site, run: RunGraph) -> list[Symbol]:
    read, assembly = read_node(site.proto, site.inputs), site.assembly
    x = views.move_axis(site.node(0), int(read.batch_first), 0)
    if read.lengths is not None and (isinstance(read.lengths, Symbol) or np.any(read.lengths != x.shape[0])):
        raise UnsupportedError("a stream has no sequence_lens; step(rows=) advances only some streams")
    outputs, finals = [], []
    for index, direction in enumerate(read.directions):
        step, shape, suffix = (
            direction.traced.step,
            (x.shape[1], direction.sizes[1]),
            "_reverse" * direction.reverse,
        )
        initial = [
            views.constant(0, shape)
            if state is None
            else views.expand(views.select(site.node(5 + at), int(read.batch_first), index), shape)
            for at, state in enumerate(read.initial)
        ]
        weights = {
            n: assembly.parameter(f"{site.name}.{n.name}{suffix}", direction.weights[n.name])
            for n in step.parameters
        }
        if x.shape[2] != direction.sizes[0]:
            raise UnsupportedError(
                f"its input has {x.shape[2]} features, and its weights take {direction.sizes[0]}"
            )
        names = [f"{site.name}.{state.name}{suffix}" for state in step.states]
        y, *ends = run_step(
            replace(step, outputs=step.outputs[:1]), [x], initial, weights, direction.reverse, names
        )
        outputs.append(views.reshape(y, (x.shape[0], *shape)))
        finals.append(ends)
        assembly.links += zip(initial, ends, strict=True)
    y = views.stack(outputs, 1)
    states = [views.stack(sides, int(read.batch_first)) for sides in zip(*finals, strict=True)]
    return list(map(Symbol, (views.permute(y, (2, 0, 1, 3)) if read.batch_first else y, *states)))


def _quantised_lstm(site: Site, run: RunGraph) -> list[Symbol]:
    """ONNX Runtime's own node, with its weights restored. What they multiply is not rounded."""
    inputs = [*site.inputs, *[None] * 12][:12]
    for at, scale in ((1, 8), (2, 10)):
        factors, zeros = (
            site.constant(own).reshape(len(site.constant(at)), 1, -1) for own in (scale, scale + 1)
        )
        inputs[at] = ((site.constant(at).astype(np.float32) - zeros) * factors).swapaxes(1, 2)
    site.assembly.is_approximate = True
    return _recurrent(site.as_operator("LSTM", inputs[:8], site.settings), run)


def _symbol(site: Site, value: Any) -> Symbol:
    return as_symbol(site.assembly, f"{site.name}.constant", value)


class Recorded(NamedTuple):
    """A Loop as the arguments of `build.loop`."""

    sequences: dict[Node, Node]
    states: dict[Node, Node]
    outputs: list[Node]
    updates: list[Node]
    tests: set[Node]


def _looped(site: Site, recorded: Recorded, reverse: bool = False) -> list[Symbol]:
    names = [f"{site.name}.{at}" for at in range(len(recorded.states))]
    results = build.loop(*recorded[:4], reverse, names)
    site.assembly.links += zip(recorded.states.values(), results[len(recorded.outputs) :], strict=True)
    return list(map(Symbol, results))


def _scan(site: Site, run: RunGraph) -> list[Symbol]:
    settings, given = site.settings, site.symbols
    if site.version < 9:
        raise UnsupportedError("its form from before version 9 is not supported")
    body, scanned = settings["body"], settings["num_scan_inputs"]
    states, results = len(given) - scanned, len(body.output) - len(given) + scanned
    axes_in, ways_in, axes_out, ways_out = (
        settings.get(f"scan_{side}_{key}", [0] * size)
        for side, size in (("input", scanned), ("output", results))
        for key in ("axes", "directions")
    )
    reverse = bool(ways_in[0])

    def turned(node: Node, way: int) -> Node:
        return views.flip(node, 0) if bool(way) != reverse else node

    sequences = [
        turned(views.move_axis(x.node, axis, 0), way)
        for x, axis, way in zip(given[states:], axes_in, ways_in, strict=True)
    ]
    own = [_stand_in(x) for x in given[:states]]
    own += [
        _stand_in(Symbol(views.select(node, 0, 0), kind=x.kind))
        for node, x in zip(sequences, given[states:], strict=True)
    ]
    found = [_symbol(site, value).node for value in run(body, own)]
    leaves = [symbol.node.base for symbol in own]
    initial = dict(zip(leaves, (x.node for x in given[:states]), strict=False))
    looped = _looped(
        site,
        Recorded(
            dict(zip(leaves[states:], sequences, strict=True)), initial, found[states:], found[:states], set()
        ),
        reverse,
    )
    outputs = [
        Symbol(views.move_axis(turned(y.node, way), 0, axis))
        for y, axis, way in zip(looped, axes_out, ways_out, strict=False)
    ]
    return looped[results:] + outputs


class Counter(NamedTuple):
    """A loop's step number plus `offset`.

    With a `limit`, whether that is below it. `take` reads one step of a sequence.
    """

    offset: int
    take: Callable[[Symbol], Symbol]
    limit: float | None = None


def on_counter(site: Site) -> list[Any]:
    """The arithmetic by which a Loop, as Keras writes it, counts its steps and finds each one's inputs."""
    op, (first, *rest) = site.proto.op_type, site.inputs
    if op in ("Identity", "Cast"):
        return [first]
    if (
        op == "Gather"
        and isinstance(rest[0], Counter)
        and rest[0].offset == 0
        and not isinstance(first, Counter)
    ):
        return [
            rest[0].take(site[0].moved(lambda node: views.move_axis(node, site.settings.get("axis", 0), 0)))
        ]
    counter, other = (first, *rest)[:: 1 if isinstance(first, Counter) else -1][:2] if rest else (first, None)
    if isinstance(counter, Counter) and isinstance(other, np.ndarray) and other.size == 1:
        if op == "Add" and counter.limit is None:
            return [counter._replace(offset=counter.offset + other.item())]
        if op == "Less" and counter is first:
            return [counter._replace(offset=0, limit=other.item() - counter.offset)]
        if op == "And" and other.item():
            return [counter]
    if op == "And" and isinstance(counter, Counter) and isinstance(other, Counter):
        return [min(counter, other, key=lambda own: own.limit or 0)]
    raise UnsupportedError("it computes with a loop's step number")


def _written_out(site: Site, run: RunGraph, steps: int) -> list[Any]:
    goes_on, carried, collected = np.array(True), site.inputs[2:], []
    for step in range(steps):
        if isinstance(goes_on, Symbol):
            raise UnsupportedError("whether it goes on depends on the input")
        if not goes_on:
            break
        if step == _MOST_UNROLLED:
            raise UnsupportedError(f"it has over {step} steps, and does not go through a sequence by them")
        goes_on, *results = run(site.settings["body"], [np.array(step), goes_on, *carried])
        pairs = list(zip(carried, results, strict=False))
        site.assembly.links += [
            (a.node, b.node) for a, b in pairs if isinstance(a, Symbol) and isinstance(b, Symbol)
        ]
        carried = results[: len(carried)]
        collected.append([_symbol(site, value).node for value in results[len(carried) :]])
    return [*carried, *(Symbol(views.stack(own)) for own in zip(*collected, strict=True))]


def _loop(site: Site, run: RunGraph) -> list[Any]:
    body, initial = site.settings["body"], site.inputs[2:]
    most = site.constant(0).item() if site.has(0) else np.inf
    if site.has(1) and not site.constant(1):
        raise UnsupportedError("it runs no step")
    if most == 1 and site.assembly.loops is None:
        return _written_out(site, run, 1)
    recorded = Recorded({}, {}, [], [], set())

    def take(sequence: Symbol) -> Symbol:
        own = _stand_in(sequence[0])
        recorded.sequences[own.node.base] = sequence.node
        recorded.tests.update([own.node.base] if sequence.kind is Kind.BOOL else [])
        return own

    def carried(value: Any, before: onnx.ValueInfoProto, after: onnx.ValueInfoProto) -> Any:
        copies = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity"}
        if before.name in (after.name, copies.get(after.name)):
            return value
        is_count = isinstance(value, np.ndarray) and value.ndim == 0 and value.dtype.kind in "iu"
        return Counter(value.item(), take) if is_count else _stand_in(_symbol(site, value))

    own = [carried(*row) for row in zip(initial, body.input[2:], body.output[1:], strict=False)]
    known = len(site.assembly.obstacles)
    goes_on, *results = run(body, [Counter(0, take), np.array(True), *own])
    steps = int(
        min(
            most,
            goes_on.limit + 1 if isinstance(goes_on, Counter) and goes_on.limit is not None else np.inf,
            1 << 30,
        )
    )
    counts = all(
        isinstance(b, Counter) and b.offset == a.offset + 1
        for a, b in zip(own, results, strict=False)
        if isinstance(a, Counter)
    )
    stops = isinstance(goes_on, Symbol) or (isinstance(goes_on, np.ndarray) and not goes_on)
    if (
        len(site.assembly.obstacles) > known
        or stops
        or not counts
        or {node.shape[0] for node in recorded.sequences.values()} != {steps}
    ):
        del site.assembly.obstacles[known:]
        return _written_out(site, run, int(min(most, _MOST_UNROLLED + 1)))
    moving = [at for at, value in enumerate(own) if isinstance(value, Symbol) and value is not initial[at]]
    recorded.states.update({own[at].node.base: _symbol(site, initial[at]).node for at in moving})
    recorded.updates.extend(_symbol(site, results[at]).node for at in moving)
    recorded.outputs.extend(_symbol(site, value).node for value in results[len(own) :])
    if site.assembly.loops is not None:
        site.assembly.loops[site.proto.output[0]] = recorded
    looped = _looped(site, recorded)
    finals = [np.array(value.offset + steps) if isinstance(value, Counter) else value for value in own]
    for at, final in zip(moving, looped[len(recorded.outputs) :], strict=True):
        finals[at] = final
    return finals + looped[: len(recorded.outputs)]


def _if(site: Site, run: RunGraph) -> list[Any]:
    test, branches = site.inputs[0], [site.settings[f"{name}_branch"] for name in ("then", "else")]
    if not isinstance(test, Symbol):
        return run(branches[not test.item()], [])
    pairs = zip(*(run(branch, []) for branch in branches), strict=True)
    return [where(test.reshape(()), _symbol(site, a), _symbol(site, b)) for a, b in pairs]


RULES: dict[str, Callable[[Site, RunGraph], list[Any]]] = {
    **dict.fromkeys(OPERATORS, _recurrent),
    "com.microsoft.DynamicQuantizeLSTM": _quantised_lstm,
    "Scan": _scan,
    "Loop": _loop,
    "If": _if,
}
