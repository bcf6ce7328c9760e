"""Call a module frame after frame as its user would, handing back the state that `forward` takes and
returns."""

import inspect
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gatewise.capture.assembly import FAILURES
from gatewise.capture.torch.module_state import twin_of
from gatewise.capture.torch.tracer import tensors_in
from gatewise.compat import pytree
from gatewise.errors import InputError

_STATE_NAME = re.compile(r"[hc][x0]?|(.*_)?[hc]|[hc]_.*|.*(state|hidden|cache|carry|mem|hx).*", re.IGNORECASE)
REQUIRED = inspect.Parameter.empty


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """Of `forward`, each with its default."""
    if (schema := getattr(module.forward, "schema", None)) is not None:
        return {
            arg.name: arg.default_value if arg.has_default_value() else REQUIRED
            for arg in schema.arguments[1:]
        }
    listed = inspect.signature(module.forward).parameters.values()
    found = {arg.name: arg.default for arg in listed if arg.kind not in (arg.VAR_POSITIONAL, arg.VAR_KEYWORD)}
    return found if found and next(iter(listed)).name in found else {"input": REQUIRED} | found


class Unknown(NamedTuple):
    """A required argument of `forward`, or a part of one, until a recurrent layer shows what it is for."""

    name: str

    def __getitem__(self, key: Any) -> "Unknown":  # type: ignore[override]
        return self

    def __iter__(self) -> Any:
        return iter((self, self))


class Extra(NamedTuple):
    """A cell's own input, such as `elapsed`."""

    shape: tuple[int, ...]
    time_axis: int
    default: float | None


def is_recurrent(module: nn.Module) -> bool:
    return isinstance(module, nn.RNNBase | nn.RNNCellBase) or hasattr(module, "traced_layers")


def cause_of(error: Exception) -> str:
    """TorchScript puts its traceback first."""
    text = str(error).strip()
    return text.rpartition("\n")[2] if "TorchScript" in text else text


