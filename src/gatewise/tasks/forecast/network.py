"""The forecaster's network, after DeepAR (Salinas et al. 2020). Axes: those of `Windows`, and P paths."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.data.series.frequency import calendar_size
from gatewise.tasks.forecast.distributions import NegativeBinomial, StudentT
from gatewise.tasks.forecast.windows import ForecastBatch
from gatewise.tasks.layers import as_hx, as_states, locked_dropout, recurrent
from gatewise.tasks.signal.network import MAX_SCALED, Scaling
from gatewise.training.objective import Loss, Network

_CATEGORY_SIZE = 8
_SUMMARY_SIZE = 16
# A likelihood's gradient grows as a series gets more regular, and would drown that of the course.
_LIKELIHOOD_WEIGHT = 0.05


class ForecastNetwork(Network):
    """The lower layers set a course for the whole horizon from what is known at the origin, weighing the lags
    anew at each step. An autoregressive layer then reads how far the path has strayed from that course, and
    gives the next step's distribution.

    Were it taught only the next step from the true last one, a network would lean on that value, and its own
    samples would lead it astray. A direct network lacks the upper layer, and draws each step on its own.
    """

    def __init__(self, schema: dict[str, Any], settings: Any) -> None:
        super().__init__()
        lags, self.context, self.horizon = list(schema["lags"]), schema["context"], schema["horizon"]
        self.noise, self.usual_spread = settings.dropout, schema["usual_spread"]
        self.widening, self.mirrors = float(schema["widening"]), schema["mirrors"]
        self.distribution: Any = NegativeBinomial if schema["counts"] else StudentT
        self.lowest = 0.0 if schema["never_negative"] else -math.inf
        categories = [each["categories"] for each in schema["layout"]["covariates"]]
        self.numeric = [index for index, own in enumerate(categories) if own is None]
        self.scaling = Scaling(len(self.numeric))
        self.categories = nn.ModuleDict(
            {
                str(index): nn.Embedding(len(own) + 1, _CATEGORY_SIZE, padding_idx=0)
                for index, own in enumerate(categories)
                if own is not None
            }
        )
        others = (
            calendar_size(schema["cycles"]) + len(self.numeric) + _CATEGORY_SIZE * len(self.categories) + 3
        )
        # Pairs of lags that are one step apart, whose differences are inputs too.
        self.later = [lags.index(lag) for lag in lags if lag + 1 in lags]
        self.recurrent = recurrent(settings, 2 * len(lags) + len(self.later) + others)
        self.course = _zero_linear(self.recurrent.output_size, 1 + len(lags))
        self.summary = nn.Linear(self.recurrent.output_size, _SUMMARY_SIZE)
        self.own_lags = [] if schema["direct"] else [lag for lag in lags if lag < max(2, self.horizon)]
        self.autoregressive, size = None, _SUMMARY_SIZE
        if self.own_lags:
            self.autoregressive = recurrent(
                settings,
                size + len(self.own_lags),
                hidden_size=max(1, settings.hidden_size // 2),
                num_layers=1,
            )
            size += self.autoregressive.output_size
        self.output = _zero_linear(size, 2 + len(self.own_lags))

    def forward(self, batch: ForecastBatch) -> Tensor:
        """The distribution's outputs over the horizon, given the true steps before each: (H, B, 3)."""
        return self._taught(batch, *self._course(batch))

    def loss(self, batch: ForecastBatch) -> Loss:
        if self.training and self.noise and self.mirrors:
            # Turned upside down at random, a short history cannot teach that its chance drift will go on.
            signs = 2.0 * torch.randint(2, batch.centre.shape) - 1
            batch = batch._replace(lags=batch.lags * signs[:, None], targets=batch.targets * signs)
        is_known, targets = ~batch.targets.isnan(), batch.targets.nan_to_num()
        course, summary = self._course(batch)
        likelihood = self.distribution.losses(
            self._taught(batch, course.detach(), summary), targets, batch.spread.float()
        )
        losses = self.distribution.course_losses(course, targets) + _LIKELIHOOD_WEIGHT * likelihood
        return Loss((losses * is_known).sum(), is_known.sum().item())

    def sample(self, batch: ForecastBatch, paths: int) -> Tensor:
        """(H, B, P) in the series' own units."""
        centre, spread = batch.centre[:, None], batch.spread[:, None]
        course, summary = self._course(batch)
        expected = self.distribution.expected(course)[..., None]
        # The row after the horizon stays zero, and stands for every step before it.
        strays = torch.zeros(self.horizon + 1, len(spread), paths)
        state: list[Tensor] = []
        for step in range(self.horizon):
            before = strays[[max(step - lag, -1) for lag in self.own_lags]].flatten(1).T
            here, said = (each[step].repeat_interleave(paths, dim=0)[None] for each in (course, summary))
            outputs, state = self._outputs(here, said, before[None], state)
            drawn = self.distribution.draw(outputs.view(-1, paths, 3), spread.float())
            strays[step] = (drawn - expected[step]).clamp(-MAX_SCALED, MAX_SCALED)
        strays = strays[:-1]
        if self.widening != 1:
            strays = torch.lerp(strays.median(2, keepdim=True).values, strays, self.widening)
        values = (strays + expected) * spread + centre
        # A series that has gone below zero may do so again.
        is_above = batch.lags.amin((0, 2))[:, None] * spread + centre >= -1e-5 * spread
        values = values.maximum(torch.where(is_above, self.lowest, -math.inf))
        return values.round() if self.distribution is NegativeBinomial else values

    def _course(self, batch: ForecastBatch) -> tuple[Tensor, Tensor]:
        """The location at each step, (H, B), and what else the states say about it, (H, B, features)."""
        lags = batch.lags
        past = torch.cat([lags, 3 * lags.diff(dim=2)[..., self.later]], dim=2)
        past = locked_dropout(past, self.noise, self.training)
        states, _ = self.recurrent(torch.cat([past, batch.known - 1, self._others(batch)], dim=2))
        states, lags = locked_dropout(states[self.context :], self.noise, self.training), lags[self.context :]
        weights = self.course(states).float()
        last = batch.lags[self.context, :, :1]
        course = last[:, 0] + weights[..., 0] + (weights[..., 1:] * (lags - last)).sum(2) / 2
        return course, self.summary(states).tanh().float()

    def _taught(self, batch: ForecastBatch, course: Tensor, summary: Tensor) -> Tensor:
        strays = (
            (batch.targets - self.distribution.expected(course)).nan_to_num().clamp(-MAX_SCALED, MAX_SCALED)
        )
        steps = torch.arange(self.horizon)[:, None] - torch.tensor(self.own_lags, dtype=torch.int64)
        before = functional.pad(strays, (0, 0, 0, 1))[steps.clamp(min=-1)].transpose(1, 2)
        return self._outputs(course, summary, before)[0]

    def _outputs(
        self, course: Tensor, summary: Tensor, strays: Tensor, state: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """`strays` is (steps, rows, own lags)."""
        features, last = summary, []
        if self.autoregressive is not None:
            states, last = self.autoregressive(torch.cat([summary, _squashed(strays)], dim=2), as_hx(state))
            features = torch.cat([summary, states.float()], dim=2)
        outputs = self.output(features).float()
        location = course + (outputs[..., 2:] * strays).sum(2)
        return torch.cat([location[..., None], outputs[..., :2]], dim=2), as_states(last)

    def _others(self, batch: ForecastBatch) -> Tensor:
        """The inputs besides the lags, (T, B, features)."""
        steps, rows = batch.lags.shape[:2]
        sizes = torch.stack(
            [(batch.spread / self.usual_spread).log(), (batch.centre / batch.spread).asinh()], dim=1
        )
        sizes = sizes.float().clamp(-20, 20) / 4
        if self.training and self.noise:
            # Exact sizes would tell which window this is, and the network would learn its future by heart.
            sizes = sizes + 1.5 * self.noise * torch.randn_like(sizes)
        constant = sizes.expand(steps, -1, -1)
        ahead = (torch.arange(steps) - self.context + 1).clamp(min=0) / self.horizon
        numbers = (
            self.scaling(batch.covariates[..., self.numeric]).nan_to_num().clamp(-MAX_SCALED, MAX_SCALED)
        )
        codes = batch.covariates.nan_to_num().long()
        vectors = [table(codes[..., int(index)]) for index, table in self.categories.items()]
        return torch.cat(
            [batch.calendar, numbers, *vectors, constant, ahead[:, None, None].expand(-1, rows, 1)], dim=2
        )


def _squashed(strays: Tensor) -> Tensor:
    """A regular series strays by a hundredth of its spread, and a wild one by all of it."""
    return 2 * strays / (strays.abs() + 0.3)


def _zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer
