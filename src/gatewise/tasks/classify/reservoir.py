"""A classifier for small sets of sequences, which has almost nothing to train.

Frozen random recurrent layers read a sequence and its differences at each halving of the resolution, and a
ridge classifier reads statistics of their states. Axes: T steps, B sequences, C channels, K classes.
"""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gatewise.data.batches import in_batches
from gatewise.graph.cell import Input, State, cell
from gatewise.nn import Recurrent
from gatewise.ops import clip, maximum, minimum, relu, tanh
from gatewise.tasks.classify.ridge import calibrated_scale, fit_ridge
from gatewise.tasks.declared_sizes import check_within
from gatewise.tasks.layers import within
from gatewise.tasks.signal.features import SignalExamples
from gatewise.tasks.signal.network import Scaling
from gatewise.tasks.supervised.schema import Resolutions
from gatewise.training.weights import inherit

_UNITS, _MIXES = 16, 64
# The input's gain and the spectral radius of a nearly linear layer with a long memory, and of its opposite.
_DYNAMICS = ((0.25, 0.9), (1.0, 0.7))
_LONGEST, _SHORTEST = 512, 6
_SAMPLED_STEPS = 1 << 16
_SUM = State(_MIXES)
_STATISTICS = {
    **{"area": _SUM, "time": _SUM, "early_area": _SUM, "early_time": _SUM},
    **{"highest": State(_MIXES, -1e6), "lowest": State(_MIXES, 1e6)},
}


@cell(state={"h": State(), **_STATISTICS}, inputs={"share": Input(2)})
def echo_state(
    p: Any,
    x: Any,
    h: Any,
    area: Any,
    time: Any,
    early_area: Any,
    early_time: Any,
    highest: Any,
    lowest: Any,
    share: Any,
) -> Any:
    """An Elman step, with the area and the time that mixes of its units spend above zero, and their range.

    `share` is the step's weight in a plain mean, and in one that sets the start against the end.
    """
    h = tanh(p.linear("ih", x) + p.linear("hh", h, bias=False))
    z = p.linear("mix", h, size=_MIXES)
    # A steep ramp, since a step would turn rounding errors into jumps.
    above = clip(4 * z, 0, 1)
    return (
        h,
        area + share[0] * relu(z),
        time + share[0] * above,
        early_area + share[1] * relu(z),
        early_time + share[1] * above,
        maximum(highest, z),
        minimum(lowest, z),
    )


def suited_resolutions(lengths: np.ndarray) -> Resolutions:
    typical = float(np.median(lengths))
    skipped = int(np.ceil(np.log2(max(1, typical / _LONGEST))))
    return {"skipped": skipped, "count": 1 + int(np.log2(max(1, typical / 2**skipped / _SHORTEST)))}


