"""`@cell`: a function of equations, and its tracing into a step for given sizes."""

import inspect
import sysconfig
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import lru_cache, update_wrapper
from pathlib import Path
from typing import Any, NamedTuple

from gatewise.graph import build, views
from gatewise.graph.node import Node, leaf, walk
from gatewise.graph.ops import Op
from gatewise.graph.parameters import Parameter, Parameters
from gatewise.graph.step import Step
from gatewise.graph.symbol import CellError, Symbol, as_symbol, context

# An integer; the name of one ("hidden_size", "input_size" or an option of the cell); or a function of those.
Size = int | str | Callable[[dict[str, Any]], int]

MAX_NODES = 10_000
_LIBRARIES = (str(Path(__file__).parents[1]), sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))


@dataclass(frozen=True)
class State:
    """One state of a cell: its `shape`, and the value that it starts from, `initial`.

    A size is an integer; "hidden_size", "input_size" or the name of an option; or a function of a dict of
    those.

    Example:
        @gatewise.cell(state={"memory": gatewise.State(("hidden_size", "keys"))})
    """

    shape: Size | tuple[Size, ...] = "hidden_size"
    initial: float = 0.0


@dataclass(frozen=True)
class Input:
    """A further value that a cell takes at each step, of this `size`. With a `default`, callers may leave it
    out.

    Example:
        @gatewise.cell(inputs={"elapsed": gatewise.Input(default=1.0)})
    """

    size: Size = 1
    default: float | None = None


DISTRIBUTIONS = {
    "uniform_",
    "normal_",
    "bernoulli_",
    "exponential_",
    "random_",
    "cauchy_",
    "log_normal_",
    "geometric_",
}


class Distribution(NamedTuple):
    """One of torch's `DISTRIBUTIONS`: the method that fills a tensor, and its arguments."""

    method: str
    args: tuple


@dataclass(frozen=True, eq=False)
class Traced:
    """A cell at given sizes. The step's outputs are the cell's output, then the values named in `shown`."""

    cell: "Cell"
    step: Step
    parameters: tuple[Parameter, ...]
    state_shapes: tuple[tuple[int, ...], ...]
    shown: dict[str, tuple[int, ...]]
    # How to draw each of the step's inputs that is random.
    draws: dict[str, Distribution] = field(default_factory=dict)

    @property
    def output_size(self) -> int:
        return self.step.outputs[0].size

    def value(self, name: str) -> Node:
        return self.step.outputs[1 + list(self.shown).index(name)]


class Cell:
    __name__: str
    __qualname__: str

    def __init__(
        self,
        equations: Callable[..., Any],
        states: dict[str, State],
        inputs: dict[str, Input],
        keep: str | None,
        write: str | None,
    ) -> None:
        update_wrapper(self, equations)
        self.equations, self.states, self.inputs = equations, states, inputs
        self.keep, self.write = keep, write
        arguments = inspect.signature(equations).parameters.values()
        self.options = {arg.name: arg.default for arg in arguments if arg.kind is arg.KEYWORD_ONLY}
        # Arguments are passed by position, so a declared name in another place would get another's value.
        declared = [*states, *inputs]
        for place, name in enumerate([arg.name for arg in arguments][2:]):
            if name in declared and declared.index(name) != place:
                raise CellError(f"after p and the input, {self.__name__} must take {', '.join(declared)}")

    def __call__(self, *args: Any, **options: Any) -> Any:
        """The equations, for use inside another cell."""
        return self.equations(*args, **options)

    def __reduce__(self) -> str:
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<cell {self.__name__}>"

    def trace(
        self, input_size: int, hidden_size: int, bias: bool = True, proj_size: int = 0, **options: Any
    ) -> Traced:
        if unknown := options.keys() - self.options.keys():
            known = ", ".join(self.options) or "none"
            raise TypeError(f"{self.__name__} has no option {min(unknown)!r}; its own options are: {known}")
        chosen = self.options | options
        for name, value in chosen.items():
            if value is inspect.Parameter.empty:
                raise TypeError(f"{self.__name__} needs the option {name}=")
        # A user's equations may read globals, which can change between one layer and the next.
        trace = _trace_once if self.is_built_in else _trace
        return trace(self, input_size, hidden_size, bias, proj_size, tuple(chosen.items()))

    @property
    def is_built_in(self) -> bool:
        return self.__module__.startswith("gatewise.")


def cell(
    equations: Callable[..., Any] | None = None,
    /,
    *,
    state: str | Sequence[str] | Mapping[str, State] = "h",
    inputs: str | Sequence[str] | Mapping[str, Input] = (),
    keep: str | None = None,
    write: str | None = None,
) -> Any:
    """Turn a function of equations into a cell for `nn.Recurrent`.

    Args:
        equations: Takes `p` (see `Parameters`), the input, the states and the further inputs. Keyword-only
            arguments become options of the layer. It returns the new states, the first of which is the
            output; or an output and then the new states.
        state: The states' names, or a dict from names to `State`.
        inputs: The names of further values for each step, or a dict from names to `Input`.
        keep, write: The shown gates that hold the old memory and let the new one in, for `forget_bias`
            and `chrono`.

    Example:
        @gatewise.cell(state=("h", "c"))
        def lstm(p, x, h, c):
            i, f, g, o = p.linear("ih", x, parts=4) + p.linear("hh", h, parts=4)
            c = sigmoid(f) * c + sigmoid(i) * tanh(g)
            return sigmoid(o) * tanh(c), c
    """

    def declared(names: Any, kind: type) -> dict[str, Any]:
        if not isinstance(names, Mapping):
            return dict.fromkeys([names] if isinstance(names, str) else names, kind())
        return {name: spec if isinstance(spec, kind) else kind(spec) for name, spec in names.items()}

    def decorate(function: Callable[..., Any]) -> Cell:
        if not inspect.isfunction(function) and not inspect.ismethod(function):
            raise CellError(f"a cell is made from a function of equations, not a {type(function).__name__}")
        states, extra = declared(state, State), declared(inputs, Input)
        if not states or extra.keys() & {"x", "input", "hx", "lengths", "resets", "reset_state"}:
            raise CellError("a cell needs a state, and inputs named otherwise than a layer's own arguments")
        return Cell(function, states, extra, keep, write)

    return decorate(equations) if equations else decorate


