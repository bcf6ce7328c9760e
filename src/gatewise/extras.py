"""Names the extra to install when an optional package is missing."""

from collections.abc import Iterator
from contextlib import contextmanager

_EXTRAS = {
    "torch": "torch",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "triton": "triton",
    "plotly": "report",
    "tensorboard": "tensorboard",
    **dict.fromkeys(("chardet", "polars", "portalocker", "python_calamine", "xlsxwriter"), "tasks"),
    **dict.fromkeys(
        ("rapidfuzz", "sacrebleu", "sentencepiece", "soundfile", "soxr", "threadpoolctl"), "tasks"
    ),
}
# Pairs of an extra and another that serves in its place.
_BROUGHT_BY = {("torch", "tasks"), ("tasks", "serve")}


class MissingExtraError(ModuleNotFoundError):
    """A feature needs a package that gatewise installs only on request."""


@contextmanager
def naming_extras(wanted: str = "torch") -> Iterator[None]:
    """`wanted` is the extra that the feature needs as a whole: torch, tasks, or serve for a trained task."""
    try:
        yield
    except MissingExtraError:
        raise
    except ModuleNotFoundError as error:
        if error.name not in _EXTRAS:
            raise
        extra = _EXTRAS[error.name]
        extra = wanted if (extra, wanted) in _BROUGHT_BY else extra
        command = f'pip install ".[{extra}]"'
        raise MissingExtraError(
            f"this needs {error.name}; in the gatewise folder, run: {command}", name=error.name
        ) from None
