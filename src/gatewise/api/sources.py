"""From anything that holds a network to a `Model`, and to and from files."""

import os
import sys
from pathlib import Path
from typing import Any

from gatewise.extras import naming_extras
from gatewise.outputs import StrPath, check_output
from gatewise.runtime.model import KIND, Model
from gatewise.runtime.modelfile import ModelFile
from gatewise.runtime.stream import ModelStream


def is_onnx(path: StrPath) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def as_model(source: Any, input_size: int | None = None) -> Model:
    if isinstance(source, Model | ModelStream):
        return source if isinstance(source, Model) else source.model
    if isinstance(source, str | os.PathLike):
        if not is_onnx(source):
            return Model.from_file(ModelFile.read(source), source)
        from gatewise.capture.onnx.reading import read_model

        return read_model(source)
    if hasattr(source, "causal_network"):
        return source.causal_network()
    # A module can only come from a process that has loaded torch.
    if "torch" in sys.modules and isinstance(source, sys.modules["torch"].nn.Module | list | tuple):
        from gatewise.capture.torch.modules import to_model

        return to_model(source, input_size)
    raise TypeError(f"expected a module, a list of modules, a Model or a path, not a {type(source).__name__}")


def save(source: Any, path: StrPath, *, input_size: int | None = None) -> None:
    """gatewise.save([embedding, lstm, linear], "model.safetensors")

    Write whatever `Stream` takes as a file that it opens without torch; or, if `path` ends in .onnx, as ONNX.
    """
    if isinstance(source, str | os.PathLike):
        check_output(path, [source])
    # An estimator can only come from a process that has loaded the tasks.
    tasks = sys.modules.get("gatewise.tasks.estimator")
    if tasks and isinstance(source, tasks.Estimator) and not is_onnx(path):
        source.save(path)
    elif is_onnx(path):
        with naming_extras():
            from gatewise.export.onnx.writing import write_model

        write_model(as_model(source, input_size), path)
    else:
        as_model(source, input_size).save(path)


def load(path: StrPath) -> Any:
    """model = gatewise.load("model.safetensors")

    A `Model` for `Stream`, or for a task's file, that task's model. Nothing in the file is run as code.
    """
    if is_onnx(path):
        return as_model(path)
    stored = ModelFile.read(path)
    if stored.kind == KIND:
        return Model.from_file(stored, path)
    with naming_extras("tasks"):
        from gatewise.tasks.kinds import load_estimator

        return load_estimator(path)
