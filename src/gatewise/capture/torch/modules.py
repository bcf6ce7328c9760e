"""Turn torch modules into a `Model`, by running their fx graphs on tracked tensors."""

import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
import torch
from torch import fx, nn
from torch.utils._pytree import tree_leaves

from gatewise.capture.assembly import Assembly
from gatewise.capture.attempts import FAILURES, Attempts, require_same
from gatewise.capture.checking import check_against_source
from gatewise.capture.torch import functions
from gatewise.capture.torch.layers import Argument, reach, rule_for, run_hooks
from gatewise.capture.tracker import Tokens, Tracked, Tracker
from gatewise.graph.node import Node
from gatewise.nn.layer import Layer
from gatewise.runtime.model import Model, UnsupportedError

# A module does not say how its input is laid out, so each of these is tried: the sizes of the axes of time
# and batch, and where the features go among them.
_LAYOUTS = (((3, 4), 2), ((3, 4), 1), ((3,), 1))
_SIZE_ATTRIBUTES = ("input_size", "in_features", "in_channels", "num_features", "normalized_shape")


class _Proxy(fx.Proxy):
    """fx's own records `x += y` as `x = x + y`, which other names for x would not see."""

    def _update(self, function: Callable, other: Any) -> fx.Proxy:
        return self.tracer.create_proxy("call_function", function, (self, other), {})

    __iadd__ = lambda self, other: self._update(operator.iadd, other)  # noqa: E731
    __isub__ = lambda self, other: self._update(operator.isub, other)  # noqa: E731
    __imul__ = lambda self, other: self._update(operator.imul, other)  # noqa: E731
    __itruediv__ = lambda self, other: self._update(operator.itruediv, other)  # noqa: E731


class _Tracer(fx.Tracer):
    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        if rule_for(module):
            return True
        # torch's simplest modules are a call to a function. The others are refused under their own names.
        family = type(module).__module__.removeprefix("torch.nn.modules.")
        is_simple = family in ("activation", "container", "dropout", "flatten", "linear", "padding")
        return super().is_leaf_module(module, name) and (
            not is_simple or isinstance(module, nn.MultiheadAttention)
        )

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


