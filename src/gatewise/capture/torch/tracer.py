"""Follow torch's operators as they run on real tensors, and build the graph of what they compute.

Each storage that depends on a tracked tensor has a node, whose elements lie as the storage's do. A tensor is
that node under the tensor's own strides. So torch itself works out shapes, types, views and errors, and
updates in place reach every view.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise.capture.torch import complex_rules, layer_rules, rules
from gatewise.capture.torch.draws import DECOMPOSITIONS, Draw
from gatewise.capture.torch.rules import Known
from gatewise.compat import DispatchMode, decomposition, is_mutating, pytree
from gatewise.graph import build, views
from gatewise.graph.cell import DISTRIBUTIONS
from gatewise.graph.library.activations import truncated
from gatewise.graph.library.rearranging import rearranged
from gatewise.graph.node import Node, leaf, walk
from gatewise.graph.ops import Op
from gatewise.graph.strides import Strided
from gatewise.graph.symbol import NO_BRANCHES, Kind, Symbol

RULES = rules.RULES | layer_rules.RULES | complex_rules.FOURIER
FACTORIES = {"zeros": 0, "ones": 1, "empty": 0, "empty_strided": 0, "full": None}
_READS_VALUES = {"_local_scalar_dense", "item", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"}
# Checks of values. A kernel cannot raise, and gives NaN where they would.
_CHECKS = {
    "_linalg_check_errors": None,
    "_assert_async": None,
    "_assert_tensor_metadata": None,
    "_is_all_true": True,
}
_IGNORED_KEYWORDS = {"out", "dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking"}


class TracingError(ValueError):
    """An operation has no counterpart in the graph."""


class _Active(threading.local):
    is_tracing = False
    is_capturing = False


_active = _Active()


def is_tracing() -> bool:
    """Whether a layer should show itself as one operator."""
    return _active.is_tracing


def is_capturing() -> bool:
    """Whether a layer is running only to be traced or checked, which does not repay compiling its kernels."""
    return _active.is_capturing


@contextmanager
def without_kernels() -> Iterator[None]:
    before, _active.is_capturing = _active.is_capturing, True
    try:
        yield
    finally:
        _active.is_capturing = before


@contextmanager
def showing_operators(is_on: bool = True) -> Iterator[None]:
    before, _active.is_tracing = _active.is_tracing, is_on
    try:
        yield
    finally:
        _active.is_tracing = before


def kind_of(tensor: Tensor) -> Kind:
    is_real = tensor.is_floating_point() or tensor.is_complex()
    return Kind.FLOAT if is_real else Kind.BOOL if tensor.dtype is torch.bool else Kind.INTEGER


def tensors_in(value: Any) -> list[Tensor]:
    return [part for part in pytree.tree_leaves(value) if isinstance(part, Tensor)]


def _strided(tensor: Tensor) -> Strided:
    """In real numbers: a complex tensor has one more axis."""
    scale = 1 + tensor.is_complex()
    axes = [(size, stride * scale) for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return Strided.of(axes + [(2, 1)] * tensor.is_complex(), int(tensor.storage_offset()) * scale)


def as_array(tensor: Tensor) -> np.ndarray:
    """In real numbers, as `_strided`."""
    if tensor.is_meta:
        raise TracingError("it has weights without values")
    values = tensor.detach().resolve_conj().resolve_neg().cpu()
    values = torch.view_as_real(values) if values.is_complex() else values
    return (
        values.float() if values.is_floating_point() and values.dtype is not torch.float64 else values
    ).numpy()


class Tracer(DispatchMode):
    """Subclasses say what becomes of other tensors, of random draws and of obstacles."""

    # Whether gradients matter, so that `detach` does.
    is_differentiable = True

    def __init__(self) -> None:
        super().__init__()
        self._nodes: dict[int, tuple[Any, Node]] = {}
        # For each storage, the copies that `detach` has made of it.
        self._detached: dict[int, list[int]] = {}
        self.draws: dict[str, Draw] = {}
        self._decomposing: list[Any] = []
        self._outer: list[bool] = []

    def __enter__(self) -> "Tracer":
        self._outer.append(_active.is_tracing)
        _active.is_tracing = True
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _active.is_tracing = self._outer.pop()
        super().__exit__(*error)

    def constant(self, tensor: Tensor) -> Node:
        """The node for a tensor that is not tracked, in real numbers."""
        return build.table(as_array(tensor))

    def note(self, nodes: Sequence[Node], operation: str) -> None:
        """These nodes have just been made."""

    def obstacle(self, operation: str, reason: str) -> None:
        """If this returns, the operation's results count as further inputs."""
        raise TracingError(f"{operation}: {reason}")

    def clamped(self, node: Node, axis: int, operation: str) -> None:
        """A slice has reached past the end of an axis."""

    def state_names(self, states: Sequence[str], direction: int) -> list[str]:
        return list(states)

    def link(self, before: Sequence[Node], after: Sequence[Node]) -> None:
        """A recurrent layer has taken its states from `before` to `after`."""

    def is_range(self, index: Symbol) -> bool:
        """Whether `index` is 0, 1, 2 and so on, whatever the inputs."""
        return isinstance(index, Known) and index.tensor.flatten().tolist() == list(range(index.node.size))

    def track_leaf(self, tensor: Tensor, op: Op, name: str | int) -> Node:
        """Let a new leaf stand for `tensor`, in real numbers."""
        shape = _strided(tensor).shape
        node = views.reshape(leaf(op, name, shape), shape)
        if tensor.is_complex():
            self.track(tensor, Symbol(views.select(node, -1, 0), imaginary=views.select(node, -1, 1)))
        else:
            self.track(tensor, Symbol(node, kind=kind_of(tensor)))
        return node.base

    def read_real(self, tensor: Tensor) -> Node:
        """As `torch.view_as_real` has it."""
        value = self.read(tensor)
        return views.stack([value.node, value.imaginary], -1) if value.imaginary else value.node

    def draw(self, tensor: Tensor, draw: Draw) -> None:
        name = f"random {len(self.draws)}"
        self.draws[name] = draw
        self.track_leaf(tensor, Op.FLAG, name)

    def is_tracked(self, tensor: Tensor) -> bool:
        try:
            return id(tensor.untyped_storage()) in self._nodes
        except (RuntimeError, NotImplementedError):
            return False

    def read(self, tensor: Tensor) -> Symbol:
        if not self.is_tracked(tensor):
            node = self.constant(tensor)
        elif (whole := self._nodes[id(tensor.untyped_storage())][1]) is _STALE:
            raise TracingError("it reads a detached value whose source has been changed in place")
        else:
            node = views.view(whole, _strided(tensor))
        if not tensor.is_complex():
            symbol = (
                Symbol(node, kind=kind_of(tensor))
                if self.is_tracked(tensor)
                else Known(node, kind_of(tensor), tensor)
            )
            return -symbol if tensor.is_neg() and self.is_tracked(tensor) else symbol
        real, imaginary = (views.select(node, -1, at) for at in (0, 1))
        return Symbol(
            real,
            imaginary=build.apply(Op.NEG, imaginary)
            if tensor.is_conj() and self.is_tracked(tensor)
            else imaginary,
        )

    def track(self, tensor: Tensor, value: Symbol) -> None:
        """Note that `tensor` holds `value` from now on."""
        if kind_of(tensor) < value.kind:
            value = value != 0 if tensor.dtype is torch.bool else truncated(value)
        node, shape = value.node, tuple(tensor.shape)
        node = views.reshape(node, shape) if node.size == tensor.numel() else views.expand(node, shape)
        if tensor.is_complex():
            node = views.stack([node, views.expand(value.imaginary or views.constant(0), shape)], -1)
        storage, strided = tensor.untyped_storage(), _strided(tensor)
        order, size = (
            strided.memory_order(),
            storage.nbytes() * (1 + tensor.is_complex()) // tensor.element_size(),
        )
        for copy in self._detached.pop(id(storage), ()):
            self._nodes[copy] = self._nodes[copy][0], _STALE
        if not size or strided.permuted(order).is_reshape_of(size):
            self._nodes[id(storage)] = storage, views.permute(node, order)
            return
        old = self._storage_node(tensor)

        def overwrite(before: np.ndarray, new: np.ndarray) -> list[np.ndarray]:
            before.reshape(-1)[strided.positions()] = new
            return [before]

        self._nodes[id(storage)] = storage, rearranged(overwrite, [old, node])[0]

    def _storage_node(self, tensor: Tensor) -> Node:
        storage, whole = tensor.untyped_storage(), tensor._base
        if id(storage) in self._nodes:
            return self._nodes[id(storage)][1]
        if whole is None or not whole.is_contiguous() or whole.nbytes != storage.nbytes():
            whole = torch.empty(0, dtype=tensor.dtype, device=tensor.device).set_(storage)
        return self.constant(whole)

    def _detach(self, tensor: Tensor) -> Tensor:
        """A copy, since a storage has only one node."""
        twin = tensor.clone()
        self.track(twin, self.read(tensor).detach())
        keys = id(tensor.untyped_storage()), id(twin.untyped_storage())
        for own, other in (keys, keys[::-1]):
            self._detached.setdefault(own, []).append(other)
        return twin

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        return self.follow(func, args, kwargs or {})

    def follow(self, func: Any, args: tuple, keywords: dict[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        tracked = [tensor for tensor in tensors_in((args, keywords)) if self.is_tracked(tensor)]
        if not tracked and torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **keywords)
        if name in _CHECKS:
            return None if _CHECKS[name] is None else torch.tensor(True)
        if name == "detach" and self.is_differentiable:
            return self._detach(args[0])
        if name in DISTRIBUTIONS and not tensors_in(args[1:]):
            self.draw(args[0], Draw.of(name, args, keywords))
            return func(*args, **{key: value for key, value in keywords.items() if key != "generator"})
        plain = name.removesuffix("_") if is_mutating(func) and not name.endswith("__") else name
        if plain in RULES:
            return self._by_rule(func, plain, args, keywords)
        with self:
            found = DECOMPOSITIONS[name](*args, **keywords) if name in DECOMPOSITIONS else NotImplemented
            found = (
                func.decompose(*args, **keywords)
                if found is NotImplemented and name not in _READS_VALUES
                else found
            )
        if found is not NotImplemented:
            return found
        is_view = func.is_view or name == "_unsafe_view" or torch.Tag.inplace_view in func.tags
        if is_view and func is not torch.ops.aten.view.dtype:
            self._note_bounds(name, args)
            return func(*args, **keywords)
        if name in _READS_VALUES:
            if any(
                not n.args and n.op not in (Op.CONSTANT, Op.TABLE)
                for n in walk(self.read(t).node for t in tracked)
            ):
                self.obstacle("control flow", NO_BRANCHES)
            return func(*args, **keywords)
        # torch's primitives are in turn written in terms of the operators that they come from.
        if func not in self._decomposing and (split_up := decomposition(func)) is not None:
            self._decomposing.append(func)
            try:
                with self:
                    found = split_up(*args, **keywords)
            finally:
                self._decomposing.pop()
            if found is not NotImplemented:
                return found
        return self._unknown(name, "gatewise has no such operation", func(*args, **keywords))

    def _note_bounds(self, name: str, args: tuple) -> None:
        if name in ("slice", "split", "unsafe_split"):
            axis, bounds = (
                ([*args[1:2], 0][0], args[2:4]) if name == "slice" else ([*args[2:3], 0][0], args[1:2])
            )
            if any(args[0].shape[axis] < abs(bound or 0) < 1 << 62 for bound in bounds):
                self.clamped(self.read(args[0]).node, axis % args[0].dim(), name)

    def _unknown(self, name: str, reason: str, result: Any) -> Any:
        self.obstacle(name, reason)
        for tensor in tensors_in(result):
            self.track_leaf(tensor, Op.INPUT, f"unknown {len(self._nodes)}")
        return result

    def _by_rule(self, func: Any, name: str, args: tuple, keywords: dict[str, Any]) -> Any:
        def lift(value: Any) -> Any:
            if isinstance(value, complex):
                return Symbol(views.constant(value.real), imaginary=views.constant(value.imag))
            return self.read(value) if isinstance(value, Tensor) else value

        given, named = pytree.tree_map(
            lift, (args, {k: v for k, v in keywords.items() if k not in _IGNORED_KEYWORDS})
        )
        if (
            is_mutating(func)
            and isinstance(args[0], Tensor)
            and args[0].nbytes < args[0].untyped_storage().nbytes()
        ):
            # The rest of a constant has to be read before a part of it is overwritten.
            storage = args[0].untyped_storage()
            self._nodes[id(storage)] = storage, self._storage_node(args[0])
        with showing_operators(False), without_kernels():
            result = func(*args, **keywords)
        is_complex = any(isinstance(v, Symbol) and v.imaginary for v in pytree.tree_leaves((given, named)))
        rule: Callable[..., Any] | None = complex_rules.rule_for(name) if is_complex else RULES[name]
        try:
            if rule is None:
                raise TracingError("gatewise has no such operation on complex values")
            with rules.running(self, result):
                found = rule(*given, **named)
        except (ValueError, TypeError) as error:
            return self._unknown(name, str(error), result)
        made = list(
            zip(tensors_in(result), found if isinstance(found, list | tuple) else [found], strict=False)
        )
        for tensor, value in made:
            if value is not None and tensor.numel():
                self.track(tensor, value if isinstance(value, Symbol) else Symbol(views.constant(value)))
        self.note([self._nodes[id(t.untyped_storage())][1] for t, _ in made if self.is_tracked(t)], name)
        return result


_STALE = leaf(Op.INPUT, "stale", ())
