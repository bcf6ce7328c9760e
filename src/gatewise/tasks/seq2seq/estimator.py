"""`gatewise.Seq2Seq`: from one sequence of tokens, or one feature vector, to another sequence."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import Any
from unicodedata import normalize

import numpy as np
import torch
from sacrebleu.metrics import BLEU

from gatewise.data.ragged import Ragged
from gatewise.data.splitting import hold_out
from gatewise.data.table.table import Table
from gatewise.data.text.pairs import Pairs, read_pairs, suited_unit
from gatewise.data.text.tokens import END, UNKNOWN, Vocabulary, learn_vocabulary, split_tokens, vocabulary_of
from gatewise.errors import InputError
from gatewise.tasks.declared_sizes import check_within
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.scores import error_rate
from gatewise.tasks.seq2seq.network import AttentionNetwork, PairBatch, beam_search
from gatewise.tasks.settings import Seq2SeqSettings
from gatewise.training.objective import Objective, Plan, epochs_for, in_batches, mean_loss

log = logging.getLogger("gatewise")

#: Attention's work and memory grow with the product of the two lengths.
MAX_TOKENS = 1000
_MOST_HELD_OUT = 2000


@dataclass(frozen=True)
class PairExamples:
    sources: Ragged
    targets: Ragged
    #: The same number for rows with the same source.
    groups: np.ndarray

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.sources.lengths + self.targets.lengths

    def take(self, rows: np.ndarray) -> "PairExamples":
        return PairExamples(self.sources.take(rows), self.targets.take(rows), self.groups[rows])

    def batch(self, rows: np.ndarray) -> PairBatch:
        sources, targets = self.sources.take(rows), self.targets.take(rows)
        return PairBatch(
            *map(torch.as_tensor, (sources.padded(), sources.lengths, targets.padded(), targets.lengths))
        )


class Seq2Seq(Estimator):
    """model = Seq2Seq().fit("words.tsv")     # or fit(sources, targets); sources may be (rows, features)

    model.predict(["PHONE"])        # ["F OW N"]
    model.evaluate("test.tsv")      # {"sequence_error": ..., "token_error": ..., "bleu": ...}

    Rows with the same source are its several references, and any of them counts as right.
    """

    kind, settings_type = "seq2seq", Seq2SeqSettings

    @cached_property
    def source_vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.schema["source"])

    @cached_property
    def target_vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.schema["target"])

    def _objective(self, data: Any, targets: Any, valid: Any, rng: np.random.Generator) -> Objective:
        settings = self.settings
        pairs = read_pairs(data, targets, self._reading(settings), {})
        if not any(pairs.targets):
            raise InputError(f"every target in {pairs.table.source} is empty")
        unit = settings.unit or suited_unit(pairs.targets)
        self.schema = {
            "layout": pairs.layout,
            "target": learn_vocabulary(pairs.targets, unit, settings.vocabulary),
        }
        source_unit = None
        if not pairs.layout["features"]:
            source_unit = settings.source_unit or settings.unit or suited_unit(pairs.sources)
            learnt = learn_vocabulary(pairs.sources, source_unit, settings.vocabulary, drop_rare=True)
            self.schema["source"] = learnt | {"any_case": True}
        examples = self._encoded(pairs)
        count = len(examples.lengths)
        log.info("%s pairs, from %ss to %ss", f"{count:,}", source_unit or "vector", unit)
        self.schema["longest"] = int(examples.targets.lengths.max())
        held = hold_out(examples.groups.tolist(), None, rng, most=_MOST_HELD_OUT) & (valid is None)
        is_large = len(examples.targets.values) >= 200_000
        settings = settings.filled(
            unit=unit,
            source_unit=source_unit,
            hidden_size=256 if is_large else 128,
            layers=2 if is_large else 1,
            batch_size=int(np.clip(count // 100, 8, 256)),
        )
        self.settings = settings.filled(epochs=epochs_for(3000, count, settings.batch_size, 12, 100))
        network = self._network = self._build()
        training = examples.take(np.flatnonzero(~held))
        if pairs.layout["features"]:
            network.scaling.measure(training.sources.values)
        validation = examples.take(np.flatnonzero(held)) if valid is None else self._given_validation(valid)
        return Objective(
            network,
            training,
            validation,
            settings.batch_size,
            self._validation_scores,
            Plan(weight_decay=0.1),
        )

    def _check_schema(self) -> None:
        check_within("longest target", self.schema["longest"], 1, MAX_TOKENS + 1)

    def _build(self) -> AttentionNetwork:
        features = self.schema["layout"]["features"]
        return AttentionNetwork(
            features or len(self.source_vocabulary),
            len(self.target_vocabulary),
            bool(features),
            self.settings,
        )

    def _read(self, data: Any, targets: Any, chosen: Any, answered: bool = True) -> Pairs:
        return read_pairs(data, targets, self._reading(chosen), self.schema["layout"], answered)

    def _encoded(self, pairs: Pairs) -> PairExamples:
        count = len(pairs.table)
        targets = _closed(self.target_vocabulary.encode(pairs.targets or [""] * count), pairs.table)
        if pairs.layout["features"]:
            sources = Ragged(pairs.sources, np.ones(count, np.int64))
        else:
            sources = _closed(self.source_vocabulary.encode(pairs.sources), pairs.table)
        numbers: dict[Any, int] = {}
        return PairExamples(
            sources,
            targets,
            np.array([numbers.setdefault(key, len(numbers)) for key in pairs.source_keys()], np.int64),
        )

    def _examples(self, data: Any, targets: Any, chosen: Any) -> PairExamples:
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
        """An output and its log-probability for each row. Each distinct source is decoded once."""
        _, firsts, places = np.unique(examples.groups, return_index=True, return_inverse=True)
        sources = examples.sources.take(firsts)
        # The targets must not decide even how rows are batched.
        distinct = PairExamples(sources, Ragged.of([[END]] * len(firsts)), firsts)
        texts, scores = [""] * len(firsts), np.zeros(len(firsts))
        for rows, batch in in_batches(distinct, max(1, 1024 // beams)):
            memory = self.network.encode(batch.sources, batch.source_lengths)
            limits = (2 * batch.source_lengths).clamp(self.schema["longest"] + 2, MAX_TOKENS + 2)
            tokens, totals = beam_search(self.network, memory, beams, limits)
            scores[rows] = totals.numpy(force=True)
            for row, own in zip(rows, tokens.tolist(), strict=True):
                texts[row] = self.target_vocabulary.decode(own[: own.index(END)])
        return [texts[place] for place in places], scores[places]

    def _compared(
        self, examples: PairExamples, targets: list[str], beams: int
    ) -> tuple[list[str], list[list[str]]]:
        """For each distinct source, the output and the references."""
        outputs = dict(zip(examples.groups.tolist(), self._search(examples, beams)[0], strict=True))
        references = defaultdict(list)
        for group, target in zip(examples.groups.tolist(), targets, strict=True):
            references[group].append(normalize("NFC", target))
        return list(outputs.values()), list(references.values())

    def _validation_scores(self, examples: PairExamples) -> dict[str, float]:
        targets = [self.target_vocabulary.decode(tokens[:-1]) for tokens in examples.targets.split()]
        outputs, references = self._compared(examples, targets, 1)
        return {
            "loss": mean_loss(self.network, examples),
            "sequence_error": _sequence_error(outputs, references),
        }

    def _scores(self, data: Any, targets: Any, chosen: Any) -> dict[str, float]:
        ((pairs, examples),) = self._with_warning([self._read(data, targets, chosen)])
        outputs, references = self._compared(examples, pairs.targets, chosen.beam)
        unit = self.target_vocabulary.unit
        tokens = [[split_tokens(text, unit) for text in own] for own in references]
        bleu = BLEU(tokenize="char" if unit == "char" else "13a", force=True)
        return {
            "sequence_error": _sequence_error(outputs, references),
            "token_error": error_rate(tokens, [split_tokens(text, unit) for text in outputs]),
            "bleu": min(100.0, bleu.corpus_score(outputs, list(zip_longest(*references))).score),
        }

    def _predictions(self, data: Any, chosen: Any) -> list[str]:
        return [text for _, texts, _ in self._searched(data, chosen) for text in texts]

    def _tables(self, data: Any, chosen: Any) -> Iterator[Table]:
        for table, texts, scores in self._searched(data, chosen):
            yield table.with_columns({"prediction": texts, "log_probability": scores.round(4)})

    def _searched(self, data: Any, chosen: Any) -> Iterator[tuple[Table, list[str], np.ndarray]]:
        for pairs, examples in self._with_warning(self._read(data, None, chosen, answered=False).blocks()):
            yield pairs.table, *self._search(examples, chosen.beam)


def _sequence_error(outputs: list[str], references: list[list[str]]) -> float:
    return float(np.mean([output not in own for output, own in zip(outputs, references, strict=True)]))


def _closed(tokens: Ragged, table: Table) -> Ragged:
    """With `END` after each row."""
    if (tokens.lengths > MAX_TOKENS).any():
        raise InputError(
            f"{table.where(int(tokens.lengths.argmax()))}: past the limit of {MAX_TOKENS:,} tokens"
        )
    return Ragged(np.insert(tokens.values, tokens.starts + tokens.lengths, END), tokens.lengths + 1)
