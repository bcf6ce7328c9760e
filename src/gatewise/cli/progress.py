"""Shows training as it goes: a bar for the current epoch, and a line for each finished one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path

import rich.progress

from gatewise.cli.terminal import console, say
from gatewise.training.history import Epoch, History, Progress, Stop
from gatewise.training.tensorboard import tensorboard_log

_STOP_REASONS: dict[Stop, str] = {
    "epochs": "ran every epoch",
    "converged": "validation stopped improving",
    "callback": "the callback stopped it",
    "max_time": "reached the time limit",
    "interrupted": "interrupted",
    "diverged": "the loss diverged",
}


class _BarProgress(Progress):
    def __init__(self, bar: rich.progress.Progress, board: Progress) -> None:
        self._bar, self._board = bar, board
        self._task = bar.add_task("reading", total=None)

    def step(self, epoch: int, done: int, total: int) -> None:
        self._bar.update(self._task, description=f"epoch {epoch}", completed=done, total=total)

    def epoch(self, epoch: Epoch) -> None:
        self._board.epoch(epoch)
        validation = f"  validation: {_scores(epoch.validation)}" if epoch.validation else ""
        say(f"epoch {epoch.number:>2}  {epoch.seconds:5.1f} s  loss {epoch.loss:.4f}{validation}")


@contextmanager
def shown_progress(tensorboard: Path | None = None) -> Iterator[Progress]:
    columns = ("{task.description}", rich.progress.BarColumn(), rich.progress.TaskProgressColumn())
    hidden = not console().is_terminal
    with (
        nullcontext(Progress()) if tensorboard is None else tensorboard_log(tensorboard) as board,
        rich.progress.Progress(
            *columns, console=console(), transient=True, disable=hidden, redirect_stderr=False
        ) as bar,
    ):
        yield _BarProgress(bar, board)


def say_outcome(history: History) -> None:
    assert history.best is not None
    validation = f" (validation: {_scores(history.best.validation)})" if history.best.validation else ""
    say(f"{_STOP_REASONS[history.stop]}; kept epoch {history.best.number}{validation}")


def _scores(scores: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {value:.4f}" for name, value in scores.items())
