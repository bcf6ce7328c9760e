"""What every task shares: fitting, and the way from data to predictions and scores.

Only `fit` needs torch.
"""

import copy
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from gatewise.data.batches import Examples, in_batches
from gatewise.data.io.files import is_path
from gatewise.data.io.writing import check_table_output, table_chunks
from gatewise.data.options import Data, ReadOptions
from gatewise.data.table.table import Table, concatenated
from gatewise.errors import InputError
from gatewise.extras import naming_extras
from gatewise.outputs import StrPath, check_output
from gatewise.runtime.stored_cell import StoredCell
from gatewise.tasks.conventions import SettingsT
from gatewise.tasks.guessing import Comparison, warn_if_guessing
from gatewise.tasks.learnt import Learnt, SchemaT
from gatewise.tasks.results import Results
from gatewise.training.history import Epoch, Progress

if TYPE_CHECKING:
    from gatewise.training.checkpoint import Checkpoint
    from gatewise.training.distributed import Processes
    from gatewise.training.objective import Objective

log = logging.getLogger("gatewise")


class Estimator(Learnt[SettingsT, SchemaT]):
    """The base of every task's model.

    Options are the fields of the task's `settings_type`. They go to the constructor or to one `fit`; those
    that name columns also go to the other methods. `targets` are the answers, if `data` holds only inputs.

    Once fitted or loaded, a model has its `settings` with every choice filled in, its `history`, its
    `schema` (what it learnt about its data: columns, labels, vocabularies) and its torch `network`.

    Example:
        for rows, batch in model.batches(data):
            outputs, loss = model.network(batch), model.network.loss(batch)
    """

    #: What `score` returns: one of the scores of `evaluate`, after a minus sign if lower is better.
    main_score: ClassVar[str]
    #: While `fit` runs, the model that it starts from.
    _earlier: Self | None = None

    def fit(
        self,
        data: Data,
        targets: Data = None,
        *,
        valid: Any = None,
        start_from: Self | StrPath | None = None,
        callback: Callable[[Epoch], bool | None] | None = None,
        progress: Progress | None = None,
        checkpoint: StrPath | None = None,
        resume: bool = False,
        **options: Any,
    ) -> Self:
        """Trains afresh, or from the model `start_from`, and returns this model.

        Ctrl-C or SIGTERM ends training early and keeps the best weights; `history.stop` says what ended it.

        Args:
            data: A path, a data frame, or a list or array of inputs.
            targets: The answers, if `data` holds only inputs.
            valid: Data or `(data, targets)` that picks the best epoch. Without it, a part of `data` serves.
            start_from: A trained model of this task, or its file. The data may bring new words and labels.
            callback: Called with each finished `Epoch`. Training stops if it returns True.
            progress: Is also told of each step.
            checkpoint: A file that takes the run's state as it trains.
            resume: Whether to go on from `checkpoint`.
            options: The task's options, for this run only.

        Example:
            model = gatewise.Tagger().fit("train.conllu", callback=lambda epoch: print(epoch.loss))
        """
        started = time.monotonic()
        with naming_extras("tasks"):
            from gatewise.training.devices import seeded, suited_precision, working_on
            from gatewise.training.distributed import joined
            from gatewise.training.earlier_work import locked
            from gatewise.training.trainer import Trainer

        if resume and checkpoint is None:
            raise InputError("resume needs checkpoint=, the file that the earlier run wrote")
        # A failure must leave this model as it was.
        fresh = copy.copy(self)
        fresh._forget()
        fresh.settings, fresh._is_fitting = self._asked.changed(options), True
        if start_from is not None:
            fresh._earlier = self._trained_like_this(start_from)
            fresh.settings = fresh.settings.shaped_like(fresh._earlier.settings)
        elif isinstance(fresh.settings.cell, StoredCell):
            fresh.settings.cell.require_initial_values()
        valid = valid if valid is None or isinstance(valid, tuple) else (valid, None)
        fresh._note_inputs(data, valid and valid[0], getattr(fresh.settings, "vectors", None))
        device, processes = fresh.settings.device, joined()
        with seeded(fresh.settings.seed, device) as rng, working_on(device), ExitStack() as locks:
            if checkpoint is not None:
                inputs: list[Any] = [*fresh._inputs, *filter(is_path, [start_from])]
                processes.from_first(lambda: check_output(checkpoint, inputs))
                processes.from_first(lambda: locks.enter_context(locked(checkpoint)))
            objective = fresh._objective(data, targets, valid, rng)
            fresh._network = objective.network
            if fresh._earlier is not None:
                fresh._inherit(fresh._earlier)
            fresh.settings = fresh.settings.filled(precision=suited_precision(objective.network, device))
            saver = None if checkpoint is None else fresh._checkpoint(checkpoint, objective, processes)
            fresh.history = Trainer(objective, fresh.settings, progress, saver, callback).run(started, resume)
            fresh._after_training(objective, started)
            if fresh.history.stop != "interrupted":
                with fresh._using(None, {}):
                    warn_if_guessing(fresh._against_guessing, objective.training, objective.validation)
        fresh._is_fitting, fresh._earlier, fresh._recorded = False, None, None
        vars(self).clear()
        vars(self).update(vars(fresh))
        return self

    def evaluate(self, data: Data, targets: Data = None, **options: Any) -> dict[str, float]:
        """The task's scores on `data`, whose answers are in it or in `targets`. `options` say how to read it.

        Example:
            model.evaluate("test.csv")  # {"accuracy": 0.93, "macro_f1": 0.91}
        """
        with self._using(data, options) as chosen:
            return self._scores(data, targets, chosen)

    @property
    def files_read(self) -> list[Path]:
        """Those that this object has read as data, which nothing made from it may overwrite."""
        return list(self._inputs)

    def results(self, data: Data, targets: Data = None, **options: Any) -> Results:
        """The scores, and the result of each example. It takes `data`, `targets` and `options` as `evaluate`.

        Example:
            wrong = [each for each in model.results("test.csv") if each.actual != each.predicted]
        """
        with self._using(data, options) as chosen:
            return self._results(data, targets, chosen)

    def score(self, data: Data, targets: Data = None, **options: Any) -> float:
        """The main score of `evaluate` for `data`, `targets` and `options`, negated if lower is better.

        Example:
            accuracy = model.score(texts, labels)
        """
        value = self.evaluate(data, targets, **options)[self.main_score.removeprefix("-")]
        return -value if self.main_score.startswith("-") else value

    def predict(self, data: Data, **options: Any) -> Any:
        """The answers for `data`, in the form that each task says. `options` say how to read or decode.

        Example:
            labels = model.predict(["Slow service, cold soup."])
        """
        with self._using(data, options) as chosen:
            return self._predictions(data, chosen)

    def predict_table(self, data: Data, **options: Any) -> Table:
        """The rows that `gatewise predict` writes for `data` with these `options`.

        Example:
            print(model.predict_table("new.csv").names)
        """
        with self._using(data, options) as chosen:
            return concatenated(self._tables(data, chosen))

    def predict_bytes(self, data: Data, output: StrPath | None = None, **options: Any) -> bytes:
        """What `gatewise predict` prints for `data` and `options`, or writes to a file named like `output`.

        Example:
            workbook = model.predict_bytes("new.csv", "answers.xlsx")
        """
        return b"".join(self.predict_chunks(data, output, **options))

    def predict_chunks(self, data: Data, output: StrPath | None = None, **options: Any) -> Iterator[bytes]:
        """`predict_bytes` of `data`, `output` and `options` in pieces, so that the whole is never in memory.

        Example:
            sys.stdout.buffer.writelines(model.predict_chunks("new.csv"))
        """
        with self._using(data, options) as chosen:
            chunks = self._chunks(data, output, chosen)
        while True:
            # Entered for each piece, so that the caller's own code does not run without gradients.
            with self._using(None, options):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk

    def examples(self, data: Data, targets: Data = None, **options: Any) -> Any:
        """`data` and `targets` as the network reads them: `lengths`, and `batch(rows)` with NumPy arrays.

        `options` say how to read the data.

        Example:
            first = model.examples("test.csv").batch(np.arange(8))
        """
        with self._using(data, options) as chosen:
            return self._examples(data, targets, chosen)

    def batches(self, data: Data, targets: Data = None, **options: Any) -> Iterator[tuple[np.ndarray, Any]]:
        """The `examples` of `data`, `targets` and `options` in batches: their rows, and what `network` takes.

        Example:
            losses = [model.network.loss(batch) for rows, batch in model.batches("test.csv")]
        """
        with naming_extras("tasks"):
            from gatewise.training.objective import as_tensors

        found = in_batches(self.examples(data, targets, **options))
        return ((rows, as_tensors(batch)) for rows, batch in found)

    def _objective(
        self, data: Data, targets: Data, valid: tuple[Data, Data] | None, rng: np.random.Generator
    ) -> "Objective":
        """Reads the data, fills in `settings` and `schema`, and calls `_build`.

        The labels and words of `_earlier`, if there is one, keep their numbers.
        """
        raise NotImplementedError

    def _inherit(self, earlier: Self) -> None:
        """Gives the network that `_objective` built the weights of the model to start from."""
        from gatewise.training.weights import inherit

        inherit(self.network, earlier.network.state_dict())

    def _after_training(self, objective: "Objective", started: float) -> None:
        """Called once `history` is set. `started` is the `time.monotonic()` from which `max_time` counts."""

    def _against_guessing(self, examples: Any) -> Comparison | None:
        """The trained network's errors on `examples` from `_objective`, beside those of a plain guess."""
        return None

    def _examples(self, data: Data, targets: Data, chosen: SettingsT) -> Examples:
        raise NotImplementedError

    def _scores(self, data: Data, targets: Data, chosen: SettingsT) -> dict[str, float]:
        return self._results(data, targets, chosen).scores

    def _results(self, data: Data, targets: Data, chosen: SettingsT) -> Results:
        raise NotImplementedError

    def _predictions(self, data: Data, chosen: SettingsT) -> Any:
        raise NotImplementedError

    def _tables(self, data: Data, chosen: SettingsT) -> Iterator[Table]:
        """The rows of `predict_table`, in one part or several."""
        raise NotImplementedError

    def _chunks(self, data: Data, output: StrPath | None, chosen: SettingsT) -> Iterator[bytes]:
        if output is not None:
            check_table_output(output)
        return table_chunks(self._tables(data, chosen), output)

    def _reading(self, chosen: SettingsT) -> ReadOptions:
        return ReadOptions.of(chosen, self.settings)

    @contextmanager
    def _using(self, data: Data, options: Mapping[str, Any]) -> Iterator[SettingsT]:
        """Yields the settings of one call."""
        self._require_trained()
        self._note_inputs(data)
        with ExitStack() as modes:
            if self._network is not None:
                import torch

                from gatewise.training.devices import working_on

                self._network.eval()
                modes.enter_context(torch.no_grad())
                modes.enter_context(working_on(self.settings.device))
            yield self.settings.for_call(options)

    def _trained_like_this(self, source: Any) -> Self:
        from gatewise.tasks.kinds import load_estimator

        model = load_estimator(source) if is_path(source) else source
        if getattr(model, "kind", None) != self.kind:
            raise InputError(f"a {type(self).__name__} cannot start from a {type(model).__name__}")
        model._require_trained()
        return model

    def _given_validation(self, valid: tuple[Any, Any]) -> Any:
        """Its columns are found as for any later data, from what the schema noted."""
        return self._examples(*valid, self.settings.for_call({}))

    def _refuse_targets(self, targets: Data) -> None:
        if targets is not None:
            raise InputError(f"a {type(self).__name__} finds its answers in the data; leave out the targets")

    def _note_inputs(self, *sources: Any) -> None:
        self._inputs += {Path(each).absolute() for each in sources if is_path(each)} - set(self._inputs)

    def _checkpoint(self, path: StrPath, objective: "Objective", processes: "Processes") -> "Checkpoint":
        from gatewise.training.checkpoint import Checkpoint, fingerprint

        network = objective.network
        given = network.buffers() if self._earlier is None else network.state_dict().values()
        constants = tuple(each.numpy(force=True) for each in given)
        data = fingerprint((self.schema, objective.training, objective.validation, constants))
        return Checkpoint(path, {"task": self.kind, **self.settings.lasting(), "data": data}, processes)
