"""The options that every cell takes: their checks, the step that they lead to and the noise that it needs."""

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from gatewise.backends.batch import Batch
from gatewise.graph.cell import Traced
from gatewise.graph.node import Node, walk
from gatewise.graph.ops import Op
from gatewise.graph.passes import options as rewrites
from gatewise.graph.step import Step
from gatewise.nn._execution.flags import random_flags

RATES = ("recurrent_dropout", "input_dropout", "weight_dropout", "zoneout")


@dataclass(frozen=True)
class Options:
    recurrent_dropout: float = 0.0
    input_dropout: float = 0.0
    weight_dropout: float = 0.0
    zoneout: float = 0.0
    forget_bias: float | None = None
    chrono: int | None = None
    orthogonal: bool = False
    backend: str | None = None

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> "Options":
        """Remove these options from `keywords`."""
        return cls(
            **{field.name: keywords.pop(field.name) for field in fields(cls) if field.name in keywords}
        )

    def __post_init__(self) -> None:
        for name in RATES:
            check_probability(name, getattr(self, name))
        check_backend(self.backend)
        if self.forget_bias is not None and not math.isfinite(self.forget_bias):
            raise ValueError(f"forget_bias must be a finite number, not {self.forget_bias}")
        if self.chrono is not None and (not self.chrono >= 2 or self.forget_bias is not None):
            raise ValueError(
                "chrono is the longest lag to expect, at least 2, and takes the place of forget_bias"
            )

    def check_against(self, traced: Traced) -> None:
        step, cell = traced.step, traced.cell
        no_matrix = None if recurrent_matrices(traced) else "its state enters no matrix product"
        no_gate = None if cell.keep or cell.write else "it has no gate that forgets"
        reasons = {
            "recurrent_dropout": None if rewrites.entering_products(step, step.states) else no_matrix,
            "input_dropout": None
            if rewrites.entering_products(step, step.inputs[:1])
            else "its input enters no matrix product",
            "weight_dropout": no_matrix,
            "orthogonal": no_matrix,
            "forget_bias": no_gate,
            "chrono": no_gate,
        }
        for name in self.changed():
            if reasons.get(name):
                raise ValueError(f"{name} means nothing for {cell.__name__}: {reasons[name]}")

    def changed(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if getattr(self, f.name) != f.default}

    def beyond_torch(self, training: bool) -> tuple[str, ...]:
        """The options that change the results of a call, which torch's own layers would not."""
        rates = RATES if training else ("zoneout",)
        return tuple(name for name in rates if getattr(self, name))

    def active(self, training: bool) -> tuple[str, ...]:
        """The purposes of the noise that a call needs."""
        if not training:
            return ("zoneout_share",) if self.zoneout else ()
        return tuple(
            name for name in ("input_dropout", "recurrent_dropout", "zoneout") if getattr(self, name)
        )

    @cached_property
    def acts(self) -> tuple[bool, bool]:
        """Whether any of these changes a call: in evaluation, and in training."""
        return bool(self.backend or self.beyond_torch(False)), bool(self.backend or self.beyond_torch(True))

    def draw(self, node: Node, traced: Traced, batch: Batch, like: Tensor) -> Tensor:
        """The values of an input that is noise, from torch's generator."""
        if node.name in traced.draws:
            method, args = traced.draws[node.name]
            return getattr(like.new_empty(*batch.shape, node.size), method)(*args)
        purpose = node.name.partition(".")[0]
        if purpose == "zoneout_share":
            return like.new_full((batch.rows, 1), self.zoneout)
        if purpose == "zoneout":
            return random_flags((*batch.shape, node.size), self.zoneout, like)
        return torch.nn.functional.dropout(like.new_ones(batch.rows, node.size), getattr(self, purpose))


def check_backend(backend: str | None) -> None:
    if backend not in (None, "reference", "triton"):
        raise ValueError(f"backend must be None, 'reference' or 'triton', not {backend!r}")


def check_probability(name: str, value: Any) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not 0 <= float(value) <= 1:
        raise ValueError(f"{name} should be a number in range [0, 1], not {value!r}")


@lru_cache(maxsize=512)
def recurrent_matrices(traced: Traced) -> frozenset[str]:
    """The names of the matrices that multiply a state."""
    weights = filter(
        None, map(rewrites.weight_of, rewrites.entering_products(traced.step, traced.step.states))
    )
    return frozenset(node.name for node in walk(weights) if node.op is Op.PARAMETER)


@lru_cache(maxsize=512)
def step_for(traced: Traced, features: tuple[str, ...]) -> Step:
    """The cell's step with `features`: the purposes from `Options.active`, and what the call asks for."""
    step = traced.step
    if "shown" not in features:
        step = replace(step, outputs=() if "state_only" in features else step.outputs[:1])
    if "input_dropout" in features:
        step = rewrites.with_dropout(step, step.inputs[:1], "input_dropout")
    if "recurrent_dropout" in features:
        step = rewrites.with_dropout(step, step.states, "recurrent_dropout")
    if "zoneout" in features or "zoneout_share" in features:
        step = rewrites.with_zoneout(step, sampled="zoneout" in features)
    if "resets" in features:
        step = rewrites.with_resets(step, given=Op.INPUT if "reset_state" in features else None)
    if "padding" in features:
        step = rewrites.with_padding(step)
    return rewrites.with_probes(step) if "probes" in features else step
