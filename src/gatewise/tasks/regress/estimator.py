"""`gatewise.Regressor`: one or more numbers for each text or sequence, or for each step of a sequence."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from gatewise.data.options import Data
from gatewise.data.ragged import Ragged
from gatewise.data.signal.answers import answers_in_table, given_answers, given_numbers
from gatewise.data.signal.signals import holds_signals
from gatewise.data.table import columns
from gatewise.data.table.numbers import numeric_columns, read_numbers
from gatewise.data.table.offsets import large_offset, short_numbers
from gatewise.data.table.table import Table, concatenated
from gatewise.data.text.texts import has_prose
from gatewise.errors import InputError
from gatewise.runtime.model import Model
from gatewise.tasks.guessing import Comparison
from gatewise.tasks.results import Results
from gatewise.tasks.scores import regression_scores
from gatewise.tasks.settings import RegressorSettings
from gatewise.tasks.signal.features import SignalExamples, mean_and_deviation
from gatewise.tasks.signal.steps import StepExamples, split_steps
from gatewise.tasks.supervised.estimator import AnyExamples, Supervised
from gatewise.tasks.supervised.rows import Rows

if TYPE_CHECKING:
    from gatewise.training.objective import Network, Objective

log = logging.getLogger("gatewise")

_QUARTILES = (0.25, 0.5, 0.75)


@dataclass(frozen=True, eq=False)
class RegressorResults(Results):
    """An example's error is its root mean squared error."""

    #: (answers, targets): a row for each example, or for each step in turn.
    truth: np.ndarray = field(repr=False)
    numbers: np.ndarray = field(repr=False)


