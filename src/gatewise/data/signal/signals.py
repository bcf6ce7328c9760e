"""Sequences of numbers from `.ts` files, arrays, long tables, and lists and folders of sounds."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gatewise.data.io.files import is_path, suffix_of
from gatewise.data.options import ReadOptions
from gatewise.data.ragged import Ragged
from gatewise.data.reading import is_tabular, read_table
from gatewise.data.signal.long import TargetFinder, read_steps
from gatewise.data.signal.sounds import is_audio, read_sounds
from gatewise.data.signal.tsfile import read_ts
from gatewise.data.table import columns, time_columns
from gatewise.data.table.cells import factorised
from gatewise.data.table.gaps import check_gaps
from gatewise.data.table.numbers import MAX_MAGNITUDE, numeric_columns, with_numbers_as_data
from gatewise.data.table.offsets import without_offsets
from gatewise.data.table.table import Table
from gatewise.data.text.texts import has_prose
from gatewise.errors import InputError

log = logging.getLogger("gatewise")


@dataclass(frozen=True)
class Signals:
    #: For each sequence, (steps, channels) of float32, less the layout's `offsets`. NaN is left only before a
    #: channel's first value.
    frames: Ragged
    table: Table
    #: For each sequence, its rows of `table`: one, or in a long table one for each step.
    rows: Ragged
    #: The columns of answers.
    targets: list[int]
    #: How they were read, as JSON. A model keeps it, to read later data in the same way.
    layout: dict[str, Any]
    is_long: bool = False

    def per_sequence(self) -> Table:
        """A row for each sequence. Of a long table, only the id and the answers are kept."""
        if not self.is_long:
            return self.table
        ids = [] if self.layout["id"] is None else [self.table.require(self.layout["id"])]
        return self.table.select([*ids, *self.targets]).take(self.rows.values[self.rows.starts])


def opened(data: Any, expected: Sequence[str], options: ReadOptions, has_texts: bool = False) -> Any:
    """`data` as a `Table` if it is one, so that it is read only once."""
    if hasattr(data, "numpy"):
        data = data.numpy(force=True) if hasattr(data, "detach") else data.numpy()
    if suffix_of(data) == ".ts" or (isinstance(data, np.ndarray) and data.dtype.kind in "fiub" and data.ndim):
        return data
    if is_audio(data):
        table = opened([data], expected, options)
        return (
            replace(table, source=str(data), positions=range(1, 2), position_unit="sound")
            if is_path(data)
            else table
        )
    if not is_tabular(data) and np.iterable(data):
        data = list(data)
        if data and is_audio(data[0]):
            sounds = [str(each) if is_path(each) else each for each in data]
            return Table.from_columns({"path": sounds}, options=options)
        if data and hasattr(data[0], "__len__") and not isinstance(data[0], str | bytes | Mapping):
            if not (len(data[0]) == 1 and all(isinstance(cell, str) for cell in data[0])):
                return data
            # A column of texts, as scikit-learn's selectors pass it on.
            data = [next(iter(row)) if len(row) == 1 else row for row in data]
    return read_table(data, expected, options, has_texts)


def holds_signals(data: Any, has_given: bool = False) -> bool:
    """Whether opened data is something other than texts. With `has_given`, its answers are not in it."""
    if not isinstance(data, Table):
        return True
    chosen = data.options
    if chosen.audio or chosen.id or chosen.features or chosen.time:
        return True
    if chosen.text or not len(data):
        return False
    if _audio_columns(data):
        return True
    if columns.usually_named(data, columns.TEXT_NAMES) is not None:
        return False
    identity = columns.usually_named(data, columns.ID_NAMES)
    label = columns.usually_named(data, columns.LABEL_NAMES)
    targets = columns.all_named(data, chosen.target) or ([] if label is None else [label])
    spare = columns.others(data, identity, *targets)
    numeric = numeric_columns(data, spare)
    if identity is not None and numeric and 2 * len(factorised(data.columns[identity])[0]) <= len(data):
        return True
    worded = [c for c in spare if c not in numeric and not time_columns.look_like_dates(data.sample(c))]
    # The one column of words may be the label, if it has few different ones.
    is_label = (
        not targets and len(worded) == 1 and data.sample(worded[0]).n_unique() <= min(50, len(data) // 4)
    )
    has_time = len(numeric) + len(worded) < len(spare) or any(map(time_columns.is_time_name, data.names))
    if (
        (targets or has_given)
        and numeric
        and (not worded or (has_time and len(numeric) > 1 and not has_prose(data)))
    ):
        return True
    return len(spare) - len(worded) > 1 and bool(numeric) and (not worded or is_label)


def read_signals(
    data: Any,
    options: ReadOptions,
    trained: Mapping[str, Any],
    find_targets: TargetFinder = lambda *_: [],
    role: str = "target",
) -> Signals:
    """`trained` is a model's layout, or empty in training. `role` is what the answers are to the user."""
    names = [getattr(options, each) or trained.get(each) for each in ("audio", "id", "time")]
    data = opened(data, [name for name in names if isinstance(name, str)], options)
    inputs: dict[str, Sequence[int | None]] = {}
    if not isinstance(data, Table):
        cases, table = read_ts(data, options) if is_path(data) else _arrays(data, options)
        _check_channels(table, {"channels": cases[0].shape[1]}, trained)
        channels = (np.concatenate([case[:, index] for case in cases]) for index in range(cases[0].shape[1]))
        lengths = np.array([len(case) for case in cases])
        frames, layout = _frames(channels, cases[0].shape[1], lengths, trained)
        signals = _whole(frames, table, find_targets(table, [0]), layout)
        inputs = {"number": [0]}
    elif options.audio or trained.get("rate") or role == "transcript" or _audio_columns(data.require_rows()):
        signals, inputs = _sounds(data, trained, find_targets)
    else:
        signals, inputs = _long_table(with_numbers_as_data(data), trained, find_targets, role == "target")
    count, kind = len(signals.frames), "sound" if signals.layout.get("rate") else "sequence"
    contents = columns.counted(count, kind)
    if kind == "sequence":
        contents += f" of {_described(signals.layout)}, {columns.counted(len(signals.frames.values), 'step')}"
    signals = _with_gaps_filled(signals)
    advice = "--features names the inputs" * (signals.is_long and not trained)
    columns.say_read(signals.table, contents, {**inputs, role: signals.targets}, advice)
    return signals


