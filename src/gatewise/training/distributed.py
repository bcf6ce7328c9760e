"""The processes that train one model together under `torchrun`. Alone, each method does the obvious."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from gatewise.errors import InputError

Result = TypeVar("Result")


@contextmanager
def _talking() -> Iterator[None]:
    """gloo reports a process that has gone as a failure of its own sockets."""
    try:
        yield
    except RuntimeError as error:
        raise InputError(
            "another process of this run has ended or cannot be reached, and its messages may say why; "
            f"gloo says: {str(error).splitlines()[0]}"
        ) from error


@dataclass(frozen=True)
class Processes:
    rank: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> "Processes":
        if distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size())
        return cls()

    @property
    def share(self) -> slice:
        """This process's rows of each batch."""
        return slice(self.rank, None, self.count)

    def from_first(self, function: Callable[[], Result]) -> Result:
        """Runs `function` in the first process only. All get its result, or its `InputError`."""
        if self.count == 1:
            return function()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [function()]
            except InputError as error:
                outcome = [error]
        with _talking():
            distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return outcome[0]

    def gathered(self, value: Result) -> list[Result]:
        if self.count == 1:
            return [value]
        values: list[Any] = [None] * self.count
        with _talking():
            distributed.all_gather_object(values, value)
        return values

    def require_same(self, facts: dict[str, Any]) -> None:
        """Each host reads files and options of its own. All raise an `InputError` if those differ."""
        first, *others = self.gathered(facts)
        for rank, other in enumerate(others, 1):
            if differing := [name for name in first if other.get(name) != first[name]]:
                raise InputError(
                    f"process {rank} has other {', '.join(differing)} than the first; "
                    "give every host the same options and files"
                )

    def copy_from_first(self, tensors: Sequence[Tensor]) -> None:
        if self.count > 1:
            with _talking():
                for tensor in tensors:
                    distributed.broadcast(tensor, 0)

    def summed(self, tensors: list[Tensor], numbers: list[float]) -> tuple[list[Tensor], list[float]]:
        """Both lists summed over the processes, in one message."""
        if self.count == 1:
            return tensors, numbers
        flat = torch.cat([*(tensor.flatten() for tensor in tensors), tensors[0].new_tensor(numbers)])
        with _talking():
            distributed.all_reduce(flat)
        *parts, totals = flat.split([*(tensor.numel() for tensor in tensors), len(numbers)])
        return [part.view_as(tensor) for part, tensor in zip(parts, tensors, strict=True)], totals.tolist()

    def summed_rows(self, gradient: Tensor | None, table: Tensor) -> Tensor | None:
        """A table's sparse gradient, summed over the processes that have one."""
        if self.count == 1:
            return gradient
        parts = self.gathered(None if gradient is None else gradient.cpu())
        present = [part.to(table.device) for part in parts if part is not None]
        return sum(present[1:], present[0]) if present else None


def is_first() -> bool:
    """Whether this is the process that writes, also before and after it is in a group."""
    is_launched = _is_one_of_several() and not _missing_variables()
    return Processes.current().rank == 0 and not (is_launched and _number("RANK"))


def joined() -> Processes:
    """Joins the group that `torchrun` describes, if there is one. It lasts until the program ends."""
    if _is_one_of_several() and not distributed.is_initialized():
        advice = "start the processes with torchrun, or unset RANK to train alone"
        if missing := _missing_variables():
            raise InputError(f"RANK and WORLD_SIZE are set, and {' and '.join(missing)} not; {advice}")
        if _number("RANK") >= _number("WORLD_SIZE"):
            raise InputError(f"RANK must be less than WORLD_SIZE; {advice}")
        try:
            distributed.init_process_group("gloo")
        except (ValueError, RuntimeError) as error:
            cause = str(error).splitlines()[0]
            raise InputError(f"cannot join the processes at MASTER_ADDR: {cause}; {advice}") from error
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    return Processes.current()


def _is_one_of_several() -> bool:
    return bool(os.environ.get("RANK") and os.environ.get("WORLD_SIZE")) and _number("WORLD_SIZE") > 1


def _missing_variables() -> list[str]:
    return [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]


def _number(variable: str) -> int:
    if not (text := os.environ[variable].strip()).isdecimal():
        raise InputError(f"the environment variable {variable} must be a whole number, not {text!r}")
    return int(text)
