"""How much each step of the input moved a score: integrated gradients (Sundararajan et al. 2017)."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from gatewise.nn.layer import Layer
from gatewise.report.readings import Reading, as_call

_POINTS = 24


@torch.enable_grad()
def influence(score: Callable[[Tensor], Tensor], *shape: int) -> np.ndarray:
    """`score` takes how much of each step's input is present, from 0 to 1.

    It and the result are (steps,) or (steps, rows), and the result adds up to about score(ones) -
    score(zeros).
    """
    total = np.zeros(shape)
    for point, weight in zip(*np.polynomial.legendre.leggauss(_POINTS), strict=True):
        presence = torch.full(shape, float(point + 1) / 2, requires_grad=True)
        (gradient,) = torch.autograd.grad(score(presence).requires_grad_(), presence, materialize_grads=True)
        total += weight / 2 * gradient.numpy()
    return total


def influence_on_output(output: Callable[[Tensor], Tensor], *shape: int) -> np.ndarray:
    """The score is how far `output`, a vector for each row, has come on the line from that of a blank
    input."""
    with torch.no_grad():
        line = torch.nn.functional.normalize(output(torch.ones(shape)) - output(torch.zeros(shape)), dim=-1)
    return influence(lambda presence: (output(presence) * line).sum(), *shape)


def influence_on_last_output(layer: Layer, reading: Reading) -> np.ndarray:
    def last_output(presence: Tensor) -> Tensor:
        call = as_call([replace(reading, x=reading.x * presence[:, None].to(reading.x))])
        directions = layer.forward(call.pop("x"), **call)[0][:, 0].chunk(1 + layer.bidirectional, -1)
        return torch.cat([directions[0][-1], *(reverse[0] for reverse in directions[1:])]).double()

    return influence_on_output(last_output, len(reading))
