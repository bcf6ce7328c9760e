"""`gatewise.Classifier`: labels for each text, window of sensor readings, sound, or row of a log."""

import logging
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

import numpy as np

from gatewise.data.options import Data
from gatewise.data.signal.signals import holds_signals
from gatewise.data.table import columns
from gatewise.data.table.labels import MAX_CLASSES, Label
from gatewise.data.table.numbers import numeric_columns
from gatewise.data.table.table import MAX_CELLS, Table, listing
from gatewise.errors import InputError
from gatewise.runtime.model import Model, UnsupportedError
from gatewise.tasks.classify import decoding, scores
from gatewise.tasks.classify.labels import (
    RowLabels,
    are_constant,
    class_weights,
    first_of_each,
    read_row_labels,
)
from gatewise.tasks.classify.splitting import split_log, split_sequences
from gatewise.tasks.declared_sizes import check_within
from gatewise.tasks.guessing import Comparison, commonest_answer
from gatewise.tasks.settings import ClassifierSettings, Settings
from gatewise.tasks.signal.features import SignalExamples
from gatewise.tasks.signal.steps import StepExamples
from gatewise.tasks.supervised.estimator import AnyExamples, Supervised
from gatewise.tasks.supervised.rows import Rows

if TYPE_CHECKING:
    from gatewise.training.objective import Network, Objective

log = logging.getLogger("gatewise")

# From here on, the reservoir's ridge is slow to fit, and the network has enough to learn from.
_MOST_FOR_RESERVOIR = 1000


