"""The report on a recurrent layer, or on any module that holds some."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from gatewise.errors import InputError
from gatewise.report.assembly import Example, checked_rows, report_page, sample_rows
from gatewise.report.findings import FOR_LAYERS, input_findings
from gatewise.report.influence import influence_on_last_output
from gatewise.report.page import Page
from gatewise.report.readings import Reading, quiet_view, recording, recurrent_layers
from gatewise.report.text import isolated

_USUAL_EXAMPLES = 4


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    modes = {part: part.training for part in module.modules()}
    try:
        module.eval()
        yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def _with_tokens(readings: list[Reading], tokens: Sequence[Any]) -> list[Reading]:
    """`tokens` has a sequence for each row, or is that of the only row. Padding may have tokens too."""
    is_flat = len(readings) == 1 and (len(tokens) != 1 or len(readings[0]) == 1)
    by_row = [tokens] if is_flat else tokens
    if len(by_row) != len(readings):
        raise InputError(f"tokens must have a list for each of the {len(readings)} rows, not {len(by_row)}")
    for row, (reading, own) in enumerate(zip(readings, by_row, strict=True)):
        if len(own) < len(reading):
            raise InputError(f"row {row} has {len(reading):,} steps and only {len(own):,} tokens")
    return [
        replace(reading, tokens=[str(token) for token in own[: len(reading)]])
        for reading, own in zip(readings, by_row, strict=True)
    ]


def module_report(
    module: torch.nn.Module,
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    tokens: Sequence[Any] | None,
    examples: Iterable[int] | None,
    steps: slice | None,
) -> Page:
    arguments = [_as_tensor(argument, module) for argument in arguments]
    with _evaluating(module), torch.no_grad(), recording(module) as readings:
        module(*arguments, **keywords)
    if not readings:
        raise InputError(
            f"this {type(module).__name__} calls no recurrent layer; one-step cells have no trace"
        )
    layers = {name: quiet_view(recurrent_layers(module)[name]) for name in readings}
    first = next(iter(layers))
    lengths = [len(reading) for reading in readings[first]]
    if tokens is not None:
        for name, own in readings.items():
            if list(map(len, own)) == lengths:
                readings[name] = _with_tokens(own, tokens)
    sample = {name: [own[row] for row in sample_rows(list(map(len, own)))] for name, own in readings.items()}
    shown = [
        Example(
            row,
            f"No. {row} {isolated(' '.join(readings[first][row].tokens or ()))}",
            {name: own[row] for name, own in readings.items() if len(own) == len(lengths) and len(own[row])},
            influence_on_last_output(layers[first], readings[first][row]),
            f"the last output of {first or 'the layer'}",
        )
        for row in checked_rows(
            np.flatnonzero(lengths)[:_USUAL_EXAMPLES] if examples is None else examples, lengths
        )
    ]
    return report_page(
        f"Inside this {type(module).__name__}",
        layers,
        sample,
        shown,
        steps,
        input_findings(sample[first]),
        FOR_LAYERS,
    )


def _as_tensor(value: Any, module: torch.nn.Module) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    weight = next(module.parameters(), torch.zeros(()))
    return torch.tensor(value, dtype=weight.dtype if value.dtype.kind == "f" else None, device=weight.device)
