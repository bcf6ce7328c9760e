"""Names the extra to install when an optional package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

_EXTRAS = {
    "torch": "torch",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "triton": "triton",
    "plotly": "report",
    **dict.fromkeys(("chardet", "polars", "portalocker", "python_calamine", "xlsxwriter"), "tasks"),
    **dict.fromkeys(("rapidfuzz", "sacrebleu", "sentencepiece", "soundfile", "soxr"), "tasks"),
}


class MissingExtraError(ModuleNotFoundError):
    """A feature needs a package that gatewise installs only on request."""


@contextmanager
def naming_extras(instead_of_torch: str = "torch") -> Iterator[None]:
    """`instead_of_torch` is a larger extra that brings torch, for a feature that needs all of that."""
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        extra = instead_of_torch if error.name == "torch" else _EXTRAS[error.name]
        command = f'pip install ".[{extra}]"'
        raise MissingExtraError(
            f"this needs {error.name}; in the gatewise folder, run: {command}", name=error.name
        ) from None