class Regressor(Supervised[RegressorSettings]):
    """Gives numbers for each text, sequence or step. `options` are those of `gatewise train regress`.

    Example:
        model = Regressor(target="flow").fit("river.csv")  # or fit(arrays, numbers), or fit(texts, numbers)
        model.predict("rain.csv")   # a number for each row, or for each sequence; (n, targets) for several
        model.evaluate("test.csv")  # {"rmse": ..., "mae": ..., "r2": ...}
    """

    kind, settings_type, main_score, estimator_type = "regressor", RegressorSettings, "r2", "regressor"
    _role = "target"

    def causal_network(self) -> Model:
        """The network of a model for steps, from raw inputs in the order of training to the answers.

        Example:
            stream = gatewise.Stream(model.causal_network())
        """
        if not self._per_step:
            return super().causal_network()
        return self.network.stream(self.schema["layout"].get("offsets"), self._offsets.tolist())

    @property
    def _offsets(self) -> np.ndarray:
        return np.array(self.schema.get("offsets", [0.0] * self._output_size))

    @property
    def _output_size(self) -> int:
        return self.schema["outputs"]

    @property
    def _evidence_size(self) -> int:
        return len(_QUARTILES) * self._output_size

    @property
    def _target_names(self) -> Sequence[str]:
        return self.schema.get("targets", [])

    def _holds_texts(self, data: Any, has_given: bool) -> bool:
        """A log of readings may have a column of remarks, so words alone do not make it a table of texts."""
        if holds_signals(data, has_given):
            return False
        answers = 0 if has_given else max(1, len(columns.all_named(data, self.settings.target)))
        has_readings = len(numeric_columns(data, columns.others(data))) > answers
        return bool(self.settings.text) or (has_prose(data) if has_readings else _has_words(data))

    def _find_targets(self, table: Table, taken: list[int | None]) -> list[int]:
        if named := columns.all_named(table, table.options.target or self._target_names):
            return named
        usual = columns.usually_named(table, columns.TARGET_NAMES, *taken)
        candidates = columns.others(table, *taken) if usual is None else [usual]
        return [columns.only(table, candidates, "answer", "--target")]

    def _answers(self, rows: Rows, given: Data) -> tuple[np.ndarray, bool]:
        """(answers, targets), and whether they are for steps."""
        if rows.signals is None:
            count, per_step = len(rows.table), False
            answers = read_numbers(rows.table, rows.targets) if given is None else given_numbers(given, count)
        elif given is None:
            answers, per_step = answers_in_table(rows.signals, self.schema.get("per_step"))
        else:
            answers, per_step = given_answers(rows.signals, given)
        is_trained = "outputs" in self.schema
        if is_trained and (per_step, answers.shape[1]) != (self._per_step, self._output_size):
            gives = f"{self._output_size} numbers for each {self._unit}"
            raise InputError(f"the model gives {gives}, and the answers do not")
        is_empty = np.isnan(answers).all(axis=0)
        if is_empty.all() or (is_empty.any() and not is_trained):
            target = int(is_empty.argmax())
            name = repr(rows.table.names[rows.targets[target]]) if rows.targets else target
            raise InputError(f"{rows.table.source} has no value in column {name} of the answers")
        if missing := np.isnan(answers).sum():
            log.info("%s answers are missing, and count for nothing", f"{missing:,}")
        return answers, per_step

    @property
    def _unit(self) -> str:
        return "text" if self._reads_text else "step" if self._per_step else "sequence"

    def _learn_answers(self, rows: Rows, given: Data) -> np.ndarray:
        answers, per_step = self._answers(rows, given)
        if self._earlier is None:
            self.schema["targets"] = [rows.table.names[column] for column in rows.targets]
            self.schema["outputs"], self.schema["per_step"] = answers.shape[1], per_step
            self.schema["offsets"] = list(map(large_offset, answers.T))
        log.info("learning an answer for each %s", self._unit)
        answers = self._as_learnt(answers)
        if self._reads_text:
            quartiles = np.nanquantile(answers, _QUARTILES, axis=0, method="lower").T
            # Nothing lies above a quartile that is also the highest value.
            below = np.nanmax(np.where(answers < np.nanmax(answers, 0), answers, np.nanmin(answers, 0)), 0)
            self.schema.setdefault("quartiles", np.minimum(quartiles, below[:, None]).tolist())
        return answers

    def _as_learnt(self, answers: np.ndarray) -> np.ndarray:
        return (answers - self._offsets).astype(np.float32)

    def _evidence_classes(self, answers: np.ndarray) -> np.ndarray:
        return (answers[..., None] > np.array(self.schema["quartiles"])).reshape(len(answers), -1)

    def _measure_texts(self, answers: np.ndarray) -> None:
        self.network.measure(answers)

    def _sequence_objective(self, examples: SignalExamples, rng: np.random.Generator | None) -> "Objective":
        from gatewise.tasks.signal.objective import sequence_settings, suited_stride
        from gatewise.training.objective import Objective

        # Such sequences are often windows cut in order from one recording, so the last ones are held out.
        count, layout = len(examples.lengths), self.schema["layout"]
        spared = 0 if rng is None or count < 200 else min(count // 10, 5000)
        training, held = map(examples.take, np.split(np.arange(count), [count - spared]))
        self.settings = sequence_settings(self.settings.filled(dropout=0.1), layout, count)
        self.schema.setdefault("stride", suited_stride(layout, training.lengths))
        self._network = self._build()
        self.network.encoder.scaling.measure(training.frames.values)
        self.network.answers.measure(training.answers)
        return Objective(self.network, training, held, self._batch_size)

    def _step_objective(self, series: StepExamples, rng: np.random.Generator | None) -> "Objective":
        from gatewise.tasks.signal.objective import step_windows
        from gatewise.training.objective import Objective

        training, held = (series, None) if rng is None else split_steps(series, rng)
        settings = self.settings.filled(dropout=0.1)
        self.settings, windows = step_windows(settings, training, warm_up=True, smallest_batch=4, steps=1500)
        self._network = self._build()
        self.network.measure(training)
        return Objective(self.network, windows, held, self._batch_size)

    def _build(self) -> "Network":
        from gatewise.tasks.regress.network import StepRegressor
        from gatewise.tasks.signal.network import PoolingNetwork
        from gatewise.tasks.supervised.heads import Numbers
        from gatewise.tasks.text.network import TextRegressor

        schema, size = self.schema, self._output_size
        if self._reads_text:
            return TextRegressor(self._lexicon, Numbers(size), self.settings, schema["vectors"])
        if self._per_step:
            return StepRegressor(schema["layout"]["channels"], size, self.settings)
        return PoolingNetwork(schema["layout"], schema["stride"], Numbers(size), self.settings)

    def _examples(self, data: Data, targets: Data, chosen: RegressorSettings) -> AnyExamples:
        rows = self._read(data, targets is not None, chosen)
        return self._as_examples(rows, self._as_learnt(self._answers(rows, targets)[0]))

    def _validation_scores(self, examples: AnyExamples) -> dict[str, float]:
        predicted, truth, weights = self._scored(examples)
        if not (known := ~np.isnan(truth)).any():
            return {}
        errors = np.square((predicted - truth) / self.network.answers.deviation.numpy(force=True)) * weights
        return {"loss": float(errors[known].mean()), **regression_scores(truth.astype(np.float64), predicted)}

    def _against_guessing(self, examples: AnyExamples) -> Comparison | None:
        predicted, truth, _ = self._scored(examples)
        if not len(truth):
            return None
        # Each target counts by its own spread.
        mean, deviation = mean_and_deviation(truth)
        errors, guessed = (np.nansum(np.square((own - truth) / deviation), 1) for own in (predicted, mean))
        if not guessed.any():
            return None
        return Comparison("scaled squared error", errors, "always answering the mean", guessed)

    def _results(self, data: Data, targets: Data, chosen: RegressorSettings) -> RegressorResults:
        rows = self._read(data, targets is not None, chosen)
        truth, per_step = self._answers(rows, targets)
        examples = self._as_examples(rows, self._as_learnt(truth))
        numbers = self._outputs(examples) + self._offsets
        lengths = examples.lengths if per_step else np.ones(len(truth), np.int64)
        squares, counts = (
            Ragged(part.sum(axis=1), lengths).sums()
            for part in (np.nan_to_num(np.square(numbers - truth)), ~np.isnan(truth))
        )

        def table() -> Table:
            parts = {"actual": truth, "prediction": numbers, "error": numbers - truth}
            return concatenated(self._written(rows, parts))

        return RegressorResults(
            scores=regression_scores(truth, numbers),
            examples=examples,
            inputs=rows.described(),
            actual=rows.grouped(_squeezed(truth), per_step),
            predicted=rows.grouped(_squeezed(numbers), per_step),
            errors=np.sqrt(squares / np.where(counts, counts, np.nan)),
            table=table,
            truth=truth,
            numbers=numbers,
        )

    def _predictions(self, data: Data, chosen: RegressorSettings) -> np.ndarray | list[np.ndarray]:
        parts = [
            rows.as_given(_squeezed(outputs + self._offsets), self._per_step)
            for rows, outputs in self._predicted(data, chosen)
        ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _tables(self, data: Data, chosen: RegressorSettings) -> Iterator[Table]:
        for rows, outputs in self._predicted(data, chosen):
            yield from self._written(rows, {"prediction": outputs + self._offsets})

    def _written(self, rows: Rows, parts: dict[str, np.ndarray]) -> Iterator[Table]:
        """The rows with a column for each part, or with several targets, for each part and target."""
        names = self._target_names or range(self._output_size)
        for table, places in rows.blocks(self._per_step):
            added: dict[str, Any] = {}
            for target, (name, offset) in enumerate(zip(names, self._offsets, strict=True)):
                for part, values in parts.items():
                    own = values[places, target]
                    if part != "actual":
                        own = short_numbers(own, offset if part == "prediction" else 0.0)
                    added[f"{part}_{name}" if len(names) > 1 else part] = own
            yield table.with_columns(added)


def _squeezed(numbers: np.ndarray) -> np.ndarray:
    return numbers[:, 0] if numbers.shape[1] == 1 else numbers


def _has_words(table: Table) -> bool:
    return any(table.sample(column).str.contains(r"\p{L}{2}").any() for column in columns.others(table))
