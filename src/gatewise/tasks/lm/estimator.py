"""`gatewise.LanguageModel`: what comes next in a text."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from gatewise.data.options import Data
from gatewise.data.ragged import Ragged
from gatewise.data.table.table import Table
from gatewise.data.text.corpus import encode_corpus, read_corpus
from gatewise.data.text.texts import read_texts
from gatewise.data.text.tokens import (
    END,
    UNKNOWN,
    UNKNOWN_WORD,
    Vocabulary,
    extended_vocabulary,
    learn_vocabulary,
    vocabulary_of,
)
from gatewise.runtime.model import Model
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.guessing import Comparison
from gatewise.tasks.lm.features import LanguageSchema, Stretches, hold_out_passages
from gatewise.tasks.lm.generation import Writer, prompt_tokens
from gatewise.tasks.lm.scores import Expectations, expectations, perplexity
from gatewise.tasks.results import Results
from gatewise.tasks.settings import LanguageModelSettings

if TYPE_CHECKING:
    from gatewise.tasks.lm.network import LanguageNetwork
    from gatewise.training.objective import Objective

log = logging.getLogger("gatewise")

# By default, training passes over the text until it has read about this many tokens.
_USUAL_TOKENS = 8e6


@dataclass(frozen=True, eq=False)
class LanguageResults(Results):
    """An example is a line, read after all the text before it. `actual` and `predicted` are token numbers."""

    #: For each token of `examples.tokens`.
    expected: Expectations = field(repr=False)


class LanguageModel(Estimator[LanguageModelSettings, LanguageSchema]):
    """Learns to continue a text. `options` are those of `gatewise train lm`.

    Example:
        model = LanguageModel(unit="char").fit("book.txt")  # or a list of lines
        model.generate("Once upon", temperature=0.8)
        model.predict(["see you"])                          # ["soon"]
        model.evaluate("test.txt")                          # {"perplexity": ..., "nats_per_token": ...}
    """

    kind, settings_type, main_score = "language_model", LanguageModelSettings, "-nats_per_token"

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.schema["vocabulary"])

    def generate(self, prompt: str = "", length: int = 200, **options: Any) -> str:
        """`prompt` and then `length` tokens. The `options` are `temperature`, `top_k` and `seed`.

        Example:
            print(model.generate("Once upon", 50, temperature=0.8, seed=1))
        """
        return self._writer.generate(prompt, length, **options)

    def suggest(self, prompt: str, count: int = 3) -> list[tuple[str, float]]:
        """The `count` likeliest words to follow `prompt`, each with its probability.

        Example:
            model.suggest("see you")  # [("soon", 0.4), ...]
        """
        return self._writer.suggest(prompt, count)

    def causal_network(self) -> Model:
        """The network as `gatewise.Stream` runs it, from a token's number to the scores of the next one.

        Example:
            scores = gatewise.Stream(model.causal_network()).step(np.array([0]))
        """
        return self._stored_causal_network() or self.network.causal()

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self.causal_network(), self.vocabulary)

    def _objective(
        self, data: Data, targets: Data, valid: tuple[Data, Data] | None, rng: np.random.Generator
    ) -> "Objective":
        import torch

        from gatewise.tasks.lm.network import StreamObjective
        from gatewise.training.objective import Plan

        self._refuse_targets(targets)
        settings, blocks = self.settings, read_corpus(data, self._reading(self.settings))
        earlier = self._earlier.schema["vocabulary"] if self._earlier else None
        self.schema["vocabulary"] = extended_vocabulary(
            earlier, learn_vocabulary(blocks, settings.unit, settings.vocabulary, drop_rare=True)
        )
        if self._earlier:
            self.schema["embedding_size"] = self._earlier.network.embedding.embedding_dim
        tokens = encode_corpus(blocks, self.vocabulary)
        log.info("%s tokens, %s in the vocabulary", f"{len(tokens) - 1:,}", f"{len(self.vocabulary):,}")
        tokens, validation = (
            hold_out_passages(tokens) if valid is None else (tokens, self._given_validation(valid))
        )
        count, is_spelt = len(tokens), settings.unit == "char"
        chosen = self.settings = settings.filled(
            hidden_size=512 if count >= 400_000 else 256 if count >= 50_000 else 128,
            dropout=round(0.3 * min(1.0, (2e6 / count) ** 0.5), 2),
            window=64 if is_spelt else 32,
            batch_size=int(np.clip(count // 4000, 1, 64)),
            epochs=int(np.clip(round(_USUAL_TOKENS / count), 2, 30)),
        )
        network = self._network = self._build()
        frequencies = np.bincount(tokens, minlength=len(self.vocabulary)) + 0.1
        network.bias.data.copy_(torch.as_tensor(np.log(frequencies / frequencies.mean())))
        self._nats_of_a_guess = -np.log(frequencies / frequencies.sum())
        plan = Plan("nats_per_token", weight_decay=0.25)
        return StreamObjective(
            network, tokens, validation, chosen.batch_size, self._perplexity, plan, window=chosen.window
        )

    def _build(self) -> "LanguageNetwork":
        from gatewise.tasks.lm.network import LanguageNetwork

        return LanguageNetwork(len(self.vocabulary), self.settings, self.schema.get("embedding_size"))

    def _examples(self, data: Data, targets: Data, chosen: LanguageModelSettings) -> Stretches:
        self._refuse_targets(targets)
        blocks = read_corpus(data, self._reading(chosen))
        tokens = encode_corpus(blocks, self.vocabulary)
        marked = sum(block.count(UNKNOWN_WORD) for block in blocks) if self.vocabulary.unit == "word" else 0
        if (unknown := np.count_nonzero(tokens == UNKNOWN) - marked) > 0:
            log.warning(
                "%s of %s tokens are not in the vocabulary, and are scored as one unknown token",
                f"{unknown:,}",
                f"{len(tokens) - 1:,}",
            )
        return Stretches.covering(tokens)

    def _expected(self, stretches: Stretches, **options: Any) -> Expectations:
        return expectations(self._runner, stretches, len(self.vocabulary), **options)

    def _perplexity(self, stretches: Stretches) -> dict[str, float]:
        return perplexity(self._expected(stretches).losses, stretches)

    def _against_guessing(self, examples: Stretches | np.ndarray) -> Comparison:
        stretches = examples if isinstance(examples, Stretches) else Stretches.covering(examples)
        losses, guessed = self._expected(stretches).losses, vars(self).pop("_nats_of_a_guess")
        scored = stretches.scored
        return Comparison(
            "loss", losses[scored], "the tokens' frequencies", guessed[stretches.tokens[scored]]
        )

    def _scores(self, data: Data, targets: Data, chosen: LanguageModelSettings) -> dict[str, float]:
        return self._perplexity(self._examples(data, targets, chosen))

    def _results(self, data: Data, targets: Data, chosen: LanguageModelSettings) -> LanguageResults:
        stretches = self._examples(data, targets, chosen)
        tokens, expected = stretches.tokens, self._expected(stretches)
        starts = np.flatnonzero(tokens[:-1] == END)
        lengths = np.diff(starts, append=len(tokens) - 1)
        actual, predicted = (Ragged(side[1:], lengths).split() for side in (tokens, expected.likeliest))
        texts = [self.vocabulary.decode(line.tolist()).removesuffix("\n") for line in actual]
        losses = Ragged(expected.losses[1:], lengths).sums()
        columns = {
            "line": np.arange(1, len(texts) + 1),
            "text": texts,
            "tokens": lengths,
            "log_probability": (-losses).round(4),
            "nats_per_token": (losses / lengths).round(4),
        }
        return LanguageResults(
            scores=perplexity(expected.losses, stretches),
            examples=Stretches(tokens, starts, lengths, np.zeros_like(starts)),
            inputs=texts,
            actual=actual,
            predicted=predicted,
            errors=losses / lengths,
            table=lambda: Table.from_columns(columns),
            expected=expected,
        )

    def _predictions(self, data: Data, chosen: LanguageModelSettings) -> list[str]:
        """The likeliest next word for each text."""
        blocks = read_texts(data, self._reading(chosen), self.settings.text).blocks()
        return [word for block in blocks for word, _ in self._next_words(block.to_list())]

    def _tables(self, data: Data, chosen: LanguageModelSettings) -> Iterator[Table]:
        """Each text with its likeliest next word, and with its own log-probability as a whole line."""
        for block in read_texts(data, self._reading(chosen), self.settings.text).blocks():
            texts = block.to_list()
            lines = Stretches.of_lines(self.vocabulary.encode(texts))
            expected = self._expected(lines, first=UNKNOWN + 1)
            # A line is its own prompt, so one pass serves both, unless a text has several lines.
            is_prompt = self.vocabulary.unit == "word" and not any("\n" in text for text in texts)
            words = self._last_words(lines, expected) if is_prompt else self._next_words(texts)
            added = {
                "prediction": [word for word, _ in words],
                "probability": [round(chance, 6) for _, chance in words],
                "text_log_probability": (-Ragged(expected.losses[1:], lines.lengths).sums())
                .round(4)
                .tolist(),
            }
            yield block.table.with_columns(added)

    def _next_words(self, texts: list[str]) -> list[tuple[str, float]]:
        """A whole word needs no search, and only each text's last step needs the output layer."""
        if self.vocabulary.unit != "word":
            return [next(iter(self.suggest(text, 1)), ("", 0.0)) for text in texts]
        prompts = Stretches.of_lines(Ragged.of([prompt_tokens(text, self.vocabulary)[1:] for text in texts]))
        return self._last_words(prompts, self._expected(prompts, first=UNKNOWN + 1, only_last=True))

    def _last_words(self, prompts: Stretches, expected: Expectations) -> list[tuple[str, float]]:
        """Neither the line's end nor the unknown token is a word."""
        ends = prompts.starts + prompts.lengths
        pairs = zip(expected.likeliest[ends].tolist(), expected.chances[ends].tolist(), strict=True)
        return [
            (self.vocabulary.tokens[word], chance) if word > UNKNOWN else ("", 0.0) for word, chance in pairs
        ]
