"""Run an ONNX graph on constants and symbols.

An obstacle is noted, and the rest is read as far as it can be.
"""

from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import onnx

from gatewise.capture.assembly import FAILURES, Assembly
from gatewise.capture.onnx import composite, control, files, moves, operators, quantised
from gatewise.capture.onnx.site import Site
from gatewise.graph.evaluate import with_numpy
from gatewise.graph.symbol import Symbol
from gatewise.runtime.model import UnsupportedError

RULES = moves.RULES | operators.RULES | quantised.RULES | composite.RULES
# Stands for the result of a node that could not be read.
UNKNOWN = object()


class Interpreter:
    def __init__(self, version: int, assembly: Assembly, *, has_trial_axes: bool) -> None:
        self.assembly, self.version, self.has_trial_axes = assembly, version, has_trial_axes

    def run(self, graph: onnx.GraphProto, given: Mapping[str, Any]) -> list[Any]:
        values = files.initializers(graph) | dict(given)

        def run_inner(inner: onnx.GraphProto, inputs: list[Any]) -> list[Any]:
            own = {tensor.name for tensor in inner.initializer}
            outer = {name: value for name, value in values.items() if name not in own}
            return self.run(
                inner, outer | dict(zip((info.name for info in inner.input), inputs, strict=False))
            )

        for node in graph.node:
            inputs = [values.get(name, UNKNOWN) if name else None for name in node.input]
            site, results = Site(self.assembly, node, inputs, self.version, self.has_trial_axes), []
            known = len(self.assembly.obstacles)
            try:
                results = self._results(site, run_inner)
                if (
                    results
                    and any(node.output[len(results) :])
                    and self._is_read(graph, node.output[len(results) :])
                ):
                    raise UnsupportedError("a stream has only its first outputs")
                self.assembly.note(
                    [v.node for v in results if isinstance(v, Symbol)], site.label, f"{site.name}."
                )
            except FAILURES as error:
                # A node fails in turn if its body has.
                if len(self.assembly.obstacles) == known:
                    self.assembly.obstacles.append((site.label, str(error)))
            values.update(zip(node.output, [*results, *[UNKNOWN] * len(node.output)], strict=False))
        return [values.get(output.name, UNKNOWN) for output in graph.output]

    def _is_read(self, graph: onnx.GraphProto, names: Sequence[str]) -> bool:
        read = {name for node in graph.node for name in node.input} | {output.name for output in graph.output}
        return not read.isdisjoint(filter(None, names))

    def _results(self, site: Site, run: control.RunGraph) -> list[Any]:
        op, inputs = files.operator(site.proto), site.inputs
        is_constant = all(isinstance(value, np.ndarray | None) for value in inputs)
        is_missing = any(value is UNKNOWN for value in inputs)
        if op not in (*RULES, *control.RULES, "Shape", "Size") and not (
            op in files.FOLDED and (is_constant or is_missing)
        ):
            if (schema := composite.definition(site)) is None:
                raise UnsupportedError("a stream has no such operation")
            return [] if is_missing else self._function(site, schema)
        if is_missing:
            return []
        if any(isinstance(value, control.Counter) for value in inputs):
            return control.on_counter(site)
        if op in control.RULES:
            return control.RULES[op](site, run)
        if op in ("Shape", "Size"):
            return site.evaluate([np.broadcast_to(np.float32(0), inputs[0].shape)])
        if is_constant and op in files.FOLDED:
            values = site.evaluate(inputs)
            # One number that fills a shape stays one number, since the shape may hold the batch or time.
            is_filled = values[0].size and (
                op == "ConstantOfShape" or (op == "Expand" and inputs[0].size == 1)
            )
            return [np.broadcast_to(values[0].flat[0], values[0].shape)] if is_filled else values
        found = RULES[op](site)
        results = found if isinstance(found, list) else [found]
        if any(result.node.size > files.MAX_ELEMENTS for result in results):
            raise UnsupportedError(f"it makes more than the limit of {files.MAX_ELEMENTS:,} elements")
        return [self._value(result) for result in results] if is_constant else results

    def _function(self, site: Site, schema: Any) -> list[Any]:
        graph, version = composite.expanded(site, schema)
        given = dict(
            zip((value.name for value in graph.input), chain(site.inputs, repeat(None)), strict=False)
        )
        return Interpreter(version, self.assembly, has_trial_axes=self.has_trial_axes).run(graph, given)

    def _value(self, constant: Symbol) -> np.ndarray:
        (value,) = with_numpy([constant.node], self.assembly.value)
        return value.astype((bool, np.int64, np.float32)[constant.kind])
