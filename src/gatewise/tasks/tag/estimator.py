"""`gatewise.Tagger`: a tag for each word. Axes: T words, B sentences, W distinct words, L letters."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.data.ragged import Ragged, renumbered
from gatewise.data.splitting import hold_out
from gatewise.data.table.labels import MAX_CLASSES
from gatewise.data.table.table import Table, listing
from gatewise.data.text.sentences import Sentences
from gatewise.data.text.tagging import is_in_lines, read_sentences
from gatewise.data.text.tokens import Vocabulary, learn_vocabulary
from gatewise.data.text.words import normalised
from gatewise.errors import InputError
from gatewise.outputs import StrPath
from gatewise.tasks.declared_sizes import check_within
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.layers import dropout, recurrent, within
from gatewise.tasks.settings import TaggerSettings
from gatewise.tasks.tag import spans
from gatewise.tasks.word_vectors import WordVectors, described_vectors
from gatewise.training.objective import Loss, Network, Objective, Plan, epochs_for, in_batches

log = logging.getLogger("gatewise")

_WORD_SIZE, _LETTER_SIZE, _SPELLING_SIZE = 128, 32, 48
# Vectors start small, so that rare ones add little noise, and are scaled up so that they learn fast.
_WORD_GAIN = 3.0
# Of a longer word, the letters at its two ends are read.
_MOST_LETTERS = 20
_MOST_FEATURES = 300_000
_UNSEEN_TAG = -100


class TagBatch(NamedTuple):
    words: Tensor  # (T, B) indices of distinct words
    lengths: Tensor  # (B,)
    tags: Tensor  # (T, B)
    letters: Tensor  # (L, W)
    letter_counts: Tensor  # (W,)
    rows: Tensor  # (W, features + 1), rows of the learnt table and then of the pretrained one; 0 for none


@dataclass(frozen=True)
class TagExamples:
    """Each distinct spelling is stored, and read by the network, once."""

    words: Ragged
    tags: np.ndarray
    letters: Ragged
    rows: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return self.words.lengths

    def take(self, rows: np.ndarray) -> "TagExamples":
        return replace(self, words=self.words.take(rows), tags=self.tags[self.words.places(rows)])

    def batch(self, rows: np.ndarray) -> TagBatch:
        taken = self.take(rows)
        # Word 0 is always there, for padding to point at.
        distinct, words = renumbered(np.append(taken.words.values, 0), len(self.rows))
        letters = self.letters.take(distinct)
        words, tags = (Ragged(values, taken.lengths).padded() for values in (words[:-1], taken.tags))
        return TagBatch(
            *map(
                torch.as_tensor,
                (words, taken.lengths, tags, letters.padded(), letters.lengths, self.rows[distinct]),
            )
        )


class TagNetwork(Network):
    """Bidirectional layers over words, each a vector and a reading of its letters (Plank et al. 2016)."""

    rarity: Tensor

    def __init__(self, schema: dict[str, Any], settings: Any) -> None:
        super().__init__()
        self.noise = settings.dropout
        self.embedding = nn.Embedding(len(schema["features"]) + 1, _WORD_SIZE, sparse=True)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.register_buffer("rarity", torch.zeros(len(self.embedding.weight)))
        self.pretrained = WordVectors(schema["vectors"], _WORD_SIZE) if schema["vectors"] else None
        self.letters = nn.Embedding(len(schema["letters"]["tokens"]) + 2, _LETTER_SIZE)
        self.speller = recurrent(
            settings, _LETTER_SIZE, hidden_size=_SPELLING_SIZE, num_layers=1, bidirectional=True
        )
        size = _WORD_SIZE + self.speller.output_size
        self.layers = nn.ModuleList()
        for _ in range(settings.layers):
            self.layers.append(layer := recurrent(settings, size, num_layers=1, bidirectional=True))
            size = layer.output_size
        self.output = nn.Linear(size, len(schema["tags"]))

    def forward(self, batch: TagBatch) -> Tensor:
        """The scores of each word's tags, (T, B, tags)."""
        x = torch.cat(
            [self._word_vectors(batch), functional.embedding(batch.words, self._spellings(batch))], dim=2
        )
        for layer in self.layers:
            x, _ = layer(dropout(x, self.noise, self.training), lengths=batch.lengths)
        return self.output(dropout(x, self.noise, self.training))

    def loss(self, batch: TagBatch) -> Loss:
        tags = batch.tags.where(within(batch.lengths, len(batch.tags)), _UNSEEN_TAG).flatten()
        total = functional.cross_entropy(
            self(batch).flatten(0, 1), tags, reduction="sum", ignore_index=_UNSEEN_TAG
        )
        return Loss(total, (tags != _UNSEEN_TAG).sum().item())

    def _spellings(self, batch: TagBatch) -> Tensor:
        letters = dropout(self.letters(batch.letters), self.noise / 3, self.training)
        states, _ = self.speller(letters, lengths=batch.letter_counts)
        half = states.shape[2] // 2
        last = states[(batch.letter_counts - 1).clamp(min=0), torch.arange(states.shape[1]), :half]
        return torch.cat([last, states[0, :, half:]], dim=1)

    def _word_vectors(self, batch: TagBatch) -> Tensor:
        """The sum of a vector for the word and one for each of its other features."""
        used, places = batch.rows[:, :-1].unique(return_inverse=True)
        vectors = self.embedding(used) * (_WORD_GAIN * (used > 0))[:, None]
        whole, parts = (
            functional.embedding(places[:, 0], vectors),
            functional.embedding_bag(places[:, 1:], vectors, mode="sum"),
        )
        if self.pretrained is not None:
            parts = parts + self.pretrained(batch.rows[:, -1])
        whole = functional.embedding(batch.words, whole)
        if self.training and self.noise:
            # Rare words often pass for unknown ones, so the network learns to tag those by their letters.
            whole = (
                whole
                * (torch.rand(batch.words.shape) >= self.rarity[batch.rows[:, 0]][batch.words])[..., None]
            )
        return whole + functional.embedding(batch.words, parts) / 2


