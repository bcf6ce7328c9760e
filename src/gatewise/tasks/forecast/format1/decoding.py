"""Sample paths from the network of format 1. Axes: H steps ahead, B windows, P paths.

That release drew its paths from torch's generator, so these draws repeat its numbers.
"""

from collections.abc import Callable

import numpy as np

from gatewise.data.batches import MAX_BATCH_STEPS
from gatewise.extras import naming_extras
from gatewise.tasks.forecast.distributions import Sampled
from gatewise.tasks.forecast.format1.features import lag_batch
from gatewise.tasks.forecast.schema import ForecastSchema
from gatewise.tasks.forecast.windows import Windows
from gatewise.tasks.inference.runner import Runner
from gatewise.tasks.signal.features import MAX_SCALED

_PATHS_IN_A_BATCH = 4096

#: From a step's parameters, (3, B, P), to its scaled values.
Draw = Callable[[np.ndarray], np.ndarray]


def windows_in_a_batch(schema: ForecastSchema, paths: int) -> int:
    return min(_PATHS_IN_A_BATCH // paths, MAX_BATCH_STEPS // (schema["context"] + schema["horizon"]))


def own_lags(schema: ForecastSchema) -> list[int]:
    """Those at which the autoregressive layer reads a path's own residuals."""
    return [] if schema["direct"] else [lag for lag in schema["lags"] if lag < max(2, schema["horizon"])]


def _student_draws(seed: int) -> Draw:
    """Bailey's (1994) polar method. Paths come in mirrored pairs, which steadies their median."""
    # `torch.rand` takes the low 24 bits of this same Mersenne Twister.
    twister = np.random.RandomState(seed)

    def draw(parameters: np.ndarray) -> np.ndarray:
        location, scale, freedom = parameters
        windows, paths = location.shape
        bits = twister.randint(2**32, size=(2, windows, (paths + 1) // 2), dtype=np.uint32) & (2**24 - 1)
        angle, radius = bits.astype(np.float32) / 2**24
        side, depth = np.cos(2 * np.pi * angle), -2 * np.log1p(-radius)
        side, depth = np.hstack([side, -side])[:, :paths], np.hstack([depth, depth])[:, :paths]
        return location + scale * side * np.sqrt(freedom * np.expm1(depth / freedom))

    return draw


def _count_draws(seed: int, spread: np.ndarray) -> Draw:
    """torch draws these by rejection, which only torch can repeat."""
    with naming_extras("tasks"):
        import torch

    generator = torch.Generator().manual_seed(seed)

    def draw(parameters: np.ndarray) -> np.ndarray:
        mean, shape = (torch.from_numpy(own.copy()) for own in (parameters[0] * spread, parameters[1]))
        rates = torch._standard_gamma(shape, generator) / (shape / mean)
        return torch.poisson(rates, generator).numpy() / spread

    return draw


def sampled(
    runner: Runner, windows: Windows, schema: ForecastSchema, paths: int, seed: int, constants: np.ndarray
) -> Sampled:
    batch, lags, horizon = lag_batch(windows, schema), own_lags(schema), schema["horizon"]
    centre, spread = batch.centre[:, None], batch.spread[:, None]
    seed = int(np.random.SeedSequence([seed]).generate_state(1)[0])
    draw = _count_draws(seed, spread.astype(np.float32)) if schema["counts"] else _student_draws(seed)
    mean_path, summary, expected, *state = runner("begin", batch)
    state = [own.repeat(paths, axis=1) for own in state]
    # The row after the horizon stays zero, and stands for every step before it.
    residuals = np.zeros((horizon + 1, len(windows), paths), np.float32)
    for step in range(horizon):
        before = residuals[[max(step - lag, -1) for lag in lags]].reshape(len(lags), len(windows) * paths).T
        here, said = (each[step].repeat(paths, axis=0)[None] for each in (mean_path, summary))
        parameters, *state = runner("step", here, said, before[None], state)
        drawn = draw(parameters.reshape(3, len(windows), paths))
        residuals[step] = (drawn - expected[step, :, None]).clip(-MAX_SCALED, MAX_SCALED)
    residuals = residuals[:-1]
    median = np.sort(residuals, axis=2)[..., (paths - 1) // 2, None]
    values = (
        residuals + (schema["widening"] - 1) * (residuals - median) + expected[..., None]
    ) * spread + centre
    # A series that has gone below zero may do so again.
    is_above = batch.lags.min((0, 2))[:, None] * spread + centre >= -1e-5 * spread
    values = np.maximum(values, np.where(is_above & schema["never_negative"], 0, -np.inf))
    values = np.where(np.isnan(constants[:, None]), values, constants[:, None])
    return Sampled(values.round() if schema["counts"] else values, schema["counts"])
