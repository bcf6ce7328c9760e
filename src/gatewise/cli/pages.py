"""The `inspect` and `lab` commands."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from gatewise.cli.commands import READING_OPTIONS, Data, Model
from gatewise.cli.options import given, with_overrides
from gatewise.cli.replacing import check_replaces_no_model
from gatewise.cli.terminal import say
from gatewise.errors import InputError
from gatewise.outputs import check_output

_Output = Annotated[Path, Option("--output", "-o", metavar="FILE", help="The HTML file to write.")]


@with_overrides(*READING_OPTIONS)
def inspect(
    model: Model,
    data: Data,
    output: _Output = Path("report.html"),
    examples: Annotated[
        str | None,
        Option(
            metavar="N,N", help="Whose gates to show, counted from 0.", show_default="typical, worst, best"
        ),
    ] = None,
    steps: Annotated[
        str | None, Option(metavar="FROM:TO", help="The steps in the heat maps.", show_default="all")
    ] = None,
    history: Annotated[Path | None, Option(metavar="FILE", help="As for evaluate.")] = None,
    windows: Annotated[int | None, Option(metavar="N", help="As for evaluate.")] = None,
    **options: Any,
) -> None:
    """Write a page that shows how a model learnt, where it errs, and its gates and gradients."""
    check_output(output, [model, data])
    check_replaces_no_model(output)
    rows, span = _example_numbers(examples), _step_range(steps)

    from gatewise.report.inspection import inspect

    page = inspect(
        model, data, examples=rows, steps=span, **given(options | {"history": history, "windows": windows})
    )
    page.save(output)
    for finding in page.data["findings"]:
        say(f"{finding['level']}: {finding['text']} {finding['advice']}".strip())
    say(f"wrote {output}")


def _example_numbers(text: str | None) -> list[int] | None:
    if text is None:
        return None
    if not re.fullmatch(r"[\d,،\s]+", text):
        raise InputError(f"--examples takes numbers such as 0,17,42, not {text!r}")
    return [int(number) for number in re.findall(r"\d+", text)]


def _step_range(text: str | None) -> slice | None:
    if text is None:
        return None
    if not (ends := re.fullmatch(r"(-?\d+)?:(-?\d+)?", text.replace(" ", ""))):
        raise InputError(f"--steps takes a range such as 100:300, not {text!r}")
    return slice(*(None if end is None else int(end) for end in ends.groups()))


def lab(
    output: _Output = Path("lab.html"),
    language: Annotated[str, Option(metavar="en|ar", help="The one it opens in; it holds both.")] = "en",
) -> None:
    """Write a page on which to watch gradients and gates at work, in English and Arabic."""
    from gatewise.report.lab import lab

    check_output(output)
    check_replaces_no_model(output)
    lab(language).save(output)
    say(f"wrote {output}")
