"""A scan's maps and health, from its replay."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from gatewise.report.assembly import sample_rows, usual_rows
from gatewise.report.health import (
    MAX_GRADIENT_STEPS,
    NUDGED_STEPS,
    Health,
    affordable_steps,
    dead_units,
    first_half,
    gate_shares,
    nudge_size,
    saturated_units,
)
from gatewise.report.heat import Run, Trace, values_of
from gatewise.report.influence import influence_on_output
from gatewise.report.readings import by_unit
from gatewise.report.scans.replay import Replay, is_continuous, real_rows
from gatewise.report.scans.watching import NamingWatcher, Watcher, distinct

# Each takes a replay of its own.
_MOST_NUDGED_UNITS = 32


@contextmanager
def _same_draws() -> Iterator[None]:
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


class MeasuredScan:
    """Shows the carry, each sigmoid and tanh in the step, and the gates that come in through `xs`.

    Maps are kept for `rows`, or by default for the usual ones. Only the module's first recurrence has
    influences.
    """

    def __init__(self, name: str, replay: Replay, rows: Collection[int] | None, *, is_first: bool) -> None:
        self.name, self._replay, self.lengths = name, replay, replay.lengths.tolist()
        sample = sample_rows(self.lengths)
        shown = (
            usual_rows(self.lengths)
            if rows is None
            else [row for row in rows if 0 <= row < len(self.lengths)]
        )
        self._kept = list(dict.fromkeys([*sample, *shown]))
        with _same_draws():
            self._find_names()
        budget = min(replay.steps, affordable_steps(sum(state.numel() for state in replay.init)))
        first_ticks = [replay.steps - min(budget, most) for most in (MAX_GRADIENT_STEPS, NUDGED_STEPS)]
        with _same_draws():
            self._values, carries = self._record(first_ticks)
        with _same_draws():
            gradients = self._gradients(carries[first_ticks[0]], first_ticks[0], sample)
        values = {key: torch.cat([self._of_row(key, row) for row in sample]) for key in self._values}
        dead = dead_units(values[self._memory])
        health = Health(
            name,
            is_gated=False,
            is_top=True,
            lengths=[self.lengths[row] for row in sample],
            gradients=gradients,
            half_lives=self._half_lives(carries[first_ticks[1]], first_ticks[1]),
            saturated=saturated_units((values[key] for key in self._tanhs), len(dead)),
            dead=dead,
            gates=gate_shares({key: values[key] for key in self._others if key not in self._tanhs}),
            is_finite=all(values[state].isfinite().all() for state in self._states),
            is_scan=True,
        )
        self.healths, self.is_first, self._influences = [health], is_first, None
        if is_first and any(map(is_continuous, replay.xs)):
            self._influences = influence_on_output(_same_draws()(replay.last_output), *replay.xs[0].shape[:2])

    @property
    def description(self) -> str:
        shapes = (f"{key} ({' × '.join(map(str, shape)) or 1})" for key, shape in self._shapes.items())
        return f"{self.name}: carry {', '.join(shapes)}"

    def run(self, row: int) -> Run:
        # A tanh that is a state has its map already.
        values = {
            key: values_of(key, self._of_row(key, row), self._shapes.get(key))
            for key in self._values
            if key not in self._repeats
        }
        return Run(self.lengths[row], len(values), lambda: [Trace(self.name, values, self._memory)])

    def influence(self, row: int) -> np.ndarray | None:
        return None if self._influences is None else self._influences[: self.lengths[row], row]

    def _of_row(self, key: str, row: int) -> Tensor:
        return self._replay.in_time_order(self._values[key][:, self._kept.index(row)], row)

    def _find_names(self) -> None:
        replay = self._replay
        # Beside other inputs, one that stays within 0 and 1 is taken for a gate that was computed ahead.
        self._given_gates = [
            at
            for at, x in enumerate(replay.xs)
            if len(replay.xs) > 1 and x.is_floating_point() and not ((x < 0) | (x > 1)).any()
        ]
        old, inputs = replay.starting(replay.init, 0), replay.inputs(0)
        with NamingWatcher(len(self.lengths), Replay.call) as watcher:
            new, _ = replay.call(old, inputs)
        states = [watcher.name_of(new[at], old[at]) or "carry" for at in replay.floats]
        is_repeat = [any(each.result is state for state in new) for each in watcher.activations]
        others = [watcher.name_of(inputs[at]) or "input" for at in self._given_gates]
        others += [
            f"{watcher.activation_name(each)}{' again' * again}"
            for each, again in zip(watcher.activations, is_repeat, strict=True)
        ]
        names = distinct([*others, *states])
        self._others, self._states = names[: len(others)], names[len(others) :]
        computed = list(
            zip(self._others[len(self._given_gates) :], watcher.activations, is_repeat, strict=True)
        )
        self._tanhs = [key for key, each, _ in computed if each.function == "tanh"]
        self._repeats = [key for key, _, again in computed if again]
        self._shapes = {
            key: tuple(new[at].shape[1:]) for key, at in zip(self._states, replay.floats, strict=True)
        }
        self._memory = "c" if "c" in self._states else self._states[0]

    def _record(self, ticks: Sequence[int]) -> tuple[dict[str, Tensor], dict[int, list[Tensor]]]:
        """Each value as (ticks, kept rows, units), and the whole carry before each of `ticks`."""
        replay, kept = self._replay, torch.tensor(self._kept)
        found: dict[str, list[Tensor]] = {key: [] for key in (*self._others, *self._states)}
        carry, carries = replay.init, {}
        for tick in range(replay.steps):
            if tick in ticks:
                carries[tick] = carry
            carry, inputs = replay.starting(carry, tick), replay.inputs(tick)
            with Watcher(len(self.lengths)) as watcher:
                carry, _ = replay.call(carry, inputs)
            values = [inputs[at] for at in self._given_gates] + [each.result for each in watcher.activations]
            for key, value in zip(found, values + [carry[at] for at in replay.floats], strict=True):
                found[key].append(by_unit(value[kept], is_state=key in self._shapes))
        return {key: torch.stack(own) for key, own in found.items()}, carries

    @torch.enable_grad()
    def _gradients(self, carry: list[Tensor], first: int, sample: Sequence[int]) -> dict[str, np.ndarray]:
        """Of the last output, with random weights: its plain sum is constant after a softmax or a norm."""
        replay, states = self._replay, []
        for tick in range(first, replay.steps):
            carry, outputs = replay.advance(carry, tick)
            states.append([carry[at].requires_grad_() for at in replay.floats])
        last = torch.cat([real_rows(own) for own in outputs or states[-1]], 1)
        weights = torch.randn(last.shape[1], generator=torch.Generator().manual_seed(0)).to(last)
        sources = [state for own in reversed(states) for state in own]
        gradients = torch.autograd.grad(
            (last @ weights).sum().requires_grad_(), sources, materialize_grads=True
        )
        norms = torch.stack([real_rows(own)[sample].norm(dim=1) for own in gradients]).numpy(force=True)
        norms = norms.reshape(len(states), len(self._states), len(sample))[
            : max(self.lengths[row] for row in sample)
        ]
        is_before_start = np.arange(len(norms))[:, None] >= np.take(self.lengths, sample)
        return {
            key: np.ma.median(np.ma.masked_array(norms[:, at], is_before_start), axis=1).filled(np.nan)
            for at, key in enumerate(self._states)
        }

    def _half_lives(self, start: list[Tensor], first: int) -> np.ndarray:
        """In the longest row, for some units. The others are NaN."""
        replay, row = self._replay, int(np.argmax(self.lengths))
        memory = replay.floats[self._states.index(self._memory)]
        start = replay.starting(start, first)

        def path(carry: Sequence[Tensor]) -> Iterator[Tensor]:
            for tick in range(first, replay.steps):
                carry, _ = replay.call(
                    carry if tick == first else replay.starting(carry, tick), replay.inputs(tick)
                )
                yield carry[memory][row]

        with _same_draws():
            plain = [state.clone() for state in path(start)]
        size, found = nudge_size(start[memory][row]), np.full(self._values[self._memory].shape[2], np.nan)
        for unit in np.unique(np.linspace(0, len(found) - 1, _MOST_NUDGED_UNITS).round().astype(int)):
            nudged, left = [state.clone(memory_format=torch.contiguous_format) for state in start], []
            part = nudged[memory][row].view(len(found), -1)[unit].add_(size)
            with _same_draws():
                for state, unmoved in zip(path(nudged), plain, strict=True):
                    left.append((state - unmoved).norm().item() / (size * len(part) ** 0.5))
                    if left[-1] <= 0.5:
                        break
            found[unit] = first_half(np.array(left))
        return found
