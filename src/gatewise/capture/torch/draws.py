"""Random draws. Each is an input of the step, which torch's generator fills as the Python loop would have.

The other random operators are written here in terms of those draws, in the order in which torch makes them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gatewise.graph.cell import Distribution


class Draw(NamedTuple):
    """One call of the generator.

    The numbers that it gives depend on the layout of the tensor that it fills.
    """

    distribution: Distribution
    generator: torch.Generator | None
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, method: str, args: tuple, keywords: dict[str, Any]) -> "Draw":
        dense = torch.empty_like(args[0])
        layout = tuple(dense.shape), dense.stride(), dense.dtype
        return cls(Distribution(method, args[1:]), keywords.get("generator"), *layout)

    def fill(self, tensor: Tensor) -> Tensor:
        return getattr(tensor, self.distribution.method)(*self.distribution.args, generator=self.generator)


def draw_steps(draws: Sequence[Draw], steps: int, device: torch.device) -> list[Tensor]:
    """Each as (steps, ...). Within a step, they come in the order in which the step asks for them."""
    found = []
    for draw in draws:
        strides = (torch.Size(draw.shape).numel(), *draw.strides)
        found.append(torch.empty_strided((steps, *draw.shape), strides, dtype=draw.dtype, device=device))
    for tensors in zip(*(tensor.unbind() for tensor in found), strict=True):
        for draw, tensor in zip(draws, tensors, strict=True):
            draw.fill(tensor)
    return found


def _like(method: str) -> Callable[..., Tensor]:
    def draw(x: Tensor, *bounds: Any, generator: Any = None, **settings: Any) -> Tensor:
        return getattr(torch.empty_like(x, **settings), method)(*bounds, generator=generator)

    return draw


def _sized(method: str) -> Callable[..., Tensor]:
    def draw(*args: Any, generator: Any = None, **settings: Any) -> Tensor:
        settings = {"dtype": torch.int64 if method == "random_" else None} | settings
        return getattr(torch.empty(args[-1], **settings), method)(*args[:-1], generator=generator)

    return draw


def _dropout(x: Tensor, p: float, train: bool | None, whole_axes: int = 0) -> Tensor:
    """With `whole_axes`, only so many leading axes have draws of their own."""
    if train is False or p in (0, 1):
        return x * 0 if train is not False and p else x
    noise = (
        x.new_empty(*x.shape[:whole_axes], *[1] * (x.dim() - whole_axes))
        if whole_axes
        else torch.empty_like(x)
    )
    return x * noise.bernoulli_(1 - p).div_(1 - p)


def _bernoulli(x: Tensor, p: float | None = None, *, generator: Any = None) -> Tensor:
    noise = torch.empty(x.shape, dtype=x.dtype, device=x.device)
    return (
        noise.bernoulli_(p, generator=generator)
        if p is not None
        else (noise.uniform_(generator=generator) < x).to(x.dtype)
    )


def _normal(mean: Any, std: Any = 1.0, size: Any = None, *, generator: Any = None, **settings: Any) -> Tensor:
    if size is not None:
        return torch.empty(size, **settings).normal_(mean, std, generator=generator)
    like = torch.broadcast_tensors(*(value for value in (mean, std) if isinstance(value, Tensor)))[0]
    return (like.new_empty(like.shape).normal_(generator=generator) * std + mean).detach()


def _multinomial(weights: Tensor, count: int, replacement: bool = False, *, generator: Any = None) -> Tensor:
    if replacement and count > 1:
        return NotImplemented
    race = weights / torch.empty_like(weights).exponential_(1, generator=generator)
    return race.argmax(-1, keepdim=True) if count == 1 else race.topk(count).indices


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **{
        name: _sized(method)
        for name, method in (("rand", "uniform_"), ("randn", "normal_"), ("randint", "random_"))
    },
    **{
        f"{name}_like": _like(method)
        for name, method in (("rand", "uniform_"), ("randn", "normal_"), ("randint", "random_"))
    },
    "dropout": _dropout,
    "dropout_": lambda x, p, train: x.copy_(_dropout(x, p, train)),
    "feature_dropout": lambda x, p, train: _dropout(x, p, train, 2),
    "bernoulli": _bernoulli,
    "bernoulli_": lambda x, p, generator=None: x.copy_(_bernoulli(p.expand_as(x), generator=generator)),
    "normal": _normal,
    "multinomial": _multinomial,
}
