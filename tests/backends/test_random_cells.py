"""Cells of random equations: whatever the planner makes of a graph, the kernels compute that graph."""

import os
import random

import pytest
import torch
from guarded import on_kernels, on_reference, random_job
from support import assert_close

import gatewise
from gatewise import ops
from gatewise.backends.batch import Batch
from gatewise.backends.cpu.target import KernelConfig, host
from gatewise.graph.passes.lowering import lower
from gatewise.nn._execution.options import step_for


def random_cell(seed):
    @gatewise.cell(state={"a": "hidden_size", "b": "hidden_size", "m": (3, "hidden_size")})
    def equations(p, x, a, b, m):
        draw, size = random.Random(seed), p.hidden_size
        values = [p.linear("ih", x), a, b, p.parameter("vector")]
        matrices = [m]

        def pick():
            return draw.choice(values[-3:] + values)

        def matrix():
            return draw.choice(matrices[-1:] + matrices)

        def written():
            key = ops.softmax(p.linear("key", pick(), size=3))
            matrices.append(matrix() * ops.sigmoid(pick()) + key[:, None] * pick())
            return key @ matrices[-1]

        def mixed():
            matrices.append(ops.tanh(p.parameter("mix", (3, 3)) @ matrix()))
            return ops.amax(matrices[-1] + p.parameter("offsets", (3, size)), 0)

        def rotated(value, by):
            return ops.concat([value[by:], value[:by]]) if by else value

        moves = [
            lambda: pick() + pick(),
            lambda: pick() - pick(),
            lambda: pick() * ops.sigmoid(pick()),
            lambda: pick() / (1 + ops.softplus(pick())),
            lambda: ops.tanh(pick()) * 0.5,
            lambda: ops.where(values[0] < 0, pick(), pick()),
            lambda: p.linear(draw.choice(["u", "v"]), pick()),
            lambda: p.linear("w", pick()) + pick(),
            lambda: p.linear("joined", ops.concat([pick(), x])),
            lambda: pick() - pick().mean(-1, keepdims=True),
            lambda: rotated(pick(), draw.randrange(size)),
            lambda: ops.tanh(pick()[:, None] * pick()[None, :]).mean(draw.choice([0, 1])),
            written,
            written,
            mixed,
            lambda: ops.tanh(ops.einsum("ij,kj,kl->l", matrix(), matrix(), matrix()) / size),
            lambda: p.linear("rows", matrix())[draw.randrange(3)],
            lambda: ops.sin(ops.cumsum(matrix(), draw.choice([0, 1]))).T.reshape(3, size)[1],
        ]
        for _ in range(draw.randint(2, 9)):
            values.append(draw.choice(moves)())
        return ops.tanh(values[-1] + values[0]), pick(), matrices[-1]

    return equations


@pytest.mark.parametrize("seed", range(int(os.environ.get("GATEWISE_RANDOM_CELLS", 12))))
def test_kernels_agree_with_the_reference(seed):
    draw = random.Random(seed)
    traced = random_cell(seed).trace(draw.choice([1, 4]), draw.choice([1, 3, 16, 21]), True, 0)
    step = lower(step_for(traced, draw.choice([(), ("resets",), ("zoneout",)]))).step
    rows = draw.choice([1, 2, 9, 40])
    batch = Batch.padded((6, rows), False, [6, *(draw.randint(0, 6) for _ in range(rows - 1))])
    case = random_job(step, batch, draw.choice([1, 2]), torch.float64)
    found = on_kernels(
        *case, KernelConfig(host(), 8), thread_count=draw.randint(1, 3), together=draw.random() < 0.5
    )
    assert_close(found, on_reference(*case))
