"""The tasks that write text: language models, sequence to sequence, and transcription."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gatewise.data.ragged import Ragged
from gatewise.data.signal.audio import FRAMES_A_SECOND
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

_PASSAGE_TOKENS = {"char": 100, "word": 40, "subword": 50}
_MOST_ALIGNED = 60


def _edit_findings(rate: float, unit: str) -> Iterator[Finding]:
    if rate > 0.5:
        text = f"Most of the output is wrong: it needs {100 * rate:.0f} edits for every 100 {unit}."
        yield Finding("problem", text, f"Check {LIKE_TRAINING}; then try more data, or more `--epochs`.")


def _worst_errors(view: TaskView, headings: Sequence[str]) -> Picture:
    wrong = [row for row in view.worst() if view.errors[row] > 0]
    return table_picture("Worst errors", headings, [view.results[row][:3] for row in wrong], examples=wrong)


class LanguageModelView(TaskView):
    """An example is a short passage, read from a fresh state."""

    def __init__(self, model: Any, results: Any) -> None:
        super().__init__(model, results)
        self.vocabulary, tokens = model.vocabulary, results.examples.tokens
        size = _PASSAGE_TOKENS[self.vocabulary.unit]
        starts = np.arange(0, len(tokens) - 1, size)
        lengths = (len(tokens) - 1 - starts).clip(max=size)
        self.examples = Stretches(tokens, starts, lengths, np.zeros_like(starts))
        losses = Ragged(results.expected.losses[1:], lengths)
        self.errors = losses.sums() / lengths
        # One surprise for each passage, after enough of it to be seen.
        steps = np.array([len(own) // 4 + own[len(own) // 4 :].argmax() for own in losses.split()])
        passages = np.argsort(-losses.values[starts + steps], kind="stable")[:WORST_ROWS].tolist()
        rows = [self._surprise(row, steps[row]) for row in passages]
        self.pictures = [
            table_picture(
                "Greatest surprises", ["After", "Came", "Chance", "Expected"], rows, examples=passages
            )
        ]

    def scope(self) -> str:
        return f"Scored on {counted(int(self.examples.lengths.sum()), 'token')}."

    def findings(self) -> Iterator[Finding]:
        shares = np.unique(self.examples.tokens, return_counts=True)[1] / len(self.examples.tokens)
        by_counts = np.exp(-shares @ np.log(shares))
        # A short text's own counts flatter themselves.
        if len(self.examples.tokens) >= 10 * len(shares) and self.results.scores["perplexity"] > by_counts:
            text = f"The model does worse than the tokens' frequencies, whose perplexity is {by_counts:.4g}."
            yield Finding("problem", text, f"Check {LIKE_TRAINING}; then try more `--epochs`.")

    def _tokens(self, row: int) -> np.ndarray:
        """With the one that follows the passage."""
        start = self.examples.starts[row]
        return self.examples.tokens[start : start + self.examples.lengths[row] + 1]

    def _quoted(self, token: int) -> str:
        return "end of line" if token == END else f"“{self.vocabulary.tokens[token]}”"

    def _surprise(self, row: int, step: int) -> list[Any]:
        tokens, reach = self._tokens(row), _PASSAGE_TOKENS[self.vocabulary.unit] // 3
        context = self.vocabulary.decode(tokens[max(0, step - reach) : step + 1])
        expected, position = self.results.expected, self.examples.starts[row] + step + 1
        chance = f"{np.exp(-expected.losses[position]):.1e}"
        return [context, self._quoted(tokens[step + 1]), chance, self._quoted(expected.likeliest[position])]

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

    def __init__(self, model: Any, results: Any) -> None:
        super().__init__(model, results)
        ranked, reads_text = self.worst(len(results)), not model.schema["layout"]["features"]
        aligned = dict.fromkeys([ranked[len(ranked) // 2], ranked[-1], ranked[0]]) if reads_text else {}
        self.pictures = [
            _worst_errors(self, ["Source", "Actual", "Predicted"]),
            *map(self._alignment, aligned),
        ]

    def findings(self) -> Iterator[Finding]:
        scores = self.results.scores
        # A good translation may share few tokens with the reference.
        return _edit_findings(scores["token_error"] if scores["bleu"] < 5 else 0, "tokens")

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
        return f"{isolated(self.results.inputs[row])} → {isolated(self.results.actual[row])}"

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
    def __init__(self, model: Any, results: Any) -> None:
        super().__init__(model, results)
        ranked = self.worst(len(results))
        timed = dict.fromkeys([ranked[len(ranked) // 2], ranked[0]])
        self.pictures = [_worst_errors(self, ["Sound", "Actual", "Heard"]), *map(self._writing, timed)]

    def _writing(self, row: int) -> Picture:
        batch = self.batch(row)
        chances, best = self.network(batch)[0][:, 0].softmax(1).max(1)
        steps = torch.nonzero((best != END) & (best.diff(prepend=best.new_tensor([END])) != 0))[:, 0]
        # The frames are log-mel energies.
        loudness = batch.frames[:, 0].logsumexp(1)
        return {
            "kind": "writing",
            "title": f"Example {row}: {self.title(row)}",
            "note": "When the network writes each token, and how sure it is. Grey is the loudness.",
            "frameSeconds": 1 / FRAMES_A_SECOND,
            "loudness": numbers((loudness - loudness.max()).div(4).exp().cpu(), 2),
            "seconds": numbers((steps.cpu() + 1) * self.model.schema["stride"] / FRAMES_A_SECOND),
            "chances": numbers(chances[steps].cpu()),
            "tokens": [self.model.vocabulary.tokens[token] for token in best[steps].tolist()],
            "examples": [row],
        }

    def findings(self) -> Iterator[Finding]:
        return _edit_findings(self.results.scores["cer"], "characters")

    def title(self, row: int) -> str:
        return f"heard “{isolated(self.results.predicted[row])}” for “{isolated(self.results.actual[row])}”"

    def tokens(self, row: int, layer: str) -> Sequence[str] | None:
        """What the network writes at each step, which shows how it aligns the text with the sound."""
        best = self.network(self.batch(row))[0][:, 0].argmax(1).tolist()
        return ["·" if token == END else self.model.vocabulary.tokens[token] for token in best]

    def score(self, batch: Any, row: int) -> tuple[Any, str]:
        path = self.network(batch)[0].argmax(2, keepdim=True)

        def log_probability(outputs: tuple[Tensor, Tensor]) -> Tensor:
            return torch.gather(outputs[0].log_softmax(2), 2, path).sum()

        return log_probability, "the log-probability of what was heard"