def _trace(
    cell: Cell,
    input_size: int,
    hidden_size: int,
    bias: bool,
    proj_size: int,
    options: tuple[tuple[str, Any], ...],
) -> Traced:
    p = Parameters(input_size, hidden_size, bias)
    sizes = dict(options, input_size=input_size, hidden_size=hidden_size)

    def resolve(shape: Size | tuple[Size, ...]) -> tuple[int, ...]:
        listed = shape if isinstance(shape, tuple) else (shape,)
        return tuple(
            size(sizes) if callable(size) else sizes.get(size, size) if isinstance(size, str) else size
            for size in listed
        )

    def symbol(op: Op, name: str, shape: tuple[int, ...]) -> Symbol:
        return Symbol(views.reshape(leaf(op, name, build.as_shape(shape)), shape))

    unprojected = [resolve(state.shape) for state in cell.states.values()]
    shapes = [(proj_size,) if proj_size else unprojected[0], *unprojected[1:]]
    input_shapes = {"x": (input_size,)} | {name: resolve(spec.size) for name, spec in cell.inputs.items()}
    try:
        states = [symbol(Op.STATE, name, shape) for name, shape in zip(cell.states, shapes, strict=True)]
        inputs = [symbol(Op.INPUT, name, shape) for name, shape in input_shapes.items()]
        leaves = [tuple(value.node.base for value in values) for values in (inputs, states)]
        with _running(cell) as draws:
            returned = cell.equations(p, inputs[0], *states, *inputs[1:], **dict(options))
            results = [
                _real(value) for value in (returned if isinstance(returned, tuple | list) else [returned])
            ]
        if len(results) - len(states) not in (0, 1):
            raise CellError(f"the cell returns {len(results)} values for its {len(states)} states")
        updates = list(map(_fitted, results[-len(states) :], unprojected))
        if unshown := {cell.keep, cell.write} - {None, *p.shown}:
            raise CellError(f"keep= and write= name gates given to p.show, and {unshown.pop()!r} is not one")
        if proj_size and len(results) > len(states):
            raise CellError("its output is not its first state")
        updates[0] = p.project(updates[0], proj_size) if proj_size else updates[0]
    except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError, RuntimeError) as error:
        problem = f"{cell.__name__} cannot take proj_size: {error}" if proj_size else str(error)
        raise CellError(
            f"{problem}\n{user_line(traceback.extract_tb(error.__traceback__), cell.equations)}"
        ) from error

    shown = {name: (value.node, value.shape) for name, value in p.shown.items()}
    shown.update(zip(cell.states, zip(updates, shapes, strict=True), strict=True))
    parameters = tuple(sorted(p.declared.values(), key=lambda parameter: parameter.rank))
    outputs = (
        results[0] if len(results) > len(states) else updates[0],
        *(node for node, _ in shown.values()),
    )
    noise = [node for node in walk(outputs) if node.op is Op.FLAG]
    step = Step(
        inputs=(*leaves[0], *noise),
        states=leaves[1],
        parameters=tuple(leaf(Op.PARAMETER, spec.name, spec.shape) for spec in parameters),
        outputs=tuple(map(views.squeeze, outputs)),
        updates=tuple(map(views.squeeze, updates)),
        initial=tuple(float(state.initial) for state in cell.states.values()),
    )
    if len(walk(step.roots)) > MAX_NODES:
        raise CellError(f"{cell.__name__} has more than {MAX_NODES} operations in a step")
    shown_shapes = {name: shape or (1,) for name, (_, shape) in shown.items()}
    distributions = {node.name: draws[node.name].distribution for node in noise}
    return Traced(cell, step, parameters, tuple(shapes), shown_shapes, distributions)


@contextmanager
def _running(cell: Cell) -> Iterator[dict[str, Any]]:
    if cell.is_built_in:
        yield {}
        return
    with context.torch.tracing() if context.torch else nullcontext({}) as draws:
        before, context.in_cell = context.in_cell, True
        try:
            yield draws
        finally:
            context.in_cell = before


def _real(value: Any) -> Node:
    symbol = as_symbol(value)
    if symbol.imaginary is not None:
        raise CellError("a cell's states and output are real; return torch.view_as_real of a complex value")
    return symbol.node


def _fitted(node: Node, shape: tuple[int, ...]) -> Node:
    """A new state in the shape of the old one."""
    while node.rank > len(shape) and node.shape[0] == 1:
        node = views.reshape(node, node.shape[1:])
    return views.expand(node, shape)


_trace_once = lru_cache(maxsize=512)(_trace)


def user_line(frames: Iterable[traceback.FrameSummary], function: Callable[..., Any]) -> str:
    """The innermost of `frames` that is the user's own, or else the first line of `function`."""
    code = getattr(function, "__code__", None)
    found = [traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)] if code else []
    own = code.co_filename if code else ""
    found += [frame for frame in frames if frame.filename == own or not frame.filename.startswith(_LIBRARIES)]
    return f'  File "{found[-1].filename}", line {found[-1].lineno}\n    {found[-1].line}' if found else ""
