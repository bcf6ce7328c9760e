"""The container of every saved model: one safetensors file with a JSON description in its header.

It holds arrays and plain data only, so loading it runs no code. `docs/model-file.md` gives the layout.
"""

import json
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from gatewise.errors import ModelFileError
from gatewise.outputs import StrPath, write_atomically

FORMAT_VERSION = 2
MAX_FILE_BYTES = 8 << 30
_METADATA_KEY = "gatewise"
_LENGTH_BYTES = 8


@dataclass(frozen=True)
class ModelFile:
    """A model's `kind`, which says who can read it, its JSON `config` and its named arrays.

    ModelFile("classifier", {"labels": ["no", "yes"]}, {"weight": weight}).write("model.safetensors")
    ModelFile.read("model.safetensors", kind="classifier").tensors["weight"]
    """

    kind: str
    config: Mapping[str, Any]
    tensors: Mapping[str, np.ndarray]

    def write(self, path: StrPath) -> None:
        description = {
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
            "config": self.config,
            "checksum": self._checksum(),
        }
        metadata = {_METADATA_KEY: json.dumps(description, allow_nan=False)}
        # safetensors copies an array's memory and ignores its strides.
        tensors = {name: np.asarray(array, order="C") for name, array in self.tensors.items()}
        write_atomically(path, safetensors.numpy.save(tensors, metadata))

    @classmethod
    def read(cls, path: StrPath, kind: str | None = None) -> "ModelFile":
        """Raises `ModelFileError` unless the file is whole and, if `kind` is given, of that kind."""
        try:
            with open(path, "rb") as file:
                start = file.read(_LENGTH_BYTES + 1)
                size = os.fstat(file.fileno()).st_size
        except OSError as error:
            raise ModelFileError(f"cannot read {path}: {error.strerror}") from error
        if size > MAX_FILE_BYTES:
            raise ModelFileError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB for a model")
        if size <= _LENGTH_BYTES:
            raise ModelFileError(f"{path} is truncated: it has only {size} bytes")
        if not start.endswith(b"{"):
            raise ModelFileError(f"{path} is not a gatewise model: it is not a safetensors file")

        with interpreting(path), _open(path, start, size) as stored:
            description = _description(path, stored.metadata() or {})
            names = stored.keys()
            model = cls(description["kind"], description["config"], {n: stored.get_tensor(n) for n in names})
            if model._checksum() != description["checksum"]:
                raise ValueError("its contents do not match its checksum")
        if kind is not None and model.kind != kind:
            raise ModelFileError(f"{path} holds a model of kind {model.kind!r}, not {kind!r}")
        return model

    def _checksum(self) -> int:
        arrays = sorted(self.tensors.items())
        layout = [[name, array.dtype.name, array.shape] for name, array in arrays]
        checksum = zlib.crc32(json.dumps([self.kind, self.config, layout]).encode())
        for _, array in arrays:
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return checksum


@contextmanager
def interpreting(path: StrPath) -> Iterator[None]:
    """Reports a failure to make sense of a model file's contents as the file's fault."""
    try:
        yield
    except ModelFileError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RuntimeError, ArithmeticError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise ModelFileError(f"{path} is inconsistent: {cause}") from error


def _open(path: StrPath, start: bytes, size: int) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except safetensors.SafetensorError as error:
        header_end = _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")
        if header_end > size or "not fully covered" in str(error):
            raise ModelFileError(f"{path} is truncated: its size is not what its header says") from error
        raise ValueError(error) from error


def _description(path: StrPath, metadata: Mapping[str, str]) -> dict[str, Any]:
    if _METADATA_KEY not in metadata:
        raise ModelFileError(f"{path} is not a gatewise model: another program wrote this safetensors file")
    description = json.loads(metadata[_METADATA_KEY])
    if description["format_version"] > FORMAT_VERSION:
        raise ModelFileError(
            f"{path} is newer than this gatewise: it has format version {description['format_version']}, "
            f"and this release reads up to {FORMAT_VERSION}; upgrade gatewise"
        )
    return description
