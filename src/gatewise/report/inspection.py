"""`gatewise.inspect`, which picks the report by what it is given."""

from collections.abc import Iterable, Sequence
from os import PathLike
from typing import Any

import torch

from gatewise.report.modules import module_report
from gatewise.report.page import Page


@torch.inference_mode(False)
def inspect(
    model: Any,
    data: Any,
    /,
    *arguments: Any,
    tokens: Sequence[Any] | None = None,
    examples: Iterable[int] | None = None,
    steps: slice | None = None,
    **options: Any,
) -> Page:
    """Make a report on a network and some data: findings, each gate at each step, gradients and memory.

    As the last line of a notebook's cell, the page shows inline.

    Args:
        model: A recurrent layer, ours or torch's; a module that calls such layers or `scan`; or a trained
            task or its file.
        data, arguments, options: Those of a call of the module, or of the task's `evaluate`.
        tokens: Names for a module's steps: a list for each row, or one list for a single sequence.
        examples: The rows whose gates are shown, counted from 0.
        steps: A slice that narrows their maps, to see a long input step by step.

    Example:
        gatewise.inspect(layer, x, lengths=lengths, tokens=words).save("report.html")
    """
    if isinstance(model, torch.nn.Module):
        return module_report(model, (data, *arguments), options, tokens, examples, steps)
    if not (isinstance(model, str | PathLike) or hasattr(model, "history")):
        raise TypeError(
            f"inspect takes a torch module, a trained task or its file, not a {type(model).__name__}"
        )
    if tokens is not None:
        raise TypeError("a task finds its own tokens; leave out tokens=")
    # Only tasks need the data frame library.
    from gatewise.report.tasks import task_report

    return task_report(model, data, *arguments, rows=examples, steps=steps, options=options)
