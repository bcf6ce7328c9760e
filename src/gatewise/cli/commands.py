"""The commands."""

import json
import logging
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from gatewise.cli.options import given, with_overrides, with_settings
from gatewise.cli.replacing import check_replaces_no_model, check_replaces_only_a_model
from gatewise.cli.terminal import printable, say
from gatewise.errors import InputError
from gatewise.extras import naming_extras
from gatewise.outputs import StrPath, check_output, write_atomically
from gatewise.tasks.kinds import TASKS, Task, load_estimator
from gatewise.tasks.settings import OPTIONS

_INTERRUPTED_STATUS = 130
_BASELINES = ("seasonal_naive", "last_value")

app = typer.Typer(
    help="Train and run recurrent neural networks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
train = typer.Typer(help="Train a model on a file of examples.", no_args_is_help=True)
app.add_typer(train, name="train")

Data = Annotated[Path, Argument(metavar="DATA", help="A file of the kind that the model was trained on.")]
Model = Annotated[Path, Argument(metavar="MODEL", help="A file that `gatewise train` wrote.")]
Device = Annotated[str, Option(metavar="NAME", help="Where to compute, such as cpu or cuda:0.")]
READING_OPTIONS = [name for name, option in OPTIONS.items() if option.per_call]


def _add_training(task: Task) -> None:
    @train.command(
        task.command, help=f"{task.summary} Ctrl-C or SIGTERM stops early and keeps the best model so far."
    )
    @with_settings(fields(task.settings_type))
    def command(
        data: Annotated[Path, Argument(metavar="DATA", help=task.data)],
        output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
        valid: Annotated[
            Path | None, Option(metavar="FILE", help="Validation data.", show_default="a part of DATA")
        ] = None,
        resume: Annotated[bool, Option("--resume", help="Go on from MODEL.checkpoint.")] = False,
        start_from: Annotated[
            Path | None,
            Option(
                metavar="MODEL",
                help="Go on from a trained model; DATA may bring new words and labels.",
                show_default="afresh",
            ),
        ] = None,
        tensorboard: Annotated[
            Path | None,
            Option(metavar="FOLDER", help="Log the losses and scores for TensorBoard.", show_default=False),
        ] = None,
        **options: Any,
    ) -> None:
        inputs = [data, valid, start_from, options.get("vectors"), options["cell"].rpartition(":")[0]]
        with _training_for(output, filter(None, inputs)):
            model = task.estimator_type(**given(options))
            _train(model, data, output, tensorboard, valid=valid, resume=resume, start_from=start_from)


@contextmanager
def _training_for(output: Path, inputs: Iterable[StrPath]) -> Iterator[None]:
    """Only the first process of a run writes, so only its folder has to exist."""
    from gatewise.training.devices import fit_threads_to_quota
    from gatewise.training.distributed import joined
    from gatewise.training.earlier_work import locked

    def reserve() -> None:
        check_output(output, inputs)
        check_replaces_only_a_model(output)
        locks.enter_context(locked(output))

    fit_threads_to_quota()
    with ExitStack() as locks:
        joined().from_first(reserve)
        yield


def _train(model: Any, data: Path, output: Path, tensorboard: Path | None, **arguments: Any) -> None:
    from gatewise.cli.progress import say_outcome, shown_progress
    from gatewise.training.distributed import is_first
    from gatewise.training.earlier_work import destination
    from gatewise.training.interrupts import deferred_interrupts

    checkpoint = output.with_name(f"{output.name}.checkpoint")
    if not is_first():
        logging.getLogger("gatewise").setLevel(logging.ERROR)
        model.fit(data, checkpoint=checkpoint, **arguments)
        return
    with shown_progress(tensorboard) as progress:
        model.fit(data, progress=progress, checkpoint=checkpoint, **arguments)
    with deferred_interrupts():
        say_outcome(model.history)
        path, stop = destination(output, model.history), model.history.stop
        model.save(path)
    if stop == "diverged" and path != output:
        raise InputError(f"{output} is left as it was; the best weights of this run are in {path}")
    say(f"saved {path}" + f"; {output} is left as it was" * (path != output))
    if stop not in ("interrupted", "max_time"):
        checkpoint.unlink(missing_ok=True)
    elif checkpoint.exists():
        say(f"--resume goes on from {checkpoint}")
    if stop == "interrupted":
        raise typer.Exit(_INTERRUPTED_STATUS)


for _task in TASKS:
    _add_training(_task)


@app.command()
@with_overrides(*READING_OPTIONS)
def evaluate(
    model: Model,
    data: Data,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .csv, .tsv, .jsonl or .xlsx file for each example's result.",
            show_default=False,
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
    history: Annotated[
        Path | None, Option(metavar="FILE", help="For a forecaster: the series that DATA continues.")
    ] = None,
    windows: Annotated[
        int | None, Option(metavar="N", help="For a forecaster: the horizons in a rolling backtest.")
    ] = None,
    by_step: Annotated[
        bool, Option("--by-step", help="For a forecaster: also the scores at each step ahead.")
    ] = False,
    device: Device = "cpu",
    **options: Any,
) -> None:
    """Score a model on data whose answers are known."""
    options = given(options | {"history": history, "windows": windows, "by_step": by_step or None})
    if output is None:
        scores = load_estimator(model, device).evaluate(data, **options)
    else:
        estimator = load_estimator(model, device)
        from gatewise.data.io.writing import check_table_output, table_chunks

        check_table_output(output, filter(None, [model, data, history]))
        check_replaces_no_model(output)
        results = estimator.results(data, **options)
        write_atomically(output, table_chunks([results.table()], output))
        say(f"wrote {output}")
        scores = results.scores
    # JSON has no NaN, which stands for a score that these data leave undefined.
    defined = {name: value if math.isfinite(value) else None for name, value in scores.items()}
    print(json.dumps(defined) if as_json else _score_lines(scores))


def _score_lines(scores: Mapping[str, float]) -> str:
    """A forecaster's baselines stand beside its own scores, and each of its steps or targets has a row."""
    groups = [
        name.removesuffix("_rmse") for name in scores if re.fullmatch(r"(?s)(step|target)_.*_rmse", name)
    ]
    groups *= "seasonal_naive_rmse" in scores
    others = (*_BASELINES, *(("step_", "target_") if groups else ()))
    names = [name for name in scores if not name.startswith(others)]
    prefixes = [f"{each}_" for each in _BASELINES if f"{each}_{names[0]}" in scores]
    rows = [["", "model", *(prefix.replace("_", " ") for prefix in prefixes)]] if prefixes else []
    for name in names:
        keys = [prefix + name for prefix in ("", *prefixes)]
        rows.append([name, *(f"{scores[key]:.4f}" if key in scores else "" for key in keys)])
    rows += [[], ["", *names]] if groups else []
    for group in groups:
        rows.append(
            [printable(group.replace("_", " ", 1)), *(f"{scores[f'{group}_{name}']:.4f}" for name in names)]
        )
    return "\n".join("".join(f"{cell:<15} " for cell in row).rstrip() for row in rows)


@app.command()
@with_overrides(*READING_OPTIONS)
def predict(
    model: Model,
    data: Data,
    output: Annotated[
        Path | None,
        Option(
            "--output",
            "-o",
            metavar="FILE",
            help="A .csv, .tsv, .jsonl or .xlsx file to write; for a tagger, one like DATA.",
            show_default="standard output",
        ),
    ] = None,
    device: Device = "cpu",
    **options: Any,
) -> None:
    """Write a model's answers for DATA."""
    if output is not None:
        check_output(output, [model, data])
        check_replaces_no_model(output)
    from gatewise.tasks.inference.interpreter import interpreting_short_work

    with interpreting_short_work():
        content = load_estimator(model, device).predict_chunks(data, output, **given(options))
        if output is not None:
            write_atomically(output, content)
            say(f"wrote {output}")
        else:
            for chunk in content:
                typer.echo(printable(chunk.decode()) if sys.stdout.isatty() else chunk, nl=False)


@app.command()
def generate(
    model: Model,
    prompt: Annotated[str, Option(metavar="TEXT", help="The text to continue.")] = "",
    length: Annotated[int, Option(metavar="N", help="Tokens to write.")] = 200,
    temperature: Annotated[float, Option(help="Lower is safer; 0 takes the likeliest token.")] = 1.0,
    top_k: Annotated[
        int | None, Option(metavar="K", help="Draw from the K likeliest tokens.", show_default="all")
    ] = None,
    seed: Annotated[
        int | None, Option(help="The same seed gives the same text.", show_default="none")
    ] = None,
    suggest: Annotated[
        int | None, Option(metavar="N", help="Print the N likeliest next words instead.", show_default=False)
    ] = None,
) -> None:
    """Continue a text with a language model."""
    with naming_extras("serve"):
        from gatewise.tasks.lm.generation import Writer

    writer = Writer.load(model)
    if suggest is None:
        text = writer.generate(prompt, length, temperature=temperature, top_k=top_k, seed=seed)
    else:
        text = "\n".join(f"{word}\t{chance:.4f}" for word, chance in writer.suggest(prompt, suggest))
    typer.echo(printable(text) if sys.stdout.isatty() else text.encode(errors="replace"))


@app.command()
def convert(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="MODEL", help="The model file to write.")],
) -> None:
    """Write a model of an earlier format in the present one, which predicts without torch."""
    check_output(output, [model])
    check_replaces_only_a_model(output)
    load_estimator(model).save(output)
    say(f"wrote {output}")


@app.command()
def demo() -> None:
    """Train on a generated task that needs a long memory, and time our layers beside torch's."""
    from gatewise.cli.demo import run_demo

    run_demo()
