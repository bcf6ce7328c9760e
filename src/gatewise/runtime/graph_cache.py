"""Graphs in the disk cache. For a large network, checking and lowering one would be most of a warm start.

The cache holds machine code too, so unlike a model file it is trusted, and nodes are made as they are given.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from gatewise.graph.node import Body, Einsum, Node, Product, make, walk
from gatewise.graph.ops import Op
from gatewise.graph.step import LEAF_FIELDS, ROOT_FIELDS, Step, to_data
from gatewise.graph.strides import Strided

# A smaller graph is lowered in a few milliseconds.
_FEWEST_NODES = 200
_ATTRIBUTES = {Op.VIEW: Strided, Op.CONTRACT: Einsum, Op.PRODUCT: Product}


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _attribute(op: Op, plain: Any) -> Any:
    if op in _ATTRIBUTES:
        return _ATTRIBUTES[op](*_tuples(plain))
    if isinstance(plain, dict):
        settings = {name: _tuples(plain[name]) for name in Body._fields}
        return Body(**settings | _fields(plain, "arguments", "results"))
    if op is Op.TABLE:
        return np.array(list(map(float, plain)), "<f8").tobytes()
    return float(plain) if op is Op.CONSTANT else _tuples(plain)


def _fields(data: Mapping[str, Any], *names: str) -> dict[str, Any]:
    nodes: list[Node] = []
    for name, args, shape, plain in data["nodes"]:
        nodes.append(
            make(op := Op(name), tuple(nodes[at] for at in args), tuple(shape), _attribute(op, plain))
        )
    return {name: tuple(nodes[at] for at in data[name]) for name in names}


def trusted_step(data: Mapping[str, Any]) -> Step:
    return Step(**_fields(data, *LEAF_FIELDS, *ROOT_FIELDS), initial=tuple(map(float, data["initial"])))


def lowered(step: Step) -> tuple[Step, tuple[Node, ...]]:
    """The step and the expressions that `lower` gives."""
    # These load LLVM, which a short prediction does without.
    from gatewise.backends.cpu.runtime import cache
    from gatewise.backends.cpu.runtime.jit import source_digest
    from gatewise.graph.passes.lowering import lower

    if len(walk(step.roots)) < _FEWEST_NODES:
        return lower(step)[:2]

    def described() -> bytes:
        own, expressions, _ = lower(step)
        return json.dumps([own.to_data(), to_data({"expressions": expressions})]).encode()

    own, expressions = json.loads(cache.cached(f"lowered {source_digest()} {step.digest}", described))
    return trusted_step(own), _fields(expressions, "expressions")["expressions"]
