"""Puts a report's measurements, examples and findings together as a page."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gatewise.errors import InputError
from gatewise.report.findings import Finding, layer_findings, ranked
from gatewise.report.health import Health
from gatewise.report.heat import MAX_COLUMNS, Resolution, Run, binned, heat_maps, resolution
from gatewise.report.page import Page, numbers
from gatewise.report.text import shortened, shown_tokens

MAX_EXAMPLES, _USUAL_EXAMPLES = 20, 4
_SAMPLE_ROWS, _SAMPLE_STEPS = 64, 20_000
_CURVE_POINTS = 300
_ASSETS = (
    "report.css",
    *(f"report-{part}.js" for part in ("pictures", "training", "maps", "examples", "health")),
    "report.js",
)


@dataclass(frozen=True)
class Example:
    number: int
    title: str
    #: The first is the one that `influence` is about.
    runs: Sequence[Run]
    influence: np.ndarray | None
    #: What `influence` moved, to follow "How much each step moved".
    moved: str


def sample_rows(lengths: Sequence[int] | np.ndarray) -> list[int]:
    """Rows drawn at random, the same each time, that fit one padded batch."""
    rows = np.random.default_rng(0).permutation(np.flatnonzero(lengths))[:_SAMPLE_ROWS]
    if not len(rows):
        raise InputError("there is nothing to inspect: every sequence is empty")
    padded = np.maximum.accumulate(np.asarray(lengths)[rows]) * np.arange(1, len(rows) + 1)
    return rows[: max(1, np.count_nonzero(padded <= _SAMPLE_STEPS))].tolist()


def usual_rows(lengths: Sequence[int]) -> list[int]:
    return np.flatnonzero(lengths)[:_USUAL_EXAMPLES].tolist()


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


def _influence(example: Example, steps: slice | None, limit: Resolution) -> dict[str, Any] | None:
    if example.influence is None:
        return None
    tokens, span = example.runs[0].tokens, _span(steps, len(example.influence))
    size = 1 if tokens and len(span) <= limit.columns else -(-len(span) // MAX_COLUMNS)
    cut = slice(span.start, span.stop)
    return {
        "moved": shortened(example.moved),
        "start": span.start,
        "bin": size,
        "values": numbers(binned(example.influence[cut], size, np.add)),
        **shown_tokens(tokens[cut] if tokens and size == 1 else None),
    }


def _examples(examples: Sequence[Example], steps: slice | None) -> list[dict[str, Any]]:
    runs = [run for example in examples for run in example.runs]
    extents = [(run.maps, len(_span(steps, run.steps))) for run in runs]
    limit = resolution(extents, has_tokens=any(run.tokens for run in runs))
    return [
        {
            "number": example.number,
            "title": shortened(example.title),
            "influence": _influence(example, steps, limit),
            "directions": [
                maps for run in example.runs for maps in heat_maps(run, _span(steps, run.steps), limit)
            ],
        }
        for example in examples
    ]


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
        "rows": len(health.lengths),
        "steps": sum(health.lengths),
        "isCut": length < max(health.lengths),
        "units": len(health.dead),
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
    descriptions: Sequence[str],
    healths: Sequence[Health],
    examples: Sequence[Example],
    steps: slice | None,
    findings: Iterable[Finding],
    remedies: Mapping[str, str],
    task: Mapping[str, Any] | None = None,
    inputs: Sequence[Path] = (),
) -> Page:
    """`descriptions` are of the layers. `task` holds a task's `scores`, `pictures` and `training` curves."""
    data = {
        "title": title,
        "layers": descriptions,
        "findings": [each._asdict() for each in ranked([*findings, *layer_findings(healths, remedies)])],
        "task": task,
        "examples": _examples(examples, steps),
        "health": [_health(health) for health in healths],
    }
    return Page(title, data, _ASSETS, inputs)
