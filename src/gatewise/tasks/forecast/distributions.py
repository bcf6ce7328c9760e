"""A forecast's distributions. Each reads three outputs of the network, and works on scaled values."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from gatewise.tasks.signal.network import MAX_SCALED


class StudentT:
    """Its three outputs give the location, the scale, and degrees of freedom above 2."""

    @staticmethod
    def expected(location: Tensor) -> Tensor:
        return location

    @staticmethod
    def course_losses(location: Tensor, targets: Tensor) -> Tensor:
        """Least where the location is the median."""
        return (location - targets).abs()

    @staticmethod
    def _parameters(outputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        location, scale, freedom = outputs.unbind(-1)
        return location, (2 * scale - 0.5).clamp(max=5).exp() + 1e-4, 2 + functional.softplus(4 * freedom + 2)

    @classmethod
    def losses(cls, outputs: Tensor, targets: Tensor, spread: Tensor) -> Tensor:
        location, scale, freedom = cls._parameters(outputs)
        return -torch.distributions.StudentT(freedom, location, scale, validate_args=False).log_prob(targets)

    @classmethod
    def draw(cls, outputs: Tensor, spread: Tensor) -> Tensor:
        """Bailey's (1994) polar method. Paths come in mirrored pairs, which steadies their median."""
        location, scale, freedom = cls._parameters(outputs)
        paths = location.shape[-1]
        angle, radius = torch.rand(2, *location.shape[:-1], (paths + 1) // 2)
        side, depth = torch.cos(2 * math.pi * angle), -2 * torch.log1p(-radius)
        side, depth = torch.cat([side, -side], -1)[..., :paths], torch.cat([depth, depth], -1)[..., :paths]
        return location + scale * side * (freedom * torch.expm1(depth / freedom)).sqrt()


class NegativeBinomial:
    """For counts. Its outputs give the mean and the shape; the spread turns values back into counts."""

    @staticmethod
    def expected(location: Tensor) -> Tensor:
        return functional.softplus(location, beta=4).clamp(max=MAX_SCALED) + 1e-4

    @classmethod
    def course_losses(cls, location: Tensor, targets: Tensor) -> Tensor:
        """Poisson's, which is least where the mean is right."""
        mean = cls.expected(location)
        return mean - targets * mean.log()

    @classmethod
    def _parameters(cls, outputs: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
        return cls.expected(outputs[..., 0]) * spread, (2 * outputs[..., 1] + 1).clamp(-5, 8).exp()

    @classmethod
    def losses(cls, outputs: Tensor, targets: Tensor, spread: Tensor) -> Tensor:
        mean, shape = cls._parameters(outputs, spread)
        counts = torch.distributions.NegativeBinomial(shape, logits=(mean / shape).log(), validate_args=False)
        return -counts.log_prob((targets * spread).clamp(min=0))

    @classmethod
    def draw(cls, outputs: Tensor, spread: Tensor) -> Tensor:
        mean, shape = cls._parameters(outputs, spread)
        return (
            torch.poisson(torch.distributions.Gamma(shape, shape / mean, validate_args=False).sample())
            / spread
        )
