"""Recurrent cells written once as equations and compiled into fused kernels.

Names are imported on first use, so `import gatewise` loads neither torch nor a data frame library.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from gatewise import moved
from gatewise.extras import naming_extras

if TYPE_CHECKING:
    from gatewise import nn as nn
    from gatewise import ops as ops
    from gatewise.api.from_onnx import from_onnx as from_onnx
    from gatewise.api.sources import load as load
    from gatewise.api.sources import save as save
    from gatewise.api.stream import Stream as Stream
    from gatewise.graph.cell import Input as Input
    from gatewise.graph.cell import State as State
    from gatewise.graph.cell import cell as cell
    from gatewise.graph.symbol import CellError as CellError
    from gatewise.nn.accelerate import accelerate as accelerate
    from gatewise.nn.accelerate import to_torch as to_torch
    from gatewise.nn.gradient_flow import gradient_flow as gradient_flow
    from gatewise.nn.scan import scan as scan
    from gatewise.nn.truncated import truncated as truncated
    from gatewise.report.inspection import inspect as inspect
    from gatewise.report.lab import lab as lab
    from gatewise.runtime.model import Model as Model
    from gatewise.tasks.classify.estimator import Classifier as Classifier
    from gatewise.tasks.forecast.estimator import Forecaster as Forecaster
    from gatewise.tasks.lm.estimator import LanguageModel as LanguageModel
    from gatewise.tasks.regress.estimator import Regressor as Regressor
    from gatewise.tasks.seq2seq.estimator import Seq2Seq as Seq2Seq
    from gatewise.tasks.tag.estimator import Tagger as Tagger
    from gatewise.tasks.transcribe.estimator import Transcriber as Transcriber

_HOMES = {
    "CellError": "graph.symbol",
    "Classifier": "tasks.classify.estimator",
    "Forecaster": "tasks.forecast.estimator",
    "Input": "graph.cell",
    "LanguageModel": "tasks.lm.estimator",
    "Model": "runtime.model",
    "Regressor": "tasks.regress.estimator",
    "Seq2Seq": "tasks.seq2seq.estimator",
    "State": "graph.cell",
    "Stream": "api.stream",
    "Tagger": "tasks.tag.estimator",
    "Transcriber": "tasks.transcribe.estimator",
    "accelerate": "nn.accelerate",
    "cell": "graph.cell",
    "from_onnx": "api.from_onnx",
    "gradient_flow": "nn.gradient_flow",
    "inspect": "report.inspection",
    "lab": "report.lab",
    "load": "api.sources",
    "save": "api.sources",
    "scan": "nn.scan",
    "to_torch": "nn.accelerate",
    "truncated": "nn.truncated",
}
_SUBMODULES = ("cells", "nn", "ops")

moved.install()


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        with naming_extras():
            return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with naming_extras("tasks" if _HOMES[name].startswith("tasks.") else "torch"):
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_HOMES, *_SUBMODULES])