def _described(layout: Mapping[str, Any]) -> str:
    return "sound" if layout.get("rate") else columns.counted(layout["channels"], "channel")


def _check_channels(table: Table, layout: Mapping[str, Any], trained: Mapping[str, Any]) -> None:
    if trained and _described(layout) != _described(trained):
        raise InputError(
            f"{table.source} holds {_described(layout)}, and the model was trained on {_described(trained)}"
            + "; an array is (sequences, steps, channels)" * (table.position_unit == "index")
        )


def _frames(
    channels: Iterable[np.ndarray], count: int, lengths: np.ndarray, trained: Mapping[str, Any]
) -> tuple[Ragged, dict[str, Any]]:
    """From `count` channels in float64, the frames and the start of their layout."""
    frames, offsets = without_offsets(channels, (lengths.sum(), count), trained)
    return Ragged(frames, lengths), {"channels": count, "offsets": offsets}


def _whole(frames: Ragged, table: Table, targets: list[int], layout: dict[str, Any]) -> Signals:
    return Signals(frames, table, Ragged.singles(np.arange(len(table))), targets, layout)


def _arrays(data: Any, options: ReadOptions) -> tuple[list[np.ndarray], Table]:
    table = Table.from_columns({"sequence": np.arange(len(data))}, options=options).require_rows()
    cases: list[np.ndarray] = []
    for row, sequence in enumerate(data):
        try:
            if np.iscomplexobj(sequence):
                raise TypeError("give the real and imaginary parts as channels")
            case = np.asarray(sequence, np.float64)
        except (ValueError, TypeError) as error:
            raise InputError(f"{table.where(row)}: a sequence is an array of numbers; {error}") from error
        case = case[:, None] if case.ndim == 1 else case
        if case.ndim != 2 or not case.size or (cases and case.shape[1] != cases[0].shape[1]):
            raise InputError(
                f"{table.where(row)}: a sequence is (steps, channels), with at least one step and the same "
                f"channels as the others, not {case.shape}"
            )
        if (np.abs(case) > MAX_MAGNITUDE).any():
            raise InputError(f"{table.where(row)}: a value is past the limit of {MAX_MAGNITUDE:g}")
        cases.append(case)
    return cases, table


def _audio_columns(table: Table) -> list[int]:
    cells = enumerate(column.head(20).to_list() for column in table.columns)
    return [column for column, first in cells if 2 * sum(map(is_audio, first)) > len(first)]


def _sounds(
    table: Table, trained: Mapping[str, Any], find_targets: TargetFinder
) -> tuple[Signals, dict[str, Sequence[int | None]]]:
    if table.header is not None and any(map(is_audio, table.names)):
        table = table.with_header_as_data()
    column = columns.named(table.require_rows(), table.options.audio, trained.get("audio"))
    if column is None:
        column = columns.only(table, _audio_columns(table), "paths to sound files", "--audio")
    _check_channels(table, {"rate": True}, trained)
    targets = find_targets(table, [column])
    frames, rate = read_sounds(
        table.columns[column].to_list(), table.folder, trained.get("rate"), table.where
    )
    layout = {"channels": frames.values.shape[1], "audio": table.names[column], "rate": rate}
    return _whole(frames, table, targets, layout), {"audio": [column]}


def _long_table(
    table: Table, trained: Mapping[str, Any], find_targets: TargetFinder, has_numeric_targets: bool
) -> tuple[Signals, dict[str, Sequence[int | None]]]:
    steps = read_steps(table, trained, find_targets, has_numeric_targets)
    table, features = steps.table, steps.features
    _check_channels(table, {"channels": len(features)}, trained)
    channels = (steps.read(column)[steps.rows.values] for column in features)
    frames, layout = _frames(channels, len(features), steps.rows.lengths, trained)
    layout |= {
        "id": columns.name_of(table, steps.identity),
        "time": time_columns.stored_names(table, steps.time),
        "features": [table.names[column] for column in features],
    }
    signals = Signals(frames, table, steps.rows, steps.targets, layout, is_long=True)
    return signals, {"id": [steps.identity], "time": steps.time, "inputs": features}


def _with_gaps_filled(signals: Signals) -> Signals:
    frames, table = signals.frames, signals.table
    gaps = np.isnan(frames.values)
    if not gaps.any():
        return signals

    def where(step: int) -> str:
        sequence = np.searchsorted(frames.starts, step, "right") - 1
        return table.where(signals.rows.values[step] if signals.is_long else int(sequence))

    names = signals.layout.get("features")
    for index, missing in enumerate(gaps.T):
        name = repr(names[index]) if names else f"channel {index}"
        check_gaps(Ragged(missing, frames.lengths), table.options.settled("max_gap"), name, where)
    place = where(int(gaps.any(axis=1).argmax()))
    log.warning("%s: an input is missing (%d in all); the value before each stands in", place, gaps.sum())
    return replace(signals, frames=frames.filled_forward())
