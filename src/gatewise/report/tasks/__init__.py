"""The report on a trained task and some data."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from gatewise.data.io.files import is_path
from gatewise.nn.layer import Layer
from gatewise.report.assembly import Example, checked_rows, report_page, sample_rows
from gatewise.report.findings import FOR_POOR_TASKS, FOR_SOUND_TASKS, has_problem
from gatewise.report.layers import describe, layer_run, measure
from gatewise.report.page import Page
from gatewise.report.readings import Reading, quiet_view, recording, recurrent_layers
from gatewise.report.tasks.classification import ClassifierView
from gatewise.report.tasks.forecasts import ForecasterView
from gatewise.report.tasks.regression import RegressorView
from gatewise.report.tasks.scores import score_tiles
from gatewise.report.tasks.sequences import LanguageModelView, Seq2SeqView, TranscriberView
from gatewise.report.tasks.tagging import TaggerView
from gatewise.report.tasks.training import ending_findings, training_curves, with_training_findings
from gatewise.report.tasks.view import TaskView, linked_examples
from gatewise.tasks.kinds import load_estimator
from gatewise.training.devices import working_on

_VIEWS: dict[str, type[TaskView]] = {
    "classifier": ClassifierView,
    "regressor": RegressorView,
    "tagger": TaggerView,
    "language_model": LanguageModelView,
    "forecaster": ForecasterView,
    "seq2seq": Seq2SeqView,
    "transcriber": TranscriberView,
}


def _readings(view: TaskView, row: int) -> dict[str, list[Reading]]:
    with recording(view.network) as found:
        view.outputs(view.batch(row))
    return {name: own for name, own in found.items() if view.shows(name)}


def _layer_names(paths: Sequence[str]) -> dict[str, str]:
    """ "layer 2" for "steps.layers.1": the path of a task's module means nothing to its user."""
    names = [
        re.sub(r"(?:.*\.)?layers\.(\d+)", lambda found: f"layer {int(found[1]) + 1}", path) for path in paths
    ]
    names = [name.rpartition(".")[2] for name in names] if len(paths) > 1 else [""]
    if len(set(names)) < len(names):
        names = [f"layer {number + 1}" for number in range(len(paths))]
    return dict(zip(paths, names, strict=True))


def _example(view: TaskView, row: int, names: Mapping[str, str], layers: Mapping[str, Layer]) -> Example:
    found = _readings(view, row).items()
    readings = {path: replace(own[0], tokens=view.tokens(row, path)) for path, own in found}
    influence, moved = view.influence(row, *next(iter(readings.items())))
    runs = [layer_run(names[path], layers[path], reading) for path, reading in readings.items()]
    return Example(row, f"No. {row}, {view.title(row)}", runs, influence, moved)


def _usual_rows(view: TaskView) -> list[int]:
    """A typical one first, then the three worst and the best."""
    ranked = [row for row in view.worst(len(view.errors)) if view.examples.lengths[row]]
    ranked = [row for row in ranked if not np.isnan(view.errors[row])] or ranked
    return [ranked[len(ranked) // 2], *ranked[:3], ranked[-1]]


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
    results = model.results(data, targets, **options)
    with torch.no_grad(), working_on(model.settings.device):
        model.network.eval()
        view = _VIEWS[model.kind](model, results)
        lengths = view.examples.lengths
        sample: dict[str, list[Reading]] = defaultdict(list)
        for row in sample_rows(lengths):
            for name, own in _readings(view, row).items():
                sample[name] += filter(len, own)
        names = _layer_names(list(sample))
        layers = {path: quiet_view(recurrent_layers(model.network)[path]) for path in sample}
        chosen_rows = checked_rows(_usual_rows(view) if rows is None else rows, lengths)
        linked = [row for row in linked_examples(view.pictures) if lengths[row]]
        examples = [_example(view, row, names, layers) for row in dict.fromkeys([*chosen_rows, *linked])]
    healths = [health for path, name in names.items() for health in measure(name, layers[path], sample[path])]
    task = {
        "scope": view.scope(),
        "scores": score_tiles(results.scores, view.validation_scores()),
        "pictures": view.pictures,
        "stride": view.stride,
        "training": training_curves(model.history),
    }
    findings = with_training_findings(model.history, list(view.findings()))
    # The layers are blamed only for poor scores that the training run does not explain.
    is_unexplained = has_problem(findings) and not has_problem(ending_findings(model.history, is_poor=True))
    remedies = FOR_POOR_TASKS if is_unexplained else FOR_SOUND_TASKS
    title = type(model).__name__ + (f" on {Path(data).name}" if is_path(data) else "")
    inputs = [*model.files_read, *([Path(source).absolute()] if source is not model else [])]
    descriptions = [describe(name, layers[path]) for path, name in names.items()]
    return report_page(title, descriptions, healths, examples, steps, findings, remedies, task, inputs)
