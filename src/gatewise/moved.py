"""The migration table for pickles: names that an earlier release wrote, and where each is now.

New pickles hold only public names and plain state, so this table grows only if a public name goes.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def _parts(*names: str) -> dict[str, str]:
    """Of a pickled task's network only the weights are needed, which a bare module holds as well."""
    return dict.fromkeys(names, "torch.nn:Module")


# module -> name -> the module that has it now, and after a colon its new name if it has one
MOVED: dict[str, dict[str, str]] = {
    "gatewise.data.lexicon": {"Lexicon": "gatewise.data.text.lexicon"},
    "gatewise.data.tokens": dict.fromkeys(("Vocabulary", "Subwords"), "gatewise.data.text.tokens"),
    "gatewise.export.onnx.equations": dict.fromkeys(("onnx_rnn", "onnx_gru", "onnx_lstm"), "gatewise.cells"),
    "gatewise.nn.deploy": {},
    "gatewise.nn.deploy.directions": {"Directions": "gatewise.nn"},
    "gatewise.nn.options": {"Options": "gatewise.nn._execution.options"},
    "gatewise.nn.recipe": {"recipe_for": "gatewise.moved:_cell_and_options"},
    "gatewise.nn.single_step": dict.fromkeys(("RNNCell", "LSTMCell", "GRUCell"), "gatewise.nn"),
    "gatewise.nn.stock": dict.fromkeys(("RNN", "LSTM", "GRU"), "gatewise.nn"),
    "gatewise.nn.swap": {"_new_accelerated": "gatewise.nn:accelerated_subclass_instance"},
    "gatewise.runtime.stream": {"_restored": "gatewise.moved:_stream"},
    "gatewise.tasks.attention": _parts("AttentionNetwork"),
    "gatewise.tasks.classifier": {"Classifier": "gatewise"},
    "gatewise.tasks.distributions": dict.fromkeys(("StudentT", "NegativeBinomial"), "builtins:object"),
    "gatewise.tasks.forecast_network": _parts("ForecastNetwork"),
    "gatewise.tasks.forecaster": {"Forecaster": "gatewise"},
    "gatewise.tasks.generation": {"Writer": "gatewise.tasks.lm.generation"},
    "gatewise.tasks.history": dict.fromkeys(("Epoch", "History", "Progress"), "gatewise.training.history"),
    "gatewise.tasks.language_model": {"LanguageModel": "gatewise", **_parts("LanguageNetwork")},
    "gatewise.tasks.regressor": {
        "Regressor": "gatewise",
        **_parts("SequenceRegressor", "StepRegressor", "_Steps"),
    },
    "gatewise.tasks.seq2seq": {"Seq2Seq": "gatewise"},
    "gatewise.tasks.signal_network": _parts("Scaling", "SignalEncoder", "SignalClassifier"),
    "gatewise.tasks.tagger": {"Tagger": "gatewise", **_parts("TagNetwork")},
    "gatewise.tasks.text_network": _parts("TextNetwork"),
    "gatewise.tasks.transcriber": {"Transcriber": "gatewise", **_parts("SpeechNetwork")},
    "gatewise.tasks.transcription": {"Listener": "gatewise.tasks.transcribe.listener"},
}


def _cell_and_options(cell: Any, *options: tuple[str, Any]) -> tuple[Any, dict[str, Any]]:
    return cell, dict(options)


def _stream(kind: type, model: Any, batch: int, precision: str, state: Any) -> Any:
    stream = kind(model, batch, precision=precision)
    stream.state = state
    return stream


def layer_state(state: dict[str, Any]) -> dict[str, Any]:
    """A pickled layer's attributes, of any release, as today's."""
    state = {"_config" if name == "_recipe" else name: value for name, value in state.items()}
    if not isinstance(state.get("options", {}), dict):
        state["options"] = vars(state["options"])
    return state


def lookup(module: str) -> Callable[[str], Any]:
    """The `__getattr__` of a module that has lost names."""

    def find(name: str) -> Any:
        if name not in MOVED[module]:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        home, _, renamed = MOVED[module][name].partition(":")
        return getattr(import_module(home), renamed or name)

    return find


class _RemovedModules:
    """The import system's finder and loader for those modules of the table that no longer exist."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = lookup(module.__name__)


def install() -> None:
    sys.meta_path.append(_RemovedModules())
