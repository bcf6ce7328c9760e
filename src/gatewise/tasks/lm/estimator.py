"""`gatewise.LanguageModel`. Axes: T steps, B streams, E embedding, V vocabulary."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gatewise.capture.torch.chains import to_model
from gatewise.data.ragged import Ragged, length_batches
from gatewise.data.table.table import Table
from gatewise.data.text.corpus import encode_corpus, read_corpus
from gatewise.data.text.texts import read_texts
from gatewise.data.text.tokens import END, UNKNOWN, UNKNOWN_WORD, Vocabulary, learn_vocabulary, vocabulary_of
from gatewise.runtime.model import Model
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.layers import (
    apply_linear,
    as_hx,
    as_states,
    dropout_mask,
    linear,
    locked_dropout,
    recurrent,
)
from gatewise.tasks.lm.cross_entropy import summed_cross_entropy, token_losses
from gatewise.tasks.lm.generation import Writer, likeliest_words, prompt_tokens
from gatewise.tasks.settings import LanguageModelSettings
from gatewise.training.objective import Loss, Network, Objective, Plan

log = logging.getLogger("gatewise")

# A long text is scored in stretches side by side, each after reading the tokens just before it.
_STRETCH, _WARM_UP = 2048, 256
_SCORING_ROWS, _SCORING_STEPS = 256, 40_000
_UNSCORED = -1
_HELD_OUT_SHARE, _MOST_HELD_OUT, _FEWEST_HELD_OUT = 0.02, 100_000, 100
# By default, training passes over the text until it has read about this many tokens.
_USUAL_TOKENS = 8e6


class TokenBatch(NamedTuple):
    tokens: Tensor  # (T, B)
    targets: Tensor  # (T, B), the token after each; negative where it is not scored


@dataclass(frozen=True)
class Stretches:
    """Parts of a text. Each reads `lengths` tokens from its start; the first `unscored` only warm up."""

    tokens: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    unscored: np.ndarray

    @classmethod
    def covering(cls, tokens: np.ndarray) -> "Stretches":
        cuts = np.arange(0, len(tokens) - 1, _STRETCH)
        warm_up = cuts.clip(max=_WARM_UP)
        return cls(tokens, cuts - warm_up, warm_up + (len(tokens) - 1 - cuts).clip(max=_STRETCH), warm_up)

    def batch(self, rows: np.ndarray) -> TokenBatch:
        lengths = self.lengths[rows]
        steps = np.arange(lengths.max())[:, None]
        places = self.starts[rows] + np.minimum(steps, lengths - 1)
        targets = np.where(
            (steps >= self.unscored[rows]) & (steps < lengths), self.tokens[places + 1], _UNSCORED
        )
        return TokenBatch(torch.as_tensor(self.tokens[places]).long(), torch.as_tensor(targets).long())


class LanguageNetwork(Network):
    """The output layer's weight is the embedding (Press and Wolf 2017). Dropout is variational throughout."""

    def __init__(self, vocabulary_size: int, settings: Any) -> None:
        super().__init__()
        self.noise = settings.dropout
        size = min(settings.hidden_size, 256 if vocabulary_size > 1000 else 96)
        self.embedding = nn.Embedding(vocabulary_size, size)
        nn.init.normal_(self.embedding.weight, std=0.1)
        between = self.noise if settings.layers > 1 else 0.0
        self.recurrent = recurrent(settings, size, 0.0, dropout=between, recurrent_dropout=0.6 * self.noise)
        self.projection = nn.Linear(self.recurrent.output_size, size)
        self.bias = nn.Parameter(torch.zeros(vocabulary_size))

    def read(self, tokens: Tensor, state: Sequence[Tensor] = ()) -> tuple[Tensor, list[Tensor]]:
        """What the output layer takes, (T, B, E), and the state after the last step."""
        x = self.embedding(tokens)
        if self.training and self.noise and len(self.bias) > 1000:
            # Whole words go missing (Gal and Ghahramani 2016); of an alphabet, only single letters do.
            x = x * dropout_mask(self.bias.shape, self.noise / 4)[tokens, None]
            x = locked_dropout(x, self.noise, True)
        elif self.training and self.noise:
            x = x * dropout_mask((*tokens.shape, 1), self.noise / 15)
        states, last = self.recurrent(x, as_hx(state))
        states = locked_dropout(states, self.noise, self.training)
        return apply_linear(self.projection, states), as_states(last)

    def forward(self, batch: TokenBatch) -> Tensor:
        """The scores of each next token, (T, B, V)."""
        return self.scores(self.read(batch.tokens)[0])

    def scores(self, x: Tensor) -> Tensor:
        return linear(x, self.embedding.weight, self.bias)

    def loss(self, batch: TokenBatch) -> Loss:
        is_scored = batch.targets != _UNSCORED
        return self.output_loss(self.read(batch.tokens)[0][is_scored], batch.targets[is_scored])

    def output_loss(self, x: Tensor, targets: Tensor) -> Loss:
        return Loss(summed_cross_entropy(x, self.embedding.weight, self.bias, targets), len(targets))

    def row_losses(self, batch: TokenBatch) -> Tensor:
        """(B,), in nats."""
        is_scored = batch.targets != _UNSCORED
        x = self.read(batch.tokens)[0][is_scored]
        losses = token_losses(x, self.embedding.weight, self.bias, batch.targets[is_scored])
        return torch.zeros(is_scored.shape).masked_scatter_(is_scored, losses).cpu().double().sum(0)


