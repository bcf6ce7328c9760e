"""Each primitive has one row in each table."""

import torch
from guarded import on_kernels, on_reference, random_job

from gatewise.backends.batch import Batch
from gatewise.backends.cpu.codegen import vector_math
from gatewise.backends.cpu.target import KernelConfig, default_target
from gatewise.backends.triton import operations
from gatewise.export.onnx import expressions
from gatewise.graph import evaluate
from gatewise.graph.build import apply
from gatewise.graph.node import leaf
from gatewise.graph.ops import ELEMENTWISE, Op
from gatewise.graph.planning import gradient
from gatewise.graph.step import Step
from gatewise.runtime import stored_graph


def test_every_table_has_every_element_wise_operation():
    assert evaluate.ELEMENTWISE.keys() == vector_math.OPERATIONS.keys() == ELEMENTWISE.keys()
    for table in (gradient.RULES, expressions.RULES, stored_graph.CONSTRUCTORS):
        assert ELEMENTWISE.keys() <= table.keys()
    # Triton's core language has no arctangent, so that back end refuses it by name.
    assert ELEMENTWISE.keys() - operations.OPERATIONS.keys() == {Op.ATAN}


def test_whatever_can_be_stored_can_be_evaluated():
    leaves = {Op.INPUT, Op.FLAG, Op.STATIC, Op.MASK, Op.STATE, Op.PARAMETER, Op.ARGUMENT}
    assert stored_graph.CONSTRUCTORS.keys() - leaves <= {*evaluate.STRUCTURAL, *evaluate.ELEMENTWISE}


def test_kernels_and_gradient_rules_agree_with_torch_on_each():
    x, y, h = leaf(Op.INPUT, "x", [5]), leaf(Op.INPUT, "y", [5]), leaf(Op.STATE, "h", [5])
    outputs = tuple(apply(op, *(h, x, y)[:count]) for op, count in ELEMENTWISE.items())
    step = Step((x, y), (h,), (), outputs, (apply(Op.EXP, x),), (1.0,))
    job, tensors, gradients = random_job(step, Batch.dense((3, 2), False), 1, torch.float64)
    found = on_kernels(job, tensors, gradients, KernelConfig(default_target(), 8))
    torch.testing.assert_close(list(found), on_reference(job, tensors, gradients))