def _fresh(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _part(result: Any, place: Any) -> Any:
    """A place is a position, a key or a field's name; a tuple of those for a nested one; None for the
    whole."""
    for key in place if isinstance(place, tuple) else () if place is None else (place,):
        result = getattr(result, key) if key in getattr(result, "_fields", ()) else result[key]
    return result


def _zero_states(module: nn.Module, frame: Tensor) -> Iterator[Any]:
    """What the state of a hand-written cell may be. Its weights hold several gates, or meet the frame too."""
    sizes = {size for own in module.parameters() for size in own.shape}
    widths = {size // gates for size in sizes for gates in range(1, 5) if size % gates == 0}
    for size in sorted(own for own in widths | {size - frame.shape[-1] for size in sizes} if own > 1):
        zeros = torch.zeros((*frame.shape[:-1][:1], size), device=frame.device)
        yield from (zeros, (zeros, zeros))


class Caller(nn.Module):
    """Holds a twin of the module, and in `fed` what goes back into it. So all state is on some module.

    `named` maps an argument of `forward` to the place, in its result, of what feeds it. `starts` has the
    first values of some of them.
    """

    def __init__(
        self,
        module: nn.Module,
        constants: Mapping[str, Any],
        named: Mapping[str, Any],
        starts: Mapping[str, Any],
    ) -> None:
        super().__init__()
        self.module, self.fed = twin_of(module), pytree.tree_map_only(Tensor, _fresh, dict(starts))
        self.setup = _Setup(parameters_of(module), dict(constants), dict(named))
        for layer in self.module.modules():
            if is_recurrent(layer):
                layer.register_forward_pre_hook(self.setup.before_layer, with_kwargs=True)
                layer.register_forward_hook(self.setup.after_layer)

    def forward(self, inputs: Mapping[str, Any]) -> list[Tensor]:
        """The module's outputs, less what is fed back."""
        setup = self.setup
        own = {
            name: value
            for name, value in inputs.items()
            if name in setup.parameters and name not in setup.extras
        }
        setup.inputs = inputs
        if setup.places is None:
            result = setup.first_call(self.module, own, self.fed)
        else:
            result = setup.call(self.module, own | {name: Unknown(name) for name in setup.unknown} | self.fed)
        places = setup.places or {}
        self.fed = {name: _part(result, places[name]) for name in dict.fromkeys([*self.fed, *places])}
        kept = {id(tensor) for tensor in tensors_in(self.fed)}
        if isinstance(result, tuple | list) and all(isinstance(place, int) for place in places.values()):
            found = tensors_in(
                [
                    part
                    for at, part in enumerate(result)
                    if at not in {p % len(result) for p in places.values()}
                ]
            )
        else:
            found = [tensor for tensor in tensors_in(result) if id(tensor) not in kept]
        return found or tensors_in(result)[:1]


class _Setup:
    def __init__(self, parameters: dict[str, Any], constants: dict[str, Any], named: dict[str, Any]) -> None:
        self.parameters, self.constants, self.named = parameters, constants, named
        # Where in the result each state lies; None for the whole.
        self.places: dict[str, Any] | None = None
        self.unknown: list[str] = []
        self.extras: dict[str, Extra] = {}
        self.inputs: Mapping[str, Any] = {}
        self._finals: list[Tensor] = []

    def call(self, module: nn.Module, given: dict[str, Any]) -> Any:
        self._finals, arguments = [], self.constants | given
        return module(arguments.pop(next(iter(self.parameters))), **arguments)

    def before_layer(self, layer: Any, args: tuple, keywords: dict[str, Any]) -> tuple[tuple, dict[str, Any]]:
        x, hx, *rest = (*args, keywords.pop("hx", None)) if len(args) == 1 else args
        is_unknown = any(
            isinstance(own, Unknown) for own in pytree.tree_leaves(hx, lambda v: isinstance(v, Unknown))
        )
        declared = layer.cell.inputs if hasattr(layer, "traced_layers") else {}
        for at, (name, spec) in enumerate(declared.items(), 1):
            if isinstance(given := keywords.get(name), Unknown | None):
                own = name if given is None else given.name
                size = layer.traced_layers()[0].step.inputs[at].size
                self.extras[own] = Extra(
                    (*x.shape[:-1], size), int(bool(layer.batch_first) and x.dim() > 2), spec.default
                )
                keywords[name] = (
                    self.inputs[own] if own in self.inputs else x.new_ones(self.extras[own].shape)
                )
        return (x, None if is_unknown else hx, *rest), keywords

    def after_layer(self, layer: nn.Module, args: tuple, result: Any) -> None:
        self._finals += tensors_in(result if isinstance(layer, nn.RNNCellBase) else result[1])

    def _opening_call(self, module: nn.Module, given: dict[str, Any]) -> Any:
        """Required arguments that nobody has given are states: a layer's own, or None at first, or zeros."""
        try:
            return self.call(module, given | {name: Unknown(name) for name in self.unknown})
        except FAILURES:
            if not self.unknown:
                raise
        unknown, self.unknown = self.unknown, []
        try:
            result = self.call(module, given | dict.fromkeys(unknown))
            self.constants |= dict.fromkeys(unknown)
            return result
        except FAILURES as error:
            failure = error
        fitting = [
            starts
            for zeros in _zero_states(module, next(iter(given.values())))
            if self._returns_alike(module, given, starts := dict.fromkeys(unknown, zeros))
        ]
        if len(fitting) != 1:
            raise InputError(
                f"{cause_of(failure)}; forward also takes {', '.join(unknown)}: put a signal in "
                "example=, a fixed value in constants=, and a state in state= with its first value "
                "in example="
            ) from failure
        return self.call(module, given | pytree.tree_map(_fresh, fitting[0]))

    def _returns_alike(self, module: nn.Module, given: dict[str, Any], states: dict[str, Any]) -> bool:
        """Whether `forward` takes these states, and gives back others of their shapes."""
        with suppress(*FAILURES):
            result = self.call(twin_of(module), given | pytree.tree_map(_fresh, states))
            places = self.named or self._places(result, list(states))
            before, after = states, {name: _part(result, places[name]) for name in states}
            return [own.shape for own in tensors_in(before)] == [own.shape for own in tensors_in(after)]
        return False

    def first_call(self, module: nn.Module, given: dict[str, Any], starts: dict[str, Any]) -> Any:
        open_ = {
            name: default
            for name, default in self.parameters.items()
            if name not in {*given, *self.constants, *starts}
        }
        self.unknown = [name for name, default in open_.items() if default is REQUIRED]
        result = self._opening_call(module, given | starts)
        states = [
            n
            for n, default in open_.items()
            if n not in self.extras
            and (default is REQUIRED or (default is None and _STATE_NAME.fullmatch(n)))
        ]
        self.places = self.named or self._places(result, states)
        for name, place in self.named.items():
            try:
                _part(result, place)
            except (LookupError, TypeError) as error:
                raise InputError(f"forward returns nothing at {place!r} to feed {name!r} from") from error
        return result

    def _places(self, result: Any, states: list[str]) -> dict[str, Any]:
        """States come back last, in the order in which they are taken. A lone cell returns nothing else."""

        def is_final(value: Any) -> bool:
            own = tensors_in(value)
            return bool(own) and all(
                any(t.untyped_storage() is f.untyped_storage() for f in self._finals) for t in own
            )

        if len(states) == 1 and (
            (is_final(result) and len(tensors_in(result)) == len(self._finals))
            or (isinstance(result, Tensor) and not self._finals and _STATE_NAME.fullmatch(states[0]))
        ):
            return {states[0]: None}
        if isinstance(result, Mapping):
            return {name: name for name in states if name in result}
        if not isinstance(result, tuple | list) or len(result) < len(states) + (not is_final(result)):
            return {}
        finals = [at for at, part in enumerate(result) if is_final(part)]
        return dict(
            zip(
                states[::-1],
                finals[::-1] if len(finals) >= len(states) else range(len(result) - 1, -1, -1),
                strict=False,
            )
        )
