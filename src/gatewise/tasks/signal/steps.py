"""Series with an answer at each step: their windows, their split by unit or by time, and their outputs."""

from dataclasses import dataclass, replace

import numpy as np

from gatewise.data.batches import MAX_BATCH_STEPS, scoring_rows
from gatewise.data.ragged import Ragged
from gatewise.data.splitting import hold_out
from gatewise.tasks.inference.runner import Runner
from gatewise.tasks.signal.features import SignalBatch, is_answered, taken, where_scored

_FEWEST_UNITS_HELD_OUT = 2
_HELD_OUT_TIME = 0.15


@dataclass(frozen=True)
class StepExamples:
    """Stretches of series. The first `unscored` steps of each only warm up: their answers are hidden."""

    frames: np.ndarray
    answers: np.ndarray | None
    weights: np.ndarray | None
    starts: np.ndarray
    lengths: np.ndarray
    unscored: np.ndarray

    @classmethod
    def whole(
        cls, frames: Ragged, answers: np.ndarray | None = None, weights: np.ndarray | None = None
    ) -> "StepExamples":
        return cls(frames.values, answers, weights, frames.starts, frames.lengths, 0 * frames.lengths)

    def take(self, rows: np.ndarray) -> "StepExamples":
        return replace(
            self, starts=self.starts[rows], lengths=self.lengths[rows], unscored=self.unscored[rows]
        )

    def windows(self, size: int, warm_up: int, hop: int | None = None, after: int = 0) -> "StepExamples":
        """Windows that start every `hop` steps, by default half their size.

        Each has up to `warm_up` more steps before it, and `after` more behind it.
        """
        hop = hop or -(-size // 2)
        counts = -(-np.maximum(1, self.lengths - size + hop) // hop)
        windows = Ragged(np.arange(counts.sum()), counts)
        cuts = windows.steps * hop
        before = cuts.clip(max=warm_up)
        lengths = before + (self.lengths[windows.rows] - cuts).clip(max=size + after)
        return replace(
            self, starts=self.starts[windows.rows] + cuts - before, lengths=lengths, unscored=before
        )

    def batch(self, rows: np.ndarray) -> SignalBatch:
        places, is_scored = self.padded_places(rows)
        answers = None if self.answers is None else where_scored(is_scored, self.answers[places])
        return SignalBatch(
            self.frames.take(places, 0), self.lengths[rows], answers, taken(self.weights, places)
        )

    def padded_places(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """(T, B): where each step of a batch lies in `frames`, and whether it is scored."""
        lengths = self.lengths[rows]
        steps = np.arange(lengths.max())[:, None]
        is_scored = (steps >= self.unscored[rows]) & (steps < lengths)
        return self.starts[rows] + np.minimum(steps, lengths - 1), is_scored

    def places(self) -> np.ndarray:
        """Where the scored steps lie in `frames`."""
        counts = self.lengths - self.unscored
        steps = Ragged(np.arange(counts.sum()), counts).steps
        return np.repeat(self.starts + self.unscored, counts) + steps


def split_steps(series: StepExamples, rng: np.random.Generator) -> tuple[StepExamples, StepExamples | None]:
    """By unit if there are enough units, or else by time. No answer is on both sides."""
    assert series.answers is not None
    known = is_answered(series.answers)
    held = hold_out(range(len(series.lengths)), None, rng, _FEWEST_UNITS_HELD_OUT)
    if held.any():
        training, validation = series.take(np.flatnonzero(~held)), series.take(np.flatnonzero(held))
    else:
        # Counted in answers, which may stop long before the inputs do.
        answered = Ragged(known.max(axis=1), series.lengths).split()
        cuts = np.array([_first_held_out(np.flatnonzero(own), len(own)) for own in answered])
        training, validation = replace(series, lengths=cuts), replace(series, unscored=cuts)
    return (training, validation) if known[training.places()].any(axis=0).all() else (series, None)


def _first_held_out(answered: np.ndarray, length: int) -> int:
    count = int(_HELD_OUT_TIME * len(answered))
    return int(answered[-count]) if count else length


def step_outputs(run: Runner, series: StepExamples, size: int, window: int | None) -> np.ndarray:
    """(steps, size): the network's outputs, in the order of `series.frames`.

    A causal network, which has no `window`, reads each series from its start. Any other reads a long one in
    stretches, each with half a window on either side.
    """
    outputs = np.zeros((len(series.frames), size), np.float32)
    series = replace(series, answers=None, weights=None, unscored=0 * series.unscored)
    kept = 4 * window if window else MAX_BATCH_STEPS
    if window:
        pieces = series.windows(kept, window // 2, kept, window // 2)
    else:
        pieces = series.take(np.flatnonzero(series.lengths <= kept))

    def read_batch(rows: np.ndarray) -> None:
        places, is_kept = pieces.padded_places(rows)
        is_kept &= np.arange(len(places))[:, None] < pieces.unscored[rows] + kept
        outputs[places[is_kept]] = run("forward", pieces.batch(rows))[is_kept]

    def read_in_blocks(row: int) -> None:
        states: list[np.ndarray] = []
        end = series.starts[row] + series.lengths[row]
        for start in range(series.starts[row], end, kept // 4):
            block = slice(start, min(start + kept // 4, end))
            frames = series.frames[block, None]
            own, *states = run("advance", frames, states) if states else run("begin", frames)
            outputs[block] = own[:, 0]

    run.map(read_batch, scoring_rows(pieces))
    run.map(read_in_blocks, [] if window else np.flatnonzero(series.lengths > kept).tolist())
    return outputs
