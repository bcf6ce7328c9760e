"""A run's losses and scores as TensorBoard's event files."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from gatewise.errors import InputError
from gatewise.extras import naming_extras
from gatewise.outputs import StrPath
from gatewise.training.history import Epoch, Progress


class _Scalars(Progress):
    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def epoch(self, epoch: Epoch) -> None:
        training = {"loss": epoch.loss, "gradient_norm": epoch.gradient_norm, "clipped": epoch.clipped}
        for part, values in (("training", training), ("validation", epoch.validation)):
            for name, value in values.items():
                self._writer.add_scalar(f"{part}/{name}", value, epoch.number)
        self._writer.flush()


@contextmanager
def tensorboard_log(folder: StrPath) -> Iterator[Progress]:
    """Yields a `Progress` that writes each epoch to `folder`.

    Example:
        with tensorboard_log("runs/first") as progress:
            model.fit(data, progress=progress)
    """
    with naming_extras():
        from torch.utils.tensorboard import SummaryWriter
    try:
        writer = SummaryWriter(str(folder))
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}") from error
    with writer:
        yield _Scalars(writer)