class Reservoir(nn.Module):
    """Adds its scores to a share of those of a trained network."""

    scale: Tensor
    shift: Tensor
    network_share: Tensor

    def __init__(self, channels: int, classes: int, resolutions: Resolutions) -> None:
        super().__init__()
        check_within("number of halvings", resolutions["skipped"], 0, 32)
        self.resolutions = resolutions
        #: After `fit`: each example's class, and the one that a fit to the others gives it.
        self.cross_validated: tuple[np.ndarray, np.ndarray] | None = None
        count = resolutions["count"] * 2 * len(_DYNAMICS)
        self.layers = nn.ModuleList(
            Recurrent(echo_state, channels, _UNITS, bidirectional=True) for _ in range(count)
        )
        self.readout = nn.Linear(count * len(_STATISTICS) * 2 * _MIXES, classes)
        for weight in self.requires_grad_(False).readout.parameters():
            weight.zero_()
        for name, size in (("scale", 1), ("shift", classes), ("network_share", 1)):
            self.register_buffer(name, torch.zeros(size))

    def forward(self, x: Tensor, lengths: Tensor, network_scores: Tensor) -> Tensor:
        """(B, K), for scaled frames."""
        scores = self.readout(self.features(x, lengths))
        return self.scale * scores + self.shift + self.network_share * network_scores

    def features(self, x: Tensor, lengths: Tensor) -> Tensor:
        """(B, features), ordered by statistic."""
        found = [
            layer(view, lengths=steps, share=share)[1][1:]
            for layer, (view, steps, share, _) in zip(self.layers, self._views(x, lengths), strict=True)
        ]
        by_statistic = torch.cat([state for states in zip(*found, strict=True) for state in states])
        return by_statistic.transpose(0, 1).flatten(1)

    def _views(
        self, x: Tensor, lengths: Tensor
    ) -> Iterator[tuple[Tensor, Tensor, Tensor, tuple[float, float]]]:
        """For each layer: its input, the lengths, each step's share, and its dynamics."""
        skipped, count = self.resolutions["skipped"], self.resolutions["count"]
        for level in range(skipped + count):
            if level:
                x, lengths = _halved(x, lengths)
            if level >= skipped:
                place = (torch.arange(x.shape[0])[:, None] + 0.5) / lengths
                share = torch.stack([torch.ones_like(place), (np.pi * place).cos()], 2) / lengths[:, None]
                for view, dynamics in product((x, x - torch.cat([x[:1], x[:-1]])), _DYNAMICS):
                    yield view, lengths, share, dynamics

    def draw(self, examples: SignalExamples, scaling: Scaling, rng: np.random.Generator) -> None:
        """Draws the layers' weights, at the scale of a sample of the data."""
        longest = 2 * np.median(examples.lengths)
        rows = rng.permutation(np.flatnonzero(examples.lengths <= longest))
        batch = examples.batch(rows[: 16 + int(_SAMPLED_STEPS / longest)])
        views = self._views(scaling.bounded(torch.as_tensor(batch.frames)), torch.as_tensor(batch.lengths))
        for layer, (x, lengths, share, (gain, radius)) in zip(self.layers, views, strict=True):
            is_step = within(lengths, len(x))
            sizes = x[is_step].square().mean(0).sqrt().numpy(force=True).clip(min=1e-3)
            for suffix in ("_l0", "_l0_reverse"):
                matrix = rng.normal(size=(_UNITS, _UNITS))
                _fill(layer, "weight_hh" + suffix, matrix * radius / np.abs(np.linalg.eigvals(matrix)).max())
                entry = rng.normal(size=(_UNITS, len(sizes))) * gain / sizes / np.sqrt(len(sizes))
                _fill(layer, "weight_ih" + suffix, entry)
                _fill(layer, "bias_ih" + suffix, rng.normal(size=_UNITS) / 2)
            both = layer(x, lengths=lengths, share=share)[0][is_step].numpy(force=True)
            for suffix, states in zip(("_l0", "_l0_reverse"), np.hsplit(both, 2), strict=True):
                # Whitened, so that the weak directions of the states count as much as the strong.
                values, vectors = np.linalg.eigh(np.cov(states.T, bias=True))
                whitening = vectors / np.sqrt(values.clip(min=0) + 1e-3 * values.max() + 1e-8) @ vectors.T
                mixes = rng.normal(size=(_MIXES, _UNITS)) @ whitening
                _fill(layer, "weight_mix" + suffix, mixes)
                _fill(layer, "bias_mix" + suffix, -(mixes * rng.choice(states, _MIXES)).sum(axis=1))

    def fit(self, examples: SignalExamples, scaling: Scaling, class_weights: np.ndarray) -> None:
        """Adds to the readout what it has yet to learn of the examples, and weighs it against the network."""
        assert examples.answers is not None
        classes = examples.answers
        features = np.empty((len(classes), self.readout.in_features), np.float32)
        for rows, batch in in_batches(examples):
            x = scaling.bounded(torch.as_tensor(batch.frames))
            features[rows] = self.features(x, torch.as_tensor(batch.lengths)).numpy(force=True)
        weights = np.ones(len(classes))
        if examples.weights is not None:
            # A fit that passes through nearly every example ignores the classes' weights; `shift` has them.
            weights = examples.weights[:, 0] / class_weights[classes]
        before = self.readout(torch.as_tensor(features)).numpy(force=True)
        targets = np.eye(len(class_weights))[classes] - before
        ridge = fit_ridge(features.reshape(len(classes), 3, -1), targets, weights / weights.mean())
        self.readout.weight.add_(torch.as_tensor(ridge.weight))
        self.readout.bias.add_(torch.as_tensor(ridge.bias))
        left_out = before + ridge.left_out
        self.cross_validated = classes, left_out.argmax(axis=1)
        self.scale.fill_(calibrated_scale(left_out, classes, weights))
        # The nearer its errors come to those of guessing, the more say the network has.
        errors = np.average(left_out.argmax(axis=1) != classes, weights=weights)
        guessed = 1 - np.bincount(classes, weights).max() / weights.sum()
        share = 0.25 + 0.75 * min(1, errors / max(guessed, 1e-9)) ** 2
        self.network_share.fill_(share)
        # Both sides know how common each class is, which must count only once.
        priors = 1 + np.bincount(classes, weights * class_weights[classes], len(class_weights))
        _fill(self, "shift", np.log(class_weights.clip(min=1e-9)) - share * np.log(priors))


def fitted_reservoir(
    examples: SignalExamples,
    scaling: Scaling,
    class_weights: np.ndarray,
    earlier: Reservoir | None,
    rng: np.random.Generator,
) -> Reservoir:
    """A new one, or one that goes on from `earlier`."""
    resolutions = suited_resolutions(examples.lengths) if earlier is None else earlier.resolutions
    reservoir = Reservoir(len(scaling.mean), len(class_weights), resolutions).eval()
    if earlier is None:
        reservoir.draw(examples, scaling, rng)
    else:
        inherit(reservoir, earlier.state_dict())
    reservoir.fit(examples, scaling, class_weights)
    return reservoir


def _halved(x: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of each pair of steps. An odd last step is its own partner."""
    steps, rows = 2 * torch.arange((x.shape[0] + 1) // 2)[:, None], torch.arange(x.shape[1])
    first, second = (x[torch.minimum(steps + place, lengths - 1), rows] for place in (0, 1))
    return (first + second) / 2, (lengths + 1) // 2


def _fill(module: nn.Module, name: str, values: np.ndarray) -> None:
    getattr(module, name).copy_(torch.as_tensor(values))
