"""`gatewise demo`: a task that only memory can solve, then our layers' speed beside torch's."""

import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pack_padded_sequence

from gatewise import nn
from gatewise.cli.progress import say_outcome, shown_progress
from gatewise.tasks.classify.estimator import Classifier

SHORTEST_LAG, LONGEST_LAG = 40, 60
_FILLERS = ["ash", "birch", "cedar", "elm", "fir", "larch", "maple", "oak", "pine", "yew"]
_BATCH, _STEPS, _HIDDEN = 32, 100, 64
_TIMING_ROUNDS, _CALLS_IN_A_ROUND = 5, 5


def which_came_first(count: int, rng: np.random.Generator) -> tuple[list[str], list[str]]:
    """Texts that hold "red" and "blue" once each, far apart, labelled with the earlier of the two.

    Both classes have the same words and the same n-grams, so counting them is no better than a coin.
    """
    texts, labels = [], []
    for _ in range(count):
        first, second = rng.permutation(["red", "blue"]).tolist()
        gaps = rng.integers([5, SHORTEST_LAG, 5], [30, LONGEST_LAG, 30], endpoint=True)
        before, between, after = (rng.choice(_FILLERS, gap) for gap in gaps)
        texts.append(" ".join([*before, first, *between, second, *after]))
        labels.append(first)
    return texts, labels


def run_demo() -> None:
    _train_and_reload()
    print(f"\nForward and backward: batch {_BATCH}, {_STEPS} steps, {_HIDDEN} units, ", end="")
    print(f"{torch.get_num_threads()} threads. Ragged lengths run from {_STEPS // 4} to {_STEPS}.")
    print(f"{'layer':<14}{'torch':>10}{'gatewise':>12}{'speed-up':>10}", flush=True)
    for name, ragged in (("LSTM", False), ("GRU", False), ("LSTM", True)):
        theirs, ours = _layer_milliseconds(name, ragged)
        title = f"{name}, ragged" if ragged else name
        print(f"{title:<14}{theirs:>7.1f} ms{ours:>9.1f} ms{theirs / ours:>9.1f}x", flush=True)


def _train_and_reload() -> None:
    print(f'Which came first, "red" or "blue"? They stand {SHORTEST_LAG} to {LONGEST_LAG} words apart.')
    print("Counting words or n-grams scores 0.5.", flush=True)
    rng = np.random.default_rng(0)
    training, test = which_came_first(3000, rng), which_came_first(1000, rng)
    with shown_progress() as progress:
        model = Classifier(epochs=5).fit(*training, progress=progress)
    if model.history.stop == "interrupted":
        raise KeyboardInterrupt
    say_outcome(model.history)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "demo.safetensors")
        model.save(path)
        accuracy = Classifier.load(path).evaluate(*test)["accuracy"]
    print(f"Saved and reloaded: accuracy {accuracy:.3f} on {len(test[0]):,} new texts.")


def _layer_milliseconds(name: str, ragged: bool) -> list[float]:
    """Median times of torch's layer and ours, with the same weights and input."""
    theirs, ours = getattr(torch.nn, name)(_HIDDEN, _HIDDEN), getattr(nn, name)(_HIDDEN, _HIDDEN)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(_STEPS, _BATCH, _HIDDEN, requires_grad=True)
    lengths = torch.linspace(_STEPS, _STEPS // 4, _BATCH).long()

    def run_theirs() -> torch.Tensor:
        return theirs(pack_padded_sequence(x, lengths))[0].data if ragged else theirs(x)[0]

    def run_ours() -> torch.Tensor:
        return ours(x, lengths=lengths if ragged else None)[0]

    # Taking turns spreads the machine's slow moments over both.
    rounds = [(_fastest_call(run_theirs), _fastest_call(run_ours)) for _ in range(_TIMING_ROUNDS)]
    return [1000 * statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def _fastest_call(forward: Callable[[], torch.Tensor]) -> float:
    seconds = []
    for _ in range(_CALLS_IN_A_ROUND):
        started = time.perf_counter()
        forward().sum().backward()
        seconds.append(time.perf_counter() - started)
    return min(seconds)