class _Root(nn.Module):
    """Calls a module with a value for each argument that it needs; the others keep their defaults."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        listed = list(inspect.signature(module.forward).parameters.values())[1:]
        self.needed = [
            arg.name for arg in listed if arg.default is arg.empty and arg.kind is arg.POSITIONAL_OR_KEYWORD
        ]

    def forward(self, x: Any, arguments: Any) -> Any:
        return self.module(x, *(arguments[name] for name in self.needed))


@contextmanager
def _left_as_they_are(modules: Sequence[nn.Module]) -> Iterator[None]:
    """Puts modules in eval mode, and undoes that and whatever `forward` stores on them while it is traced."""
    saved = [(part, dict(vars(part)), dict(part._buffers)) for module in modules for part in module.modules()]
    values = [(tensor, tensor.clone()) for module in modules for tensor in module.buffers()]
    try:
        for part, *_ in saved:
            part.training = False
        with torch.no_grad():
            yield
    finally:
        for part, attributes, buffers in saved:
            for now, before in ((vars(part), attributes), (part._buffers, buffers)):
                now.clear()
                now.update(before)
        for tensor, earlier in values:
            if not torch.equal(tensor, earlier):
                tensor.copy_(earlier)


def _traced(module: nn.Module) -> tuple[_Root, fx.Graph]:
    root = _Root(module)
    try:
        with _left_as_they_are([module]):
            return root, _Tracer().trace(root)
    except (*FAILURES, fx.proxy.TraceError) as error:
        raise UnsupportedError(f"cannot follow the forward of {type(module).__name__}: {error}") from error


class _Interpreter(fx.Interpreter):
    def __init__(
        self, root: _Root, graph: fx.Graph, tracker: Tracker, prefix: str, attempts: Attempts
    ) -> None:
        super().__init__(root, graph=graph)
        self.tracker, self.prefix, self.attempts = tracker, prefix, attempts
        self.extra_traceback = False

    def run_node(self, node: fx.Node) -> Any:
        if not node.op.startswith("call_"):
            return super().run_node(node)
        args, keywords = self.fetch_args_kwargs_from_env(node)
        values = tree_leaves((args, keywords))
        is_tracked = any(isinstance(value, Tracked | Tokens) for value in values)
        if node.op == "call_module":
            module = self.fetch_attr(str(node.target))
            path = (self.prefix + f"{node.target}.".removeprefix("module.")).removesuffix(".")
            with self.attempts.at(f"{type(module).__name__} {path}".strip()):
                if not is_tracked:
                    return module(*args, **keywords)
                if (rule := rule_for(module)) is None:
                    raise UnsupportedError("a stream has no such layer")
                run_hooks(module)
                return rule(self.tracker, f"{path}." if path else "", module, *args, **keywords)
        op = node.target if isinstance(node.target, str) else node.target.__name__
        with self.attempts.at(op):
            if op == "getitem" and not isinstance(args[0], Tracked | Tokens | torch.Tensor):
                return super().run_node(node)
            if any(isinstance(value, Argument) for value in values):
                if is_tracked:
                    raise UnsupportedError("only a recurrent layer can take forward's further arguments")
                return next(value for value in values if isinstance(value, Argument))
            if not is_tracked:
                return super().run_node(node)

            def call(*given: Any, **named: Any) -> Any:
                return getattr(self, node.op)(node.target, given, named)

            return functions.apply(self.tracker, self.prefix + node.name, op, call, args, keywords)


def _check(root: _Root, tracker: Tracker, frames: Tokens | Tracked, returned: list, model: Model) -> None:
    """Run the module itself. An argument of `forward` that it hands to a layer is that layer's state."""
    tracked = [at for at, value in enumerate(returned) if isinstance(value, Tracked)]
    chosen = [at for at in tracked if not tracker.is_state(returned[at])] or tracked[:1]
    inputs = dict.fromkeys(model.extra_inputs, 0.75)
    states: dict[nn.Module, Any] = {}
    like = next(root.parameters(), torch.zeros(()))

    def before(layer: nn.Module, args: tuple, keywords: dict) -> tuple[tuple, dict]:
        hx = args[1] if len(args) > 1 else keywords.pop("hx", None)
        if isinstance(layer, Layer):
            own = [
                name
                for name in layer.cell.inputs
                if not isinstance(keywords.get(name), torch.Tensor | float | int)
            ]
            keywords |= dict.fromkeys(own, 0.75)
        return (args[0], states.get(layer) if isinstance(tree_leaves(hx)[0], Argument) else hx), keywords

    def after(layer: nn.Module, args: tuple, result: Any) -> None:
        states[layer] = result if isinstance(layer, nn.RNNCellBase) else result[1]

    def source(given: np.ndarray) -> list[np.ndarray]:
        x = torch.from_numpy(given).to(like if given.dtype.kind == "f" else like.device)
        results = tree_leaves(root(x, {name: inputs.get(name, Argument(name)) for name in root.needed}))
        return [functions.as_array(results[at]) for at in chosen]

    with _left_as_they_are([root]), ExitStack() as stack:
        for layer in root.modules():
            if isinstance(layer, nn.RNNBase | nn.RNNCellBase | Layer) and rule_for(layer):
                stack.enter_context(layer.register_forward_pre_hook(before, with_kwargs=True))
                stack.enter_context(layer.register_forward_hook(after))
        # A module for single frames, or one that keeps state, has to agree from call to call too.
        calls = 6 if tracker.places.ndim == 1 or _keeps_state(root, source, frames) else 1
        states.clear()
        check_against_source(model, tracker, frames, [returned[at] for at in chosen], source, calls, **inputs)


def _keeps_state(root: _Root, source: Callable[[np.ndarray], list], frames: Tokens | Tracked) -> bool:
    given = np.ones(frames.labels.shape, np.int64 if isinstance(frames, Tokens) else np.float32)
    with _left_as_they_are([root]):
        first, second = source(given.copy()), source(given.copy())
    return not all(np.array_equal(*pair, equal_nan=True) for pair in zip(first, second, strict=True))


def _sizes(modules: Sequence[nn.Module]) -> list[int]:
    """Likely sizes of the frame: those that layers take, and their sums for a `forward` that slices it."""
    found = [
        int(np.prod(vars(part)[name]))
        for module in modules
        for part in module.modules()
        for name in _SIZE_ATTRIBUTES
        if isinstance(vars(part).get(name), int | tuple)
    ]
    taken = [size for size in dict.fromkeys(found) if size > 0]
    sums = sorted(a + b for a, b in combinations_with_replacement(taken[:6], 2))
    return list(dict.fromkeys([*taken, *sums, *(size + 1 for size in taken[:6])]))


