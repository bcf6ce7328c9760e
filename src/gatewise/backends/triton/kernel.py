"""Whole kernels: stages of a plan inside a loop over time, or inside one over a range of row-steps.

A program owns some rows of one direction and never reads what another writes in the same launch. Its threads
hand values to each other through memory, so a barrier stands between a store and any load of it.
"""

import hashlib
import linecache
from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import triton
import triton.language as tl
from torch import Tensor

from gatewise.backends.triton.layout import Home, Layout, Slot
from gatewise.backends.triton.loops import emit_loop
from gatewise.backends.triton.products import emit_product
from gatewise.backends.triton.source import Source
from gatewise.graph.node import Node
from gatewise.graph.planning.schedule import Loop, Stage

# 256 threads may each have all 255 registers.
OPTIONS = {"num_warps": 8, "num_stages": 3, "enable_fp_fusion": True}
INTEGERS = ("rows", "directions", "first", "count", "step")
TABLES = ("lengths", "starts", "following", "positions", "sequences")
# CUDA passes 4 KB of arguments to a kernel.
MOST_TENSORS = 480

_SLOTS = {
    Slot.ROW_STEP: "row_step",
    Slot.FOLLOWING: "tl.load(following + row_step, live, 0)",
    Slot.BEFORE: "(time % 2 * rows + lane)",
    Slot.AFTER: "((time + 1) % 2 * rows + lane)",
    Slot.LANE: "lane",
    Slot.POSITION: "tl.load(positions + row_step * directions + direction, live, 0)",
    Slot.SEQUENCE: "tl.load(sequences + row_step, live, 0)",
    Slot.SHARED: "0",
}

# These are `while` loops because Triton may move the loads of a `for` loop to an earlier round.
_HEAD = """\
def kernel({arguments}):
    direction = tl.program_id(1).to(tl.int64)
    top = tl.program_id(0).to(tl.int64) * {rows:d}
    lane = top + tl.arange(0, {rows:d})
"""
_OVER_TIME = """\
    length = tl.load(lengths + lane, lane < rows, 0)
    steps = tl.load(lengths + top)
    done = steps * 0
    while done < steps:
        time = {time}
        live = time < length
        row_step = tl.load(starts + time) + lane
{body}
        done += 1
"""
_OVER_ROW_STEPS = """\
    time = step
    while top < count:
        live = top + tl.arange(0, {rows:d}) < count
        row_step = first + top + tl.arange(0, {rows:d})
{body}
        top += tl.num_programs(0) * {rows:d}
"""
_FRAMES = {"forward": _OVER_TIME, "backward": _OVER_TIME, "row_steps": _OVER_ROW_STEPS}


def is_interpreted() -> bool:
    return bool(triton.knobs.runtime.interpret)


@lru_cache(maxsize=1024)
def _function(text: str) -> Any:
    # Triton reads a kernel's source through `inspect`, which looks here.
    name = f"<gatewise kernel {hashlib.sha256(text.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(text, name, "exec"), namespace)
    return triton.jit(namespace["kernel"], do_not_specialize=INTEGERS)


def _emit_stages(source: Source, layout: Layout, stages: Sequence[Stage], precision: str) -> None:
    unseen: set[tuple[Home, Slot]] = set()

    def meet(reads: Sequence[Node], writes: Sequence[Node]) -> None:
        # A step writes each address once, before it reads it, so this is the only hazard within one.
        if not unseen.isdisjoint(layout.locate(node)[:2] for node in reads):
            source.line("tl.debug_barrier()")
            unseen.clear()
        unseen.update(layout.locate(node)[:2] for node in writes)

    for stage in stages:
        for product in stage.products:
            meet(product.node.args, product.targets)
            emit_product(source, layout, product, precision, is_interpreted())
        for loop in stage.loops:
            assert isinstance(loop, Loop)
            meet(loop.loaded, loop.targets)
            emit_loop(source, layout, loop)
    source.line("tl.debug_barrier()")


class Kernel:
    """`frame` is "forward" or "backward" through time, or "row_steps". A program takes `rows` at once."""

    def __init__(
        self, layout: Layout, stages: Sequence[Stage], frame: str, rows: int, precision: str
    ) -> None:
        source = Source(rows)
        _emit_stages(source, layout, stages, precision)
        self.frame, self.rows, self.precision, self.keys = frame, rows, precision, list(source.pointers)
        if len(self.keys) > MOST_TENSORS:
            raise ValueError(
                f"backend='triton' cannot run this cell: one of its kernels would take {len(self.keys)} "
                f"tensors, and the limit is {MOST_TENSORS}"
            )
        arguments = [*(f"{name}: tl.int64" for name in INTEGERS), *TABLES, *source.pointers.values()]
        slots = [f"{slot.value} = {_SLOTS[slot]} * directions + direction" for slot in source.slots]
        self.text = (_HEAD + _FRAMES[frame]).format(
            arguments=", ".join(arguments),
            rows=rows,
            time="steps - 1 - done" if frame == "backward" else "done",
            body="\n".join(" " * 8 + line for line in slots + source.lines),
        )
        self.function = _function(self.text)

    def launch(
        self,
        grid: tuple[int, int],
        integers: Sequence[int],
        tables: Sequence[Tensor],
        memory: Mapping[Hashable, Tensor],
    ) -> None:
        # The interpreter computes with NumPy, which would warn of what masked lanes hold.
        with np.errstate(all="ignore"):
            self.function[grid](*integers, *tables, *(memory[key] for key in self.keys), **OPTIONS)
