"""What stands at the path that a run writes to, and how it is kept from harm."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import portalocker

from gatewise.errors import InputError, ModelFileError
from gatewise.outputs import StrPath, reporting_write_errors
from gatewise.runtime.modelfile import ModelFile, interpreting
from gatewise.training.history import History

log = logging.getLogger("gatewise")


@contextmanager
def locked(path: StrPath) -> Iterator[None]:
    """Refuses a second run that would write `path`. The system frees the lock if the process is killed."""
    target = Path(path).resolve()
    lock = portalocker.TemporaryFileLock(target.with_name(f".{target.name}.gatewise-lock"), timeout=0)
    try:
        with reporting_write_errors(path):
            lock.acquire()
    except portalocker.AlreadyLocked:
        raise InputError(f"another run is writing {path}; wait for it, or choose another name") from None
    except portalocker.LockException:
        log.warning("this file system has no locks; start no other run that writes %s", path)
    try:
        yield
    finally:
        lock.release()


def spare_names(path: StrPath, suffix: str) -> Iterator[Path]:
    """PATH.suffix, PATH.suffix-2, and so on."""
    return (Path(f"{path}.{suffix}" + f"-{number}" * (number > 1)) for number in count(1))


def set_aside(path: StrPath, copy: bool = False) -> Path:
    """Moves or copies the file to an unused name beside it, and returns that."""
    spare = next(name for name in spare_names(path, "old") if not name.exists())
    with reporting_write_errors(spare):
        (shutil.copy2 if copy else shutil.move)(path, spare)
    return spare


def stored_history(path: StrPath) -> History | None:
    """That of the trained task at `path`, or None if there is none."""
    try:
        stored = ModelFile.read(path)
        with interpreting(path):
            return History.described(stored.config["history"], stored.tensors)
    except ModelFileError:
        return None


def destination(path: Path, history: History) -> Path:
    """Where a run's model goes. One that an accident cut short replaces only an earlier stage of itself."""
    if history.stop not in ("interrupted", "diverged"):
        return path

    def is_free(name: Path) -> bool:
        if not name.exists() or not name.stat().st_size:
            return True
        earlier = stored_history(name)
        return earlier is not None and history.continues(earlier)

    return path if is_free(path) else next(filter(is_free, spare_names(path, history.stop)))


def keep_finished_model(path: StrPath, history: History) -> None:
    """Before the model of an unfinished run takes the place of a finished one, that is copied."""
    if not history.is_finished and (earlier := stored_history(path)) and earlier.is_finished:
        log.warning("this run did not finish, so the earlier model is kept as %s", set_aside(path, copy=True))
