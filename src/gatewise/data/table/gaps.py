"""How long a reading may stand in for the missing ones after it."""

from collections.abc import Callable

import numpy as np

from gatewise.data.ragged import Ragged
from gatewise.errors import InputError

_USUAL_MAX_GAP = 20
# A sensor that is read less often than the others may skip this many of its own turns.
_TURNS = 3


def check_gaps(missing: Ragged, max_gap: int | None, name: str, where: Callable[[int], str]) -> None:
    """`missing` marks the steps at which one input has no value. `where` gives a step's place."""
    marks = missing.values
    if not marks.any():
        return
    is_first = marks & ~np.append(False, marks[:-1])
    openers = missing.starts[missing.lengths > 0]
    is_first[openers] = marks[openers]
    firsts = np.flatnonzero(is_first)
    lengths = np.add.reduceat(marks, firsts, dtype=np.int64)
    if max_gap is None:
        intervals = np.diff(np.flatnonzero(~marks))
        own_turn = int(np.median(intervals)) if len(intervals) > 1 else 0
        max_gap = 0 if marks.all() else max(_USUAL_MAX_GAP, _TURNS * own_turn)
    if len(long := np.flatnonzero(lengths > max_gap)):
        raise InputError(
            f"{where(firsts[long[0]])}: {name} has no value for {lengths[long[0]]:,} steps from here; "
            f"fill them in, or let others stand in for them with --max-gap {lengths.max()}"
        )
