"""Check a captured model against its source on a few random frames, before it is trusted."""

from collections.abc import Callable, Sequence

import numpy as np

from gatewise.capture.tracker import FIRST, Tokens, Tracked, Tracker
from gatewise.runtime.model import Model, UnsupportedError
from gatewise.runtime.stream import ModelStream

# Of the largest value. Rounding stays far below this, and a wrong reading far above.
TOLERANCE = 2e-3


def check_against_source(
    model: Model,
    tracker: Tracker,
    frames: Tokens | Tracked,
    outputs: Sequence[Tracked],
    source: Callable[[np.ndarray], Sequence[np.ndarray]],
    calls: int,
    **inputs: float,
) -> None:
    """`source` takes an array like `frames`, gives arrays like `outputs`, and goes on from its last call."""
    generator = np.random.default_rng(0)
    grid = (tracker.places.reshape(1, -1) if tracker.grid is None else tracker.grid) - FIRST
    stream = ModelStream(model, grid.shape[1])
    for _ in range(1 if model.backward else calls):
        if isinstance(frames, Tokens):
            by_place = generator.integers(model.vocabulary, size=grid.size)
            given = by_place[frames.labels - FIRST]
        else:
            by_place = generator.standard_normal((grid.size, model.input_size), np.float32)
            given = by_place[frames.places - FIRST, frames.slots - frames.slots.min()]
        streamed = np.empty((grid.size, model.output_size), np.float32)
        streamed[grid], start = stream.run(by_place[grid], None, None, **inputs), 0
        for output, array in zip(outputs, source(given), strict=False):
            node, places = tracker.flattened(output)
            expected = array.transpose(tracker.features_last(output)).reshape(len(places), -1)
            error = np.abs(streamed[places - FIRST, start : start + node.width] - expected)
            finite, start = np.isfinite(expected), start + node.width
            if not (error[finite] <= TOLERANCE * np.abs(expected[finite]).max(initial=1e-3)).all():
                raise UnsupportedError(
                    f"on random frames a stream would differ from it by {error[finite].max():.2g}: it keeps "
                    "its state, or cuts its input, in a way that a stream cannot follow"
                )
