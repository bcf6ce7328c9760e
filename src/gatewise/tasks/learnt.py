"""What a model has learnt, and how that is kept: in a model file, in a pickle, and as a runnable network."""

import copy
import json
import logging
import zlib
from collections.abc import Mapping
from contextlib import nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from gatewise.errors import InputError
from gatewise.extras import MissingExtraError, naming_extras
from gatewise.outputs import StrPath, check_output
from gatewise.runtime.model import Model, UnsupportedError
from gatewise.runtime.modelfile import ModelFile, interpreting
from gatewise.runtime.stored_cell import StoredCell, describe_cell
from gatewise.tasks.conventions import Configurable, SettingsT
from gatewise.tasks.inference.graph import Graph
from gatewise.tasks.inference.runner import GraphRunner, Runner
from gatewise.training.history import History

log = logging.getLogger("gatewise")

SchemaT = TypeVar("SchemaT", bound=Mapping[str, Any])


class Learnt(Configurable[SettingsT], Generic[SettingsT, SchemaT]):
    """The network has two forms: the torch module, and the graphs recorded from it, which predict on a CPU.

    Each is made from the other when it is first needed, so a loaded model predicts without torch.
    """

    kind: ClassVar[str]

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._forget()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__.startswith("gatewise.tasks.") and "kind" in vars(cls):
            # Pickles name the public path.
            cls.__module__ = "gatewise"

    def _forget(self) -> None:
        """Drops all that was learnt. What a subclass keeps besides stays."""
        self._drop_cached(vars(self))
        self.settings: SettingsT = self._asked
        self.history = History()
        self.schema: SchemaT = {}  # type: ignore[assignment]
        #: What the schema would hold if JSON suited it.
        self._arrays: dict[str, np.ndarray] = {}
        self._network: Any = None
        self._recorded: Runner | None = None
        self._file: tuple[ModelFile, StrPath] | None = None
        self._inputs: list[Path] = []
        self._is_fitting = False

    def _drop_cached(self, state: dict[str, Any]) -> dict[str, Any]:
        for name in list(state):
            if isinstance(getattr(type(self), name, None), cached_property):
                del state[name]
        return state

    def __sklearn_is_fitted__(self) -> bool:
        return self._network is not None or self._recorded is not None

    def _require_trained(self) -> None:
        if not self.__sklearn_is_fitted__():
            name = type(self).__name__
            raise InputError(f"this {name} is not trained; call fit() or {name}.load() first")

    @property
    def network(self) -> Any:
        """The torch module. A change to it holds for the predictions that follow."""
        self._require_trained()
        if isinstance(self._recorded, GraphRunner) and self._network is None:
            path = self._recorded.path
            with nullcontext() if path is None else interpreting(path):
                self._restore(self._recorded.weights)
        self._recorded = self._file = None
        return self._network

    def _restore(self, weights: Mapping[str, np.ndarray]) -> None:
        with naming_extras("tasks"):
            from gatewise.training.weights import restored

        self._network = restored(self._build, weights, self.settings.device)

    @property
    def _runner(self) -> Runner:
        """Calls the network's methods with NumPy arrays."""
        if self._network is not None and (self._is_fitting or self.settings.device != "cpu"):
            from gatewise.tasks.inference.recording import TorchRunner

            return TorchRunner(self._network, self.settings.device)
        return self._recording()

    def _recording(self) -> Runner:
        """A network that cannot be recorded, such as a subclass may build, stays on torch."""
        if (recorded := self._recorded) is None:
            from gatewise.tasks.inference.recording import NotRecordableError, TorchRunner, record

            network, device = self.network, self.settings.device
            try:
                recorded = record(network, device)
            except NotRecordableError as reason:
                log.warning("this %s needs torch to predict: %s", type(self).__name__, reason)
                recorded = TorchRunner(network, device)
            self._recorded = recorded
        return recorded

    def _graphs(self) -> dict[str, Any]:
        recorded = self._recording()
        graphs = recorded.graphs if isinstance(recorded, GraphRunner) else {}
        return {method: graph.description() for method, graph in graphs.items()}

    def _adopt(
        self, graphs: Mapping[str, Any], weights: Mapping[str, np.ndarray], path: StrPath | None
    ) -> None:
        if graphs and self.settings.device == "cpu":
            self._recorded = GraphRunner(
                {name: Graph.described(own) for name, own in graphs.items()}, weights, path
            )
        else:
            self._restore(weights)

    def causal_network(self) -> Model:
        """The network as `gatewise.Stream` runs it, if it reads forwards only.

        Example:
            stream = gatewise.Stream(model.causal_network())
        """
        raise UnsupportedError(
            f"this {type(self).__name__} needs each example whole, so it cannot be streamed"
        )

    def _stored_causal_network(self) -> Model | None:
        """That of the file, which needs no torch, unless the torch module has been made since."""
        if self._file is None or self._network is not None or "network" not in self._file[0].config:
            return None
        return Model.from_file(*self._file)

    def save(self, path: StrPath) -> None:
        """Writes the model to the file at `path`. Under `torchrun`, only the first process writes.

        Example:
            model.save("model.safetensors")
        """
        network, cell = self.network, self.settings.cell
        from gatewise.nn import Recurrent
        from gatewise.tasks.inference.recording import weights_of
        from gatewise.training.distributed import is_first
        from gatewise.training.earlier_work import keep_finished_model

        if is_first():
            check_output(path, self._inputs)
        layers = [own for own in network.modules() if isinstance(own, Recurrent) and own.cell is cell]
        uses = [(traced, layer.hidden_size) for layer in layers for traced in layer.traced_layers()]
        config: dict[str, Any] = {
            "settings": self.settings.lasting(),
            "cell": None if isinstance(cell, str) else describe_cell(cell, uses),
            "schema": self.schema,
            "history": self.history.description(),
            "graphs": self._graphs(),
        }
        config["recorded_for"] = _digest(config)
        stored = ModelFile(self.kind, config, weights_of(network) | self._arrays | self.history.arrays())
        try:
            stored = self.causal_network().added_to(stored)
        except UnsupportedError as reason:
            log.debug("%s", reason)
        if is_first():
            keep_finished_model(path, self.history)
            stored.write(path)

    def export_onnx(self, path: StrPath) -> list[Path]:
        """Writes the network to `path` as ONNX, and returns the files: decoding may need further ones.

        Its inputs are the fields of `examples(data).batch(rows)` that have their names.

        Example:
            model.export_onnx("model.onnx")
        """
        with naming_extras():
            from gatewise.tasks.inference.onnx_export import write_graphs

        recorded = self._recording()
        if not isinstance(recorded, GraphRunner) or not recorded.graphs:
            raise UnsupportedError(f"the network of this {type(self).__name__} cannot be recorded for ONNX")
        return write_graphs(dict(recorded.graphs), recorded.weights, path, self._inputs)

    @classmethod
    def load(cls, path: StrPath, *, device: str = "cpu", **arguments: Any) -> Self:
        """Opens the model file at `path`, to compute on `device`. `arguments` go to a subclass's constructor.

        Example:
            model = gatewise.Tagger.load("model.safetensors")
        """
        if options := sorted(arguments.keys() & vars(cls.settings_type()).keys()):
            raise InputError(f"{options[0]} cannot change once the model is trained; give it to fit")
        return cls(**arguments).opened(ModelFile.read(path, cls.kind), path, device)

    def opened(self, stored: ModelFile, path: StrPath, device: str) -> Self:
        """Becomes the model in `stored`, which was read from `path`, to compute on `device`.

        Example:
            model = gatewise.Tagger().opened(ModelFile.read(path), path, "cpu")
        """
        if device != "cpu":
            from gatewise.training.devices import find_device

            find_device(device)
        with interpreting(path):
            config, tensors = stored.config, stored.tensors
            cell = {"cell": StoredCell(config["cell"])} if config["cell"] else {}
            Configurable.__init__(self, **config["settings"] | cell | {"device": device})
            self._forget()
            self.schema = dict(config["schema"])  # type: ignore[assignment]
            self.history = History.described(config["history"], tensors)
            self._arrays = {name: array for name, array in tensors.items() if name.startswith("data.")}
            self._file = stored, path
            self._check_schema()
            # Graphs hold only for the description that they were recorded with; any other is built anew.
            is_recorded = "graphs" in config and config.get("recorded_for") == _digest(config)
            try:
                self._adopt(config["graphs"] if is_recorded else {}, tensors, path)
            except MissingExtraError as error:
                advice = f"`gatewise convert {path} -o NEW` writes a copy that predicts without it"
                raise MissingExtraError(f"{error}; then {advice}", name=error.name) from None
        return self

    def __getstate__(self) -> dict[str, Any]:
        """Plain data, which names none of our classes but a cell."""
        state = self._drop_cached(dict(vars(self)))
        state |= {
            "_asked": None,
            "settings": vars(self.settings),
            "_network": None,
            "_recorded": None,
            "_file": None,
        }
        state["history"] = self.history.description(), self.history.arrays()
        if self._network is not None:
            from gatewise.tasks.inference.recording import weights_of

            state["_recorded"] = self._graphs(), weights_of(self._network)
        elif isinstance(self._recorded, GraphRunner):
            state["_recorded"] = self._graphs(), dict(self._recorded.weights)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = self._drop_cached(dict(state) if "_options" in state else _state_of_format_1(state))
        vars(self).update(state, _recorded=None)
        Configurable.__init__(self, **self._options)
        self.settings = self.settings_type(**state["settings"])  # type: ignore[assignment]
        self.history = History.described(*state["history"])
        if state["_recorded"]:
            graphs, weights = state["_recorded"]
            self._adopt(graphs, weights, None)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __deepcopy__(self, memo: dict) -> Self:
        """Unlike a pickle, it keeps the torch module as it is, with any changes."""
        twin = memo[id(self)] = object.__new__(type(self))
        stale = {} if self._network is None else {"_recorded": None}
        vars(twin).update(copy.deepcopy(self._drop_cached(vars(self) | stale), memo))
        return twin

    def _build(self) -> Any:
        """An untrained network, from `settings`, `schema` and `_arrays` alone."""
        raise NotImplementedError

    def _check_schema(self) -> None:
        """Raises `ValueError` for a size in a file's schema that training never gives and no weight shows."""


def _digest(config: Mapping[str, Any]) -> int:
    return zlib.crc32(
        json.dumps([config[part] for part in ("settings", "cell", "schema", "graphs")]).encode()
    )


def _state_of_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Such a pickle holds objects, and its network's classes have become bare modules with its weights."""
    network, history = state["_network"], state["history"]
    weights = network and {name: own.numpy(force=True) for name, own in network.state_dict().items()}
    return state | {
        "_options": vars(state["_asked"]),
        "settings": vars(state["settings"]),
        "history": (history.description(), history.arrays()),
        "_network": None,
        "_recorded": weights and ({}, weights),
        "_file": None,
        "_is_fitting": False,
    }