class Classifier(Supervised[ClassifierSettings]):
    """Gives labels to texts, sequences or their steps. `options` are those of `gatewise train classify`.

    In `evaluate`, a row with a label that was not seen in training counts as wrong.

    Example:
        model = Classifier(seed=1).fit("reviews.csv")  # or fit(frame), or fit(inputs, labels)
        model.predict(["Slow service, cold soup."])    # ["negative"]
        model.evaluate("test.csv")                     # {"accuracy": ..., "macro_f1": ...}
    """

    kind, settings_type, main_score = "classifier", ClassifierSettings, "accuracy"
    estimator_type, _role = "classifier", "label"

    @property
    def classes(self) -> list[Label]:
        """The labels, in the order of the probabilities."""
        return self.schema.get("classes", [])

    @property
    def classes_(self) -> np.ndarray:
        """`classes` as scikit-learn asks for them."""
        if not self.classes:
            raise AttributeError("a Classifier has classes_ once it is trained")
        return np.array(self.classes, None if len(set(map(type, self.classes))) == 1 else object)

    def predict_proba(self, data: Data, **options: Any) -> Any:
        """(rows, classes) probabilities for `data`, which `options` say how to read.

        For a label at each step of arrays, it is a list with (steps, classes) for each.

        Example:
            chances = dict(zip(model.classes, model.predict_proba(["Slow."])[0]))
        """
        with self._using(data, options) as chosen:
            parts = [
                rows.as_given(scores.probabilities(outputs, self._is_multilabel), self._per_step)
                for rows, outputs in self._predicted(data, chosen)
            ]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def causal_network(self) -> Model:
        """The network of a `unidirectional` model, from a frame of raw readings to each label's probability.

        Example:
            stream = gatewise.Stream(model.causal_network())
        """
        if not self.settings.unidirectional:
            advice = "; train it with --unidirectional" * (not self._reads_text)
            raise UnsupportedError(
                f"this Classifier needs each example whole, so it cannot be streamed{advice}"
            )
        from gatewise.tasks.signal.step_network import streamed

        network = self.network
        return streamed(network.steps, self.schema["layout"].get("offsets"), network.answers.probabilities)

    @property
    def _is_multilabel(self) -> bool:
        return "multilabel" in self.schema

    @property
    def _output_size(self) -> int:
        return len(self.classes)

    _evidence_size = _output_size

    @property
    def _target_names(self) -> Sequence[str]:
        names = self.schema.get("columns", {}).get("label", [])
        return [names] if isinstance(names, str) else names

    @property
    def _two_way_window(self) -> int | None:
        return None if self.settings.unidirectional else self.settings.window

    def _holds_texts(self, data: Any, has_given: bool) -> bool:
        return not holds_signals(data, has_given)

    def _find_targets(self, table: Table, taken: list[int | None]) -> list[int]:
        trained = self._target_names
        if named := columns.all_named(table, table.options.target or (trained if len(trained) > 1 else None)):
            return named
        column = columns.find(table, None, next(iter(trained), None), columns.LABEL_NAMES, *taken)
        if column is None:
            spare = columns.others(table, *taken)
            worded = [each for each in spare if not numeric_columns(table, [each])]
            column = columns.only(table, worded or spare, "label", "--target")
        return [column]

    def _learn_answers(self, rows: Rows, given: Data) -> np.ndarray:
        if self._reads_text and self.settings.unidirectional:
            raise InputError(f"unidirectional is for sensors and sound, and {rows.table.source} holds texts")
        labels, is_for_steps = read_row_labels(rows, given, self.schema)
        truth, classes = labels.learnt(self.classes)
        if len(classes) > MAX_CLASSES:
            raise InputError(f"there are {len(classes):,} labels, past the limit of {MAX_CLASSES:,}")
        if self._earlier is None:
            names = [rows.table.names[column] for column in rows.targets]
            if names:
                self.schema.setdefault("columns", {})["label"] = names if len(names) > 1 else names[0]
            if labels.form is not None:
                self.schema["multilabel"] = labels.form
            self.schema["per_step"] = is_for_steps and not _has_label_of_each_id(rows, truth)
        self.schema["classes"] = classes
        rate = 0.008 if self._reads_text and self._is_multilabel else Settings.learning_rate
        self.settings = self.settings.filled(learning_rate=rate)
        if labels.counts is None and not self._per_step:
            _check_single_rows(labels, truth, rows)
        truth = self._in_order(rows, truth, is_for_steps)
        unit = "steps" if self._per_step else "examples"
        log.info("%s %s, %d labels: %s", f"{len(truth):,}", unit, len(classes), listing(classes))
        if not self._reads_text and self._earlier and (absent := _absent(truth, len(classes))):
            names = [str(classes[number]) for number in absent]
            log.warning("the model will unlearn %s, unless the new data has some examples", listing(names))
        return truth

    def _in_order(self, rows: Rows, truth: np.ndarray, is_for_steps: bool) -> np.ndarray:
        """From the order of the table to that of the model's outputs."""
        if rows.signals is None or not is_for_steps:
            return (
                np.repeat(truth, rows.signals.frames.lengths, 0) if rows.signals and self._per_step else truth
            )
        truth = truth[rows.signals.rows.values] if rows.signals.is_long else truth
        return truth if self._per_step else first_of_each(rows.signals, truth)

    def _weights(self, answers: np.ndarray, row_weights: np.ndarray | None) -> np.ndarray | None:
        absent = _absent(answers, len(self.classes)) if self._earlier and self._is_multilabel else []
        if self.settings.class_weight is None and not absent:
            return super()._weights(answers, row_weights)
        of_class = class_weights(self.settings.class_weight, self.classes, answers)
        weights = np.where(answers, of_class, 1.0) if self._is_multilabel else of_class[answers, None]
        weights = weights * (1 if row_weights is None else row_weights[:, None])
        weights[:, absent] = 0
        return (weights / (weights[weights > 0].mean() if weights.any() else 1)).astype(np.float32)

    def _measure_texts(self, answers: np.ndarray) -> None:
        if self._is_multilabel:
            self.network.measure(answers)
        elif self._earlier is not None:
            self.network.answers.absent = _absent(answers, len(self.classes))

    def _sequence_objective(self, examples: SignalExamples, rng: np.random.Generator | None) -> "Objective":
        from gatewise.tasks.signal.objective import SignalObjective, sequence_settings, suited_stride

        (training, held), layout = split_sequences(examples, rng), self.schema["layout"]
        self.settings = sequence_settings(self.settings, layout, len(training.lengths))
        if self.settings.unidirectional:
            self.schema.setdefault("span", int(np.quantile(training.lengths, 0.9)))
        else:
            self.schema.setdefault("stride", suited_stride(layout, training.lengths))
        # It joins the network only after training.
        self.schema.pop("reservoir", None)
        self._network = self._build()
        network = self.network
        (network.steps if "span" in self.schema else network.encoder).scaling.measure(training.frames.values)
        is_small = len(examples.lengths) < _MOST_FOR_RESERVOIR
        suits = is_small and not (layout.get("rate") or self._is_multilabel or self.settings.unidirectional)
        afterwards = partial(self._add_reservoir, examples) if suits else None
        return SignalObjective(network, training, held, self._batch_size, afterwards=afterwards)

    def _add_reservoir(self, examples: SignalExamples) -> None:
        from gatewise.tasks.classify.reservoir import fitted_reservoir

        assert examples.answers is not None
        earlier = self._earlier.network.reservoir if self._earlier else None
        weights = class_weights(self.settings.class_weight, self.classes, examples.answers)
        scaling, rng = self.network.encoder.scaling, np.random.default_rng(self.settings.seed)
        self.network.reservoir = fitted_reservoir(examples, scaling, weights, earlier, rng)
        self.schema["reservoir"] = self.network.reservoir.resolutions

    def _step_objective(self, series: StepExamples, rng: np.random.Generator | None) -> "Objective":
        from gatewise.tasks.signal.objective import step_windows
        from gatewise.training.objective import Objective

        training, held = split_log(series, rng)
        settings = self.settings.filled(dropout=0.2)
        self.settings, windows = step_windows(
            settings, training, warm_up=False, smallest_batch=16, steps=1000
        )
        self._network = self._build()
        self.network.measure(training)
        return Objective(self.network, windows, held, self._batch_size)

    def _check_schema(self) -> None:
        check_within("number of labels", len(self.classes), 2, MAX_CLASSES)
        check_within("span", self.schema.get("span", 1), 1, MAX_CELLS)

    def _build(self) -> "Network":
        from gatewise.tasks.classify.network import built_network

        return built_network(self.schema, self.settings, self._lexicon if self._reads_text else None)

    def _examples(self, data: Data, targets: Data, chosen: ClassifierSettings) -> AnyExamples:
        rows = self._read(data, targets is not None, chosen)
        labels, is_for_steps = read_row_labels(rows, targets, self.schema)
        truth, unknown = labels.numbered(self.classes)
        if unknown:
            place = labels.labels.where(unknown[0]) if labels.form != "matrix" else rows.table.source
            raise InputError(f"{place}: the label {listing(unknown[:1])} is not in the training data")
        return self._as_examples(rows, self._in_order(rows, truth, is_for_steps))

    def _validation_scores(self, examples: AnyExamples) -> dict[str, float]:
        outputs, truth, weights = self._scored(examples)
        if not len(truth):
            return {}
        loss = (scores.log_losses(truth, outputs) * weights).sum(axis=1).mean()
        return {"loss": float(loss), **scores.label_scores(truth, outputs)}

    def _against_guessing(self, examples: AnyExamples) -> Comparison:
        if "reservoir" in self.schema:
            truth, predicted = self.network.reservoir.cross_validated
            return commonest_answer(truth, predicted, self.classes)._replace(is_cross_validated=True)
        outputs, truth, _ = self._scored(examples)
        return scores.against_guessing(truth, outputs, self.classes)

    def _results(self, data: Data, targets: Data, chosen: ClassifierSettings) -> decoding.ClassifierResults:
        rows = self._read(data, targets is not None, chosen)
        labels, is_for_steps = read_row_labels(rows, targets, self.schema)
        truth, unknown = labels.numbered(self.classes)
        if unknown:
            problem = f"{rows.table.source} has labels that the model never saw ({listing(unknown)})"
            if len(unknown) == len(labels.labels.distinct):
                raise InputError(f"{problem} and none that it knows ({listing(self.classes)})")
            log.warning("%s; their rows count as wrong", problem)
        examples, truth = self._as_examples(rows), self._in_order(rows, truth, is_for_steps)
        return decoding.results(rows, examples, truth, self._outputs(examples), unknown, self.schema)

    def _predictions(self, data: Data, chosen: ClassifierSettings) -> Any:
        parts = [decoding.predictions(*part, self.schema) for part in self._predicted(data, chosen)]
        return np.concatenate(parts) if isinstance(parts[0], np.ndarray) else [*chain.from_iterable(parts)]

    def _tables(self, data: Data, chosen: ClassifierSettings) -> Iterator[Table]:
        for rows, outputs in self._predicted(data, chosen):
            yield from decoding.tables(rows, outputs, self.schema)


