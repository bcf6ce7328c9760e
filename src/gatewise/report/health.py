"""The measures of a recurrence: gradient flow, memory half-lives, and saturated and dead units."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

MAX_GRADIENT_STEPS, NUDGED_STEPS = 10_000, 200
# A unit is saturated if a tanh of it is past this for this share of the steps.
_FLAT, _MOSTLY = 0.99, 0.9
# A measure that keeps every step's state keeps about so many numbers.
_MOST_NUMBERS, _FEWEST_STEPS = 1 << 25, 32


@dataclass(frozen=True)
class Health:
    """Of one layer and direction. Arrays have an entry for each unit, except `gradients`."""

    name: str
    is_gated: bool
    #: Whether no layer of its stack lies above it.
    is_top: bool
    #: Of the sequences that it was measured on.
    lengths: list[int]
    #: By state, then by distance from the last output: the median norm over the sequences that long.
    gradients: dict[str, np.ndarray]
    #: In steps, and infinite for a memory that does not fade.
    half_lives: np.ndarray
    saturated: np.ndarray
    dead: np.ndarray
    #: By gate, the shares of the steps at which it is below 0.1 and above 0.9.
    gates: dict[str, tuple[np.ndarray, np.ndarray]]
    is_finite: bool
    is_scan: bool = False

    @property
    def typical_length(self) -> int:
        return int(np.median(self.lengths))


def affordable_steps(state_size: int) -> int:
    """For how many steps a state of so many numbers can be kept."""
    return max(_FEWEST_STEPS, _MOST_NUMBERS // state_size)


def nudge_size(state: Tensor) -> float:
    return 0.01 * max(1.0, state.abs().max().item())


def _share(flags: Tensor) -> np.ndarray:
    return flags.double().mean(0).numpy()


def gate_shares(gates: Mapping[str, Tensor]) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    return {name: (_share(gate < 0.1), _share(gate > 0.9)) for name, gate in gates.items()}


def first_half(left: np.ndarray) -> float:
    """`left[t]` is the share that is left after t + 1 steps. Between steps it falls exponentially."""
    logs = np.log2(np.append(1, left).clip(min=1e-30))
    if not (logs <= -1).any():
        return np.inf if np.isfinite(logs).all() else np.nan
    after = int((logs <= -1).argmax())
    return after - 1 + (logs[after - 1] + 1) / (logs[after - 1] - logs[after])


def saturated_units(tanhs: Iterable[Tensor], units: int) -> np.ndarray:
    """Of results of tanh, each (steps, width), those count that have a value for each unit."""
    found = np.zeros(units, bool)
    for value in tanhs:
        if value.shape[1] == units:
            found |= _share(value.abs() > _FLAT) >= _MOSTLY
    return found


def dead_units(state: Tensor) -> np.ndarray:
    """Units whose state moves a thousand times less than the median unit's."""
    spread = state.amax(0) - state.amin(0)
    return ((spread <= max(1e-7, 1e-3 * spread.median().item())) & (len(state) > 1)).numpy()
