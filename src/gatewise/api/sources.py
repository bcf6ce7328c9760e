"""From anything that holds a network to a `Model`, and to and from files."""

import hashlib
import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.numpy

from gatewise.backends.cpu.runtime import cache
from gatewise.backends.cpu.runtime.jit import source_digest
from gatewise.capture.roles import Roles
from gatewise.errors import InputError, ModelFileError
from gatewise.extras import naming_extras
from gatewise.outputs import StrPath, check_output
from gatewise.runtime.model import KIND, Model, UnsupportedError
from gatewise.runtime.modelfile import ModelFile
from gatewise.runtime.stream import ModelStream

_MOST_CACHED_BYTES = 128 << 20


def is_onnx(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def _is_zip(path: StrPath) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return file.read(4) == b"PK\x03\x04"
    return False


def _read_onnx(path: StrPath, roles: Roles, batch: int) -> Model:
    """Reading a graph takes seconds, so the result is kept in the cache under the file's contents."""
    key = None
    with suppress(OSError):
        if Path(path).stat().st_size <= _MOST_CACHED_BYTES:
            with open(path, "rb") as file:
                key = repr(
                    (source_digest(), hashlib.file_digest(file, "sha256").hexdigest(), roles.outline(), batch)
                )
    if key and (stored := cache.fetch(key)):
        description, _, arrays = stored.partition(b"\n")
        return Model.described(json.loads(description), safetensors.numpy.load(arrays), is_trusted=True)
    from gatewise.capture.onnx import files, reading

    proto, has_other_files = files.load(path)
    model = reading.read_model(proto, roles, batch)
    if key and not has_other_files:
        cache.store(
            key,
            json.dumps(model.description()).encode() + b"\n" + safetensors.numpy.save(dict(model.weights)),
        )
    return model


def as_model(source: Any, input_size: int | None = None, roles: Roles | None = None, batch: int = 1) -> Model:
    roles = roles or Roles()
    if isinstance(source, str | os.PathLike) and is_onnx(source):
        return _read_onnx(source, roles, batch)
    # A module can only come from a process that has loaded torch.
    if (torch := sys.modules.get("torch")) and isinstance(source, torch.nn.Module | list | tuple):
        from gatewise.capture.torch.chains import to_model

        return to_model(source, input_size, roles, batch)
    if isinstance(source, str | os.PathLike) and _is_zip(source):
        raise ModelFileError(
            f"{source} is not a gatewise model: torch wrote it, and such a file can hold code. If you "
            "trust it, load it with torch.jit.load or torch.load, and give the module to gatewise.Stream"
        )
    if roles.are_given:
        raise InputError(
            "example, state and constants are for an ONNX file or a module; a saved model has its own"
        )
    if isinstance(source, Model | ModelStream):
        return source if isinstance(source, Model) else source.model
    if isinstance(source, str | os.PathLike):
        return Model.from_file(ModelFile.read(source), source)
    if hasattr(source, "causal_network"):
        return source.causal_network()
    raise TypeError(f"expected a module, a list of modules, a Model or a path, not a {type(source).__name__}")


def save(source: Any, path: StrPath, *, input_size: int | None = None) -> None:
    """Write a network as a file that `Stream` opens without torch, or as ONNX.

    Args:
        source: Whatever `Stream` takes. For a network that needs `example=`, pass the `Stream`.
        path: The file. It is ONNX if its name ends in .onnx.
        input_size: The features in a frame, for a module whose layers do not show it.

    Example:
        gatewise.save([embedding, lstm, linear], "model.safetensors")
    """
    if isinstance(source, str | os.PathLike):
        check_output(path, [source])
    # An estimator can only come from a process that has loaded the tasks.
    tasks = sys.modules.get("gatewise.tasks.estimator")
    if tasks and isinstance(source, tasks.Estimator) and not is_onnx(path):
        source.save(path)
    elif is_onnx(path) and (task := _unstreamable_task(source)):
        task.export_onnx(path)
    elif is_onnx(path):
        with naming_extras():
            from gatewise.export.onnx.writing import write_model

        write_model(as_model(source, input_size), path)
    else:
        as_model(source, input_size).save(path)


def _unstreamable_task(source: Any) -> Any:
    """The estimator that `source` is or holds, if its network needs each example whole."""
    if isinstance(source, str | os.PathLike) and not is_onnx(source):
        return None if "network" in ModelFile.read(source).config else load(source)
    try:
        if hasattr(source, "causal_network"):
            source.causal_network()
    except UnsupportedError:
        return source
    return None


def load(path: StrPath) -> Any:
    """Read a `Model` for `Stream`, or from a task's file that task's model. Nothing in it is run as code.

    Args:
        path: A model file, or an ONNX file.

    Example:
        model = gatewise.load("model.safetensors")
    """
    if is_onnx(path):
        return as_model(path)
    stored = ModelFile.read(path)
    if stored.kind == KIND:
        return Model.from_file(stored, path)
    with naming_extras("tasks"):
        from gatewise.tasks.kinds import load_estimator

        return load_estimator(path)
