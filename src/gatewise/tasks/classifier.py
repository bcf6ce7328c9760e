"""`gatewise.Classifier`: one label for each text, window of sensor readings, or sound."""

import logging
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any
from zlib import crc32

import numpy as np

from gatewise.data import columns
from gatewise.data.features import FeaturedTexts
from gatewise.data.labels import MAX_CLASSES, Label, class_numbers, find_classes, label_key, read_labels
from gatewise.data.lexicon import Lexicon
from gatewise.data.numbers import numeric_columns
from gatewise.data.ragged import Ragged
from gatewise.data.signals import Signals, holds_signals, opened, read_signals
from gatewise.data.splitting import hold_out
from gatewise.data.table import Table, listing, shown
from gatewise.data.texts import ColumnNames, read_labelled_texts, read_texts
from gatewise.data.words import split_words
from gatewise.errors import InputError
from gatewise.tasks import signal_network
from gatewise.tasks.declared_sizes import check_within
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.objective import Loss, Objective, Plan, in_batches
from gatewise.tasks.scores import classification_scores
from gatewise.tasks.settings import ClassifierSettings
from gatewise.tasks.signal_network import SignalClassifier, SignalExamples
from gatewise.tasks.text_network import TextExamples, TextNetwork
from gatewise.tasks.word_vectors import described_vectors

log = logging.getLogger("gatewise")


@dataclass(frozen=True)
class _Rows:
    """Texts or frames, with a row of `table` and, if they were asked for, a label for each."""

    inputs: Any
    labels: list[Label]
    table: Table


@dataclass
class _TextObjective(Objective):
    held_out: TextExamples | None = None

    def loss(self, batch: np.ndarray, share: slice) -> Loss | None:
        return self.network.loss(self.training.batch(batch, share)) if len(batch[share]) else None

    def finish(self) -> None:
        """Validation is over, so the held-out texts can add to the evidence."""
        if self.held_out is not None:
            self.held_out.lexicon.count(self.held_out.texts, self.held_out.classes)