def _has_label_of_each_id(rows: Rows, truth: np.ndarray) -> bool:
    """Whether the table itself gives each of its sequences one label."""
    signals = rows.signals
    if signals is None or not (signals.is_long and rows.targets and signals.layout["id"]):
        return False
    return are_constant(signals, truth[signals.rows.values])


def _absent(truth: np.ndarray, count: int) -> list[int]:
    uses = truth.sum(axis=0) if truth.ndim > 1 else np.bincount(truth, minlength=count)
    return np.flatnonzero(uses == 0).tolist()


def _check_single_rows(labels: RowLabels, classes: np.ndarray, rows: Rows) -> None:
    own = labels.labels
    if isinstance(rows.inputs, list):
        has_words = [bool(text.strip()) for text in rows.inputs]
        # A row of totals or units would otherwise pass for a class.
        if len(wordless := np.flatnonzero(np.bincount(classes, has_words)[classes] == 0)):
            label = listing([own[wordless[0]]])
            raise InputError(f"{rows.table.where(wordless[0])}: every text with the label {label} is empty")
    if len(lone := np.flatnonzero(np.bincount(classes)[classes] == 1)):
        log.warning(
            "%s: labels with a single row: %s",
            own.table.where(lone[0]),
            listing([own[row] for row in lone.tolist()]),
        )
