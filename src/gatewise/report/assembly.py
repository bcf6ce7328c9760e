"""Puts a report's measurements, examples and findings together as a page."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gatewise.errors import InputError
from gatewise.nn.layer import Layer
from gatewise.report.findings import Finding, layer_findings, ranked
from gatewise.report.health import MAX_GRADIENT_STEPS, Health, measure
from gatewise.report.heat import MAX_COLUMNS, Resolution, binned, heat_maps, map_count, resolution
from gatewise.report.page import Page, numbers
from gatewise.report.readings import Reading
from gatewise.report.text import shortened, shown_tokens

MAX_EXAMPLES = 20
_SAMPLE_ROWS, _SAMPLE_STEPS = 64, 20_000
_CURVE_POINTS = 300


@dataclass(frozen=True)
class Example:
    number: int
    title: str
    #: By layer. The first is the one that `influence` is about.
    readings: Mapping[str, Reading]
    influence: np.ndarray
    #: What `influence` moved, to follow "How much each step moved".
    moved: str


def sample_rows(lengths: Sequence[int] | np.ndarray) -> list[int]:
    """Rows drawn at random, the same each time, that fit one padded batch."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(lengths))[:_SAMPLE_ROWS]
    if not len(rows):
        raise InputError("there is nothing to inspect: every sequence is empty")
    padded = np.maximum.accumulate(np.asarray(lengths)[rows]) * np.arange(1, len(rows) + 1)
    return rows[: max(1, np.count_nonzero(padded <= _SAMPLE_STEPS))].tolist()


def checked_rows(rows: Iterable[int], lengths: Sequence[int] | np.ndarray) -> list[int]:
    rows = list(dict.fromkeys(map(int, rows)))
    if not 1 <= len(rows) <= MAX_EXAMPLES:
        raise InputError(f"choose from 1 to {MAX_EXAMPLES} examples, not {len(rows):,}")
    for row in rows:
        if not 0 <= row < len(lengths):
            raise InputError(f"there is no example {row}; they are numbered from 0 to {len(lengths) - 1:,}")
        if not lengths[row]:
            raise InputError(f"example {row} is empty")
    return rows


def _span(steps: slice | None, length: int) -> range:
    """An example that ends before the chosen steps is shown whole."""
    if steps is not None and steps.step not in (None, 1):
        raise InputError("steps must be a slice without a stride, such as slice(100, 300)")
    return range(length)[steps or slice(None)] or range(length)


def _example(
    example: Example, layers: Mapping[str, Layer], steps: slice | None, limit: Resolution
) -> dict[str, Any]:
    first = next(iter(example.readings.values()))
    span = _span(steps, len(first))
    size = 1 if first.tokens and len(span) <= limit.columns else -(-len(span) // MAX_COLUMNS)
    cut = slice(span.start, span.stop)
    return {
        "number": example.number,
        "title": shortened(example.title),
        "influence": {
            "moved": shortened(example.moved),
            "start": span.start,
            "bin": size,
            "values": numbers(binned(example.influence[cut], size, np.add)),
            **shown_tokens(first.tokens[cut] if first.tokens and size == 1 else None),
        },
        "directions": [
            direction
            for name, reading in example.readings.items()
            for direction in heat_maps(name, layers[name], reading, _span(steps, len(reading)), limit)
        ],
    }


def _health(health: Health) -> dict[str, Any]:
    length = len(next(iter(health.gradients.values())))
    # Close together at first, where a vanishing gradient does all its falling.
    distances = (
        np.union1d(
            *(space(1, length, _CURVE_POINTS // 2).round() for space in (np.geomspace, np.linspace))
        ).astype(int)
        - 1
    )
    return {
        "name": health.name,
        "isGated": health.is_gated,
        "isTop": health.is_top,
        "length": health.typical_length,
        "distances": distances.tolist(),
        "gradients": {state: numbers(norms[distances]) for state, norms in health.gradients.items()},
        "halfLives": numbers(health.half_lives),
        "lasting": int(np.isinf(health.half_lives).sum()),
        "saturated": np.flatnonzero(health.saturated).tolist(),
        "dead": np.flatnonzero(health.dead).tolist(),
        "gates": {
            gate: [np.round(100 * share).astype(int).tolist() for share in shares]
            for gate, shares in health.gates.items()
        },
    }


def report_page(
    title: str,
    layers: Mapping[str, Layer],
    sample: Mapping[str, Sequence[Reading]],
    examples: Sequence[Example],
    steps: slice | None,
    findings: Iterable[Finding],
    remedies: Mapping[str, str],
    task: Mapping[str, Any] | None = None,
    inputs: Sequence[Path] = (),
) -> Page:
    """`task` holds a task's `scores`, `pictures` and `training` curves."""
    healths = [health for name, layer in layers.items() for health in measure(name, layer, sample[name])]
    found = ranked([*findings, *layer_findings(healths, remedies)])
    mapped = [(name, reading) for example in examples for name, reading in example.readings.items()]
    limit = resolution(
        [(map_count(layers[name]), len(_span(steps, len(reading)))) for name, reading in mapped],
        has_tokens=any(reading.tokens for _, reading in mapped),
    )
    first = next(iter(sample.values()))
    data = {
        "title": title,
        "layers": [_described(name, layer) for name, layer in layers.items()],
        "findings": [finding._asdict() for finding in found],
        "task": task,
        "examples": [_example(example, layers, steps, limit) for example in examples],
        "health": [_health(health) for health in healths],
        "sample": {"rows": len(first), "steps": sum(map(len, first)), "gradientSteps": MAX_GRADIENT_STEPS},
    }
    return Page(
        title,
        data,
        (
            "report.css",
            "report-pictures.js",
            "report-training.js",
            "report-maps.js",
            "report-examples.js",
            "report-health.js",
            "report.js",
        ),
        inputs,
    )


def _described(name: str, layer: Layer) -> str:
    parts = [
        f"{name}: {layer.cell.__name__}" if name else layer.cell.__name__,
        f"{layer.num_layers} × {layer.hidden_size} units"
        if layer.num_layers > 1
        else f"{layer.hidden_size} units",
    ]
    return ", ".join([*parts, "bidirectional"] if layer.bidirectional else parts)
