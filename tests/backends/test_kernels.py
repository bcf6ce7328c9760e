"""The kernels against the reference, over layouts, sharings and targets, with fences round every buffer."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from guarded import on_kernels, on_reference, random_job
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, assert_identical

from gatewise.backends.batch import Batch
from gatewise.backends.cpu.matmul.routines import ROUTINES
from gatewise.backends.cpu.runtime import jit
from gatewise.backends.cpu.sequence.arguments import Pass
from gatewise.backends.cpu.sequence.entry import emit_kernel
from gatewise.backends.cpu.sequence.memory import SequenceMemory
from gatewise.backends.cpu.target import KernelConfig, Target, host
from gatewise.cells import CELLS
from gatewise.graph.passes.lowering import lower
from gatewise.graph.planning.plan import plan_backward
from gatewise.graph.planning.saving import choose_saved
from gatewise.nn._execution.options import step_for


def small_caches(target):
    """With these, a small job has several blocks, chunks and slabs."""
    return replace(target, l1_bytes=4 << 10, l2_bytes=1 << 10)


HOST = small_caches(host())
# LLVM splits vectors that are wider than the processor's, so every machine can check the widest geometry.
WIDEST = replace(HOST, vector_bytes=64, registers=32)


@cache
def step_of(cell, input_size, hidden_size, *features, proj_size=0):
    return lower(step_for(CELLS[cell].trace(input_size, hidden_size, True, proj_size), features)).step


@st.composite
def batches(draw, most_steps=9):
    steps, rows = draw(st.integers(1, most_steps)), draw(st.sampled_from([1, 2, 3, 7, 13, 20]))
    layout = draw(st.sampled_from(["time first", "batch first", "packed"]))
    lengths = draw(st.lists(st.integers(layout == "packed", steps), min_size=rows, max_size=rows).filter(any))
    if layout == "packed":
        packed = torch.nn.utils.rnn.pack_sequence([torch.zeros(length) for length in lengths], False)
        return Batch.packed(sum(lengths), packed.batch_sizes.tolist(), packed.sorted_indices.tolist())
    first = layout == "batch first"
    return Batch.padded((rows, steps) if first else (steps, rows), first, lengths)


sharings = st.fixed_dictionaries(
    {"thread_count": st.integers(1, 5), "together": st.booleans(), "at_end": st.booleans()}
)


def check(step, config, batch, directions, sharing, tolerance=None):
    torch.manual_seed(0)
    case = random_job(step, batch, directions, {4: torch.float32, 8: torch.float64}[config.itemsize])
    found = on_kernels(*case, config, **sharing)
    assert_close(found, on_reference(*case), tolerance)
    return case, found


@pytest.mark.parametrize(
    "step",
    [
        step_of("lstm", 3, 37, "recurrent_dropout", "resets", proj_size=19),
        step_of("gru_cho", 1, 16),
        step_of("layernorm_lstm", 70, 7),
        step_of("mamba", 5, 5),
        step_of("rnn", 9, 1),
    ],
    ids=["lstm", "gru_cho", "layernorm_lstm", "mamba", "rnn"],
)
@settings(max_examples=30)
@given(batch=batches(), directions=st.integers(1, 2), sharing=sharings)
def test_any_batch_on_any_team(step, batch, directions, sharing):
    config = KernelConfig(HOST, 8)
    case, found = check(step, config, batch, directions, sharing)
    assert_identical(on_kernels(*case, config, **sharing), found)


@pytest.mark.parametrize("width", ["widest", "avx2", "sse"])
@settings(max_examples=20)
@given(batch=batches(), directions=st.integers(1, 2), sharing=sharings)
def test_each_vector_width(width, batch, directions, sharing):
    if width != "widest" and not HOST.is_x86:
        pytest.skip("narrower vectors are an x86 matter")
    target = WIDEST if width == "widest" else small_caches(host(width))
    assert target.vector_bytes <= {"widest": 64, "avx2": 32, "sse": 16}[width]
    check(step_of("gru", 7, 83), KernelConfig(target, 4), batch, directions, sharing)


@pytest.mark.parametrize(
    "target",
    [
        Target.describe("aarch64-unknown-linux-gnu", "cortex-a76", "+neon"),
        Target.describe("riscv64-unknown-linux-gnu", "generic-rv64", "+m,+a,+f,+d"),
    ],
    ids=lambda target: target.triple,
)
def test_training_kernels_compile_for_other_processors(target):
    step, config = step_of("lstm", 8, 8), KernelConfig(target, 4)
    plan = plan_backward(step, choose_saved(step), step.inputs + step.parameters)

    def generate(module):
        ROUTINES["pack_transposed"](module, config, "packer")
        emit_kernel(module, config, plan, SequenceMemory(plan, config, 16, packs=True), Pass.BACKWARD)

    machine = int.from_bytes(jit.compile_object(target, generate)[18:20], "little")
    assert machine == (183 if target.is_arm64 else 243)  # ELF's numbers for the two
