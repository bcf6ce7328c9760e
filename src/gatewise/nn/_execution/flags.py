"""Random flags for zoneout. On the CPU, torch's generator would take a third as long as the layer itself."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gatewise.capture.torch.tracer import is_tracing
from gatewise.compat import is_placeholder
from gatewise.nn._execution.launch.dispatch import are_plain, fits_cpu_kernels

# Few enough to stay in the cache.
_AT_ONCE = 1 << 15


def _from_seed(seed: Tensor, shape: Sequence[int], rate: float, dtype: torch.dtype) -> Tensor:
    flags, generator = seed.new_empty(shape, dtype=dtype), np.random.Generator(np.random.SFC64(int(seed)))
    # Rounded at random, so that 16 bits give each flag the exact chance.
    bound = int(rate * (1 << 16) + generator.random())
    values = flags.numpy().reshape(-1)
    for start in range(0, len(values), _AT_ONCE):
        part = values[start : start + _AT_ONCE]
        part[:] = generator.bit_generator.random_raw(-(-len(part) // 4)).view(np.uint16)[: len(part)] < bound
    return flags


# As an operator, a compiled layer draws the same flags from the same seed.
_operator = torch.library.custom_op("gatewise::random_flags", _from_seed, mutates_args=())
_operator.register_fake(lambda seed, shape, rate, dtype: seed.new_empty(shape, dtype=dtype))


def random_flags(shape: tuple[int, ...], rate: float, like: Tensor) -> Tensor:
    """Ones with the chance `rate`, and else zeros. They follow from torch's generator."""
    is_compiled = is_placeholder(like) and not torch.compiler.is_exporting()
    if is_tracing() or not (fits_cpu_kernels(like) and (is_compiled or are_plain([like]))):
        return (torch.rand(shape, device=like.device) < rate).to(like.dtype)
    seed = torch.randint(1 << 62, (), device="cpu")
    return (_operator if is_compiled else _from_seed)(seed, shape, rate, like.dtype)
