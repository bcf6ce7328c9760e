"""`gatewise.Classifier`: one label for each text, window of sensor readings, or sound."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any
from zlib import crc32

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.data.signal.signals import Signals, holds_signals, opened, read_signals
from gatewise.data.splitting import hold_out
from gatewise.data.table import columns
from gatewise.data.table.cells import column_of
from gatewise.data.table.labels import MAX_CLASSES, Label, Labels, class_numbers, find_classes, read_labels
from gatewise.data.table.numbers import numeric_columns
from gatewise.data.table.spellings import matched
from gatewise.data.table.table import Table, distinct_names, listing, shown
from gatewise.data.text.features import FeaturedTexts
from gatewise.data.text.lexicon import Lexicon
from gatewise.data.text.texts import ColumnNames, read_labelled_texts, read_texts
from gatewise.data.text.words import split_words
from gatewise.errors import InputError
from gatewise.tasks.classify.text_network import TextExamples, TextNetwork
from gatewise.tasks.declared_sizes import check_within
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.scores import classification_scores
from gatewise.tasks.settings import ClassifierSettings
from gatewise.tasks.signal import network as signal_network
from gatewise.tasks.signal.network import SignalClassifier, SignalExamples
from gatewise.tasks.word_vectors import described_vectors
from gatewise.training.objective import Loss, Objective, Plan, in_batches

log = logging.getLogger("gatewise")


@dataclass(frozen=True)
class _Rows:
    """Texts or frames, with a row of `table` and, if they were asked for, a label for each."""

    inputs: Any
    table: Table
    labels: Any = None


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
            return np.concatenate([self._probabilities(rows) for rows in self._blocks(data, chosen)])

    def _objective(self, data: Any, targets: Any, valid: Any, rng: np.random.Generator) -> Objective:
        settings = self.settings
        expected = [name for name in (settings.text, settings.target, settings.id) if name]
        has_texts = targets is not None and not (settings.id or settings.features or settings.time)
        data = opened(data, expected or ["text"] * has_texts, self._reading(settings), has_texts)
        self.schema["input"] = "signals" if holds_signals(data) else "text"
        rows = self._read_labelled(data, targets, settings)
        self.schema["classes"], numbers = find_classes(rows.labels)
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

    def _blocks(self, data: Any, chosen: Any) -> Iterator[_Rows]:
        """The rows to predict, a run at a time."""
        if self._reads_text:
            for block in read_texts(data, self._reading(chosen), self.schema["columns"]["text"]).blocks():
                yield _Rows(block.to_list(), block.table)
        else:
            signals = read_signals(data, self._reading(chosen), self.schema["layout"], role="label")
            yield _Rows(signals.frames, signals.per_sequence())

    def _read_labelled(self, data: Any, labels: Any, chosen: Any) -> _Rows:
        """The first reading, in training, leaves the names of its columns in the schema."""
        trained, options = ColumnNames(**self.schema.get("columns", {})), self._reading(chosen)
        if self._reads_text:
            texts, own, names = read_labelled_texts(data, labels, options, trained)
            self.schema.setdefault("columns", asdict(names))
            return _Rows(texts.to_list(), texts.table, own)

        def find_label(table: Table, taken: list[int | None]) -> list[int]:
            if labels is not None:
                return []
            column = columns.find(table, chosen.target, trained.label, columns.LABEL_NAMES, *taken)
            if column is None:
                spare = columns.others(table, *taken)
                worded = [each for each in spare if not numeric_columns(table, [each])]
                column = columns.only(table, worded or spare, "label", "--target")
            return [column]

        signals = read_signals(data, options, self.schema.get("layout", {}), find_label, "label")
        table = signals.per_sequence()
        self.schema.setdefault("layout", signals.layout)
        if labels is not None:
            given = Table.from_columns({"sequences": table.positions, "labels": labels}, options=options)
            return _Rows(signals.frames, table, read_labels(given, 1))
        self.schema.setdefault("columns", {"label": signals.table.names[signals.targets[0]]})
        return _Rows(signals.frames, table, _label_of_each(signals))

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
            place = rows.labels.where(unknown[0])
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
        best = (self._probabilities(rows).argmax(axis=1) for rows in self._blocks(data, chosen))
        return [self.classes[number] for numbers in best for number in numbers]

    def _tables(self, data: Any, chosen: Any) -> Iterator[Table]:
        """The input's columns, then `prediction`, its `probability`, and the probability of each label."""
        classes = column_of(self.classes)
        for rows in self._blocks(data, chosen):
            probabilities = self._probabilities(rows)
            rounded = probabilities.round(6)
            added = {
                "prediction": classes.gather(probabilities.argmax(axis=1)),
                "probability": rounded.max(axis=1),
            }
            names = distinct_names(f"probability_{label}" for label in self.classes)
            yield rows.table.with_columns(added | dict(zip(names, rounded.T, strict=True)))


def _label_of_each(signals: Signals) -> Labels:
    """In a long table, all the rows of a sequence have its label."""
    table, column = signals.table, signals.targets[0]
    advice = (
        "classify learns one label for each sequence, so name the column that groups their rows with --id"
    )
    if signals.is_long and signals.layout["id"] is None:
        raise InputError(
            f"{table.source} is one unbroken log of readings, with a label in each row; {advice}"
        )
    labels, rows = read_labels(table, column), signals.rows
    codes = labels.codes[rows.values]
    firsts = np.repeat(codes[rows.starts], rows.lengths)
    letter_case = table.options.settled("letter_case")
    changes = np.flatnonzero(codes != firsts)
    for step in np.sort(changes[np.unique([codes[changes], firsts[changes]], axis=1, return_index=True)[1]]):
        own, first = (labels.distinct[each[step]] for each in (codes, firsts))
        if matched([own], [first], letter_case) == [None]:
            place = shown(table, rows.values[step], column)
            raise InputError(f"{place} differs from the label of its sequence's first row; {advice}")
    return read_labels(table.take(rows.values[rows.starts]), column)
