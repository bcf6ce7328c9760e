"""The state of an unfinished run, in a file from which it goes on exactly as if it had not stopped."""

import json
import logging
import time
import zlib
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise.errors import InputError
from gatewise.outputs import StrPath
from gatewise.runtime.modelfile import ModelFile, interpreting
from gatewise.training.distributed import Processes
from gatewise.training.earlier_work import set_aside
from gatewise.training.history import History

log = logging.getLogger("gatewise")

_KIND = "checkpoint"
_SECONDS_BETWEEN = 2.0
# Checkpoints take at most this share of the time.
_TIME_SHARE = 0.02


def fingerprint(value: Any, checksum: int = 0, *, floats: bool = True) -> int:
    """A checksum of the arrays and plain values inside dataclasses and tuples.

    Without `floats`, only the shapes of those count, since their last bits depend on the processor.
    """
    if not floats and isinstance(value, float | np.ndarray) and np.result_type(value).kind == "f":
        value = np.shape(value)
    if isinstance(value, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(value).data, checksum)
    if is_dataclass(value):
        value = tuple(getattr(value, each.name) for each in fields(value) if each.compare)
    if isinstance(value, tuple):
        for part in value:
            checksum = fingerprint(part, checksum, floats=floats)
        return checksum
    return zlib.crc32(json.dumps(value, default=str).encode(), checksum)


class Checkpoint:
    """`run` describes the settings and data; only a run with the same description can resume."""

    def __init__(self, path: StrPath, run: dict[str, Any], processes: Processes) -> None:
        self._path, self._processes = Path(path), processes
        self._run = json.loads(json.dumps(run | {"processes": processes.count}))
        self._due = 0.0

    def set_aside_earlier(self) -> None:
        """A fresh run leaves another run's checkpoint whole, under another name."""

        def move() -> None:
            if self._path.exists():
                log.warning(
                    "starting afresh; the earlier checkpoint is kept as %s. To go on from it instead, "
                    "give it the name %s again and use --resume",
                    set_aside(self._path),
                    self._path.name,
                )

        self._processes.from_first(move)

    def is_due(self) -> bool:
        return self._processes.rank == 0 and time.monotonic() >= self._due

    def write(self, history: History, state: Sequence[Tensor], carried: Sequence[Tensor]) -> None:
        """`state` is the same in all processes; each has its own `carried`."""
        started = time.monotonic()
        arrays = history.arrays() | {f"state.{n}": each.numpy(force=True) for n, each in enumerate(state)}
        shares = self._processes.gathered([each.float().numpy(force=True) for each in carried])
        for rank, share in enumerate(shares):
            arrays |= {f"carried.{rank}.{number}": each for number, each in enumerate(share)}
        config = {"run": self._run, "history": history.description()}
        try:
            self._processes.from_first(lambda: ModelFile(_KIND, config, arrays).write(self._path))
        except InputError as error:
            # The disk may have room again by the end, and the model is smaller than its checkpoint.
            log.warning("%s; training goes on without this checkpoint", error)
        ended = time.monotonic()
        self._due = ended + max(_SECONDS_BETWEEN, (ended - started) / _TIME_SHARE)

    def restore(self, state: Sequence[Tensor], carried: list[Tensor]) -> History:
        """Fills in `state` and `carried`. Without a file they stay as they are, and the history is empty."""
        stored = self._processes.from_first(self._read)
        if stored is None:
            log.info("there is no checkpoint %s, so training starts from the beginning", self._path)
            return History()
        with interpreting(self._path):
            for number, tensor in enumerate(state):
                tensor.copy_(torch.from_numpy(stored.tensors[f"state.{number}"]).view_as(tensor))
            prefix = f"carried.{self._processes.rank}."
            count = sum(name.startswith(prefix) for name in stored.tensors)
            carried[:] = [torch.as_tensor(stored.tensors[f"{prefix}{number}"]) for number in range(count)]
            history = History.described(stored.config["history"], stored.tensors)
        log.info("resuming from %s after %s steps", self._path, f"{len(history.losses):,}")
        return history

    def _read(self) -> ModelFile | None:
        if not self._path.exists():
            return None
        stored = ModelFile.read(self._path, _KIND)
        with interpreting(self._path):
            differing = [name for name, value in self._run.items() if stored.config["run"].get(name) != value]
        if differing:
            raise InputError(
                f"{self._path} is from a run with other {', '.join(differing)}; "
                "repeat that run's options and files, or start afresh without --resume"
            )
        return stored
