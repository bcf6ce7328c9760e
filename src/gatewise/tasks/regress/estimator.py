"""`gatewise.Regressor`: one or more numbers for each sequence, or for each of its steps."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gatewise.capture.torch.chains import to_model
from gatewise.data.ragged import Ragged
from gatewise.data.signal.answers import answers_in_table, given_answers
from gatewise.data.signal.signals import Signals, read_signals
from gatewise.data.table import columns
from gatewise.data.table.cells import BLOCK_ROWS
from gatewise.data.table.offsets import large_offset, short_numbers
from gatewise.data.table.table import Table
from gatewise.errors import InputError
from gatewise.runtime.model import Model, UnsupportedError
from gatewise.tasks.estimator import Estimator
from gatewise.tasks.layers import locked_dropout, recurrent, within
from gatewise.tasks.regress.step_examples import StepExamples, split_steps
from gatewise.tasks.scores import regression_scores
from gatewise.tasks.settings import RegressorSettings
from gatewise.tasks.signal import network as signal_network
from gatewise.tasks.signal.network import PoolingNetwork, Scaling, SignalBatch, SignalExamples
from gatewise.training.objective import MAX_BATCH_STEPS, Loss, Network, Objective, epochs_for, in_batches

log = logging.getLogger("gatewise")

_USUAL_WINDOW = 96
# Series up to this long are learnt whole, so that the network can count from their start.
_LONGEST_WHOLE = 512
# In deviations. Beyond it, float32 has fewer than ten values to a deviation.
_MOST_STREAMED_OFFSET = 2**20


def _squared_errors(predicted: Tensor, answers: Tensor, scaling: Scaling) -> Loss:
    known = ~answers.isnan()
    errors = (predicted - answers.nan_to_num()) / scaling.deviation
    return Loss((errors * known).square().sum(), known.sum().item())


class SequenceRegressor(PoolingNetwork):
    def __init__(self, layout: dict[str, Any], stride: int, outputs: int, settings: Any) -> None:
        super().__init__(layout, stride, outputs, settings)
        self.answers = Scaling(outputs)

    def forward(self, batch: SignalBatch) -> Tensor:
        return super().forward(batch) * self.answers.deviation + self.answers.mean

    def loss(self, batch: SignalBatch) -> Loss:
        return _squared_errors(self(batch), batch.answers, self.answers)


class _Steps(nn.Module):
    """A least-squares line through the present inputs, and a recurrent layer that learns what it leaves."""

    def __init__(self, channels: int, outputs: int, settings: Any) -> None:
        super().__init__()
        self.noise = settings.dropout
        self.scaling, self.residuals = Scaling(channels), Scaling(outputs)
        self.register_buffer("slopes", torch.zeros(outputs, channels))
        self.recurrent = recurrent(settings, channels)
        self.output = nn.Linear(self.recurrent.output_size, outputs)
        self.correction = nn.Linear(channels, outputs, bias=False)
        for weight in (self.output.weight, self.output.bias, self.correction.weight):
            nn.init.zeros_(weight)

    def forward(self, frames: Tensor) -> Tensor:
        x = self.scaling(frames)
        return self._answers(x, locked_dropout(self.recurrent(x)[0], self.noise, self.training))

    def in_blocks(self, frames: np.ndarray) -> Iterator[np.ndarray]:
        """The answers for one long sequence, whose states would not fit in memory all at once."""
        state, size = None, MAX_BATCH_STEPS // 4
        for start in range(0, len(frames), size):
            x = self.scaling(torch.as_tensor(frames[start : start + size, None])).nan_to_num()
            states, state = self.recurrent(x, state)
            yield self._answers(x, states)[:, 0].numpy(force=True)

    def _answers(self, x: Tensor, states: Tensor) -> Tensor:
        rest = (self.output(states) + self.correction(x)) * self.residuals.deviation
        return functional.linear(x, self.slopes) + rest + self.residuals.mean  # type: ignore[arg-type]

    def measure(self, frames: np.ndarray, answers: np.ndarray) -> None:
        self.scaling.measure(frames)
        x = self.scaling(torch.as_tensor(frames)).nan_to_num().cpu().double().numpy()
        slopes = np.zeros((answers.shape[1], x.shape[1]))
        for slope, answer in zip(slopes, answers.T, strict=True):
            known = ~np.isnan(answer)
            centred = x[known] - x[known].mean(axis=0)
            # The penalty matters only where there are hardly more rows than channels.
            gram = centred.T @ centred + x.shape[1] * np.eye(x.shape[1]) / 10
            slope[:] = np.linalg.solve(gram, centred.T @ answer[known])
        self.get_buffer("slopes").copy_(torch.as_tensor(slopes))
        self.residuals.measure(answers - x @ slopes.T)


class StepRegressor(Network):
    """(T, B, K) answers, each from the inputs up to its step."""

    def __init__(self, channels: int, outputs: int, settings: Any) -> None:
        super().__init__()
        self.steps = _Steps(channels, outputs, settings)

    def forward(self, batch: SignalBatch) -> Tensor:
        is_known = within(batch.lengths, len(batch.frames))[..., None] & ~batch.frames.isnan()
        return self.steps(batch.frames.where(is_known, self.steps.scaling.mean))

    def loss(self, batch: SignalBatch) -> Loss:
        return _squared_errors(self(batch), batch.answers, self.steps.residuals)


class _InOwnUnits(nn.Module):
    """Takes the large offsets off the inputs, and puts those of the answers back."""

    def __init__(self, steps: _Steps, inputs: list[float], answers: list[float]) -> None:
        super().__init__()
        self.steps = steps
        self.inputs, self.answers = (
            nn.Buffer(steps.residuals.mean.new_tensor(own)) for own in (inputs, answers)
        )

    def forward(self, frames: Tensor) -> Tensor:
        return self.steps(frames - self.inputs) + self.answers


class _Rows(NamedTuple):
    signals: Signals
    #: (sequences, K), or (steps, K) in the order of the frames.
    answers: np.ndarray
    are_steps: bool


class Regressor(Estimator):
    """model = Regressor(target="flow").fit("river.csv")     # or fit(arrays, numbers)

    model.predict("rain.csv")      # a number for each row, or for each sequence; (n, targets) for several
    model.evaluate("test.csv")     # {"rmse": ..., "mae": ..., "r2": ...}
    """

    kind, settings_type = "regressor", RegressorSettings

    def causal_network(self) -> Model:
        """Frames hold the inputs in the order of training; outputs are in the answers' own units."""
        if not self.schema["per_step"]:
            return super().causal_network()
        steps, layout = self.network.steps, self.schema["layout"]
        offsets = layout.get("offsets", [0.0] * layout["channels"]), self._offsets.tolist()
        if not np.concatenate(offsets).any():
            return to_model(steps, layout["channels"])
        explained = steps.slopes.norm(dim=1)
        deviations = torch.cat([steps.scaling.deviation, steps.residuals.deviation + explained]).numpy(
            force=True
        )
        if (np.abs(np.concatenate(offsets)) > _MOST_STREAMED_OFFSET * deviations).any():
            raise UnsupportedError(
                "a stream's float32 cannot hold this Regressor's inputs or answers, which vary little around "
                "a large number; subtract that number before training"
            )
        return to_model(_InOwnUnits(steps, *offsets), layout["channels"])

    @property
    def _offsets(self) -> np.ndarray:
        """The network's answers lack these."""
        return np.array(self.schema.get("offsets", [0.0] * self.schema["outputs"]))

    def _objective(self, data: Any, targets: Any, valid: Any, rng: np.random.Generator) -> Objective:
        rows = self._read_answered(data, targets, self.settings)
        signals, names = rows.signals, [rows.signals.table.names[column] for column in rows.signals.targets]
        self.schema = {
            "layout": signals.layout,
            "targets": names,
            "outputs": rows.answers.shape[1],
            "offsets": list(map(large_offset, rows.answers.T)),
            "per_step": rows.are_steps,
        }
        log.info("learning an answer for each %s", "step" if rows.are_steps else "sequence")
        prepare = self._step_objective if rows.are_steps else self._sequence_objective
        training, validation = prepare(self._as_examples(rows), valid is not None, rng)
        if valid is not None:
            validation = self._given_validation(valid)
        return Objective(
            self.network, training, validation, self.settings.batch_size, self._validation_scores
        )

    def _sequence_objective(self, examples: SignalExamples, has_valid: bool, rng: Any) -> tuple[Any, Any]:
        # Such sequences are often windows cut in order from one recording, so the last ones are held out.
        count = len(examples.lengths)
        spared = 0 if has_valid or count < 200 else min(count // 10, 5000)
        training = examples.take(np.arange(count - spared))
        self.settings = signal_network.suited_settings(
            self.settings.filled(dropout=0.1), self.schema["layout"], count
        )
        self.schema["stride"] = signal_network.suited_stride(self.schema["layout"], training.lengths)
        self._network = self._build()
        self.network.encoder.scaling.measure(training.frames.values)
        self.network.answers.measure(training.answers)
        return training, examples.take(np.arange(count - spared, count))

    def _step_objective(self, series: StepExamples, has_valid: bool, rng: Any) -> tuple[Any, Any]:
        training, validation = (series, None) if has_valid else split_steps(series, rng)
        longest, places = int(training.lengths.max()), training.places()
        settings = self.settings.filled(
            hidden_size=64, dropout=0.1, window=longest if longest <= _LONGEST_WHOLE else _USUAL_WINDOW
        )
        windows = training.windows(settings.window)
        count = len(windows.lengths)
        settings = settings.filled(batch_size=int(np.clip(count // 16, 4, 64)))
        self.settings = settings.filled(epochs=epochs_for(1500, count, settings.batch_size, 10, 300))
        self._network = self._build()
        self.network.steps.measure(series.frames[places], series.answers[places])
        return windows, validation

    def _build(self) -> Any:
        layout, outputs = self.schema["layout"], self.schema["outputs"]
        if self.schema["per_step"]:
            return StepRegressor(layout["channels"], outputs, self.settings)
        return SequenceRegressor(layout, self.schema["stride"], outputs, self.settings)

    def _read_answered(self, data: Any, given: Any, chosen: Any) -> _Rows:
        def find_targets(table: Table, taken: list[int | None]) -> list[int]:
            if given is not None:
                return []
            if named := columns.all_named(table, chosen.target or self.schema.get("targets")):
                return named
            usual = columns.usually_named(table, columns.TARGET_NAMES, *taken)
            return [
                columns.only(
                    table, columns.others(table, *taken) if usual is None else [usual], "answer", "--target"
                )
            ]

        signals = read_signals(data, self._reading(chosen), self.schema.get("layout", {}), find_targets)
        if given is None:
            answers, are_steps = answers_in_table(signals, self.schema.get("per_step"))
        else:
            answers, are_steps = given_answers(signals, given)
        if self.schema and (are_steps, answers.shape[1]) != (self.schema["per_step"], self.schema["outputs"]):
            each = "step" if self.schema["per_step"] else "sequence"
            raise InputError(
                f"the model gives {self.schema['outputs']} numbers for each {each}, and the answers do not"
            )
        is_empty = np.isnan(answers).all(axis=0)
        if is_empty.all() or (is_empty.any() and not self.schema):
            raise InputError(f"{signals.table.source} has no value for a column of answers")
        if missing := np.isnan(answers).sum():
            log.info("%s answers are missing, and count for nothing", f"{missing:,}")
        return _Rows(signals, answers, are_steps)

    def _as_examples(self, rows: _Rows) -> Any:
        if rows.are_steps:
            return StepExamples.whole(rows.signals.frames, rows.answers - self._offsets)
        return SignalExamples(rows.signals.frames, (rows.answers - self._offsets).astype(np.float32))

    def _examples(self, data: Any, targets: Any, chosen: Any) -> Any:
        return self._as_examples(self._read_answered(data, targets, chosen))

    def _validation_scores(self, examples: Any) -> dict[str, float]:
        pairs = [
            (batch.answers.flatten(0, -2), self.network(batch).flatten(0, -2))
            for _, batch in in_batches(examples)
        ]
        truth, predicted = (torch.cat(side).cpu().double() for side in zip(*pairs, strict=True))
        if truth.isnan().all():
            return {}
        scaling = self.network.steps.residuals if self.schema["per_step"] else self.network.answers
        loss = ((predicted - truth) / scaling.deviation.cpu()).square().nanmean().item()
        return {"loss": loss, **regression_scores(truth.numpy(), predicted.numpy())}

    def _numbers(self, signals: Signals) -> np.ndarray:
        """(sequences, K), or (steps, K) in the order of the frames."""
        frames, are_steps = signals.frames, self.schema["per_step"]
        result = np.zeros((len(frames.values) if are_steps else len(frames), self.schema["outputs"]))
        if not are_steps:
            for rows, batch in in_batches(SignalExamples(frames, result)):
                result[rows] = self.network(batch).numpy(force=True)
            return result + self._offsets
        is_long = frames.lengths > MAX_BATCH_STEPS
        for start, length in zip(frames.starts[is_long], frames.lengths[is_long], strict=True):
            for numbers in self.network.steps.in_blocks(frames.values[start : start + length]):
                result[start : start + len(numbers)] = numbers
                start += len(numbers)
        short = np.flatnonzero(~is_long)
        for rows, batch in in_batches(StepExamples.whole(frames, result).take(short)):
            numbers = self.network(batch).numpy(force=True)
            result[frames.places(short[rows])] = frames.take(short[rows]).unpadded(numbers)
        result += self._offsets
        return result

    def _scores(self, data: Any, targets: Any, chosen: Any) -> dict[str, float]:
        rows = self._read_answered(data, targets, chosen)
        return regression_scores(rows.answers, self._numbers(rows.signals))

    def _predicted(self, data: Any, chosen: Any) -> tuple[Signals, np.ndarray]:
        """For a long table, the steps are in the order of its rows."""
        signals = read_signals(data, self._reading(chosen), self.schema["layout"])
        numbers = self._numbers(signals)
        if self.schema["per_step"] and signals.is_long:
            numbers[signals.rows.values] = numbers.copy()
        return signals, numbers

    def _predictions(self, data: Any, chosen: Any) -> Any:
        signals, numbers = self._predicted(data, chosen)
        numbers = numbers[:, 0] if numbers.shape[1] == 1 else numbers
        if self.schema["per_step"] and not signals.is_long:
            return Ragged(numbers, signals.frames.lengths).split()
        return numbers

    def _tables(self, data: Any, chosen: Any) -> Iterator[Table]:
        signals, numbers = self._predicted(data, chosen)
        table = signals.table if self.schema["per_step"] else signals.per_sequence()
        names = [f"prediction_{name}" for name in self.schema["targets"] or range(numbers.shape[1])]
        names, starts = names if len(names) > 1 else ["prediction"], signals.frames.starts
        for start in range(0, len(numbers), BLOCK_ROWS):
            own = numbers[start : start + BLOCK_ROWS]
            if self.schema["per_step"] and not signals.is_long:
                steps = start + np.arange(len(own))
                rows = np.searchsorted(starts, steps, "right") - 1
                block = table.select([0]).take(rows).with_columns({"step": steps - starts[rows]})
            else:
                block = table.rows(start, start + len(own))
            yield block.with_columns(dict(zip(names, map(short_numbers, own.T, self._offsets), strict=True)))