class _Padded(nn.Module):
    """A convolution in a chain, where it runs over time and sees only the past."""

    def __init__(self, convolution: nn.Conv1d) -> None:
        super().__init__()
        self.convolution, self.reach = convolution, reach(convolution)
        self.padding = convolution._reversed_padding_repeated_twice[0]

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.convolution(x if self.padding else nn.functional.pad(x, (self.reach, 0)))
        return y[..., : x.shape[-1]]


def _links(modules: Sequence[nn.Module]) -> Iterator[nn.Module]:
    """The modules of a chain, with containers opened and each convolution made causal."""
    for module, following in zip(modules, [*modules[1:], None], strict=True):
        # A Sequential with a recurrent layer inside is a chain too: it could not pass on that layer's pair.
        holds_layer = any(isinstance(part, nn.RNNBase | Layer) for part in module.children())
        if type(module) is nn.ModuleList or (type(module) is nn.Sequential and holds_layer):
            yield from _links(list(module))
        elif isinstance(module, nn.Conv1d) and rule_for(module):
            yield _Padded(module)
        elif not (
            isinstance(module, nn.ConstantPad1d)
            and isinstance(following, nn.Conv1d)
            and (module.padding, module.value, following.padding) == ((reach(following), 0), 0, (0,))
        ):
            yield module


def to_model(source: nn.Module | Sequence[nn.Module], input_size: int | None = None) -> Model:
    """The model that a module computes in eval mode, or a list of them run in order."""
    modules = [source] if isinstance(source, nn.Module) else list(source)
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise TypeError("a chain is a list of one or more torch modules")
    attempts, traced = Attempts(), cache(_traced)

    def through(assembly: Assembly, module: nn.Module, prefix: str, x: Node | None) -> tuple[Assembly, Node]:
        root, graph = traced(module)

        def trial(leading: Sequence[int], feature_axis: int, *, alone: bool = False) -> tuple[Assembly, Node]:
            """`alone` captures this module without those before it, and checks it against itself."""
            tracker = Tracker(Assembly() if alone else assembly.branch(), leading)
            frames: Tokens | Tracked = Tokens(tracker.places)
            if x is not None:
                node = tracker.assembly.start(x.width) if alone else x
                frames = Tracked(
                    np.moveaxis(tracker.put(node, tracker.places).labels, -1, feature_axis).copy()
                )
            arguments = {name: Argument(name) for name in root.needed}
            given = type(frames)(frames.labels.copy())
            returned = _Interpreter(root, graph, tracker, prefix, attempts).run(frames, arguments)
            with attempts.at(f"the output of {type(module).__name__}"):
                output = tracker.output([v for v in tree_leaves(returned) if isinstance(v, Tracked)])
                # A layer on its own is captured from its weights, with nothing in between to misread.
                if alone and not rule_for(module):
                    _check(root, tracker, given, tree_leaves(returned), tracker.assembly.finish(output))
                return tracker.assembly, output

        def attempt(layout: tuple[tuple[int, ...], int]) -> tuple[Assembly, Node]:
            leading, feature_axis = layout
            first, second = (trial([size + more for size in leading], feature_axis) for more in (0, 2))
            with attempts.at(type(module).__name__):
                require_same(*(branch.finish(output) for branch, output in (first, second)))
            trial([size + 8 for size in leading], feature_axis, alone=True)
            return first

        return attempts.first(attempt, _LAYOUTS)

    def chain(size: int | None) -> Model:
        assembly = Assembly()
        x = None if size is None else assembly.start(size)
        for index, module in enumerate(links):
            assembly, x = through(assembly, module, f"{index}." * (len(links) > 1), x)
        assert x is not None
        return assembly.finish(x)

    with _left_as_they_are(modules):
        links = list(_links(modules))
        for link in links:
            traced(link)
        has_embedding = any(isinstance(part, nn.Embedding) for part in links[0].modules())
        sizes = [input_size] if input_size else [*[None] * has_embedding, *_sizes(modules)]
        if not sizes:
            raise UnsupportedError("no layer says how many features a frame has; pass input_size=")
        return attempts.first(chain, sizes)
