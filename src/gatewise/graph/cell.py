"""`@cell`: a function of equations, and its tracing into a step for given sizes."""

import inspect
import sys
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, update_wrapper
from pathlib import Path
from typing import Any

from gatewise.graph import build
from gatewise.graph.node import Node, leaf, users, walk
from gatewise.graph.parameters import Parameter, Parameters, feature_shape
from gatewise.graph.step import Step
from gatewise.graph.symbol import CellError, Symbol, as_symbol, tracing

# An integer; the name of one ("hidden_size", "input_size" or an option of the cell); or a function of those.
Size = int | str | Callable[[dict[str, Any]], int]

MAX_NODES = 5000


@dataclass(frozen=True)
class State:
    shape: Size | tuple[Size, ...] = "hidden_size"
    initial: float = 0.0


@dataclass(frozen=True)
class Input:
    """A further value for each step. With a `default`, callers may leave it out."""

    size: Size = 1
    default: float | None = None


@dataclass(frozen=True, eq=False)
class Traced:
    """A cell at given sizes. The step's outputs are the cell's output, then the values named in `shown`."""

    cell: "Cell"
    step: Step
    parameters: tuple[Parameter, ...]
    state_shapes: tuple[tuple[int, ...], ...]
    shown: dict[str, tuple[int, ...]]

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
    """Turn equations into a cell for `nn.Recurrent`.

        @cell(state=("h", "c"))
        def lstm(p, x, h, c):
            i, f, g, o = p.linear("ih", x, parts=4) + p.linear("hh", h, parts=4)
            c = sigmoid(f) * c + sigmoid(i) * tanh(g)
            return sigmoid(o) * tanh(c), c

    The function takes `p` (see `Parameters`), the input, the states and the further `inputs`; keyword-only
    arguments become options of the layer. It returns the new states, the first of which is the output; or an
    output and then the new states. `keep` and `write` name the shown gates that hold the old memory and let
    the new one in, for `forget_bias` and `chrono`.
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


def _refuse_custom_gradient(function: type, *args: Any, **keywords: Any) -> Any:
    if tracing.active and any(isinstance(arg, Symbol) for arg in args):
        raise CellError(f"a cell cannot use the backward of {function.__name__}")
    return super(sys.modules["torch"].autograd.function._SingleLevelFunction, function).apply(
        *args, **keywords
    )


@contextmanager
def _watching_torch() -> Iterator[None]:
    """Lets symbols notice what torch does behind their back: stopping a gradient, or replacing it."""
    with ExitStack() as stack:
        if torch := sys.modules.get("torch"):
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            torch.autograd.function._SingleLevelFunction.apply = classmethod(_refuse_custom_gradient)
            stack.callback(delattr, torch.autograd.function._SingleLevelFunction, "apply")
        stack.callback(setattr, tracing, "active", False)
        tracing.active = True
        yield


_lock = threading.Lock()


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

    def symbol(op: str, name: str, shape: tuple[int, ...]) -> Symbol:
        return Symbol(leaf(op, name, feature_shape(shape)), len(shape))

    shapes = [resolve(state.shape) for state in cell.states.values()]
    unprojected = [feature_shape(shape) for shape in shapes]
    shapes[0] = (proj_size,) if proj_size else shapes[0]
    states = [symbol("state", name, shape) for name, shape in zip(cell.states, shapes, strict=True)]
    inputs = [symbol("input", "x", (input_size,))]
    inputs += [symbol("input", name, resolve(spec.size)) for name, spec in cell.inputs.items()]
    try:
        with _lock, _watching_torch():
            arguments = [Symbol(value.node, value.ndim) for value in (inputs[0], *states, *inputs[1:])]
            returned = cell.equations(p, *arguments, **dict(options))
        results = [
            as_symbol(value).node
            for value in (returned if isinstance(returned, tuple | list) else [returned])
        ]
        if len(results) - len(states) not in (0, 1):
            raise CellError(f"the cell returns {len(results)} values for its {len(states)} states")
        updates = [
            build.broadcast(new, shape)
            for new, shape in zip(results[-len(states) :], unprojected, strict=True)
        ]
        if unshown := {cell.keep, cell.write} - {None, *p.shown}:
            raise CellError(f"keep= and write= name gates given to p.show, and {unshown.pop()!r} is not one")
        if proj_size and len(results) > len(states):
            raise CellError("its output is not its first state")
        updates[0] = p.project(updates[0], proj_size) if proj_size else updates[0]
    except (ValueError, TypeError, IndexError, AttributeError, ArithmeticError) as error:
        problem = f"{cell.__name__} cannot take proj_size: {error}" if proj_size else str(error)
        raise CellError(f"{problem}\n{_line(error, cell)}") from error

    shown = {name: (value.node, value.shape) for name, value in p.shown.items()}
    shown.update(zip(cell.states, zip(updates, shapes, strict=True), strict=True))
    parameters = tuple(sorted(p.declared.values(), key=lambda parameter: parameter.rank))
    step = Step(
        inputs=tuple(value.node for value in inputs),
        states=tuple(value.node for value in states),
        parameters=tuple(leaf("parameter", spec.name, feature_shape(spec.shape)) for spec in parameters),
        outputs=(
            results[0] if len(results) > len(states) else updates[0],
            *(node for node, _ in shown.values()),
        ),
        updates=tuple(updates),
        initial=tuple(float(state.initial) for state in cell.states.values()),
    )
    if len(walk(step.roots)) > MAX_NODES:
        raise CellError(f"{cell.__name__} has more than {MAX_NODES} operations in a step")
    return Traced(
        cell,
        _without_unused_rows(step),
        parameters,
        tuple(shapes),
        {name: shape or (1,) for name, (_, shape) in shown.items()},
    )


_trace_once = lru_cache(maxsize=512)(_trace)


def _line(error: Exception, cell: Cell) -> str:
    """The innermost line of the user's equations in the traceback, or else the cell's first line."""
    code = cell.equations.__code__
    libraries = (str(Path(__file__).parent), sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))
    frames = [traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)]
    frames += [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if frame.filename == code.co_filename or not frame.filename.startswith(libraries)
    ]
    return f'  File "{frames[-1].filename}", line {frames[-1].lineno}\n    {frames[-1].line}'


def _without_unused_rows(step: Step) -> Step:
    """Narrow each product of which only slices are used to the rows of its weight that they need."""
    spans = {}
    for node, node_users in users(walk(step.roots)).items():
        if (
            node.op == "product"
            and node.attr
            and node not in step.roots
            and all(u.op == "slice" for u in node_users)
        ):
            spans[node] = (min(u.attr for u in node_users), max(u.attr + u.width for u in node_users))

    def narrow(old: Node, node: Node) -> Node:
        if old.op != "slice" or old.args[0] not in spans:
            return node
        (start, stop), (x, weight, *addend) = spans[old.args[0]], node.args[0].args
        part = build.product(
            x, build.rows(weight, start, stop), *(build.columns(a, start, stop) for a in addend)
        )
        return build.columns(part, old.attr - start, old.attr - start + old.width)

    return step.rewritten({}, narrow)
