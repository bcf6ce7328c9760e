"""The network of format 1, after DeepAR (Salinas et al. 2020). Axes are those of `features`."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.data.series.frequency import calendar_size
from gatewise.tasks.forecast.format1.decoding import own_lags
from gatewise.tasks.forecast.format1.features import LagBatch
from gatewise.tasks.forecast.network import CovariateNetwork, zero_linear
from gatewise.tasks.forecast.schema import ForecastSchema
from gatewise.tasks.layers import as_hx, as_states, locked_dropout, recurrent
from gatewise.tasks.settings import ForecasterSettings
from gatewise.tasks.signal.features import MAX_SCALED
from gatewise.training.objective import Loss, as_tensors

_SUMMARY_SIZE = 16
# A likelihood's gradient grows as a series gets more regular, and would drown that of the mean path.
_LIKELIHOOD_WEIGHT = 0.05


class AutoregressiveNetwork(CovariateNetwork):
    """The lower layers give a mean path for the whole horizon, from what is known at the origin.

    An autoregressive layer then reads a sample path's residuals, and gives the next step's distribution.
    A direct network lacks that layer, and draws each step on its own.
    """

    def __init__(self, schema: ForecastSchema, settings: ForecasterSettings) -> None:
        super().__init__(schema)
        self.lags, self.context, self.horizon = schema["lags"], schema["context"], schema["horizon"]
        self.dropout, self.usual_spread, self.counts = (
            settings.dropout,
            schema["usual_spread"],
            schema["counts"],
        )
        self.calendar_size = calendar_size(schema["cycles"])
        # Pairs of lags that are one step apart, whose differences are inputs too.
        self.later = [self.lags.index(lag) for lag in self.lags if lag + 1 in self.lags]
        others = self.calendar_size + sum(self.widths) + 3
        self.recurrent = recurrent(settings, 2 * len(self.lags) + len(self.later) + others)
        # The files know the mean path's weights by this name.
        self.course = zero_linear(self.recurrent.output_size, 1 + len(self.lags))
        self.summary = nn.Linear(self.recurrent.output_size, _SUMMARY_SIZE)
        self.own_lags, self.autoregressive, size = own_lags(schema), None, _SUMMARY_SIZE
        if self.own_lags:
            hidden_size = max(1, settings.hidden_size // 2)
            self.autoregressive = recurrent(
                settings, size + len(self.own_lags), hidden_size=hidden_size, num_layers=1
            )
            size += self.autoregressive.output_size
        self.output = zero_linear(size, 2 + len(self.own_lags))

    def forward(self, batch: LagBatch) -> Tensor:
        """(H, B, 3): the distribution's outputs over the horizon, given the true steps before each."""
        return self._teacher_forced(batch, *self._mean_path(batch))

    def loss(self, batch: LagBatch) -> Loss:
        is_known, targets = ~batch.targets.isnan(), batch.targets.nan_to_num()
        mean_path, summary = self._mean_path(batch)
        first, second, freedom = self._distribution(self._teacher_forced(batch, mean_path.detach(), summary))
        if self.counts:
            spread, mean = batch.spread.float(), self._expected(mean_path)
            counts = torch.distributions.NegativeBinomial(
                second, logits=(first * spread / second).log(), validate_args=False
            )
            losses, likelihood = mean - targets * mean.log(), counts.log_prob((targets * spread).clamp(min=0))
        else:
            student = torch.distributions.StudentT(freedom, first, second, validate_args=False)
            losses, likelihood = (mean_path - targets).abs(), student.log_prob(targets)
        return Loss(((losses - _LIKELIHOOD_WEIGHT * likelihood) * is_known).sum(), is_known.sum().item())

    def begin(self, batch: LagBatch) -> tuple[Tensor, ...]:
        """The mean path, its summary, its expected values, and the autoregressive layer's first state."""
        mean_path, summary = self._mean_path(batch)
        traced = self.autoregressive.traced_layers()[0] if self.autoregressive else None
        shapes = zip(traced.state_shapes, traced.step.initial, strict=True) if traced else ()
        state = [torch.full((1, summary.shape[1], *shape), value) for shape, value in shapes]
        return mean_path, summary, self._expected(mean_path), *state

    def step(
        self, mean_path: Tensor, summary: Tensor, residuals: Tensor, state: list[Tensor]
    ) -> tuple[Tensor, ...]:
        """One step's distribution, (3, 1, rows), and the next state."""
        outputs, state = self._outputs(mean_path, summary, residuals, state)
        return torch.stack(self._distribution(outputs)), *state

    def example_calls(self, steps: int, rows: int) -> dict[str, tuple]:
        def drawn(*shape: int) -> np.ndarray:
            return np.random.default_rng(rows).random(shape, np.float32)

        widths = len(self.lags), len(self.lags), self.calendar_size, len(self.widths)
        arrays = (drawn(self.context + self.horizon, rows, width) for width in widths)
        batch = LagBatch(*arrays, np.ones(rows), np.ones(rows), drawn(self.horizon, rows))  # type: ignore[call-arg]
        mean_path, summary, _, *state = (own.numpy(force=True) for own in self.begin(as_tensors(batch)))
        return {
            "begin": (batch,),
            "step": (mean_path[:1], summary[:1], drawn(1, rows, len(self.own_lags)), state),
        }

    def _expected(self, location: Tensor) -> Tensor:
        return (
            (functional.softplus(4 * location) / 4).clamp(max=MAX_SCALED) + 1e-4 if self.counts else location
        )

    def _distribution(self, outputs: Tensor) -> list[Tensor]:
        """A Student t's location, scale and degrees of freedom; or a negative binomial's mean and shape."""
        location, width, tails = outputs.unbind(-1)
        if self.counts:
            return [self._expected(location), (2 * width + 1).clamp(-5, 8).exp(), tails]
        return [location, (2 * width - 0.5).clamp(max=5).exp() + 1e-4, 2 + functional.softplus(4 * tails + 2)]

    def _mean_path(self, batch: LagBatch) -> tuple[Tensor, Tensor]:
        """The location at each step, (H, B), and what else the states say about it, (H, B, features)."""
        lags = batch.lags
        past = torch.cat([lags, 3 * lags.diff(dim=2)[..., self.later]], dim=2)
        past = locked_dropout(past, self.dropout, self.training)
        states, _ = self.recurrent(torch.cat([past, batch.known - 1, self._others(batch)], dim=2))
        states, lags = (
            locked_dropout(states[self.context :], self.dropout, self.training),
            lags[self.context :],
        )
        weights = self.course(states).float()
        last = batch.lags[self.context, :, :1]
        mean_path = last[:, 0] + weights[..., 0] + (weights[..., 1:] * (lags - last)).sum(2) / 2
        return mean_path, self.summary(states).tanh().float()

    def _teacher_forced(self, batch: LagBatch, mean_path: Tensor, summary: Tensor) -> Tensor:
        residuals = (batch.targets - self._expected(mean_path)).nan_to_num().clamp(-MAX_SCALED, MAX_SCALED)
        steps = torch.arange(self.horizon)[:, None] - torch.tensor(self.own_lags, dtype=torch.int64)
        before = functional.pad(residuals, (0, 0, 0, 1))[steps.clamp(min=-1)].transpose(1, 2)
        return self._outputs(mean_path, summary, before)[0]

    def _outputs(
        self, mean_path: Tensor, summary: Tensor, residuals: Tensor, state: Sequence[Tensor] = ()
    ) -> tuple[Tensor, list[Tensor]]:
        """`residuals` is (steps, rows, own lags)."""
        features, last = summary, []
        if self.autoregressive is not None:
            # A regular series errs by a hundredth of its spread, and a wild one by all of it.
            squashed = 2 * residuals / (residuals.abs() + 0.3)
            states, last = self.autoregressive(torch.cat([summary, squashed], dim=2), as_hx(state))
            features = torch.cat([summary, states.float()], dim=2)
        outputs = self.output(features).float()
        location = mean_path + (outputs[..., 2:] * residuals).sum(2)
        return torch.cat([location[..., None], outputs[..., :2]], dim=2), as_states(last)

    def _others(self, batch: LagBatch) -> Tensor:
        """The inputs besides the lags, (T, B, features)."""
        steps, rows = self.context + self.horizon, batch.lags.shape[1]
        sizes = torch.stack(
            [(batch.spread / self.usual_spread).log(), (batch.centre / batch.spread).asinh()], dim=1
        )
        sizes = sizes.float().clamp(-20, 20) / 4
        if self.training and self.dropout:
            # Exact sizes would tell which window this is, and the network would learn its future by heart.
            sizes = sizes + 1.5 * self.dropout * torch.randn_like(sizes)
        ahead = (torch.arange(steps) - self.context + 1).clamp(min=0) / self.horizon
        columns = [*self.numeric, *map(int, self.categories)]
        covariates = [self.encoded(batch.covariates[..., column], column) for column in columns]
        constant, ahead = sizes.expand(steps, -1, -1), ahead[:, None, None].expand(-1, rows, 1)
        return torch.cat([batch.calendar, *covariates, constant, ahead], dim=2)