class Tagger(Estimator):
    """model = Tagger().fit("train.conllu")     # or fit(token_lists, tag_lists)

    model.predict([["Dogs", "bark"], "Cats purr."])     # [["NOUN", "VERB"], ["NOUN", "VERB", "PUNCT"]]
    model.evaluate("test.conllu")                       # {"accuracy": ...}, and "entity_f1" for span tags
    """

    kind, settings_type = "tagger", TaggerSettings

    @property
    def tags(self) -> list[str]:
        return self.schema.get("tags", [])

    def _chunks(self, data: Any, output: StrPath | None, chosen: Any) -> Iterator[bytes]:
        """A file with a token on each line comes back in its own form, unless `output` names a table's."""
        if not is_in_lines(data if output is None else output):
            return super()._chunks(data, output, chosen)
        sentences = self._read(data, None, chosen, tagged=False)
        return (text.encode(errors="replace") for text in sentences.retagged(self._tagged(sentences)))

    def _objective(self, data: Any, targets: Any, valid: Any, rng: np.random.Generator) -> Objective:
        settings = self.settings
        sentences = self._read(data, targets, settings)
        tags = sorted(set(sentences.tags))
        if not 2 <= len(tags) <= MAX_CLASSES:
            raise InputError(
                f"{sentences.table.source} has the tags {listing(tags)}; "
                f"training needs from 2 to {MAX_CLASSES:,}"
            )
        log.info("%d tags: %s", len(tags), listing(tags))
        token_lists = sentences.grouped(sentences.tokens)
        held = hold_out(map(tuple, token_lists), None, rng, most=max(50, len(token_lists) // 20)) & (
            valid is None
        )
        counts = _feature_counts(Counter(compress(sentences.tokens, np.repeat(~held, sentences.lengths))))
        self.schema = {
            "tags": tags,
            "scheme": spans.find_scheme(sentences.grouped(sentences.tags)),
            "features": list(counts),
            "letters": learn_vocabulary(list(dict.fromkeys(sentences.tokens)), "char"),
            "vectors": None,
        }
        if settings.vectors is not None:
            self.schema["vectors"], table = described_vectors(
                settings.vectors, normalised(sentences.tokens).to_list()
            )
        settings = settings.filled(batch_size=int(np.clip(len(token_lists) // 50, 2, 32)))
        self.settings = settings.filled(epochs=epochs_for(2200, len(token_lists), settings.batch_size, 8, 40))
        network = self._network = self._build()
        network.rarity[1:] = 1 / (1 + torch.tensor(list(counts.values())))
        if network.pretrained is not None:
            network.pretrained.table.copy_(table)
        examples = self._encoded(sentences)
        validation = examples.take(np.flatnonzero(held)) if valid is None else self._given_validation(valid)
        plan = Plan("entity_f1" if self.schema["scheme"] else "accuracy", maximise=True)
        return Objective(
            network,
            examples.take(np.flatnonzero(~held)),
            validation,
            settings.batch_size,
            self._validation_scores,
            plan,
        )

    def _check_schema(self) -> None:
        check_within("number of tags", len(self.tags), 2, MAX_CLASSES)

    def _build(self) -> TagNetwork:
        return TagNetwork(self.schema, self.settings)

    @cached_property
    def _feature_rows(self) -> dict[str, int]:
        return {feature: row for row, feature in enumerate(self.schema["features"], 1)}

    def _read(self, data: Any, tags: Any, chosen: Any, tagged: bool = True) -> Sentences:
        return read_sentences(data, tags, self._reading(chosen), tagged, set(self.tags))

    def _encoded(self, sentences: Sentences) -> TagExamples:
        spellings = {"": 0}
        words = np.array(
            [spellings.setdefault(token, len(spellings)) for token in sentences.tokens], np.int64
        )
        half, keys = _MOST_LETTERS // 2, normalised(list(spellings)).to_list()
        shortened = [word if len(word) <= _MOST_LETTERS else word[:half] + word[-half:] for word in spellings]
        features = map(_features, spellings, keys)
        rows = np.array([[*(self._feature_rows.get(each, 0) for each in own), 0] for own in features])
        if self.network.pretrained is not None:
            rows[:, -1] = self.network.pretrained.rows(keys)
        numbers, tags = {tag: number for number, tag in enumerate(self.tags)}, np.zeros_like(words)
        if "tag" in sentences.table.names:
            tags[:] = [numbers.get(tag, _UNSEEN_TAG) for tag in sentences.tags]
        if len(unseen := np.flatnonzero(tags == _UNSEEN_TAG)):
            place, tag = sentences.table.where(unseen[0]), sentences.tags[unseen[0]]
            log.warning(
                "%s: the model never saw the tag %r; such tokens (%d) count as wrong", place, tag, len(unseen)
            )
        letters = Vocabulary(self.schema["letters"]).encode(shortened)
        return TagExamples(Ragged(words, sentences.lengths), tags, letters, rows)

    def _examples(self, data: Any, targets: Any, chosen: Any) -> TagExamples:
        return self._encoded(self._read(data, targets, chosen))

    def _best_tags(self, examples: TagExamples) -> list[str]:
        scheme = self.schema["scheme"]
        allowed = spans.allowed_transitions(self.tags, scheme) if scheme else None
        best = np.zeros_like(examples.tags)
        for rows, batch in in_batches(examples):
            scores, words = self.network(batch).numpy(force=True), examples.words.take(rows)
            paths = (
                scores.argmax(axis=2)
                if allowed is None
                else spans.best_valid_paths(scores, words.lengths, allowed)
            )
            best[examples.words.places(rows)] = words.unpadded(paths)
        return np.array(self.tags, object)[best].tolist()

    def _compared(self, truth: list[str], examples: TagExamples) -> dict[str, float]:
        sides = [
            Ragged(np.array(tags, object), examples.lengths) for tags in (truth, self._best_tags(examples))
        ]
        scores = {"accuracy": float(np.mean(sides[0].values == sides[1].values))}
        if self.schema["scheme"]:
            scores["entity_f1"] = spans.entity_f1(*(side.split() for side in sides))  # type: ignore[arg-type]
        return scores

    def _validation_scores(self, examples: TagExamples) -> dict[str, float]:
        return self._compared([self.tags[tag] if tag >= 0 else "" for tag in examples.tags], examples)

    def _scores(self, data: Any, targets: Any, chosen: Any) -> dict[str, float]:
        sentences = self._read(data, targets, chosen)
        if set(self.tags).isdisjoint(sentences.tags):
            raise InputError(
                f"{sentences.table.source} has none of the model's tags ({listing(self.tags)}); "
                "name their column with --target"
            )
        return self._compared(sentences.tags, self._encoded(sentences))

    def _predictions(self, data: Any, chosen: Any) -> list[list[str]]:
        sentences = self._read(data, None, chosen, tagged=False)
        return [own for block, tags in self._tagged(sentences) for own in block.grouped(tags)]

    def _tables(self, data: Any, chosen: Any) -> Iterator[Table]:
        for block, tags in self._tagged(self._read(data, None, chosen, tagged=False)):
            yield block.table.with_columns({"prediction": tags})

    def _tagged(self, sentences: Sentences) -> Iterator[tuple[Sentences, list[str]]]:
        return ((block, self._best_tags(self._encoded(block))) for block in sentences.blocks())


def _features(spelling: str, key: str) -> list[str]:
    """The normalised word, its shape of capitals and digits, and its first and last letters."""
    kinds = "".join(
        "A" if each.isupper() else "a" if each.isalpha() else "0" if each.isdigit() else each
        for each in spelling[:_MOST_LETTERS]
    )
    ends = [f"<{key[:size]}" for size in (1, 3)] + [f">{key[-size:]}" for size in (1, 2, 3, 4)]
    return [f"={key}", "~" + re.sub(r"(.)\1+", r"\1\1", kinds), *ends]


def _feature_counts(uses: Counter[str]) -> dict[str, int]:
    """Words by their uses. Other features must be shared by several words, or each would stand for one."""
    words: Counter[str] = Counter()
    others: Counter[str] = Counter()
    for (spelling, count), key in zip(uses.items(), normalised(list(uses)), strict=True):
        word, *rest = _features(spelling, key)
        words[word] += count
        others.update(rest)
    shared = Counter({feature: count for feature, count in others.items() if count >= 3})
    return dict((words + shared).most_common(_MOST_FEATURES))