class Classifier(Estimator):
    """model = Classifier(seed=1).fit("reviews.csv")     # or fit(frame), or fit(inputs, labels)

    model.predict(["Slow service, cold soup."])       # ["negative"]
    model.evaluate("test.csv")                        # {"accuracy": ..., "macro_f1": ...}

    In `evaluate`, a row whose label was not seen in training counts as wrong.
    """

    kind, settings_type = "classifier", ClassifierSettings

    @property
    def classes(self) -> list[Label]:
        return self.schema.get("classes", [])

    def predict_proba(self, data: Any, **options: Any) -> np.ndarray:
        """(rows, classes) probabilities, with columns in the order of `classes`."""
        with self._using(data, options) as chosen:
            return self._probabilities(self._read(data, chosen))

    def _objective(self, data: Any, targets: Any, valid: Any, rng: np.random.Generator) -> Objective:
        settings = self.settings
        data = opened(data, [name for name in (settings.text, settings.target, settings.id) if name])
        self.schema["input"] = "signals" if holds_signals(data, settings) else "text"
        rows = self._read_labelled(data, targets, settings)
        self.schema["classes"] = find_classes(rows.labels, rows.table.source)
        numbers, _ = class_numbers(rows.labels, self.classes)
        prepare = self._text_objective if self._reads_text else self._signal_objective
        objective = prepare(rows, numbers, valid is not None, rng)
        log.info("%s examples, %d labels: %s", f"{len(numbers):,}", len(self.classes), listing(self.classes))
        if len(lone := np.flatnonzero(np.bincount(numbers)[numbers] == 1)):
            labels = listing([rows.labels[row] for row in lone])
            log.warning("%s: labels with a single row: %s", rows.table.where(lone[0]), labels)
        if valid is not None:
            objective.validation = self._given_validation(valid)
        objective.score = self._validation_scores
        return objective

    def _text_objective(self, rows: _Rows, numbers: np.ndarray, has_valid: bool, rng: Any) -> Objective:
        texts = FeaturedTexts.from_texts(rows.inputs, rows.table.where)
        # A row of totals or units would otherwise pass for a class.
        if len(wordless := np.flatnonzero(np.bincount(numbers, texts.tokens.lengths)[numbers] == 0)):
            label = listing([rows.labels[wordless[0]]])
            raise InputError(f"{rows.table.where(wordless[0])}: every text with the label {label} is empty")
        held = hold_out(rows.inputs, numbers, rng) & (not has_valid)
        # Words that are each seen hundreds of times cannot serve to memorise single texts.
        uses_per_word = len(texts.tokens.values) / len(texts.pieces)
        self.settings = self.settings.filled(
            hidden_size=64,
            dropout=round(0.5 * min(1.0, 50 / uses_per_word), 2),
            # A batch is left out of its own evidence, so it must be a small part of the data.
            batch_size=min(64, max(1, len(texts) // 32)),
            # With too few texts to validate on, more epochs would only memorise them.
            epochs=30 if has_valid or held.any() else 3,
        )
        lexicon = Lexicon.for_texts(texts, len(self.classes))
        self._arrays = {"data.hashes": lexicon.hashes, "data.counts": lexicon.counts}
        self.schema |= {"embedded": lexicon.embedded, "vectors": None}
        if self.settings.vectors is not None:
            self.schema["vectors"], table = described_vectors(
                self.settings.vectors, split_words(rows.inputs)[0]
            )
        network = self._network = self._build()
        if self.settings.vectors is not None:
            network.pretrained.table.copy_(table)
        examples = self._text_examples(rows, texts, numbers)
        training, held_out = examples.take(np.flatnonzero(~held)), examples.take(np.flatnonzero(held))
        self._lexicon.count(training.texts, training.classes)
        training, plan = replace(training, are_counted=True), Plan(anneal=False, weight_decay=0.0)
        return _TextObjective(
            network, training, held_out, self.settings.batch_size, plan=plan, held_out=held_out
        )

    def _signal_objective(self, rows: _Rows, numbers: np.ndarray, has_valid: bool, rng: Any) -> Objective:
        if self.settings.vectors is not None:
            raise InputError(f"word vectors need texts, and {rows.table.source} holds sequences of numbers")
        examples, layout = SignalExamples(rows.inputs, numbers), self.schema["layout"]
        copies = (frames.tobytes() for frames in rows.inputs.split())
        held = hold_out(map(crc32, copies), numbers, rng, signal_network.FEWEST_HELD_OUT) & (not has_valid)
        training = examples.take(np.flatnonzero(~held))
        self.settings = signal_network.suited_settings(self.settings, layout, len(training.lengths))
        self.schema["stride"] = signal_network.suited_stride(layout, training.lengths)
        network = self._network = self._build()
        network.encoder.scaling.measure(training.frames.values)
        return Objective(network, training, examples.take(np.flatnonzero(held)), self.settings.batch_size)

    def _check_schema(self) -> None:
        check_within("number of labels", len(self.classes), 2, MAX_CLASSES)

    def _build(self) -> Any:
        schema = self.schema
        if not self._reads_text:
            return SignalClassifier(schema["layout"], schema["stride"], len(self.classes), self.settings)
        if self._lexicon.counts.shape[1] != len(self.classes):
            raise ValueError("its labels and its counts differ in number")
        return TextNetwork(self._lexicon.embedded, len(self.classes), self.settings, schema["vectors"])

    @property
    def _reads_text(self) -> bool:
        return self.schema["input"] == "text"

    @cached_property
    def _lexicon(self) -> Lexicon:
        return Lexicon(self._arrays["data.hashes"], self.schema["embedded"], self._arrays["data.counts"])

    def _read(self, data: Any, chosen: Any) -> _Rows:
        if self._reads_text:
            table, texts = read_texts(data, chosen.text, self.schema["columns"]["text"])
            return _Rows(texts, [], table)
        signals = read_signals(data, chosen, self.schema["layout"], lambda *_: [])
        return _Rows(signals.frames, [], signals.per_sequence())

    def _read_labelled(self, data: Any, labels: Any, chosen: Any) -> _Rows:
        """The first reading, in training, leaves the names of its columns in the schema."""
        trained = ColumnNames(**self.schema.get("columns", {}))
        if self._reads_text:
            rows = read_labelled_texts(data, labels, ColumnNames(chosen.text, chosen.target), trained)
            self.schema.setdefault("columns", asdict(rows.names))
            return _Rows(rows.texts, rows.labels, rows.table)

        def find_label(table: Table, taken: list[int | None]) -> list[int]:
            if labels is not None:
                return []
            column = columns.find(table, chosen.target, trained.label, columns.LABEL_NAMES, *taken)
            if column is None:
                spare = columns.others(table, *taken)
                worded = [each for each in spare if each not in numeric_columns(table, spare)]
                column = columns.only(table, worded or spare, "label", "--target")
            return [column]

        signals = read_signals(data, chosen, self.schema.get("layout", {}), find_label)
        table = signals.per_sequence()
        self.schema.setdefault("layout", signals.layout)
        if labels is not None:
            given = Table.from_columns({"sequences": table.positions, "labels": labels})
            return _Rows(signals.frames, read_labels(given, 1), table)
        self.schema.setdefault("columns", {"label": signals.table.names[signals.targets[0]]})
        return _Rows(signals.frames, _label_of_each(signals), table)

    def _text_examples(self, rows: _Rows, texts: FeaturedTexts, numbers: np.ndarray) -> TextExamples:
        vector_rows = None
        if self.network.pretrained is not None:
            words, tokens = split_words(rows.inputs)
            vector_rows = Ragged(self.network.pretrained.rows(words)[tokens.values], tokens.lengths)
        return TextExamples(self._lexicon.number(texts), numbers, self._lexicon, vector_rows)

    def _as_examples(self, rows: _Rows, numbers: np.ndarray) -> Any:
        if not self._reads_text:
            return SignalExamples(rows.inputs, numbers)
        return self._text_examples(rows, FeaturedTexts.from_texts(rows.inputs, rows.table.where), numbers)

    def _examples(self, data: Any, targets: Any, chosen: Any) -> Any:
        rows = self._read_labelled(data, targets, chosen)
        numbers, unknown = class_numbers(rows.labels, self.classes)
        if unknown:
            place = rows.table.where(rows.labels.index(unknown[0]))
            raise InputError(f"{place}: the label {listing(unknown[:1])} is not in the training data")
        return self._as_examples(rows, numbers)

    def _log_probabilities(self, examples: Any) -> np.ndarray:
        result = np.empty((len(examples.lengths), len(self.classes)))
        for rows, batch in in_batches(examples):
            result[rows] = self.network(batch).cpu().double().log_softmax(dim=1).numpy()
        return result

    def _probabilities(self, rows: _Rows) -> np.ndarray:
        return np.exp(self._log_probabilities(self._as_examples(rows, np.zeros(len(rows.table), np.int64))))

    def _validation_scores(self, examples: Any) -> dict[str, float]:
        scores = self._log_probabilities(examples)
        truth = examples.classes if self._reads_text else examples.answers
        loss = -scores[np.arange(len(truth)), truth].mean()
        return {"loss": float(loss), **classification_scores(truth, scores.argmax(axis=1))}

    def _scores(self, data: Any, targets: Any, chosen: Any) -> dict[str, float]:
        rows = self._read_labelled(data, targets, chosen)
        truth, unknown = class_numbers(rows.labels, self.classes)
        if unknown:
            problem = f"{rows.table.source} has labels that the model never saw ({listing(unknown)})"
            if truth.min() >= len(self.classes):
                raise InputError(f"{problem} and none that it knows ({listing(self.classes)})")
            log.warning("%s; their rows count as wrong", problem)
        return classification_scores(truth, self._probabilities(rows).argmax(axis=1))

    def _predictions(self, data: Any, chosen: Any) -> list[Label]:
        """The most probable label for each row."""
        return self._labels(self._probabilities(self._read(data, chosen)))

    def _table(self, data: Any, chosen: Any) -> Table:
        """The input's columns, then `prediction`, its `probability`, and the probability of each label."""
        rows = self._read(data, chosen)
        probabilities = self._probabilities(rows)
        rounded = probabilities.round(6)
        added = {"prediction": self._labels(probabilities), "probability": rounded.max(axis=1).tolist()}
        for label, column in zip(self.classes, rounded.T, strict=True):
            added[f"probability_{label}"] = column.tolist()
        return rows.table.with_columns(added)

    def _labels(self, probabilities: np.ndarray) -> list[Label]:
        return [self.classes[number] for number in probabilities.argmax(axis=1)]


def _label_of_each(signals: Signals) -> list[Label]:
    """In a long table, all the rows of a sequence have its label."""
    table, column = signals.table, signals.targets[0]
    if signals.is_long and signals.layout["id"] is None:
        raise InputError(
            f"cannot tell which rows of {table.source} form a sequence; name that column with --id"
        )
    labels = read_labels(table, column)
    keys = {label: label_key(label) for label in set(labels)}
    for rows in signals.rows.split():
        for row in rows[1:].tolist():
            if keys[labels[row]] != keys[labels[rows[0]]]:
                raise InputError(
                    f"{shown(table, row, column)} differs from the label of its sequence's first row"
                )
    return [labels[row] for row in signals.rows.values[signals.rows.starts]]
