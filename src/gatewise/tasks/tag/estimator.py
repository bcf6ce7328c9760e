"""`gatewise.Tagger`: a tag for each word."""

import logging
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np

from gatewise.data.options import Data
from gatewise.data.ragged import Ragged
from gatewise.data.splitting import hold_out
from gatewise.data.table.labels import MAX_CLASSES
from gatewise.data.table.table import Table, listing
from gatewise.data.text.sentences import Sentences
from gatewise.data.text.tagging import is_in_lines, read_sentences
from gatewise.data.text.tokens import extended_vocabulary, learn_vocabulary
from gatewise.data.text.vectors import learn_vectors
from gatewise.data.text.words import normalised
from gatewise.errors import InputError
from gatewise.outputs import StrPath
from gatewise.tasks.declared_sizes import check_within
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.guessing import Comparison, commonest_answer
from gatewise.tasks.results import Results
from gatewise.tasks.settings import TaggerSettings
from gatewise.tasks.tag import spans
from gatewise.tasks.tag.decoding import best_tags, tag_scores
from gatewise.tasks.tag.features import TagEncoder, TagExamples, TagSchema, feature_counts

if TYPE_CHECKING:
    from gatewise.tasks.tag.network import TagNetwork
    from gatewise.training.objective import Objective

log = logging.getLogger("gatewise")

_SMOOTHING = 0.1


