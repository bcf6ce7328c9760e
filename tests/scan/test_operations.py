"""torch's operations one at a time."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from loops import assert_equals_loop, rand
from torch import distributions

ORDER, V = torch.tensor([5, 0, 2, 2, 1, 3]), torch.linspace(-1, 1, 6, dtype=torch.float64)


def matrix(z):
    return z.view(-1, 2, 3)


def positive(z):
    return matrix(z) @ matrix(z).mT + torch.eye(2)


OPERATIONS = [
    lambda z: z.sort(-1).values + z.median(-1, True).values + z.kthvalue(2, 1, True).values,
    lambda z: z.cumprod(-1) + z.logcumsumexp(-1) + z.cummax(-1).values + z.cummin(1).indices,
    lambda z: z.var(-1) + z.norm(1, -1) + z.logsumexp(1) + z.prod(-1),
    lambda z: z.flip(-1).roll(2, -1)[:, ORDER].repeat_interleave(2, 1),
    lambda z: z.index_add(1, ORDER, z).gather(1, z.argsort(1)[:, :2]),
    lambda z: torch.searchsorted(z.detach().exp().cumsum(1), z.detach().exp()) * z,
    lambda z: torch.cholesky_solve(matrix(z), torch.linalg.cholesky(positive(z))),
    lambda z: torch.cdist(matrix(z), matrix(z) + 1) + torch.linalg.inv(positive(z)),
    lambda z: F.gelu(z) + F.mish(z) + F.selu(z) + F.hardswish(z) + z.expm1() + z.asinh(),
    lambda z: (9 * z).lgamma() + z.copysign(V) + z.fmod(0.7) + z.abs() ** V,
    lambda z: F.interpolate(F.pad(matrix(z), (1, 1), "reflect"), size=7, mode="linear"),
    lambda z: torch.fft.irfft(torch.fft.rfft(z) ** 2),
    lambda z: F.scaled_dot_product_attention(matrix(z), matrix(z), matrix(z)),
    lambda z: F.gumbel_softmax(z, hard=True) + distributions.Bernoulli(logits=z).sample(),
    lambda z: distributions.MultivariateNormal(z[:, :2], positive(z)).log_prob(V[:2]),
    lambda z: z.clone().mul_(2).add_(V).relu_(),
]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operation_gives_torchs_values_and_gradients(operation):
    def step(h, x):
        y = operation(h / 2 + x)
        return x + y.reshape(len(x), -1)[:, :1].tanh(), y

    init, xs = rand(3, 6).double(), rand(3, 3, 6).double()
    assert_equals_loop(
        SimpleNamespace(step=step, init=init, xs=xs, static=None, weights=[]), backend="reference"
    )
