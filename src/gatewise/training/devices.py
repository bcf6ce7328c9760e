"""Where a task computes, in which type, and from which seed."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np
import torch

from gatewise.backends.cpu.system import usable_cores
from gatewise.errors import InputError

# Below this many weights, converting to bfloat16 and back costs about what its products save.
_FEWEST_WEIGHTS_FOR_BFLOAT16 = 500_000


def find_device(name: str) -> torch.device:
    """Under `torchrun`, an accelerator without a number is the one of this process."""
    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise InputError(f"there is no device named {name!r}; try cpu or cuda:0") from error
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if accelerator is None or accelerator.type != device.type or index >= torch.accelerator.device_count():
        raise InputError(f"torch cannot use the device {name!r} here; use --device cpu")
    return torch.device(device.type, index)


def fit_threads_to_quota() -> None:
    """torch starts a thread for each core of the host, also in a container that may use only a few."""
    if not os.environ.get("OMP_NUM_THREADS") and usable_cores() < torch.get_num_threads():
        torch.set_num_threads(usable_cores())


def working_on(name: str) -> AbstractContextManager:
    """Inside, new tensors are made on this device. The CPU needs no such mode, which slows each call."""
    device = find_device(name)
    return nullcontext() if device.type == "cpu" else device


def seed_torch(device: str, *keys: int) -> None:
    seed = int(np.random.SeedSequence(keys).generate_state(1)[0])
    (torch.default_generator.manual_seed if device == "cpu" else torch.manual_seed)(seed)


@contextmanager
def seeded(seed: int, device: str = "cpu") -> Iterator[np.random.Generator]:
    """Seeds torch for the block, and leaves the caller's random state as it was."""
    found = find_device(device)
    devices, kind = ([], None) if found.type == "cpu" else ([found], found.type)
    with torch.random.fork_rng(devices, device_type=kind or "cuda"):
        seed_torch(device, seed)
        yield np.random.default_rng(seed)


def suited_precision(network: torch.nn.Module, device: str) -> str:
    """Tables that are only looked up do not count: they take part in no product."""
    tables = {each.weight for each in network.modules() if type(each) is torch.nn.Embedding}
    weights = sum(weight.numel() for weight in network.parameters() if weight not in tables)
    capabilities = torch.cpu.get_capabilities()
    is_fast = device == "cpu" and (capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))
    return "bfloat16" if is_fast and weights >= _FEWEST_WEIGHTS_FOR_BFLOAT16 else "float32"


def products_in(precision: str | None, device: str) -> AbstractContextManager:
    if precision != "bfloat16":
        return nullcontext()
    return torch.autocast(torch.device(device).type, torch.bfloat16)
