"""What a classifier of sensors or sound holds out to pick its best epoch."""

from zlib import crc32

import numpy as np

from gatewise.data.splitting import hold_out
from gatewise.tasks.signal.features import FEWEST_HELD_OUT, SignalExamples, taken
from gatewise.tasks.signal.steps import StepExamples, split_steps


def split_sequences(
    examples: SignalExamples, rng: np.random.Generator | None
) -> tuple[SignalExamples, SignalExamples | None]:
    """A tenth of each class, if that is enough. Copies of a sequence stay on one side."""
    if rng is None:
        return examples, None
    strata = examples.answers if np.ndim(examples.answers) == 1 else None  # type: ignore[arg-type]
    copies = (crc32(frames.tobytes()) for frames in examples.frames.split())
    held = hold_out(copies, strata, rng, FEWEST_HELD_OUT)
    return examples.take(np.flatnonzero(~held)), examples.take(np.flatnonzero(held))


def split_log(
    series: StepExamples, rng: np.random.Generator | None
) -> tuple[StepExamples, StepExamples | None]:
    """As for a regressor, unless that takes most of a label from training or has few changes of label.

    The rows of one run of a label are much alike, so a run counts as one example.
    """
    training, held = (series, None) if rng is None else split_steps(series, rng)
    if held is None:
        return series, None
    kept, spared = (taken(series.answers, part.places()) for part in (training, held))
    changes = (
        (spared[1:] != spared[:-1]).reshape(len(spared) - 1, -1).any(axis=1).sum() if len(spared) > 1 else 0
    )
    if changes < FEWEST_HELD_OUT:
        return series, None
    size = 1 + int(max(kept.max(), spared.max())) if kept.ndim == 1 else 0
    learnt, unseen = (
        np.nansum(part, axis=0) if part.ndim > 1 else np.bincount(part[part >= 0], minlength=size)
        for part in (kept, spared)
    )
    return (training, held) if (learnt >= unseen).all() else (series, None)
