"""`scan` under `torch.compile`.

The compiler traces one step into a graph of its own, with all that the step closes over as arguments. Two
markers show where the carry and the input enter it and where the results leave. That graph is then scanned.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, map_arg

from gatewise.compat import graph_wrapper
from gatewise.nn._execution.scanning import ScanOptions, flatten, ordered_like, run_scan

_wrapped = graph_wrapper()


@torch.compiler.allow_in_graph
def _enter(carry: list[Tensor], xs: list[Tensor], options: tuple) -> list[Tensor]:
    return [*(state.clone() for state in carry), *(x[0].clone() for x in xs)]


@torch.compiler.allow_in_graph
def _leave(carry: list[Tensor], outputs: list[Tensor], steps: int) -> list[Tensor]:
    shaped = (*carry, *(y.expand(steps, *y.shape) for y in outputs))
    return [own.clone(memory_format=torch.contiguous_format) for own in shaped]


def _as_scan(graph: GraphModule) -> Callable[..., Sequence[Tensor]]:
    nodes = list(graph.graph.nodes)
    enter, leave = (next(node for node in nodes if node.target is marker) for marker in (_enter, _leave))

    def run(*arguments: Any) -> Sequence[Tensor]:
        interpreter = Interpreter(graph, garbage_collect_values=False)
        known = dict(zip(graph.graph.find_nodes(op="placeholder"), arguments, strict=True))

        def evaluate(until: Any, values: dict) -> Any:
            interpreter.env = dict(values)
            for node in nodes[: nodes.index(until)]:
                if node not in values:
                    interpreter.env[node] = interpreter.run_node(node)
            return map_arg(until.args, interpreter.env.__getitem__)

        def step(carry: list[Tensor], x: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
            new, outputs, _ = evaluate(leave, known | {enter: [*carry, *x]})
            return list(new), list(outputs)

        carry, xs, options = evaluate(enter, known)
        finals, outputs = run_scan(step, list(carry), list(xs), None, ScanOptions(*options))
        return evaluate(nodes[-1], dict.fromkeys(nodes[: nodes.index(leave)]) | {leave: [*finals, *outputs]})[
            0
        ]

    return run


def scan_in_graph(
    step: Callable[..., Any], init: Any, xs: Any, static: Any, options: ScanOptions
) -> tuple[Any, Any]:
    if _wrapped is None:
        return run_scan(step, init, xs, static, options)
    (carry, carry_tree), (inputs, input_tree) = flatten(init, "init"), flatten(xs, "xs")
    steps = inputs[0].shape[0] if inputs else options.steps

    def one_step() -> tuple[Any, Any]:
        given = _enter(carry, inputs, tuple(options))
        arguments = carry_tree.filled(given[: len(carry)]), input_tree.filled(given[len(carry) :])
        new, y = step(*arguments) if static is None else step(*arguments, static)
        outputs, output_tree = flatten(y, "a step's output")
        results = _leave(flatten(ordered_like(new, init), "the carry")[0], outputs, steps)
        return carry_tree.filled(results[: len(carry)]), output_tree.filled(results[len(carry) :])

    return _wrapped(_as_scan, one_step)
