"""The discrete Fourier transform, as a product with its matrix. Frames are short, so that is quick enough."""

from collections.abc import Callable

import numpy as np

from gatewise.graph import build, views
from gatewise.graph.node import Node

MAX_LENGTH = 4096


def transform(
    x: Node, length: int, store: Callable[[np.ndarray], Node], *, inverse: bool, one_sided: bool
) -> Node:
    """Of (..., samples, parts), without any scaling. There is one part, or a real and an imaginary one.

    `one_sided` keeps half of the spectrum, or if `inverse` takes that and gives only the real part.
    `store` makes a node of the matrix.
    """
    if not 0 < length <= MAX_LENGTH:
        raise views.ShapeError(f"a Fourier transform has a length of 1 to {MAX_LENGTH:,}, not {length:,}")
    half = length // 2 + 1
    taken = min(x.shape[-2], half if one_sided and inverse else length)
    turns = np.outer(np.arange(taken), np.arange(half if one_sided and not inverse else length)) % length
    waves = np.exp((2j if inverse else -2j) * np.pi * turns / length)
    matrix = np.stack([waves, 1j * waves][: x.shape[-1]], 1)
    parts = np.stack([matrix.real, matrix.imag], 2)
    # A part that should vanish has to, or else the phase of a real value could be pi or -pi.
    parts[np.abs(parts) < 1e-12] = 0
    if one_sided and inverse:
        parts = parts[:, :, :1]
        parts[1 : (length + 1) // 2] *= 2
    lead = range(x.rank - 2)
    return build.contract(
        views.narrow(x, x.rank - 2, 0, taken), [*lead, *"np"], store(parts), "npqk", [*lead, *"kq"]
    )
