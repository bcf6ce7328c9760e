"""The tasks that write text: language models, sequence to sequence, and transcription."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise.data.ragged import Ragged
from gatewise.data.text.tokens import END
from gatewise.report.findings import Finding
from gatewise.report.page import numbers
from gatewise.report.tasks.view import (
    LIKE_TRAINING,
    WORST_ROWS,
    Picture,
    TaskView,
    counted,
    log_odds,
    table_picture,
)
from gatewise.report.text import isolated, shown_tokens
from gatewise.tasks.lm.features import Stretches
from gatewise.tasks.scores import error_rate

_PASSAGE_TOKENS = {"char": 100, "word": 40, "subword": 50}
_MOST_PASSAGES = 128
_MOST_COMPARED, _MOST_ALIGNED = 2000, 60


def _edit_findings(rate: float, unit: str) -> Iterator[Finding]:
    if rate > 0.5:
        text = f"Most of the output is wrong: it needs {100 * rate:.0f} edits for every 100 {unit}."
        yield Finding("problem", text, f"Check {LIKE_TRAINING}; then try more data, or more `--epochs`.")


class LanguageModelView(TaskView):
    """An example is a short passage, read from a fresh state."""

    def __init__(self, model: Any, data: Any, targets: Any, chosen: Any) -> None:
        super().__init__(model, data, targets, chosen)
        self.vocabulary, tokens = model.vocabulary, model._examples(data, targets, chosen).tokens
        size = _PASSAGE_TOKENS[self.vocabulary.unit]
        starts = np.arange(0, len(tokens) - 1, size)
        lengths = (len(tokens) - 1 - starts).clip(max=size)
        self.examples = Stretches(tokens, starts, lengths, np.zeros_like(starts))
        self.badness = np.full(len(starts), np.nan)
        surprises = []
        for row in np.unique(np.linspace(0, len(starts) - 1, _MOST_PASSAGES).astype(int)).tolist():
            batch = self.batch(row)
            scores = self.network(batch)[:, 0].log_softmax(1)
            losses = -scores.gather(1, batch.targets)[:, 0]
            # The first tokens have too little before them to be judged.
            step = len(losses) // 4 + int(losses[len(losses) // 4 :].argmax())
            self.badness[row] = losses.mean().item()
            surprises.append((losses[step].item(), row, step, int(scores[step].argmax())))
        greatest = sorted(surprises, reverse=True)[:WORST_ROWS]
        rows, passages = [self._surprise(*each) for each in greatest], [row for _, row, *_ in greatest]
        note = f"From {len(surprises)} passages spread over the text."
        self.pictures = [
            table_picture(
                "Greatest surprises", ["After", "Came", "Chance", "Expected"], rows, note, examples=passages
            )
        ]

    def scope(self) -> str:
        return f"Scored on {counted(int(self.examples.lengths.sum()), 'token')}."

    def findings(self, scores: Mapping[str, float]) -> Iterator[Finding]:
        shares = np.unique(self.examples.tokens, return_counts=True)[1] / len(self.examples.tokens)
        by_counts = np.exp(-shares @ np.log(shares))
        # A short text's own counts flatter themselves.
        if len(self.examples.tokens) >= 10 * len(shares) and scores["perplexity"] > by_counts:
            text = f"The model does worse than the tokens' frequencies, whose perplexity is {by_counts:.4g}."
            yield Finding("problem", text, f"Check {LIKE_TRAINING}; then try more `--epochs`.")

    def _tokens(self, row: int) -> np.ndarray:
        """With the one that follows the passage."""
        start = self.examples.starts[row]
        return self.examples.tokens[start : start + self.examples.lengths[row] + 1]

    def _quoted(self, token: int) -> str:
        return "end of line" if token == END else f"“{self.vocabulary.tokens[token]}”"

    def _surprise(self, loss: float, row: int, step: int, expected: int) -> list[Any]:
        tokens, reach = self._tokens(row), _PASSAGE_TOKENS[self.vocabulary.unit] // 3
        context = self.vocabulary.decode(tokens[max(0, step - reach) : step + 1])
        return [context, self._quoted(tokens[step + 1]), f"{np.exp(-loss):.1e}", self._quoted(expected)]

    def title(self, row: int) -> str:
        return isolated(self.vocabulary.decode(self._tokens(row)[:-1]))

    def tokens(self, row: int, layer: str) -> Sequence[str] | None:
        return [self.vocabulary.tokens[token] for token in self._tokens(row)[:-1]]

    def score(self, batch: Any, row: int) -> tuple[Any, str]:
        chosen = int(self.network(batch)[-1, 0].argmax())
        name = f"the odds that {self._quoted(chosen)} comes next"
        return lambda scores: log_odds(scores[-1, 0], chosen), name


class Seq2SeqView(TaskView):
    """The decoder is shown reading the reference, as in training."""

    def __init__(self, model: Any, data: Any, targets: Any, chosen: Any) -> None:
        super().__init__(model, data, targets, chosen)
        self.pairs = pairs = model._read(data, targets, chosen)
        self.examples, self.reads_text = model._encoded(pairs), not pairs.layout["features"]
        references = defaultdict(list)
        for group, target in zip(self.examples.groups.tolist(), pairs.targets, strict=True):
            references[group].append(target)
        compared = np.unique(np.linspace(0, len(pairs.targets) - 1, _MOST_COMPARED).astype(int))
        outputs = dict(
            zip(compared.tolist(), model._search(self.examples.take(compared), chosen.beam)[0], strict=True)
        )
        self.badness = np.full(len(pairs.targets), np.nan)
        for row, output in outputs.items():
            self.badness[row] = error_rate([references[self.examples.groups[row]]], [output])
        wrong = [row for row in self.worst() if self.badness[row] > 0]
        errors = [[self._source(row), pairs.targets[row], outputs[row]] for row in wrong]
        ranked = self.worst(len(compared))
        aligned = dict.fromkeys([ranked[len(ranked) // 2], ranked[-1], ranked[0]]) if self.reads_text else {}
        self.pictures = [
            table_picture("Worst errors", ["Source", "Actual", "Predicted"], errors, examples=wrong),
            *map(self._alignment, aligned),
        ]

    def findings(self, scores: Mapping[str, float]) -> Iterator[Finding]:
        # A good translation may share few tokens with the reference.
        return _edit_findings(scores["token_error"] if scores["bleu"] < 5 else 0, "tokens")

    def _source(self, row: int) -> str:
        return self.pairs.sources[row] if self.reads_text else self.pairs.table.where(row)

    def _spelt(self, side: Ragged, vocabulary: Any, row: int) -> list[str]:
        return [vocabulary.tokens[token] for token in side.take(np.array([row])).values]

    def _alignment(self, row: int) -> Picture:
        weights = self.network.alignment(self.batch(row))[0, :_MOST_ALIGNED, :_MOST_ALIGNED]
        outputs = self._spelt(self.examples.targets, self.model.target_vocabulary, row)
        return {
            "kind": "alignment",
            "title": f"Attention in example {row}",
            "note": "Where each token of the reference looks in the source.",
            "outputs": shown_tokens(outputs[:_MOST_ALIGNED])["tokens"],
            "weights": numbers(weights.round(decimals=3).cpu()),
            **shown_tokens(self.tokens(row, "encoder")[:_MOST_ALIGNED]),
        }

    def title(self, row: int) -> str:
        return f"{isolated(self._source(row))} → {isolated(self.pairs.targets[row])}"

    def tokens(self, row: int, layer: str) -> Sequence[str]:
        if layer == "encoder":
            return self._spelt(self.examples.sources, self.model.source_vocabulary, row)
        return ["\n", *self._spelt(self.examples.targets, self.model.target_vocabulary, row)[:-1]]

    def score(self, batch: Any, row: int) -> tuple[Any, str]:
        return (
            lambda scores: scores.log_softmax(2).gather(2, batch.targets[..., None]).sum(),
            "the reference's log-probability",
        )


class TranscriberView(TaskView):
    def __init__(self, model: Any, data: Any, targets: Any, chosen: Any) -> None:
        super().__init__(model, data, targets, chosen)
        results = model._results(data, targets, chosen)
        self.examples, self.badness = results.examples, results.errors
        self.actual, self.predicted = results.actual, results.predicted
        wrong = [row for row in self.worst() if self.badness[row] > 0]
        errors = [[results.inputs[row], self.actual[row], self.predicted[row]] for row in wrong]
        self.pictures = [table_picture("Worst errors", ["Sound", "Actual", "Heard"], errors, examples=wrong)]

    def findings(self, scores: Mapping[str, float]) -> Iterator[Finding]:
        return _edit_findings(scores["cer"], "characters")

    def title(self, row: int) -> str:
        return f"heard “{isolated(self.predicted[row])}” for “{isolated(self.actual[row])}”"

    def tokens(self, row: int, layer: str) -> Sequence[str] | None:
        """What the network writes at each step, which shows how it aligns the text with the sound."""
        best = self.network(self.batch(row))[0][:, 0].argmax(1).tolist()
        return ["·" if token == END else self.model.vocabulary.tokens[token] for token in best]

    def score(self, batch: Any, row: int) -> tuple[Any, str]:
        path = self.network(batch)[0].argmax(2, keepdim=True)

        def log_probability(outputs: tuple[Tensor, Tensor]) -> Tensor:
            return torch.gather(outputs[0].log_softmax(2), 2, path).sum()

        return log_probability, "the log-probability of what was heard"
