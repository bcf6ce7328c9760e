"""A training run's curves, and what they say."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from gatewise.report.findings import Finding, has_problem
from gatewise.report.heat import binned
from gatewise.report.page import numbers
from gatewise.report.tasks.scores import described
from gatewise.training.history import MAX_GRADIENT_NORM, Epoch, History

_POINTS = 300
_LOSSES = ("loss", "nats_per_token")
# A run that was stopped within so many steps has hardly begun.
_FEW_STEPS = 200


def training_curves(history: History) -> dict[str, Any] | None:
    if not history.losses:
        return None
    losses, norms = np.array(history.losses), np.array(history.gradient_norms)
    size = -(-len(losses) // _POINTS)
    epochs = history.epochs[:: -(-len(history.epochs) // _POINTS) or 1]
    names = dict.fromkeys(name for epoch in epochs for name in epoch.validation)
    curves = {name: numbers([epoch.validation.get(name, np.nan) for epoch in epochs]) for name in names}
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
            "loss": next((curves[name] for name in _LOSSES if name in curves), None),
            "scores": [described(name) | {"values": curves[name]} for name in names if name not in _LOSSES],
        },
        "best": history.best and {"number": history.best.number, "steps": history.best.steps},
    }


def with_training_findings(history: History, of_scores: Sequence[Finding]) -> list[Finding]:
    """What the scores say and what the run does. Where it ended too soon, that is the one thing to mend."""
    is_poor = has_problem(of_scores)
    ending = ending_findings(history, is_poor=is_poor)
    if has_problem(ending):
        return [*ending, *(finding._replace(advice="") for finding in of_scores)]
    return [*of_scores, *ending, *(_causes(history) if is_poor else ()), *_overfitting(history)]


def _validation_loss(epoch: Epoch) -> float:
    return next((epoch.validation[name] for name in _LOSSES if name in epoch.validation), np.nan)


def _has_fallen(before: float, after: float) -> bool:
    return after < before - 0.02 * abs(before)


def _ends_of_loss(history: History) -> tuple[float, float]:
    tenth = max(1, len(history.losses) // 10)
    return float(np.mean(history.losses[:tenth])), float(np.mean(history.losses[-tenth:]))


def ending_findings(history: History, *, is_poor: bool) -> list[Finding]:
    """Whether training ended before it should have, given whether the scores are poor."""
    if history.stop == "diverged":
        text = "Training diverged: the loss stopped being a number."
        return [Finding("problem", text, "Try a lower `--learning-rate`.")]
    if not history.losses or history.stop == "converged":
        return []
    epochs, steps, (first, last) = history.epochs, len(history.losses), _ends_of_loss(history)
    is_improving = history.best == epochs[-1]
    if history.stop == "epochs":
        losses = [_validation_loss(epoch) for epoch in epochs[-2:]]
        is_falling = (
            _has_fallen(*losses)
            if len(epochs) > 1 and epochs[-1].validation
            else is_poor and _has_fallen(first, last)
        )
        text = f"The loss was still falling when training ended, after {steps:,} steps."
        advice = "Train for longer, with more `--epochs`."
        return (
            [Finding("problem" if is_poor else "note", text, advice)] if is_improving and is_falling else []
        )
    cause = "ran out of time" if history.stop == "max_time" else "was interrupted"
    text = f"Training {cause} after {steps:,} steps"
    is_early = steps < _FEW_STEPS and last > first / 4
    if not (is_improving or is_early):
        return [Finding("note", f"{text}. Its validation score had stopped improving by then.")]
    advice = "Train for longer: go on with `--resume`, and a longer `--max-time` if you set one."
    return [
        Finding("problem" if is_poor or is_early else "note", f"{text}, while it was still learning.", advice)
    ]


def _causes(history: History) -> Iterator[Finding]:
    """What in the run may explain poor scores."""
    if len(history.losses) < 10:
        return
    first, last = _ends_of_loss(history)
    if not _has_fallen(first, last):
        text = f"The training loss did not fall: it went from {first:.3g} to {last:.3g}."
        yield Finding("note", text, "Try another `--learning-rate`, or more `--epochs`.")
    norms = np.array(history.gradient_norms)
    if (clipped := np.mean(norms > MAX_GRADIENT_NORM)) > 0.9 and np.median(norms) > 10 * MAX_GRADIENT_NORM:
        text = f"Clipping fired at {clipped:.0%} of the steps; the median norm was {np.median(norms):.3g}."
        yield Finding("note", text, "Try a larger `--batch-size` or a lower `--learning-rate`.")


def _overfitting(history: History) -> Iterator[Finding]:
    if history.best is None:
        return
    best, last = history.best, history.epochs[-1]
    lowest, latest = _validation_loss(best), _validation_loss(last)
    if latest > lowest + 0.1 * abs(lowest) and last.loss < best.loss:
        text = (
            f"The network overfits after epoch {best.number}: the validation loss rose from {lowest:.3g} to "
            f"{latest:.3g} while the training loss fell. The model keeps that epoch's weights."
        )
        yield Finding(
            "note", text, "More data helps most; else try a higher `--dropout` or a smaller `--hidden-size`."
        )