@dataclass
class _StreamObjective(Objective):
    """Truncated backpropagation: the text is cut into streams, whose states pass from window to window."""

    window: int = 1

    def batches(self, rng: np.random.Generator) -> list[tuple[int, int]]:
        # Each epoch starts somewhere else, so that the windows' edges move.
        shift = int(rng.integers(len(self.training)))
        return [(shift, step) for step in range(0, self._stream_length, self.window)]

    def loss(self, batch: tuple[int, int], share: slice) -> Loss | None:
        shift, step = batch
        starts = shift + self._stream_length * np.arange(self.batch_size)[share]
        if not len(starts):
            return None
        steps = np.arange(step, min(step + self.window, self._stream_length) + 1)
        tokens = torch.as_tensor(self.training.take(starts + steps[:, None], mode="wrap")).long()
        network: Any = self.network
        x, state = network.read(tokens[:-1], self.carried if step else ())
        self.carried[:] = [part.detach().float() for part in state]
        return network.output_loss(x.flatten(0, 1), tokens[1:].flatten())

    @property
    def _stream_length(self) -> int:
        return -(-len(self.training) // self.batch_size)


class LanguageModel(Estimator):
    """model = LanguageModel(unit="char").fit("book.txt")     # or a list of lines

    model.generate("Once upon", temperature=0.8)
    model.suggest("see you")          # [("soon", 0.4), ...]
    model.predict(["see you"])        # ["soon"]
    model.evaluate("test.txt")        # {"perplexity": ..., "nats_per_token": ...}
    """

    kind, settings_type = "language_model", LanguageModelSettings

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return vocabulary_of(self.schema["vocabulary"])

    def generate(self, prompt: str = "", length: int = 200, **options: Any) -> str:
        """`prompt` and then `length` tokens. The options are `temperature`, `top_k` and `seed`."""
        return self._writer.generate(prompt, length, **options)

    def suggest(self, prompt: str, count: int = 3) -> list[tuple[str, float]]:
        """The likeliest next words, each with its probability."""
        return self._writer.suggest(prompt, count)

    def causal_network(self) -> Model:
        """From a token's number to the scores of the next one."""
        network = self.network
        output = nn.Linear(1, 1, device="meta")
        output.weight, output.bias = network.embedding.weight, network.bias
        output.out_features, output.in_features = output.weight.shape
        return to_model([network.embedding, network.recurrent, network.projection, output])

    @cached_property
    def _writer(self) -> Writer:
        return Writer(self.causal_network(), self.vocabulary)

    def _objective(self, data: Any, targets: Any, valid: Any, rng: np.random.Generator) -> Objective:
        self._refuse_targets(targets)
        settings, blocks = self.settings, read_corpus(data, self._reading(self.settings))
        self.schema["vocabulary"] = learn_vocabulary(
            blocks, settings.unit, settings.vocabulary, drop_rare=True
        )
        tokens = encode_corpus(blocks, self.vocabulary)
        log.info("%s tokens, %s in the vocabulary", f"{len(tokens) - 1:,}", f"{len(self.vocabulary):,}")
        tokens, validation = _split(tokens) if valid is None else (tokens, self._given_validation(valid))
        count, is_spelt = len(tokens), settings.unit == "char"
        self.settings = settings.filled(
            hidden_size=512 if count >= 400_000 else 256 if count >= 50_000 else 128,
            dropout=round(0.3 * min(1.0, (2e6 / count) ** 0.5), 2),
            window=64 if is_spelt else 32,
            batch_size=int(np.clip(count // 4000, 1, 64)),
            epochs=int(np.clip(round(_USUAL_TOKENS / count), 2, 30)),
        )
        network = self._build()
        frequencies = np.bincount(tokens, minlength=len(self.vocabulary)) + 0.1
        network.bias.data.copy_(torch.as_tensor(np.log(frequencies / frequencies.mean())))
        return _StreamObjective(
            network,
            tokens,
            validation,
            self.settings.batch_size,
            self._perplexity,
            Plan("nats_per_token", weight_decay=0.25),
            window=self.settings.window,
        )

    def _build(self) -> LanguageNetwork:
        return LanguageNetwork(len(self.vocabulary), self.settings)

    def _examples(self, data: Any, targets: Any, chosen: Any) -> Stretches:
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

    def _losses(self, stretches: Stretches) -> np.ndarray:
        losses = np.zeros(len(stretches.lengths))
        for rows in length_batches(stretches.lengths, _SCORING_ROWS, _SCORING_STEPS):
            losses[rows] = self.network.row_losses(stretches.batch(rows))
        return losses

    def _perplexity(self, stretches: Stretches) -> dict[str, float]:
        nats = float(self._losses(stretches).sum() / (stretches.lengths - stretches.unscored).sum())
        return {"perplexity": math.exp(min(nats, 700)), "nats_per_token": nats}

    def _scores(self, data: Any, targets: Any, chosen: Any) -> dict[str, float]:
        return self._perplexity(self._examples(data, targets, chosen))

    def _predictions(self, data: Any, chosen: Any) -> list[str]:
        """The likeliest next word for each text."""
        blocks = read_texts(data, self._reading(chosen), self.settings.text).blocks()
        return [word for block in blocks for word, _ in self._next_words(block.to_list())]

    def _tables(self, data: Any, chosen: Any) -> Iterator[Table]:
        for block in read_texts(data, self._reading(chosen), self.settings.text).blocks():
            yield self._table(block.table, block.to_list())

    def _table(self, table: Table, texts: list[str]) -> Table:
        """Each text with its likeliest next word, and with its own log-probability as a whole line."""
        lines, next_words = self.vocabulary.encode(texts), self._next_words(texts)
        tokens = np.append(np.insert(lines.values, lines.starts, END), END)
        steps = Ragged(tokens, lines.lengths + 1)
        losses = self._losses(Stretches(tokens, steps.starts, steps.lengths, np.zeros_like(steps.lengths)))
        added = {
            "prediction": [word for word, _ in next_words],
            "probability": [round(chance, 6) for _, chance in next_words],
            "text_log_probability": (-losses).round(4).tolist(),
        }
        return table.with_columns(added)

    def _next_words(self, texts: list[str]) -> list[tuple[str, float]]:
        is_spelt = self.vocabulary.unit != "word"
        found = [self.suggest(text, 1) for text in texts] if is_spelt else self._batched_suggestions(texts)
        return [next(iter(own), ("", 0.0)) for own in found]

    def _batched_suggestions(self, texts: list[str]) -> list[list[tuple[str, float]]]:
        """A whole word needs no search, and only each text's last step needs the output layer."""
        prompts = Ragged.of([prompt_tokens(text, self.vocabulary) for text in texts])
        found: list[list[tuple[str, float]]] = [[]] * len(texts)
        for rows in length_batches(prompts.lengths, _SCORING_ROWS, _SCORING_STEPS):
            own = prompts.take(rows)
            last = self.network.read(torch.as_tensor(own.padded()))[0][own.lengths - 1, np.arange(len(rows))]
            chances = self.network.scores(last).softmax(1).numpy(force=True)
            for row, its_chances in zip(rows, chances, strict=True):
                found[row] = likeliest_words(its_chances, self.vocabulary, 1)
        return found


def _split(tokens: np.ndarray) -> tuple[np.ndarray, Stretches | None]:
    """Holds out passages from all over the text, as its parts may differ."""
    spared = min(int(_HELD_OUT_SHARE * len(tokens)), _MOST_HELD_OUT)
    if spared < _FEWEST_HELD_OUT:
        return tokens, None
    count = -(-spared // _STRETCH)
    lengths, warm_up = np.full(count, spared // count), np.full(count, _WARM_UP)
    starts = (2 * np.arange(count) + 1) * len(tokens) // (2 * count)
    training = np.delete(tokens, (starts[:, None] + 1 + np.arange(lengths[0])).ravel())
    return training, Stretches(tokens, starts - warm_up, lengths + warm_up, warm_up)
