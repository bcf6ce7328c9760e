"""What a command's `-o` may take the place of. A slip of the hand must not cost a file of another kind."""

from pathlib import Path

from gatewise.errors import InputError, ModelFileError
from gatewise.runtime.modelfile import ModelFile


def check_replaces_only_a_model(path: Path) -> None:
    """An empty file, as `mktemp` makes one, may go too."""
    if path.exists() and path.stat().st_size and _kind_of(path) in (None, "checkpoint"):
        raise InputError(
            f"cannot write {path}: it exists and is not a model; remove it or choose another name"
        )


def check_replaces_no_model(path: Path) -> None:
    if _kind_of(path) is not None:
        raise InputError(f"cannot write {path}: it holds a model; remove it or choose another name")


def _kind_of(path: Path) -> str | None:
    try:
        return ModelFile.read(path).kind
    except ModelFileError:
        return None
