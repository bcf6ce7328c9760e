"""The tracer of a whole module: it names weights, states and obstacles by the part that is running."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from gatewise.capture.assembly import (
    Assembly,
)
from gatewise.capture.torch.caller import is_recurrent
from gatewise.capture.torch.draws import Draw
from gatewise.capture.torch.tracer import Tracer, as_array
from gatewise.graph import views
from gatewise.graph.node import Node
from gatewise.graph.strides import Strided


def class_name(module: nn.Module) -> str:
    return module.original_name if isinstance(module, torch.jit.ScriptModule) else type(module).__name__


class ModuleTracer(Tracer):
    is_differentiable = False

    def __init__(self, module: nn.Module, assembly: Assembly, prefix: str) -> None:
        super().__init__()
        self.assembly, self.prefix = assembly, prefix
        # The modules that are running, innermost last, and the recurrences that each has run.
        self.running: list[tuple[str, nn.Module]] = [("", module)]
        self._recurrences = 0
        named = [*module.named_parameters(), *module.named_buffers()]
        self._weights = {
            id(own.untyped_storage()): (prefix + name, own)
            for name, own in reversed(named)
            if own.is_contiguous()
        }

    def watch(self, module: nn.Module, stack: ExitStack) -> None:
        """Without hooks, which some modules look for."""

        def watched(
            path: str, part: nn.Module, forward: Callable[..., Any], /, *args: Any, **named: Any
        ) -> Any:
            self.running.append((path, part))
            self._recurrences = 0
            try:
                return forward(*args, **named)
            finally:
                self.running.pop()

        for path, part in module.named_modules():
            if not isinstance(part, torch.jit.ScriptModule) and "forward" not in vars(part):
                vars(part)["forward"] = partial(watched, path, part, part.forward)
                stack.callback(vars(part).pop, "forward")

    @property
    def _path(self) -> str:
        return self.prefix + f"{self.running[-1][0]}.".lstrip(".")

    def _label(self, operation: str) -> str:
        path, module = self.running[-1]
        place = f"{class_name(module)} {self.prefix}{path}".rstrip(". ")
        return (
            place
            if type(module).__module__.startswith(("torch.nn.", "gatewise.nn"))
            else f"{operation.strip('_')} in {place}"
        )

    def constant(self, tensor: Tensor) -> Node:
        name, whole = self._weights.get(id(tensor.untyped_storage()), ("", None))
        if (
            whole is None
            or whole.dtype != tensor.dtype
            or not whole.is_floating_point()
            or whole.untyped_storage().nbytes() != whole.nbytes
        ):
            return self.assembly.constant(f"{self._path}constant", as_array(tensor).astype(np.float32))
        strided = Strided.of(zip(tensor.shape, tensor.stride(), strict=True), int(tensor.storage_offset()))
        return views.view(self.assembly.parameter(name, as_array(whole)), strided)

    def note(self, nodes: Sequence[Node], operation: str) -> None:
        self.assembly.note(nodes, self._label(operation), self._path)

    def obstacle(self, operation: str, reason: str) -> None:
        self.assembly.obstacles.append((self._label(operation), reason))

    def clamped(self, node: Node, axis: int, operation: str) -> None:
        self.assembly.clamped.append((node, axis, self._label(operation)))

    def state_names(self, states: Sequence[str], direction: int) -> list[str]:
        self._recurrences += direction == 0
        suffix = (
            f"_l{self._recurrences - 1}{'_reverse' * direction}" if is_recurrent(self.running[-1][1]) else ""
        )
        return [f"{self._path}{name}{suffix}" for name in states]

    def link(self, before: Sequence[Node], after: Sequence[Node]) -> None:
        self.assembly.links += zip(before, after, strict=True)

    def draw(self, tensor: Tensor, draw: Draw) -> None:
        self.obstacle(
            draw.distribution.method,
            "it draws values at random even in eval mode; give dropout training=self.training",
        )
        super().draw(tensor, draw)


class NoEscapes(TorchFunctionMode):
    """These methods read a tensor's memory without any operator."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__) and self.tracer.is_tracked(args[0]):
            self.tracer.obstacle(func.__name__, "it takes values out of torch, where a stream cannot follow")
        return func(*args, **kwargs or {})
