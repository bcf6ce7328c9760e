"""The report on a recurrent layer, or on any module that calls such layers or `scan`."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from gatewise.errors import InputError
from gatewise.report.assembly import Example, checked_rows, report_page, sample_rows, usual_rows
from gatewise.report.findings import FOR_LAYERS, input_findings
from gatewise.report.heat import Run
from gatewise.report.influence import influence_on_last_output
from gatewise.report.layers import describe, layer_run, measure
from gatewise.report.page import Page
from gatewise.report.readings import Reading, quiet_view, recording, recurrent_layers
from gatewise.report.scans import recording_scans
from gatewise.report.scans.measures import MeasuredScan
from gatewise.report.text import isolated


class _MeasuredLayer:
    """A layer with what it read, in the shape of a `MeasuredScan`."""

    def __init__(self, name: str, layer: torch.nn.Module, readings: list[Reading]) -> None:
        self.name, self._layer, self._readings = name, quiet_view(layer), readings
        self.description, self.lengths = describe(name, self._layer), [len(own) for own in readings]
        self.sample = [readings[row] for row in sample_rows(self.lengths)]
        self.healths = list(measure(name, self._layer, self.sample))

    def run(self, row: int) -> Run:
        return layer_run(self.name, self._layer, self._readings[row])

    def influence(self, row: int) -> np.ndarray:
        return influence_on_last_output(self._layer, self._readings[row])


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _tokens_by_row(tokens: Sequence[Any], lengths: Sequence[int]) -> list[list[str]]:
    """`tokens` has a sequence for each row, or is that of the only row. Padding may have tokens too."""
    is_flat = len(lengths) == 1 and (len(tokens) != 1 or lengths[0] == 1)
    by_row = [tokens] if is_flat else tokens
    if len(by_row) != len(lengths):
        raise InputError(f"tokens must have a list for each of the {len(lengths)} rows, not {len(by_row)}")
    for row, (length, own) in enumerate(zip(lengths, by_row, strict=True)):
        if len(own) < length:
            raise InputError(f"row {row} has {length:,} steps and only {len(own):,} tokens")
    return [[str(token) for token in own[:length]] for length, own in zip(lengths, by_row, strict=True)]


def _example(
    recurrences: Sequence[_MeasuredLayer | MeasuredScan], row: int, tokens: list[str] | None
) -> Example:
    first = recurrences[0]
    runs = [
        own.run(row)._replace(tokens=tokens if own.lengths == first.lengths else None)
        for own in recurrences
        if len(own.lengths) == len(first.lengths) and own.lengths[row]
    ]
    title, moved = (
        f"No. {row} {isolated(' '.join(tokens or ()))}",
        f"the last output of {first.name or 'the layer'}",
    )
    return Example(row, title, runs, first.influence(row), moved)


def module_report(
    module: torch.nn.Module,
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    tokens: Sequence[Any] | None,
    examples: Iterable[int] | None,
    steps: slice | None,
) -> Page:
    arguments = [_as_tensor(argument, module) for argument in arguments]
    examples = None if examples is None else list(map(int, examples))
    with (
        _evaluating(module),
        torch.no_grad(),
        recording(module) as readings,
        recording_scans(module, examples, lambda: not readings) as scans,
    ):
        module(*arguments, **keywords)
    layers = [_MeasuredLayer(name, recurrent_layers(module)[name], own) for name, own in readings.items()]
    recurrences: list[_MeasuredLayer | MeasuredScan] = (
        [*scans, *layers] if scans and scans[0].is_first else [*layers, *scans]
    )
    if not recurrences:
        raise InputError(
            f"this {type(module).__name__} calls neither a recurrent layer nor gatewise.scan; "
            "to see a loop over a one-step cell, write it as a scan"
        )
    first = recurrences[0]
    by_row = None if tokens is None else _tokens_by_row(tokens, first.lengths)
    rows = checked_rows(usual_rows(first.lengths) if examples is None else examples, first.lengths)
    return report_page(
        f"Inside this {type(module).__name__}",
        [own.description for own in recurrences],
        [health for own in recurrences for health in own.healths],
        [_example(recurrences, row, by_row[row] if by_row else None) for row in rows],
        steps,
        input_findings(first.sample) if isinstance(first, _MeasuredLayer) else (),
        FOR_LAYERS,
    )


def _as_tensor(value: Any, module: torch.nn.Module) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    weight = next(module.parameters(), torch.zeros(()))
    return torch.tensor(value, dtype=weight.dtype if value.dtype.kind == "f" else None, device=weight.device)
