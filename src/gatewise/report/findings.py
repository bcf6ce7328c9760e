"""What the measurements say, in plain words, each with something to try."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from gatewise.report.health import Health
from gatewise.report.readings import Reading

VANISHED, EXPLODED = 1e-6, 1e3


Level = Literal["problem", "note", "fine"]


class Finding(NamedTuple):
    level: Level
    text: str
    #: What to try. Backticks mark code.
    advice: str = ""


FOR_LAYERS = {
    "not finite": "Look for NaN in the input and weights; lower the learning rate and clip gradients.",
    "vanishing": "Try `chrono={length}`, which starts the gates at memories up to that long.",
    "vanishing ungated": 'Try gates with long memories: `nn.Recurrent("gru", ..., chrono={length})`.',
    "exploding": "Clip with `torch.nn.utils.clip_grad_norm_`, and try `orthogonal=True`.",
    "short memory": "If the answer depends on distant steps, try `chrono={length}` or `forget_bias=3`.",
    "saturated": 'Standardise the input and lower the learning rate, or try the cell `"layernorm_lstm"`.',
    "dead": "Lower the learning rate; if they stay dead, a smaller `hidden_size` does the same work.",
}
_FOR_SCANS = {
    "not finite": FOR_LAYERS["not finite"],
    "vanishing ungated": "To learn from such distant steps, put the carry behind a gate that starts near 1.",
    "exploding": "Clip with `torch.nn.utils.clip_grad_norm_`, or normalise the carry.",
    "saturated": "Standardise the input, lower the learning rate, or normalise before the tanh.",
    "dead": "Lower the learning rate; if they stay dead, a smaller carry does the same work.",
}
FOR_POOR_TASKS = {
    "not finite": "Train again with a lower `--learning-rate`.",
    "vanishing": "If the answer depends on such distant steps, try `--cell lstm1997`, which never forgets.",
    "vanishing ungated": "Try `--cell lstm` or `--cell gru`.",
    "exploding": "Try a lower `--learning-rate`, or `--cell layernorm_lstm`.",
    "short memory": "If the answer depends on distant steps, try more `--epochs`, or `--cell lstm1997`.",
    "saturated": "Try a lower `--learning-rate`, or `--cell layernorm_lstm`.",
    "dead": "Try a lower `--learning-rate`; if they stay dead, a smaller `--hidden-size` does the same work.",
}
#: Networks that score well forget and saturate too, so that alone calls for no change.
FOR_SOUND_TASKS = {"not finite": FOR_POOR_TASKS["not finite"]}


def has_problem(findings: Iterable[Finding]) -> bool:
    return any(finding.level == "problem" for finding in findings)


def ranked(findings: Sequence[Finding]) -> list[Finding]:
    """The worst first. Beside a problem, nothing is called fine."""
    levels = ("problem", "note") if has_problem(findings) else ("note", "fine")
    return [finding for level in levels for finding in findings if finding.level == level]


def _largest_gradient(health: Health) -> np.ndarray:
    return np.max(list(health.gradients.values()), axis=0)


def _reach(health: Health) -> int:
    """The distance from which the gradient stays below `VANISHED`."""
    alive = np.flatnonzero(~(_largest_gradient(health) < VANISHED))
    return int(alive[-1]) + 1 if len(alive) else 0


def layer_findings(healths: Sequence[Health], remedies: Mapping[str, str]) -> Iterator[Finding]:
    """Each kind of trouble is told once, where it is worst. One that has no remedy is a mere note."""

    def finding(level: Level, health: Health, text: str, topic: str) -> Finding:
        text = f"In {health.name}, {text}" if len(healths) > 1 else text[0].upper() + text[1:]
        own = _FOR_SCANS if health.is_scan else remedies
        if topic not in own:
            return Finding("note", f"{text} That alone is no fault.")
        return Finding(level, text, own[topic].format(length=max(2, health.typical_length)))

    if broken := [health for health in healths if not health.is_finite]:
        yield finding("problem", broken[0], "the state holds NaN or infinite values.", "not finite")
        return
    shortest = min(
        (health for health in healths if health.is_top), key=lambda each: _reach(each) / each.typical_length
    )
    reach, length = _reach(shortest), shortest.typical_length
    steepest = max(healths, key=lambda health: np.nan_to_num(_largest_gradient(health), nan=np.inf).max())
    growth = np.nan_to_num(_largest_gradient(steepest), nan=np.inf, posinf=np.inf)
    vanishes = reach < min(length, len(_largest_gradient(shortest)))
    if growth.max() > EXPLODED:
        text = (
            f"the gradient explodes: it passes {EXPLODED:,.0f} after {(growth > EXPLODED).argmax():,} steps."
        )
        yield finding("problem", steepest, text, "exploding")
    if vanishes:
        text = f"the gradient falls below 1e-6 after {reach:,} steps; your sequences are {length:,} long."
        # The tasks' networks read every step's output, so they learn from all of a sequence even so.
        level: Level = "note" if remedies is FOR_POOR_TASKS and shortest.is_gated else "problem"
        yield finding(level, shortest, text, "vanishing" if shortest.is_gated else "vanishing ungated")
    elif growth.max() <= EXPLODED:
        yield Finding(
            "fine",
            f"The gradient neither vanishes nor explodes within {min(length, reach):,} steps.",
        )

    longest = max(healths, key=lambda health: health.half_lives.max())
    half_life = longest.half_lives.max()
    if not vanishes and longest.is_gated and half_life < longest.typical_length / 20:
        length = longest.typical_length
        text = f"the longest memory halves in {half_life:.1f} steps; your sequences are {length:,} long."
        yield finding("note", longest, text, "short memory")
    for topic, meaning in (("saturated", "they sit at the flat ends of tanh"), ("dead", "they never change")):
        worst = max(healths, key=lambda health: getattr(health, topic).mean())
        flags = getattr(worst, topic)
        if flags.mean() >= 0.1:
            text = f"{flags.sum()} of {len(flags)} units are {topic}: {meaning}."
            yield finding("problem" if flags.mean() >= 0.5 else "note", worst, text, topic)


def input_findings(sample: Sequence[Reading]) -> Iterator[Finding]:
    x = np.concatenate([reading.x.double().numpy(force=True) for reading in sample])
    if not np.isfinite(x).all():
        count = np.count_nonzero(~np.isfinite(x))
        yield Finding(
            "problem", f"The input holds NaN or infinite values ({count:,}).", "Fill or drop them first."
        )
    elif (sizes := np.sqrt(np.square(x).mean(0))).max() > 10:
        text = f"Input feature {sizes.argmax()} is about {sizes.max():,.0f} in size; gates work best near 1."
        yield Finding("problem", text, "Subtract each feature's mean and divide by its standard deviation.")
