"""The report on a trained task and some data."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from gatewise.data.io.files import is_path
from gatewise.report.assembly import Example, checked_rows, report_page, sample_rows
from gatewise.report.page import Page, numbers
from gatewise.report.readings import Reading, quiet_view, recording, recurrent_layers
from gatewise.report.tasks.amounts import ForecasterView, RegressorView, score_findings
from gatewise.report.tasks.labels import ClassifierView, TaggerView
from gatewise.report.tasks.sequences import LanguageModelView, Seq2SeqView, TranscriberView
from gatewise.report.tasks.training import training_curves, training_findings
from gatewise.report.tasks.view import TaskView
from gatewise.tasks.kinds import load_estimator

_VIEWS: dict[str, type[TaskView]] = {
    "classifier": ClassifierView,
    "regressor": RegressorView,
    "tagger": TaggerView,
    "language_model": LanguageModelView,
    "forecaster": ForecasterView,
    "seq2seq": Seq2SeqView,
    "transcriber": TranscriberView,
}


@contextmanager
def _each_notice_once() -> Iterator[None]:
    """The data is read twice, for the scores and for the pictures."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        count = len(seen)
        seen.add(record.getMessage())
        return len(seen) > count

    log = logging.getLogger("gatewise")
    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)


def _readings(view: TaskView, row: int) -> dict[str, list[Reading]]:
    with recording(view.network) as found:
        view.network(view.batch(row))
    return {name: own for name, own in found.items() if view.shows(name)}


def _example(view: TaskView, row: int) -> Example:
    found = _readings(view, row).items()
    readings = {name: replace(own[0], tokens=view.tokens(row, name)) for name, own in found}
    influence, moved = view.influence(row, *next(iter(readings.items())))
    return Example(f"No. {row}, {view.title(row)}", readings, influence, moved)


def _usual_rows(view: TaskView) -> list[int]:
    """A typical one first, then the three worst and the best."""
    ranked = [row for row in view.worst(len(view.badness)) if view.examples.lengths[row]]
    ranked = [row for row in ranked if not np.isnan(view.badness[row])] or ranked
    return [ranked[len(ranked) // 2], *ranked[:3], ranked[-1]]


@_each_notice_once()
def task_report(
    source: Any,
    data: Any,
    targets: Any = None,
    *,
    rows: Iterable[int] | None,
    steps: slice | None,
    options: Mapping[str, Any],
) -> Page:
    model = load_estimator(source) if isinstance(source, str | PathLike) else source
    scores = model.evaluate(data, targets, **options)
    backtest = {name: options[name] for name in ("history", "windows") if options.get(name) is not None}
    settings = {name: value for name, value in options.items() if name not in ("history", "windows")}
    with model._using(data, settings) as chosen:
        view = _VIEWS[model.kind](model, data, targets, chosen, **backtest)
        lengths = view.examples.lengths
        sample: dict[str, list[Reading]] = defaultdict(list)
        for row in sample_rows(lengths):
            for name, own in _readings(view, row).items():
                sample[name] += filter(len, own)
        examples = [
            _example(view, row) for row in checked_rows(_usual_rows(view) if rows is None else rows, lengths)
        ]
    layers = {name: quiet_view(recurrent_layers(model.network)[name]) for name in sample}
    task = {
        "scores": {
            name: numbers(value)
            for name, value in scores.items()
            if not name.startswith(("seasonal_naive", "last_value"))
        },
        "pictures": view.pictures,
        "stride": model.schema.get("stride", 1),
        "training": training_curves(model.history),
    }
    findings = [*view.findings, *score_findings(scores), *training_findings(model.history)]
    title = type(model).__name__ + (f" on {Path(data).name}" if is_path(data) else "")
    inputs = [*model._inputs, *([Path(source).absolute()] if source is not model else [])]
    return report_page(title, layers, sample, examples, steps, findings, task, inputs)
