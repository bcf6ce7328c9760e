"""The base of the classifier and the regressor: the way from texts, sensors or sound to a network's
outputs."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import compress, islice
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, TypeVar

import numpy as np

from gatewise.data.batches import scoring_rows
from gatewise.data.options import Data
from gatewise.data.signal.signals import Signals, opened, read_signals
from gatewise.data.table.table import Table
from gatewise.data.text.features import FeaturedTexts
from gatewise.data.text.lexicon import Lexicon
from gatewise.data.text.texts import Texts, read_answered_texts, read_texts
from gatewise.data.text.vectors import VectorRows, learn_vectors
from gatewise.data.text.words import split_words
from gatewise.errors import InputError
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.settings import SupervisedSettings
from gatewise.tasks.signal.features import SignalExamples, is_answered, taken, where_scored
from gatewise.tasks.signal.steps import StepExamples, step_outputs
from gatewise.tasks.supervised.rows import Rows
from gatewise.tasks.supervised.schema import Schema
from gatewise.tasks.supervised.weights import given_weights, split_weights, weight_of_each
from gatewise.tasks.text.features import TextExamples, vector_rows

if TYPE_CHECKING:
    from gatewise.training.objective import Objective

SettingsT = TypeVar("SettingsT", bound=SupervisedSettings)
AnyExamples = TextExamples | SignalExamples | StepExamples
# Blocks of texts are worked on side by side, so many at a time.
_BLOCKS_AT_ONCE = 8
_SCORED_ROWS = 1024


class _WeightedTargets(NamedTuple):
    targets: Data
    weights: np.ndarray


class Supervised(Estimator[SettingsT, Schema]):
    """Learns an answer for each text, each sequence or each step. A subclass says what an answer is."""

    #: What the user knows an answer as: "label" or "target".
    _role: ClassVar[str]

    def fit(self, data: Data, targets: Data = None, *, sample_weight: Any = None, **options: Any) -> Self:
        """Trains on `data`, whose answers are in it or in `targets`, and returns this model.

        `sample_weight` says how much each row, text or sequence counts. `options` are the task's own, and
        `valid`, `start_from`, `callback`, `progress`, `checkpoint` and `resume` as for every task.

        Example:
            model.fit(texts, answers, sample_weight=[1, 1, 3], valid=(other_texts, other_answers))
        """
        if sample_weight is not None:
            targets = _WeightedTargets(targets, given_weights(sample_weight))
        return super().fit(data, targets, **options)

    def _objective(
        self, data: Data, targets: Data, valid: tuple[Data, Data] | None, rng: np.random.Generator
    ) -> "Objective":
        targets, weights = targets if isinstance(targets, _WeightedTargets) else (targets, None)
        rows, weights = self._read_training(data, targets is not None, weights)
        answers = self._learn_answers(rows, targets)
        if weights is not None:
            weights = weight_of_each(weights, len(answers), rows.signals, self._per_step)
        own_weights = self._weights(answers, weights)
        is_kept = np.ones(len(answers), bool) if weights is None else weights > 0
        is_kept &= is_answered(answers).any(axis=1)
        if own_weights is not None:
            is_kept &= own_weights.any(axis=1)
        if not is_kept.any():
            raise InputError("every answer has a weight of 0, so there is nothing to learn from")
        kept, splitting = np.flatnonzero(is_kept), rng if valid is None else None
        if not isinstance(rows.inputs, Signals):
            texts = FeaturedTexts.from_texts(rows.inputs, rows.table.where).take(kept)
            own = answers[kept], taken(own_weights, kept), taken(weights, kept)
            objective = self._text_objective(list(compress(rows.inputs, is_kept)), texts, *own, splitting)
        elif self.settings.vectors is not None:
            raise InputError(f"word vectors need texts, and {rows.table.source} holds sequences of numbers")
        elif self._per_step:
            series = StepExamples.whole(rows.inputs.frames, where_scored(is_kept, answers), own_weights)
            objective = self._step_objective(series, splitting)
        else:
            sequences = SignalExamples(rows.inputs.frames, answers, own_weights)
            objective = self._sequence_objective(
                sequences if is_kept.all() else sequences.take(kept), splitting
            )
        if valid is not None:
            objective.validation = self._given_validation(valid)
        objective.score = self._validation_scores
        return objective

    def _read_training(
        self, data: Data, has_given: bool, weights: np.ndarray | None
    ) -> tuple[Rows, np.ndarray | None]:
        """The rows and their weights. It starts the schema."""
        settings = self.settings
        asked = [settings.target] if isinstance(settings.target, str) else settings.target or []
        expected = [name for name in (settings.text, *asked, settings.id, settings.weight) if name]
        # Given labels, a `.txt` file may have a text on each line. Given numbers, it holds readings.
        has_texts = (
            has_given and self._role == "label" and not (settings.id or settings.features or settings.time)
        )
        data = opened(data, expected or ["text"] * has_texts, self._reading(settings), has_texts)
        if settings.weight is not None:
            if weights is not None:
                raise InputError("give either weight or sample_weight, not both")
            data, weights = split_weights(data, settings.weight)
        if self._earlier is not None:
            self.schema = copy.deepcopy(self._earlier.schema)
        else:
            self.schema = {"input": "text" if self._holds_texts(data, has_given) else "signals"}
        rows = self._read(data, has_given, settings)
        if settings.weight is not None and weights is not None:
            # Rows with the same time may have become one.
            weights = weights[np.searchsorted(data.positions, rows.table.positions)]
        return rows, weights

    def _text_objective(
        self,
        texts: list[str],
        featured: FeaturedTexts,
        answers: np.ndarray,
        weights: np.ndarray | None,
        row_weights: np.ndarray | None,
        rng: np.random.Generator | None,
    ) -> "Objective":
        import torch

        from gatewise.tasks.text.objective import TextObjective, split_texts, suited_settings
        from gatewise.training.objective import Plan

        classes, is_multilabel = self._evidence_classes(answers), "multilabel" in self.schema
        lexicon = Lexicon.for_texts(featured, self._evidence_size, classes.ndim > 1)
        if self._earlier is not None:
            lexicon = lexicon.after(self._earlier._lexicon)
        counts = lexicon.counts if row_weights is None else lexicon.counts.astype(np.float32)
        self._arrays = {"data.hashes": lexicon.hashes, "data.counts": counts}
        words = split_words(texts)[0] if self.settings.vectors else []
        self.schema["vectors"], table = learn_vectors(
            self.settings.vectors, words, self.schema.get("vectors")
        )
        self.schema["embedded"] = lexicon.embedded
        inputs = self._lexicon.number(featured), self._lexicon, vector_rows(texts, self._vector_rows)
        examples = TextExamples(*inputs, answers, weights, classes, row_weights)
        training, held = split_texts(examples, texts, is_multilabel, rng)
        self.settings = suited_settings(
            self.settings, examples, is_multilabel, rng is None or len(held.texts) > 0
        )
        network = self._network = self._build()
        if table is not None:
            network.pretrained.table.copy_(torch.as_tensor(table))
        self._measure_texts(answers)
        validation, plan = replace(held, counted=None), Plan(anneal=is_multilabel, weight_decay=0.0)
        afterwards = partial(self._add_slopes, examples) if is_multilabel else None
        return TextObjective(
            network, training, validation, self._batch_size, plan=plan, uncounted=held, afterwards=afterwards
        )

    def _add_slopes(self, examples: TextExamples) -> None:
        from gatewise.tasks.text.ridge import fitted_slopes

        earlier = self._lexicon.slopes_of(self._earlier._lexicon) if self._earlier else None
        self._lexicon.slopes = self._arrays["data.slopes"] = fitted_slopes(examples, earlier)

    def _inherit(self, earlier: Self) -> None:
        from gatewise.training.weights import inherit

        if self._reads_text:
            inherit(self.network, self.network.widened(earlier.network))
        else:
            super()._inherit(earlier)

    @property
    def _reads_text(self) -> bool:
        return self.schema.get("input") == "text"

    @property
    def _per_step(self) -> bool:
        return self.schema.get("per_step", False)

    @property
    def _batch_size(self) -> int:
        return self.settings.batch_size or 1

    @cached_property
    def _lexicon(self) -> Lexicon:
        hashes, counts = self._arrays["data.hashes"], self._arrays["data.counts"]
        is_multilabel = "multilabel" in self.schema or "quartiles" in self.schema
        lexicon = Lexicon(
            hashes, self.schema["embedded"], counts, is_multilabel, self._arrays.get("data.slopes")
        )
        if lexicon.class_count != self._evidence_size:
            raise ValueError("its labels and its counts differ in number")
        return lexicon

    @cached_property
    def _vector_rows(self) -> VectorRows | None:
        return VectorRows(vectors) if (vectors := self.schema["vectors"]) else None

    def _read(self, data: Data, has_given: bool, chosen: SettingsT) -> Rows:
        """Data with answers, unless those are given apart. The first reading notes its columns' names."""
        options = self._reading(chosen)
        if self._reads_text:
            trained, role = self.schema.get("columns", {}).get("text"), None if has_given else self._role
            texts, targets = read_answered_texts(data, options, trained, self._target_names, role)
            self.schema.setdefault("columns", {"text": texts.table.names[texts.column]})
            return Rows(texts.table, texts.to_list(), targets)

        def find(table: Table, others: list[int | None]) -> list[int]:
            return [] if has_given else self._find_targets(table, others)

        signals = read_signals(data, options, self.schema.get("layout", {}), find, self._role)
        self.schema.setdefault("layout", signals.layout)
        return Rows(signals.table, signals, signals.targets)

    def _as_examples(self, rows: Rows, answers: np.ndarray | None = None) -> AnyExamples:
        if isinstance(rows.inputs, Signals):
            return (StepExamples.whole if self._per_step else SignalExamples)(rows.inputs.frames, answers)
        texts = TextExamples.of(rows.inputs, rows.table.where, self._lexicon, self._vector_rows)
        return replace(texts, answers=answers)

    def _outputs(self, examples: AnyExamples) -> np.ndarray:
        """(answers, outputs) from the network."""
        run, size = self._runner, self._output_size
        if isinstance(examples, StepExamples):
            return step_outputs(run, examples, size, self._two_way_window)
        outputs, most = np.empty((len(examples.lengths), size), np.float32), _SCORED_ROWS
        if isinstance(examples, TextExamples) and examples.counted is not None:
            # A batch that is left out of its own evidence must be a small part of the data.
            most = self._batch_size

        def fill(rows: np.ndarray) -> None:
            outputs[rows] = run("forward", examples.batch(rows))

        run.map(fill, scoring_rows(examples, most))
        return outputs

    def _scored(self, examples: AnyExamples) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The outputs, answers and weights of the examples, or of their steps that have an answer."""
        if isinstance(examples, TextExamples):
            examples = examples.as_unseen()
        outputs = self._outputs(examples)
        rows = np.unique(examples.places()) if isinstance(examples, StepExamples) else np.arange(len(outputs))
        rows = rows[is_answered(taken(examples.answers, rows)).any(axis=1)]
        weights = np.ones((len(rows), 1)) if examples.weights is None else examples.weights[rows]
        return outputs[rows].astype(np.float64), taken(examples.answers, rows), weights

    def _predicted(self, data: Data, chosen: SettingsT) -> Iterator[tuple[Rows, np.ndarray]]:
        """The rows to predict and their outputs, a run at a time."""
        options, run = self._reading(chosen), self._runner
        if not self._reads_text:
            signals = read_signals(data, options, self.schema["layout"], role=self._role)
            rows = Rows(signals.table, signals, [])
            yield rows, self._outputs(self._as_examples(rows))
            return

        def predict(block: Texts) -> tuple[Rows, np.ndarray]:
            rows = Rows(block.table, block.to_list(), [])
            return rows, self._outputs(self._as_examples(rows))

        blocks = read_texts(data, options, self.schema["columns"]["text"]).blocks()
        while several := list(islice(blocks, _BLOCKS_AT_ONCE)):
            yield from run.map(predict, several)

    # What a subclass says about its answers.

    @property
    def _output_size(self) -> int:
        raise NotImplementedError

    @property
    def _evidence_size(self) -> int:
        """The classes that a lexicon counts texts by."""
        raise NotImplementedError

    @property
    def _target_names(self) -> Sequence[str]:
        """The columns of answers in training."""
        raise NotImplementedError

    @property
    def _two_way_window(self) -> int | None:
        """The window of a network for steps that is not causal."""
        return None

    def _holds_texts(self, data: Any, has_given: bool) -> bool:
        raise NotImplementedError

    def _find_targets(self, table: Table, taken: list[int | None]) -> list[int]:
        raise NotImplementedError

    def _learn_answers(self, rows: Rows, given: Data) -> np.ndarray:
        """Completes the schema, and returns the answers as the network learns them."""
        raise NotImplementedError

    def _weights(self, answers: np.ndarray, row_weights: np.ndarray | None) -> np.ndarray | None:
        """(answers, 1) or (answers, outputs), or None if all count alike."""
        return None if row_weights is None else row_weights[:, None]

    def _evidence_classes(self, answers: np.ndarray) -> np.ndarray:
        return answers

    def _measure_texts(self, answers: np.ndarray) -> None:
        """Suits the new network to the answers."""
        raise NotImplementedError

    def _step_objective(self, series: StepExamples, rng: np.random.Generator | None) -> "Objective":
        """Without `rng`, nothing is held out."""
        raise NotImplementedError

    def _sequence_objective(self, examples: SignalExamples, rng: np.random.Generator | None) -> "Objective":
        raise NotImplementedError

    def _validation_scores(self, examples: AnyExamples) -> dict[str, float]:
        raise NotImplementedError
