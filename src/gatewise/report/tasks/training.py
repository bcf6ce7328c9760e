"""A training run's curves, and what they say."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gatewise.report.findings import Finding
from gatewise.report.heat import binned
from gatewise.report.page import numbers
from gatewise.training.history import MAX_GRADIENT_NORM, History

_POINTS = 300


def training_curves(history: History) -> dict[str, Any] | None:
    if not history.losses:
        return None
    losses, norms = np.array(history.losses), np.array(history.gradient_norms)
    size = -(-len(losses) // _POINTS)
    epochs = history.epochs[:: -(-len(history.epochs) // _POINTS) or 1]
    names = dict.fromkeys(name for epoch in epochs for name in epoch.validation)
    return {
        "steps": numbers(binned(np.arange(1.0, len(losses) + 1), size)),
        "loss": numbers(binned(losses, size)),
        "norm": numbers(binned(norms, size)),
        "largestNorm": numbers(binned(norms, size, np.maximum)),
        "threshold": MAX_GRADIENT_NORM,
        "clipped": numbers(np.mean(norms > MAX_GRADIENT_NORM)),
        "epochs": {
            "number": [epoch.number for epoch in epochs],
            "steps": [epoch.steps for epoch in epochs],
            "clipped": numbers([epoch.clipped for epoch in epochs]),
            "validation": {
                name: numbers([epoch.validation.get(name, np.nan) for epoch in epochs]) for name in names
            },
        },
        "best": history.best and {"number": history.best.number, "steps": history.best.steps},
    }


def training_findings(history: History) -> Iterator[Finding]:
    if history.stop == "diverged":
        yield Finding(
            "problem", "Training diverged: the loss stopped being a number.", "Try a lower `--learning-rate`."
        )
    if history.stop in ("max_time", "interrupted"):
        cause = "ran out of time" if history.stop == "max_time" else "was interrupted"
        yield Finding(
            "note",
            f"Training {cause} after {len(history.losses):,} steps.",
            "Go on with `--resume`, and a longer `--max-time` if you set one.",
        )
    if len(history.losses) < 10:
        return
    tenth = len(history.losses) // 10
    first, last = np.mean(history.losses[:tenth]), np.mean(history.losses[-tenth:])
    has_improved = history.best is not None and bool(history.best.validation) and history.best.number > 1
    if last > first - 0.02 * abs(first) and not has_improved:
        text = f"The training loss did not fall: it went from {first:.3g} to {last:.3g}."
        yield Finding(
            "note", text, "If the scores are poor, try another `--learning-rate` or more `--epochs`."
        )
    norms = np.array(history.gradient_norms)
    if (clipped := np.mean(norms > MAX_GRADIENT_NORM)) > 0.9 and np.median(norms) > 10 * MAX_GRADIENT_NORM:
        text = f"Clipping fired at {clipped:.0%} of the steps; the median norm was {np.median(norms):.3g}."
        yield Finding("note", text, "Try a larger `--batch-size` or a lower `--learning-rate`.")
    yield from _validation_findings(history)


def _validation_findings(history: History) -> Iterator[Finding]:
    name = next(
        (name for name in ("loss", "nats_per_token") if history.best and name in history.best.validation),
        None,
    )
    if name is None or history.best is None or len(history.epochs) < 2:
        return
    best, before, last = history.best, history.epochs[-2], history.epochs[-1]
    lowest, latest = best.validation[name], last.validation.get(name, np.nan)
    if latest > lowest + 0.1 * abs(lowest) and last.loss < best.loss:
        text = (
            f"The network overfits after epoch {best.number}: the validation loss rose from {lowest:.3g} to "
            f"{latest:.3g} while the training loss fell. The model keeps that epoch's weights."
        )
        yield Finding(
            "note", text, "More data helps most; else try a higher `--dropout` or a smaller `--hidden-size`."
        )
    elif history.stop == "epochs" and before.validation.get(name, np.nan) > latest + 0.02 * abs(latest):
        yield Finding(
            "note", "The validation loss was still falling at the last epoch.", "Try more `--epochs`."
        )
