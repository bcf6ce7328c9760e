"""`gatewise.Seq2Seq`: from one sequence of tokens, or one feature vector, to another sequence."""

import logging
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gatewise.data.options import Data
from gatewise.data.splitting import hold_out
from gatewise.data.table.table import Table
from gatewise.data.text.pairs import Pairs, read_pairs, suited_unit
from gatewise.data.text.tokens import (
    UNKNOWN,
    Vocabulary,
    extended_vocabulary,
    learn_vocabulary,
    vocabulary_of,
)
from gatewise.errors import InputError
from gatewise.tasks.declared_sizes import check_within
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.guessing import Comparison
from gatewise.tasks.results import Results
from gatewise.tasks.seq2seq.decoding import Outputs, search
from gatewise.tasks.seq2seq.features import MAX_TOKENS, PairExamples, PairSchema, encode_pairs
from gatewise.tasks.settings import Seq2SeqSettings

if TYPE_CHECKING:
    from gatewise.tasks.seq2seq.network import AttentionNetwork
    from gatewise.training.objective import Objective

log = logging.getLogger("gatewise")

_MOST_HELD_OUT = 2000


class Seq2Seq(Estimator[Seq2SeqSettings, PairSchema]):
    """Turns a text or a vector into a text. `options` are those of `gatewise train seq2seq`.

    Rows with the same source are its several references, and any of them counts as right.

    Example:
        model = Seq2Seq().fit("words.tsv")  # or fit(sources, targets); sources may be (rows, features)
        model.predict(["PHONE"])            # ["F OW N"]
        model.evaluate("test.tsv")          # {"sequence_error": ..., "token_error": ..., "bleu": ...}
    """

    kind, settings_type, main_score = "seq2seq", Seq2SeqSettings, "-token_error"

    @cached_property
    def source_vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.schema["source"])

    @cached_property
    def target_vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.schema["target"])

    def _objective(
        self, data: Data, targets: Data, valid: tuple[Data, Data] | None, rng: np.random.Generator
    ) -> "Objective":
        from gatewise.training.objective import Objective, Plan, epochs_for

        pairs = read_pairs(data, targets, self._reading(self.settings), {})
        if not any(pairs.targets):
            raise InputError(f"every target in {pairs.table.source} is empty")
        settings = self._learn_schema(pairs)
        examples = self._encoded(pairs)
        count = len(examples.lengths)
        log.info("%s pairs, from %ss to %ss", f"{count:,}", settings.source_unit or "vector", settings.unit)
        self.schema["longest"] = max(self.schema["longest"], int(examples.targets.lengths.max()))
        held = hold_out(examples.groups.tolist(), None, rng, most=_MOST_HELD_OUT) & (valid is None)
        is_large = len(examples.targets.values) >= 200_000
        filled = settings.filled(
            hidden_size=256 if is_large else 128,
            layers=2 if is_large else 1,
            batch_size=int(np.clip(count // 100, 8, 256)),
        )
        self.settings = filled.filled(epochs=epochs_for(3000, count, filled.batch_size, 12, 100))
        network = self._network = self._build()
        training = examples.take(np.flatnonzero(~held))
        if pairs.layout["features"]:
            network.scaling.measure(training.sources.values)
        validation = examples.take(np.flatnonzero(held)) if valid is None else self._given_validation(valid)
        plan = Plan(weight_decay=0.1)
        return Objective(network, training, validation, filled.batch_size, self._validation_scores, plan)

    def _learn_schema(self, pairs: Pairs) -> Seq2SeqSettings:
        """Returns the settings with the units filled in."""
        settings, earlier = self.settings, self._earlier.schema if self._earlier else None
        if earlier and earlier["layout"]["features"] != pairs.layout["features"]:
            now, was = (
                f"{n} features" if (n := own["features"]) else "texts"
                for own in (pairs.layout, earlier["layout"])
            )
            raise InputError(
                f"the sources in {pairs.table.source} are {now}; the model to start from reads {was}"
            )
        unit, source_unit = settings.unit or suited_unit(pairs.targets), None
        target = learn_vocabulary(pairs.targets, unit, settings.vocabulary)
        self.schema = {
            "layout": pairs.layout,
            "target": extended_vocabulary(earlier["target"] if earlier else None, target),
            "longest": earlier["longest"] if earlier else 0,
        }
        if not pairs.layout["features"]:
            source_unit = settings.source_unit or settings.unit or suited_unit(pairs.sources)
            source = learn_vocabulary(pairs.sources, source_unit, settings.vocabulary, drop_rare=True)
            self.schema["source"] = extended_vocabulary(
                earlier["source"] if earlier else None, source | {"any_case": True}
            )
        if self._earlier:
            self.schema["embedding_size"] = self._earlier.network.target.embedding_dim
        return settings.filled(unit=unit, source_unit=source_unit)

    def _check_schema(self) -> None:
        check_within("longest target", self.schema["longest"], 1, MAX_TOKENS + 1)

    def _build(self) -> "AttentionNetwork":
        from gatewise.tasks.seq2seq.network import AttentionNetwork

        features = self.schema["layout"]["features"]
        sizes = features or len(self.source_vocabulary), len(self.target_vocabulary)
        return AttentionNetwork(*sizes, bool(features), self.settings, self.schema.get("embedding_size"))

    def _read(self, data: Data, targets: Data, chosen: Seq2SeqSettings, answered: bool = True) -> Pairs:
        return read_pairs(data, targets, self._reading(chosen), self.schema["layout"], answered)

    def _encoded(self, pairs: Pairs) -> PairExamples:
        return encode_pairs(
            pairs, None if pairs.layout["features"] else self.source_vocabulary, self.target_vocabulary
        )

    def _examples(self, data: Data, targets: Data, chosen: Seq2SeqSettings) -> PairExamples:
        pairs = self._read(data, targets, chosen)
        return next(self._with_warning([pairs]))[1]

    def _with_warning(self, blocks: Iterable[Pairs]) -> Iterator[tuple[Pairs, PairExamples]]:
        """Each with its examples. The first token that the model does not know is reported."""
        is_due = bool(self.history.epochs) and not self.schema["layout"]["features"]
        for pairs in blocks:
            sources = (examples := self._encoded(pairs)).sources
            if is_due and len(unknown := sources.rows[sources.values == UNKNOWN]):
                place, is_due = pairs.table.where(unknown[0]), False
                log.warning(
                    "%s: a token is not in the vocabulary; all such are read as one unknown token", place
                )
            yield pairs, examples

    def _search(self, examples: PairExamples, beams: int) -> tuple[list[str], np.ndarray]:
        return search(self._runner, examples, beams, self.target_vocabulary, self.schema["longest"])

    def _compared(self, examples: PairExamples, outputs: list[str]) -> Outputs:
        targets = [self.target_vocabulary.decode(tokens[:-1]) for tokens in examples.targets.split()]
        return Outputs(examples.groups, outputs, targets, self.target_vocabulary.unit)

    def _validation_scores(self, examples: PairExamples) -> dict[str, float]:
        from gatewise.training.objective import mean_loss

        compared = self._compared(examples, self._search(examples, 1)[0])
        return {"loss": mean_loss(self.network, examples), "sequence_error": compared.sequence_error()}

    def _against_guessing(self, examples: PairExamples) -> Comparison:
        """The guess is the model's own outputs in another order: as fluent, but blind to the source."""
        outputs = self._search(examples, 1)[0]
        shuffled = [outputs[row] for row in np.random.default_rng(0).permutation(len(outputs))]
        own, guessed = (self._compared(examples, each).token_errors() for each in (outputs, shuffled))
        return Comparison("token error", own, "giving each source another's output", guessed)

    def _results(self, data: Data, targets: Data, chosen: Seq2SeqSettings) -> Results:
        """An example's error is its edits for each token of the nearest reference."""
        ((pairs, examples),) = self._with_warning([self._read(data, targets, chosen)])
        outputs, scores = self._search(examples, chosen.beam)
        compared = Outputs(examples.groups, outputs, pairs.targets, self.target_vocabulary.unit)
        errors, places = compared.token_errors(), map(pairs.table.where, range(len(outputs)))
        added: dict[str, Any] = {
            "actual": pairs.targets,
            "prediction": outputs,
            "log_probability": scores.round(4),
            "correct": compared.are_right(),
            "token_error": errors.round(4),
        }
        return Results(
            scores=compared.scores(),
            examples=examples,
            inputs=list(places) if pairs.layout["features"] else pairs.sources,
            actual=pairs.targets,
            predicted=outputs,
            errors=errors,
            table=lambda: pairs.table.with_columns(added),
            confidences=np.exp(scores),
        )

    def _predictions(self, data: Data, chosen: Seq2SeqSettings) -> list[str]:
        return [text for _, texts, _ in self._searched(data, chosen) for text in texts]

    def _tables(self, data: Data, chosen: Seq2SeqSettings) -> Iterator[Table]:
        for table, texts, scores in self._searched(data, chosen):
            yield table.with_columns({"prediction": texts, "log_probability": scores.round(4)})

    def _searched(self, data: Data, chosen: Seq2SeqSettings) -> Iterator[tuple[Table, list[str], np.ndarray]]:
        for pairs, examples in self._with_warning(self._read(data, None, chosen, answered=False).blocks()):
            yield pairs.table, *self._search(examples, chosen.beam)
