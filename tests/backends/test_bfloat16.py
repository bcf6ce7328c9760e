"""The kernels whose products round their factors to bfloat16, on any processor."""

import pytest
import torch
from backends.test_kernels import HOST, batches, sharings, step_of
from guarded import on_kernels, on_reference, random_job
from hypothesis import given, settings
from hypothesis import strategies as st
from llvmlite import ir
from support import assert_close, assert_identical

from gatewise.backends.batch import Batch
from gatewise.backends.cpu.codegen.builder import I16, I32
from gatewise.backends.cpu.matmul import bfloat16
from gatewise.backends.cpu.target import KernelConfig, Storage


def rounded(first, second):
    """vcvtne2ps2bf16 in integers: the upper half of each float, rounded to the nearest even."""
    bits = first.shuffle(range(2 * first.width), second).bits()
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).converted("trunc", I16)


def dot(a, b, total):
    """vdpbf16ps in floats."""
    a, b = (pairs.cast(ir.VectorType(I32, total.width)) for pairs in (a, b))
    return total + (a & -65536).bits() * (b & -65536).bits() + (a << 16).bits() * (b << 16).bits()


@pytest.fixture(scope="module")
def config():
    """Where the processor lacks the two instructions, plain arithmetic stands in for them."""
    with pytest.MonkeyPatch.context() as patch:
        if not HOST.has_bfloat16:
            patch.setattr(bfloat16, "_rounded", rounded)
            patch.setattr(bfloat16, "dot", dot)
        yield KernelConfig(HOST, 4, Storage.BFLOAT16)


@settings(max_examples=20)
@given(batch=batches(most_steps=24), directions=st.integers(1, 2), sharing=sharings)
def test_the_recurrence_is_exact_on_values_that_the_type_holds(config, batch, directions, sharing):
    # Under a signed permutation, states and gradients stay whole numbers below 256: any misplaced pair shows.
    torch.manual_seed(0)
    job, tensors, gradients = random_job(step_of("rnn_relu", 37, 83), batch, directions, torch.float32)
    tensors, gradients = ([torch.randint_like(t, -1, 2) for t in some] for some in (tensors, gradients))
    for tensor in tensors:
        if tensor.shape == (83, 83):
            tensor.copy_(torch.eye(83)[torch.randperm(83)] * torch.where(torch.arange(83) % 5 > 0, 1, -1))
    found = on_kernels(job, tensors, gradients, config, **sharing)
    assert_identical(found, on_reference(job, tensors, gradients))


def test_only_the_factors_are_rounded_over_many_steps(config):
    torch.manual_seed(0)
    batch = Batch.dense((40, 7), False)
    job, tensors, gradients = random_job(step_of("rnn_relu", 37, 83), batch, 1, torch.float32)
    start, xs, input_weight, recurrent_weight, *biases = tensors

    def times(x, weight):
        return x.bfloat16().double() @ weight.bfloat16().double().T

    (states, _), *_ = on_kernels(job, tensors, gradients, config)
    expected = (
        times(xs, input_weight) + times(torch.cat([start, states[:-1]]), recurrent_weight) + sum(biases)
    )
    assert_close(states, expected.relu().float())
