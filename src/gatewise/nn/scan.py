"""`gatewise.scan`: a recurrence that is written as the body of a plain torch loop."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from gatewise.nn._execution.scanning import ScanOptions, run_scan

#: What runs a call. The report puts a function of its own here, to see the calls that a module makes.
runner: ContextVar[Callable[..., tuple[Any, Any]]] = ContextVar("runner", default=run_scan)


def scan(
    step: Callable[..., tuple[Any, Any]],
    init: Any,
    xs: Any,
    static: Any = None,
    lengths: Any = None,
    resets: Tensor | None = None,
    reverse: bool = False,
    *,
    steps: int | None = None,
    backend: str | None = None,
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` through time as fused kernels, and return the last carry and all `y`.

    `step` is batched torch code that treats each row alone. Its weights are the modules and tensors that it
    closes over. The carry, the inputs and the outputs are tensors, None, or tuples, lists or dicts of them.
    What cannot be fused raises `CellError`, which names the line.

    Args:
        step: The body of the loop. It returns the next carry and that step's output.
        init: The first carry, (batch, ...).
        xs: The inputs, (time, batch, ...), or None.
        static: (batch, ...), the same at every step. If it is given, `step` takes it as a third argument.
        lengths: (batch,). Outputs past a row's end are 0, and its carry is taken there.
        resets: (time, batch), True where a new segment starts, from `init`.
        reverse: Whether each row runs from its end. Outputs stay in the order of `xs`.
        steps: The number of steps, if there are no `xs`.
        backend: As for the layers.

    Example:
        def step(h, x):
            h = torch.tanh(linear(x) + recurrent(h))
            return h, h

        h, ys = gatewise.scan(step, torch.zeros(batch, 64), xs)
    """
    options = ScanOptions(lengths, resets, bool(reverse), steps, backend)
    if is_dynamo_compiling():
        # Loading torch's compiler takes a second, which only its users should wait for.
        from gatewise.nn._torch.compile_scan import scan_in_graph

        return scan_in_graph(step, init, xs, static, options)
    return runner.get()(step, init, xs, static, options)
