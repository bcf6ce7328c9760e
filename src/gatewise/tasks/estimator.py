"""What every task shares: fitting, saving and loading, and the way from data to a network's batches."""

import copy
import logging
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch

from gatewise.data.io.files import is_path
from gatewise.data.io.writing import check_table_output, table_chunks
from gatewise.data.options import ReadOptions
from gatewise.data.table.table import Table, concatenated
from gatewise.errors import InputError
from gatewise.nn import Recurrent
from gatewise.outputs import StrPath, check_output
from gatewise.runtime.model import Model, UnsupportedError
from gatewise.runtime.modelfile import ModelFile, interpreting
from gatewise.runtime.stored_cell import StoredCell, describe_cell
from gatewise.tasks.declared_sizes import AllocationLimit
from gatewise.tasks.settings import Settings
from gatewise.training.checkpoint import Checkpoint, fingerprint
from gatewise.training.devices import find_device, seeded, suited_precision, working_on
from gatewise.training.distributed import Processes, is_first, joined
from gatewise.training.earlier_work import keep_finished_model, locked
from gatewise.training.history import History, Progress
from gatewise.training.objective import Examples, Objective, in_batches
from gatewise.training.trainer import Trainer

log = logging.getLogger("gatewise")


class Estimator:
    """model = Task(seed=1).fit(data); model.predict(data); model.evaluate(data); model.save(path)

    Options are the fields of the task's `settings_type`. They go to the constructor or to one `fit`; those
    that name columns also go to the other methods. `targets` are the answers, if `data` holds only inputs.

    Once fitted or loaded, a model has its `settings` with every choice filled in, its `history`, its
    `schema` (what it learnt about its data: columns, labels, vocabularies) and its torch `network`:

        for rows, batch in model.batches(data):
            outputs, loss = model.network(batch), model.network.loss(batch)
    """

    kind: ClassVar[str]
    settings_type: ClassVar[type[Settings]]

    def __init__(self, **options: Any) -> None:
        self._asked = self.settings_type().changed(options)
        self._forget()

    def _forget(self) -> None:
        """Drops all that was learnt. What a subclass keeps besides stays."""
        for name in list(vars(self)):
            if isinstance(getattr(type(self), name, None), cached_property):
                delattr(self, name)
        self.settings: Any = self._asked
        self.history = History()
        self.schema: dict[str, Any] = {}
        #: What the schema would hold if JSON suited it.
        self._arrays: dict[str, np.ndarray] = {}
        self._network: Any = None
        self._inputs: list[Path] = []

    def fit(
        self,
        data: Any,
        targets: Any = None,
        *,
        valid: Any = None,
        progress: Progress | None = None,
        checkpoint: StrPath | None = None,
        resume: bool = False,
        **options: Any,
    ) -> Self:
        """Trains afresh. `valid` is data or `(data, targets)`; without it, a part of `data` serves.

        Ctrl-C or SIGTERM ends training early and keeps the best weights; `history.stop` says what ended it.
        With `checkpoint`, the run's state goes to that file as it trains, and `resume` goes on from there.
        """
        started = time.monotonic()
        if resume and checkpoint is None:
            raise InputError("resume needs checkpoint=, the file that the earlier run wrote")
        # A failure must leave this model as it was.
        fresh = copy.copy(self)
        fresh._forget()
        fresh.settings = self._asked.changed(options)
        if isinstance(fresh.settings.cell, StoredCell):
            fresh.settings.cell.require_initial_values()
        valid = valid if valid is None or isinstance(valid, tuple) else (valid, None)
        fresh._note_inputs(data, valid and valid[0], getattr(fresh.settings, "vectors", None))
        device, processes = fresh.settings.device, joined()
        with seeded(fresh.settings.seed, device) as rng, working_on(device), ExitStack() as locks:
            if checkpoint is not None:
                processes.from_first(lambda: check_output(checkpoint, fresh._inputs))
                processes.from_first(lambda: locks.enter_context(locked(checkpoint)))
            objective = fresh._objective(data, targets, valid, rng)
            fresh._network = objective.network
            fresh.settings = fresh.settings.filled(precision=suited_precision(objective.network, device))
            saver = None if checkpoint is None else fresh._checkpoint(checkpoint, objective, processes)
            fresh.history = Trainer(objective, fresh.settings, progress, saver).run(started, resume)
        vars(self).clear()
        vars(self).update(vars(fresh))
        return self

    def evaluate(self, data: Any, targets: Any = None, **options: Any) -> dict[str, float]:
        """The task's scores on data whose answers are known."""
        with self._using(data, options) as chosen:
            return self._scores(data, targets, chosen)

    def predict(self, data: Any, **options: Any) -> Any:
        """The answers for `data`. Each task says in which form."""
        with self._using(data, options) as chosen:
            return self._predictions(data, chosen)

    def predict_table(self, data: Any, **options: Any) -> Table:
        """The rows that `gatewise predict` writes."""
        with self._using(data, options) as chosen:
            return concatenated(self._tables(data, chosen))

    def predict_bytes(self, data: Any, output: StrPath | None = None, **options: Any) -> bytes:
        """What `gatewise predict` writes to `output`, whose suffix picks the format, or else prints."""
        return b"".join(self.predict_chunks(data, output, **options))

    def predict_chunks(self, data: Any, output: StrPath | None = None, **options: Any) -> Iterator[bytes]:
        """The same a piece at a time, so that the whole is never in memory."""
        with self._using(data, options) as chosen:
            chunks = self._chunks(data, output, chosen)
        while True:
            # Entered for each piece, so that the caller's own code does not run without gradients.
            with self._using(None, options):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    @property
    def network(self) -> Any:
        if self._network is None:
            name = type(self).__name__
            raise InputError(f"this {name} is not trained; call fit() or {name}.load() first")
        return self._network

    def examples(self, data: Any, targets: Any = None, **options: Any) -> Any:
        """`data` with its answers, as `evaluate` reads it: `lengths`, and `batch(rows)` for any rows."""
        with self._using(data, options) as chosen:
            return self._examples(data, targets, chosen)

    def batches(self, data: Any, targets: Any = None, **options: Any) -> Iterator[tuple[np.ndarray, Any]]:
        """All of `examples(data)`, a batch at a time: its row numbers, and what `network` takes."""
        return in_batches(self.examples(data, targets, **options))

    def causal_network(self) -> Model:
        """The network as `gatewise.Stream` runs it."""
        raise UnsupportedError(
            f"this {type(self).__name__} needs each example whole, so it cannot be streamed"
        )

    def save(self, path: StrPath) -> None:
        """Under `torchrun`, only the first process writes."""
        if is_first():
            check_output(path, self._inputs)
        weights = {name: weight.numpy(force=True) for name, weight in self.network.state_dict().items()}
        cell = self.settings.cell
        layers = [own for own in self.network.modules() if isinstance(own, Recurrent) and own.cell is cell]
        uses = [(traced, layer.hidden_size) for layer in layers for traced in layer.traced_layers()]
        config = {
            "settings": self.settings.lasting(),
            "cell": None if isinstance(cell, str) else describe_cell(cell, uses),
            "schema": self.schema,
            "history": self.history.description(),
        }
        stored = ModelFile(self.kind, config, weights | self._arrays | self.history.arrays())
        try:
            stored = self.causal_network().added_to(stored)
        except UnsupportedError as reason:
            log.debug("%s", reason)
        if is_first():
            keep_finished_model(path, self.history)
            stored.write(path)

    @classmethod
    def load(cls, path: StrPath, *, device: str = "cpu", **arguments: Any) -> Self:
        """`arguments` are those that a subclass's constructor adds."""
        find_device(device)
        if options := sorted(arguments.keys() & vars(cls.settings_type()).keys()):
            raise InputError(f"{options[0]} cannot change once the model is trained; give it to fit")
        self, stored = cls(**arguments), ModelFile.read(path, cls.kind)
        with interpreting(path):
            config, tensors = stored.config, stored.tensors
            cell = {"cell": StoredCell(config["cell"])} if config["cell"] else {}
            self._asked = cls.settings_type().changed(config["settings"] | cell | {"device": device})
            self._forget()
            self.schema = dict(config["schema"])
            self.history = History.described(config["history"], tensors)
            self._arrays = {name: array for name, array in tensors.items() if name.startswith("data.")}
            self._check_schema()
            with seeded(0), AllocationLimit(tensors.values()):
                network = self._network = self._build()
            network.load_state_dict({name: torch.from_numpy(tensors[name]) for name in network.state_dict()})
            network.to(find_device(device)).eval()
        return self

    def _objective(self, data: Any, targets: Any, valid: Any, rng: np.random.Generator) -> Objective:
        """Reads the data, fills in `settings` and `schema`, and calls `_build`."""
        raise NotImplementedError

    def _build(self) -> Any:
        """An untrained network, from `settings`, `schema` and `_arrays` alone."""
        raise NotImplementedError

    def _check_schema(self) -> None:
        """Raises `ValueError` for a size in a file's schema that training never gives and no weight shows."""

    def _examples(self, data: Any, targets: Any, chosen: Any) -> Examples:
        raise NotImplementedError

    def _scores(self, data: Any, targets: Any, chosen: Any) -> dict[str, float]:
        raise NotImplementedError

    def _predictions(self, data: Any, chosen: Any) -> Any:
        raise NotImplementedError

    def _tables(self, data: Any, chosen: Any) -> Iterator[Table]:
        """The rows of `predict_table`, in one part or several."""
        raise NotImplementedError

    def _chunks(self, data: Any, output: StrPath | None, chosen: Any) -> Iterator[bytes]:
        if output is not None:
            check_table_output(output)
        return table_chunks(self._tables(data, chosen), output)

    def _reading(self, chosen: Any) -> ReadOptions:
        return ReadOptions.of(chosen, self.settings)

    @contextmanager
    def _using(self, data: Any, options: Mapping[str, Any]) -> Iterator[Any]:
        """Yields the settings of one call."""
        self.network.eval()
        self._note_inputs(data)
        with torch.no_grad(), working_on(self.settings.device):
            yield self.settings.for_call(options)

    def _given_validation(self, valid: tuple[Any, Any]) -> Any:
        """Its columns are found as for any later data, from what the schema noted."""
        return self._examples(*valid, self.settings.for_call({}))

    def _refuse_targets(self, targets: Any) -> None:
        if targets is not None:
            raise InputError(f"a {type(self).__name__} finds its answers in the data; leave out the targets")

    def _note_inputs(self, *sources: Any) -> None:
        self._inputs += {Path(each).absolute() for each in sources if is_path(each)} - set(self._inputs)

    def _checkpoint(self, path: StrPath, objective: Objective, processes: Processes) -> Checkpoint:
        constants = tuple(buffer.numpy(force=True) for buffer in objective.network.buffers())
        data = fingerprint((self.schema, objective.training, objective.validation, constants))
        return Checkpoint(path, {"task": self.kind, **self.settings.lasting(), "data": data}, processes)
