"""The forecaster's network: an ensemble of recurrent encoders, each with a decoder for the steps ahead.

Axes are those of `features`, and M members.
"""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.tasks.forecast.features import ForecastBatch, example_batch
from gatewise.tasks.forecast.schema import ForecastSchema
from gatewise.tasks.layers import locked_dropout, recurrent
from gatewise.tasks.settings import ForecasterSettings
from gatewise.tasks.signal.features import MAX_SCALED
from gatewise.tasks.signal.network import Scaling
from gatewise.training.objective import Loss, Network

_CATEGORY_SIZE, _DECODER_SIZE = 8, 32
# The losses of the interval and of the variance, beside that of the median or the mean.
_INTERVAL_WEIGHT, _VARIANCE_WEIGHT = 0.5, 0.05


def zero_linear(inputs: int, outputs: int) -> nn.Linear:
    layer = nn.Linear(inputs, outputs)
    nn.init.zeros_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class CovariateNetwork(Network):
    """A network that scales the covariates that are numbers, and has a vector for each category."""

    def __init__(self, schema: ForecastSchema) -> None:
        super().__init__()
        categories = [each["categories"] for each in schema["layout"]["covariates"]]
        self.widths = [1 if own is None else _CATEGORY_SIZE for own in categories]
        self.numeric = [column for column, own in enumerate(categories) if own is None]
        self.scaling = Scaling(len(self.numeric))
        self.categories = nn.ModuleDict(
            {
                str(column): nn.Embedding(len(own) + 1, _CATEGORY_SIZE, padding_idx=0)
                for column, own in enumerate(categories)
                if own is not None
            }
        )

    def measure(self, covariates: np.ndarray) -> None:
        self.scaling.measure(covariates[:, self.numeric])

    def encoded(self, values: Tensor, column: int) -> Tensor:
        """(..., width), from that covariate's values."""
        if str(column) in self.categories:
            return self.categories[str(column)](values.nan_to_num().long())
        place = self.numeric.index(column)
        scaled = (values - self.scaling.mean[place]) / self.scaling.deviation[place]
        return scaled.nan_to_num().clamp(-MAX_SCALED, MAX_SCALED)[..., None]


class Member(nn.Module):
    """The encoder reads a series' history. The decoder weighs simple forecasts anew for each step ahead."""

    def __init__(self, settings: ForecasterSettings, history: int, ahead: int, candidates: int) -> None:
        super().__init__()
        self.dropout = settings.dropout
        self.recurrent = recurrent(settings, history)
        self.context = nn.Linear(self.recurrent.output_size + history, _DECODER_SIZE)
        self.step = nn.Linear(ahead, _DECODER_SIZE, bias=False)
        self.hidden = nn.Linear(_DECODER_SIZE, _DECODER_SIZE)
        # An untrained network gives the base forecast.
        self.output = zero_linear(_DECODER_SIZE, 3 + candidates)

    def forward(self, history: Tensor, ahead: Tensor, candidates: Tensor) -> Tensor:
        """(O, H, B, 3): the location, and two logarithms of its spread."""
        states = locked_dropout(self.recurrent(history)[0], self.dropout, self.training)
        context = self.context(torch.cat([states, history], dim=2)[history.shape[0] - ahead.shape[0] :])
        hidden = (context[:, None] + self.step(ahead)).relu()
        outputs = self.output(self.hidden(hidden).relu()).float()
        location = outputs[..., :1] + (outputs[..., 3:] * candidates).sum(3, keepdim=True) / 2
        return torch.cat([location, outputs[..., 1:3]], dim=3)


class ForecastNetwork(CovariateNetwork):
    """Each member learns on its own, and a forecast is their mean."""

    def __init__(self, schema: ForecastSchema, settings: ForecasterSettings) -> None:
        super().__init__(schema)
        self.schema, self.dropout, self.is_amount = schema, settings.dropout, schema["family"] != "student-t"
        roles = [each["role"] for each in schema["layout"]["covariates"]]
        self.future = [column for column, role in enumerate(roles) if role == "future"]
        example = example_batch(schema, 1, 1)
        history = example.history.shape[-1] + example.sizes.shape[-1] + sum(self.widths)
        candidates = example.candidates.shape[-1]
        ahead = candidates + example.ahead.shape[-1] + 2 * sum(self.widths[column] for column in self.future)
        self.members = nn.ModuleList(
            Member(settings, history, ahead, candidates) for _ in range(schema["encoder"]["members"])
        )

    def forward(self, batch: ForecastBatch) -> Tensor:
        """(H, B, 3), in the batch's scale: the median less the base, and its distances to q0.1 and q0.9.

        For amounts: the mean, and twice the standard deviation.
        """
        return self._members(batch).mean(0)[-1]

    def loss(self, batch: ForecastBatch) -> Loss:
        is_known, targets = ~batch.targets.isnan(), batch.targets.nan_to_num()
        centre, below, above = self._members(batch).unbind(-1)
        if self.is_amount:
            # Each of these is least where the mean, or the variance, is right.
            targets = (targets + _scaled_base(batch)).clamp(min=0)
            spread = ((targets - centre.detach()) / below).square() + 2 * below.log()
            losses = centre - targets * centre.log() + _VARIANCE_WEIGHT * spread
        else:
            misses = targets - centre
            low, high = misses.detach() + below, misses.detach() - above
            interval = torch.maximum(0.1 * low, -0.9 * low) + torch.maximum(0.9 * high, -0.1 * high)
            losses = misses.abs() + _INTERVAL_WEIGHT * interval
        return Loss((losses.mean(0) * is_known).sum(), is_known.sum().item())

    def example_calls(self, steps: int, rows: int) -> dict[str, tuple]:
        return {"forward": (example_batch(self.schema, steps, rows),)}

    def _members(self, batch: ForecastBatch) -> Tensor:
        """(M, O, H, B, 3)."""
        sizes = batch.sizes
        if self.training and self.dropout:
            # Exact sizes would tell which window this is, and the network would learn its future by heart.
            sizes = sizes + self.dropout * torch.randn_like(sizes)
        covariates = [
            self.encoded(batch.covariates[..., column], column) for column in range(len(self.widths))
        ]
        future = [
            self.encoded(batch.future[..., at], column).flatten(3) for at, column in enumerate(self.future)
        ]
        history = torch.cat([batch.history, sizes, *covariates], dim=2)
        ahead = torch.cat([2 * batch.candidates / (2 + batch.candidates.abs()), batch.ahead, *future], dim=3)
        outputs = torch.stack([member(history, ahead, batch.candidates) for member in self.members])
        location, spreads = outputs[..., :1], outputs[..., 1:]
        if not self.is_amount:
            return torch.cat([location, (spreads + batch.log_width[..., None]).clamp(-10, 10).exp()], dim=4)
        mean = functional.softplus(8 * (location + _scaled_base(batch)[..., None])) / 8 + 1e-4
        # The mean's gradient comes from its own loss alone.
        deviation = mean.detach().sqrt() * spreads[..., :1].clamp(-5, 5).exp()
        return torch.cat([mean, deviation, deviation], dim=4)


def _scaled_base(batch: ForecastBatch) -> Tensor:
    return (batch.base / batch.scale).float().nan_to_num()
