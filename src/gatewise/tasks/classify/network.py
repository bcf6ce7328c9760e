"""The choice of a classifier's network, and those that read a frame a step.

Axes: T steps, B series, C channels, K classes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.data.signal.audio import check_model_rate
from gatewise.data.text.lexicon import Lexicon
from gatewise.graph.cell import State, cell
from gatewise.nn import Recurrent
from gatewise.ops import concat, maximum, minimum
from gatewise.tasks.classify.reservoir import Reservoir
from gatewise.tasks.layers import locked_dropout, recurrent, within
from gatewise.tasks.settings import ClassifierSettings
from gatewise.tasks.signal.features import MAX_SCALED, SignalBatch, is_answered, taken
from gatewise.tasks.signal.network import PoolingNetwork, Scaling, varied_sound
from gatewise.tasks.signal.step_network import StepNetwork
from gatewise.tasks.signal.steps import StepExamples
from gatewise.tasks.supervised.heads import Head, OneLabel, SeveralLabels
from gatewise.tasks.supervised.schema import Schema
from gatewise.tasks.text.network import MultilabelTextNetwork, TextNetwork
from gatewise.training.objective import Loss, Network


def built_network(schema: Schema, settings: ClassifierSettings, lexicon: Lexicon | None) -> Network:
    size, is_multilabel, per_step = len(schema["classes"]), "multilabel" in schema, schema.get("per_step")
    smoothing = 0.0 if lexicon or per_step else 0.1
    answers = SeveralLabels(size) if is_multilabel else OneLabel(size, smoothing)
    if lexicon is not None:
        kind = MultilabelTextNetwork if is_multilabel else TextNetwork
        return kind(lexicon, answers, settings, schema["vectors"])
    layout = schema["layout"]
    if per_step:
        return StepClassifier(layout["channels"], answers, settings)
    if settings.unidirectional:
        return CausalClassifier(layout, schema["span"], answers, settings)
    network = PoolingNetwork(layout, schema["stride"], answers, settings)
    if "reservoir" in schema:
        network.reservoir = Reservoir(layout["channels"], size, schema["reservoir"])
    return network


@cell(state={"mean": State(), "peak": State(), "count": State(1)})
def running_pool(p: Any, x: Any, mean: Any, peak: Any, count: Any, *, span: int = 1) -> Any:
    """The input, and its mean and maximum so far. Both forget what lies more than `span` steps back."""
    count = minimum(count + 1, span)
    mean = mean + (x - mean) / count
    peak = maximum(x, peak * (1 - 0.5 / span))
    return concat([x, mean, peak]), mean, peak, count


class _Steps(nn.Module):
    def __init__(self, channels: int, classes: int, settings: ClassifierSettings, span: int | None) -> None:
        super().__init__()
        self.noise, size = settings.dropout or 0.0, settings.hidden_size or 0
        self.scaling, self.entry = Scaling(channels), nn.Linear(2 * channels, size)
        self.recurrent = recurrent(settings, size, bidirectional=not settings.unidirectional)
        size = self.recurrent.output_size
        self.pool = Recurrent(running_pool, size, size, span=span) if span else None
        self.output = nn.Linear(3 * size if span else size, classes)

    def read(self, frames: Tensor, lengths: Tensor | None = None, state: Any = None) -> tuple[Tensor, Any]:
        x = self.scaling(frames).clamp(-MAX_SCALED, MAX_SCALED)
        # One label's readings may be a hundred times another's, so small ones are also read magnified.
        x = functional.gelu(self.entry(torch.cat([x, 16 * x / (1 + 8 * x.abs())], dim=-1)))
        states, state = self.recurrent(x, state, lengths=lengths)
        if self.pool is not None:
            states = self.pool(states, lengths=lengths)[0]
        return self.output(locked_dropout(states, self.noise, self.training)), state


class StepClassifier(StepNetwork):
    """(T, B, K) scores, for a label at each step."""

    drift: Tensor

    def __init__(self, channels: int, answers: Head, settings: ClassifierSettings) -> None:
        super().__init__()
        self.steps, self.answers = _Steps(channels, answers.size, settings, None), answers
        self._window = settings.window or 1
        #: How far each channel's level wanders while the label stays the same.
        self.register_buffer("drift", torch.zeros(channels), persistent=False)

    def loss(self, batch: SignalBatch) -> Loss:
        if self.training and self.steps.noise:
            batch = self._drifted(_spliced(batch))
        return self.answers.loss(self(batch), batch.answers, batch.weights)

    def measure(self, series: StepExamples) -> None:
        places = series.places()
        frames, answers = series.frames[places], taken(series.answers, places)
        self.steps.scaling.measure(frames)
        x = self.filled(torch.as_tensor(frames)).numpy(force=True).astype(np.float64)
        # The median is nearer a sensor's level at rest, around which its readings are magnified.
        self.steps.scaling.mean.copy_(torch.as_tensor(np.median(x, axis=0)))
        known = is_answered(answers).any(axis=1)
        x, groups = x[known], np.unique(answers[known], axis=0, return_inverse=True)[1].ravel()
        means = np.stack([np.bincount(groups, channel) for channel in x.T], 1) / np.bincount(groups)[:, None]
        size = min(self._window, len(x))
        levels = (x - means[groups])[: len(x) // size * size].reshape(-1, size, x.shape[1]).mean(axis=1)
        self.drift.copy_(torch.as_tensor(levels.std(axis=0)))

    def _drifted(self, batch: SignalBatch) -> SignalBatch:
        """Half of the windows as on another day: each channel at another level and gain.

        A log has few days in it, and the network would otherwise tell its labels from their levels.
        """
        rows, channels = batch.frames.shape[1:]
        shift, gain = torch.randn(2, rows, channels) * (torch.rand(rows, 1) < 0.5) * self.steps.noise
        mean = self.steps.scaling.mean
        return batch._replace(
            frames=mean + (batch.frames - mean) * (gain / 2).exp() + 10 * shift * self.drift
        )


def _spliced(batch: SignalBatch) -> SignalBatch:
    """Half of the windows go on as another does, which shows the network many more changes of label."""
    steps, rows = batch.frames.shape[:2]
    cuts = torch.randint(2 * steps, (rows,))
    is_cut = cuts < batch.lengths.minimum(batch.lengths.roll(1))
    sources = (torch.arange(rows) - (is_cut & ~within(cuts, steps)).long()) % rows
    frames, answers, weights = (
        None if part is None else part[torch.arange(steps)[:, None], sources]
        for part in (batch.frames, batch.answers, batch.weights)
    )
    return SignalBatch(frames, batch.lengths.roll(1).where(is_cut, batch.lengths), answers, weights)


class CausalClassifier(StepNetwork):
    """(B, K) scores for whole sequences: those at the last step of a network that reads forwards only."""

    def __init__(self, layout: Mapping[str, Any], span: int, answers: Head, settings: ClassifierSettings):
        super().__init__()
        self._is_sound = bool(layout.get("rate"))
        if self._is_sound:
            check_model_rate(layout["rate"])
        self.steps, self.answers = _Steps(layout["channels"], answers.size, settings, span), answers

    def forward(self, batch: SignalBatch) -> Tensor:
        return super().forward(batch)[batch.lengths - 1, torch.arange(batch.lengths.shape[0])]

    def loss(self, batch: SignalBatch) -> Loss:
        """Training also scores a random step of each second half, so that a stream knows the label early."""
        if not (self.training and self.steps.noise):
            return self.answers.loss(self(batch), batch.answers, batch.weights)
        frames, lengths = batch.frames, batch.lengths
        if self._is_sound:
            frames, lengths = varied_sound(frames, lengths, self.steps.noise)
        joined = _after_others(frames, lengths)
        scores, rows = super().forward(joined), torch.arange(len(lengths))
        early = (torch.rand(len(rows)) * lengths / 2).long()
        last, before = (
            self.answers.loss(scores[joined.lengths - 1 - back, rows], batch.answers, batch.weights)
            for back in (0, early)
        )
        return Loss(0.75 * last.total + 0.25 * before.total, last.terms)

    def example_calls(self, steps: int, rows: int) -> dict[str, tuple]:
        return {"forward": super().example_calls(steps, rows)["forward"]}


def _after_others(frames: Tensor, lengths: Tensor) -> SignalBatch:
    """Half of the sequences follow the end of another, as they do in a stream that is left running."""
    rows = torch.arange(len(lengths))
    others = rows.roll(1)
    leads = ((2 * torch.rand(len(rows)) - 1).relu() * lengths[others]).long()
    steps = torch.arange(int((leads + lengths).max()))[:, None] - leads
    sources = others.where(steps < 0, rows)
    return SignalBatch(frames[steps % lengths[sources], sources], leads + lengths)