class Tagger(Estimator[TaggerSettings, TagSchema]):
    """Gives each word of a sentence a tag. `options` are those of `gatewise train tag`.

    Example:
        model = Tagger().fit("train.conllu")             # or fit(token_lists, tag_lists)
        model.predict([["Dogs", "bark"], "Cats purr."])  # [["NOUN", "VERB"], ["NOUN", "VERB", "PUNCT"]]
        model.evaluate("test.conllu")                    # {"accuracy": ...}, and "entity_f1" for span tags
    """

    kind, settings_type, main_score = "tagger", TaggerSettings, "accuracy"

    @property
    def tags(self) -> list[str]:
        return self.schema.get("tags", [])

    def _objective(
        self, data: Data, targets: Data, valid: tuple[Data, Data] | None, rng: np.random.Generator
    ) -> "Objective":
        import torch

        from gatewise.training.objective import Objective, Plan, epochs_for

        settings, earlier = self.settings, self._earlier.schema if self._earlier else None
        sentences = self._read(data, targets, settings)
        token_lists = sentences.grouped(sentences.tokens)
        tags = list(dict.fromkeys([*(earlier["tags"] if earlier else []), *sorted(set(sentences.tags))]))
        if not 2 <= len(tags) <= MAX_CLASSES:
            raise InputError(
                f"{sentences.table.source} has the tags {listing(tags)}; "
                f"training needs from 2 to {MAX_CLASSES:,}"
            )
        log.info("%d tags: %s", len(tags), listing(tags))
        held = hold_out(map(tuple, token_lists), None, rng, most=max(50, len(token_lists) // 20)) & (
            valid is None
        )
        long_affixes = earlier is None or earlier.get("long_affixes", False)
        uses = Counter(compress(sentences.tokens, np.repeat(~held, sentences.lengths)))
        counts = feature_counts(uses, long_affixes)
        counts = dict.fromkeys(earlier["features"] if earlier else [], 0) | counts
        letters = learn_vocabulary(list(dict.fromkeys(sentences.tokens)), "char")
        vectors, table = learn_vectors(
            settings.vectors, normalised(sentences.tokens), earlier["vectors"] if earlier else None
        )
        self.schema = {
            "tags": tags,
            "scheme": spans.find_scheme(sentences.grouped(sentences.tags))
            or (earlier["scheme"] if earlier else None),
            "features": list(counts),
            "letters": extended_vocabulary(earlier["letters"] if earlier else None, letters),
            "vectors": vectors,
            "long_affixes": long_affixes,
            "shortcuts": earlier is None or earlier.get("shortcuts", False),
            "smoothing": _SMOOTHING,
        }
        batch_size = settings.batch_size or int(np.clip(len(token_lists) // 50, 2, 32))
        self.settings = settings.filled(
            batch_size=batch_size, epochs=epochs_for(2200, len(token_lists), batch_size, 8, 40)
        )
        network = self._network = self._build()
        network.rarity[1:] = 1 / (1 + torch.tensor(list(counts.values())))
        if network.pretrained is not None and table is not None:
            network.pretrained.table.copy_(torch.as_tensor(table))
        examples = self._encoded(sentences)
        training = examples.take(np.flatnonzero(~held))
        validation = examples.take(np.flatnonzero(held)) if valid is None else self._given_validation(valid)
        plan = Plan("entity_f1" if self.schema["scheme"] else "accuracy", maximise=True)
        return Objective(network, training, validation, batch_size, self._validation_scores, plan)

    def _check_schema(self) -> None:
        check_within("number of tags", len(self.tags), 2, MAX_CLASSES)
        if not 0 <= self.schema.get("smoothing", 0) < 1:
            raise ValueError("its label smoothing is not from 0 to 1")

    def _build(self) -> "TagNetwork":
        from gatewise.tasks.tag.network import TagNetwork

        return TagNetwork(self.schema, self.settings)

    @cached_property
    def _encoded(self) -> TagEncoder:
        return TagEncoder(self.schema)

    def _read(self, data: Data, tags: Any, chosen: TaggerSettings, tagged: bool = True) -> Sentences:
        return read_sentences(data, tags, self._reading(chosen), tagged, set((self._earlier or self).tags))

    def _examples(self, data: Data, targets: Data, chosen: TaggerSettings) -> TagExamples:
        return self._encoded(self._read(data, targets, chosen))

    def _validation_scores(self, examples: TagExamples) -> dict[str, float]:
        actual = [self.tags[tag] if tag >= 0 else "" for tag in examples.tags]
        predicted, _ = best_tags(self._runner, examples, self.schema)
        return tag_scores(actual, predicted, examples.lengths, self.schema["scheme"])

    def _against_guessing(self, examples: TagExamples) -> Comparison:
        numbers = {tag: number for number, tag in enumerate(self.tags)}
        predicted, _ = best_tags(self._runner, examples, self.schema)
        return commonest_answer(examples.tags, np.array([numbers[tag] for tag in predicted]), self.tags)

    def _results(self, data: Data, targets: Data, chosen: TaggerSettings) -> Results:
        """An example is a sentence.

        Its error is its wrong tags, and its confidence that of its least sure.
        """
        sentences = self._read(data, targets, chosen)
        if set(self.tags).isdisjoint(sentences.tags):
            raise InputError(
                f"{sentences.table.source} has none of the model's tags ({listing(self.tags)}); "
                "name their column with --target"
            )
        examples = self._encoded(sentences)
        predicted, chances = best_tags(self._runner, examples, self.schema)
        is_right = np.array(sentences.tags, object) == np.array(predicted, object)
        least_sure = np.ones(len(sentences.lengths))
        np.minimum.at(least_sure, examples.words.rows, chances)
        added = {
            "actual": sentences.tags,
            "prediction": predicted,
            "probability": chances.round(6),
            "correct": is_right,
        }
        return Results(
            scores=tag_scores(sentences.tags, predicted, sentences.lengths, self.schema["scheme"]),
            examples=examples,
            inputs=sentences.grouped(sentences.tokens),
            actual=sentences.grouped(sentences.tags),
            predicted=sentences.grouped(predicted),
            errors=Ragged(1.0 - is_right, sentences.lengths).sums(),
            table=lambda: sentences.table.select([0, 1]).with_columns(added),
            confidences=least_sure,
        )

    def _predictions(self, data: Data, chosen: TaggerSettings) -> list[list[str]]:
        sentences = self._read(data, None, chosen, tagged=False)
        return [own for block, tags in self._tagged(sentences) for own in block.grouped(tags)]

    def _tables(self, data: Data, chosen: TaggerSettings) -> Iterator[Table]:
        for block, tags in self._tagged(self._read(data, None, chosen, tagged=False)):
            yield block.table.with_columns({"prediction": tags})

    def _tagged(self, sentences: Sentences) -> Iterator[tuple[Sentences, list[str]]]:
        return (
            (block, best_tags(self._runner, self._encoded(block), self.schema)[0])
            for block in sentences.blocks()
        )

    def _chunks(self, data: Data, output: StrPath | None, chosen: TaggerSettings) -> Iterator[bytes]:
        """A file with a token on each line comes back in its own form, unless `output` names a table's."""
        if not is_in_lines(data if output is None else output):
            return super()._chunks(data, output, chosen)
        sentences = self._read(data, None, chosen, tagged=False)
        return (text.encode(errors="replace") for text in sentences.retagged(self._tagged(sentences)))
