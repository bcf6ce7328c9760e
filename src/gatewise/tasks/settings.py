"""Every option of every task, declared once for Python and the commands. No torch here: help shows these."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from numbers import Real
from os import PathLike, fspath
from typing import Any, NamedTuple, Self

from gatewise.errors import InputError

UNITS = ("word", "char", "subword")
#: Column names: a list, or one text with commas between them.
Columns = str | Sequence[str] | None
_OTHER_SPELLINGS = {".": "point", ",": "comma", True: "yes", False: "no"}


class Option(NamedTuple):
    help: str
    kind: type = str
    metavar: str | None = None
    #: What a default of None stands for.
    unset: str = "chosen from the data"
    within: tuple[float, float] | None = None
    choices: tuple[str, ...] = ()
    #: Whether it belongs to one run or machine, and so stays out of the model file.
    transient: bool = False
    #: Whether a trained model takes it too, in `predict` and `evaluate`.
    per_call: bool = False
    #: Whether it says how to read the data. Its value from training serves only where the data is silent.
    reads: bool = False
    #: Whether the weights depend on it, so that a run which starts from a model must keep that model's value.
    fixed: bool = False

    def checked(self, name: str, value: Any) -> Any:
        """The value in Python's own types, which can be saved as JSON."""
        value = value.item() if hasattr(value, "item") and self.kind is not list else value
        if self.kind is list:
            return [str(each) for each in ([value] if isinstance(value, str | int) else value)]
        if isinstance(value, list | tuple) and name in ("time", "target"):
            value = ",".join(map(str, value))
        if isinstance(value, Mapping) and name == "class_weight":
            value = json.dumps({str(label): weight for label, weight in value.items()}, default=float)
        if self.choices and isinstance(value, str | bool):
            value = _OTHER_SPELLINGS.get(value, value)
        if self.choices and value not in self.choices:
            raise InputError(f"{name} must be one of {', '.join(self.choices)}, not {value!r}")
        if self.within is None:
            return fspath(value) if isinstance(value, PathLike) else self.kind(value)
        low, high = self.within
        if self.kind is int and not (isinstance(value, int) and low <= value <= high):
            raise InputError(f"{name} must be a whole number from {low} to {high:,}, not {value!r}")
        if not (isinstance(value, Real) and low <= float(value) <= high and value != math.inf):
            raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}")
        return value


def _column(help: str, kind: type = str, unset: str = "found by its name or contents") -> Option:
    return Option(help, kind, "COLUMNS" if kind is list else "COLUMN", unset, per_call=True, reads=True)


def _reading(
    help: str, choices: str = "", metavar: str | None = None, unset: str = "as the data shows"
) -> Option:
    return Option(help, str, metavar, unset, None, tuple(choices.split()), per_call=True, reads=True)


def _covariates(help: str) -> Option:
    return Option(help, list, "COLUMNS", "none")


OPTIONS = {
    "cell": Option("The recurrent cell: a built-in one, or your own as FILE.py:NAME.", metavar="NAME"),
    "hidden_size": Option("Units in each layer and direction.", int, within=(1, 2048)),
    "layers": Option("Stacked recurrent layers.", int, within=(1, 8)),
    "dropout": Option("Strength of dropout and other noise; 0 turns it all off.", float, within=(0, 0.99)),
    "epochs": Option("The most passes over the data.", int, within=(1, 100_000)),
    "batch_size": Option("Examples in a batch, over all processes.", int, within=(1, 65_536)),
    "learning_rate": Option("Adam's largest step size.", float, within=(1e-12, 1)),
    "seed": Option("The same seed and thread count give the same model.", int, within=(0, 2**63 - 1)),
    "precision": Option(
        "The type of matrix products in training.",
        unset="bfloat16 for a large network on a processor that has it",
        choices=("float32", "bfloat16"),
    ),
    "max_time": Option(
        "Stop after this long and keep the best model.", float, "SECONDS", "none", (1e-9, 1e9), transient=True
    ),
    "device": Option("Where to compute, such as cpu or cuda:0.", metavar="NAME", transient=True),
    "target": _column("The column to learn."),
    "text": _column("The column of texts."),
    "audio": _column("The column of paths to sound files."),
    "source": _column("The column of input texts, or the columns of a feature vector.", list),
    "id": _column("The column that names each row's sequence, in a long table."),
    "time": _column("The column of dates or step numbers, or several such as year,month,day."),
    "features": _column("The input columns.", list, "every other column of numbers"),
    "weight": Option("The column that says how much each row counts in training.", str, "COLUMN", "none"),
    "class_weight": Option(
        'How much each label counts in training: balanced, or such as {"fraud": 5}.', str, "WEIGHTS", "1 each"
    ),
    "static": _covariates("Covariates that are constant within a series."),
    "future": _covariates("Covariates whose future is known."),
    "past": _covariates("Covariates known only up to the forecast's start."),
    "encoding": _reading("Of a text file, such as cp1256.", metavar="NAME"),
    "sheet": _reading("The sheet of a workbook.", metavar="NAME", unset="the one with a table"),
    "header": _reading("Whether the first row names the columns.", "yes no"),
    "decimal": _reading("The decimal mark.", "point comma"),
    "time_format": _reading(
        "A pattern such as %d/%m/%Y, or day-first, month-first, year-first, year-month, month-year, "
        "year-quarter, year-week, excel, unix or number.",
        metavar="FORMAT",
    ),
    "letter_case": _reading("Whether labels or ids such as CM and Cm stay apart.", "keep ignore"),
    "label_separator": _reading(
        "What stands between several labels in a cell.", metavar="TEXT", unset="none"
    ),
    "repeats": _reading("What to take of rows that have the same time.", "mean sum last keep", unset="stop"),
    "absent": _reading("What a step without a row means.", "zero unknown", unset="unknown, if there are few"),
    "max_gap": Option(
        "The most steps in a row at which an input may be missing.",
        int,
        "STEPS",
        "20, or three of the input's own intervals",
        (0, 100_000_000),
        per_call=True,
        reads=True,
    ),
    "vectors": Option(
        "Word vectors in GloVe, word2vec or fastText text form.", str, "FILE", "none", transient=True
    ),
    "unit": Option("What a token is.", choices=UNITS),
    "source_unit": Option("What a token of the input is, if not --unit.", choices=UNITS),
    "vocabulary": Option(
        "The most words or subwords.", int, unset="30,000 words, 4,000 subwords", within=(4, 1_000_000)
    ),
    "window": Option("Steps that a gradient flows back through.", int, within=(1, 100_000)),
    "horizon": Option("Steps to forecast.", int, unset="one season", within=(1, 10_000)),
    "season": Option("Steps in a seasonal cycle; 1 for none.", int, within=(1, 10_000)),
    "distribution": Option(
        "The forecast's distribution.", choices=("student-t", "negative-binomial", "tweedie")
    ),
    "mase_season": Option(
        "The season of the naive errors that scale mase; M4 uses 1 for days and weeks.",
        int,
        unset="--season",
        within=(1, 10_000),
        per_call=True,
    ),
    "samples": Option("Sample paths for each forecast.", int, within=(2, 10_000), per_call=True),
    "beam": Option("Hypotheses kept while decoding.", int, within=(1, 64), per_call=True),
    "word_times": Option(
        "For a transcriber: a row for each word, with its time.", bool, transient=True, per_call=True
    ),
    "unidirectional": Option("Read forwards only, so that the model can stream.", bool),
}
for _name in ("cell", "hidden_size", "layers", "unit", "source_unit", "unidirectional", "distribution"):
    OPTIONS[_name] = OPTIONS[_name]._replace(fixed=True)


def option_of(declared: Field) -> Option:
    return declared.metadata.get("option", OPTIONS[declared.name])


@dataclass(frozen=True, kw_only=True)
class Settings:
    """What all tasks take. `OPTIONS` explains each field; None lets the task choose from the data."""

    cell: Any = "lstm"
    hidden_size: int | None = None
    layers: int | None = None
    dropout: float | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float = 0.003
    seed: int = 0
    precision: str | None = None
    max_time: float | None = None
    device: str = "cpu"
    encoding: str | None = None
    sheet: str | None = None
    header: str | None = None

    def __post_init__(self) -> None:
        from gatewise.cells import CELLS
        from gatewise.graph.cell import Cell

        for each in fields(self):
            value = getattr(self, each.name)
            if each.name != "cell" and not (value is None and each.default is None):
                object.__setattr__(self, each.name, option_of(each).checked(each.name, value))
        if not isinstance(self.cell, Cell) and str(self.cell).lower() not in CELLS:
            raise InputError(f"there is no cell named {self.cell!r}; choose from {', '.join(CELLS)}")

    def changed(self, options: Mapping[str, Any]) -> Self:
        """With those of `options` that are not None."""
        known = [each.name for each in fields(self)]
        if unknown := sorted(options.keys() - known):
            raise InputError(f"this task has no option {unknown[0]!r}; its options are {', '.join(known)}")
        return replace(self, **{name: value for name, value in options.items() if value is not None})

    def filled(self, **defaults: Any) -> Any:
        """With `defaults` for what was left open."""
        return replace(self, **{name: v for name, v in defaults.items() if getattr(self, name) is None})

    def shaped_like(self, earlier: Self) -> Self:
        """For a run that starts from a model with the settings `earlier`."""
        kept = {each.name: getattr(earlier, each.name) for each in fields(self) if option_of(each).fixed}
        for name, was in kept.items():
            default, asked, had = (
                getattr(value, "__name__", value)
                for value in (getattr(type(self), name), getattr(self, name), was)
            )
            if asked not in (default, had):
                raise InputError(f"{name} cannot become {asked}: the model to start from has {had}")
        # A cell that is given again can take other sizes than a stored one has.
        return replace(self, **kept | ({} if isinstance(self.cell, str) else {"cell": self.cell}))

    def for_call(self, options: Mapping[str, Any]) -> Self:
        """For one call of a trained model. It reads the data only as `options` say."""
        declared, asked = {each.name: option_of(each) for each in fields(self)}, self.changed(options)
        for name, option in declared.items():
            if not option.per_call and getattr(asked, name) != getattr(self, name):
                taker = "load or fit" if name == "device" else "fit"
                raise InputError(f"{name} cannot change once the model is trained; give it to {taker}")
        unset: dict[str, Any] = {name: None for name, option in declared.items() if option.reads}
        return replace(self, **unset).changed(options)

    def lasting(self) -> dict[str, Any]:
        """What a model file keeps, as JSON."""
        kept = {name: value for name, value in vars(self).items() if not OPTIONS[name].transient}
        return kept | {"cell": getattr(self.cell, "__name__", self.cell)}


@dataclass(frozen=True, kw_only=True)
class LongTableSettings(Settings):
    """What the tasks take that read a row for each step."""

    id: str | None = None
    time: str | None = None
    time_format: str | None = None
    decimal: str | None = None
    letter_case: str | None = None
    repeats: str | None = None
    max_gap: int | None = None


@dataclass(frozen=True, kw_only=True)
class SupervisedSettings(LongTableSettings):
    """What the classifier and the regressor take."""

    layers: int = 1
    target: Columns = None
    text: str | None = None
    audio: str | None = None
    features: Columns = None
    weight: str | None = None
    vectors: Any = None
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class ClassifierSettings(SupervisedSettings):
    learning_rate: Any = field(
        default=None,
        metadata={
            "option": OPTIONS["learning_rate"]._replace(unset="0.003, or 0.008 for texts with several labels")
        },
    )
    target: Columns = field(
        default=None, metadata={"option": _column("The column of labels, or several columns of 0 and 1.")}
    )
    label_separator: str | None = None
    class_weight: Any = None
    unidirectional: bool = False


@dataclass(frozen=True, kw_only=True)
class RegressorSettings(SupervisedSettings):
    target: Columns = field(default=None, metadata={"option": _column("The columns to learn.", list)})


@dataclass(frozen=True, kw_only=True)
class TaggerSettings(Settings):
    hidden_size: int = 128
    layers: int = 2
    dropout: float = 0.4
    learning_rate: float = 0.005
    target: str | None = field(
        default=None,
        metadata={"option": _column("The column of tags, by name or number.", unset="upos, or the last")},
    )
    text: str | None = field(
        default=None, metadata={"option": _column("The column of tokens, by name or number.")}
    )
    vectors: Any = None


@dataclass(frozen=True, kw_only=True)
class LanguageModelSettings(Settings):
    layers: int = 1
    learning_rate: float = 0.004
    text: str | None = None
    unit: str = "word"
    vocabulary: int | None = None
    window: int | None = None


@dataclass(frozen=True, kw_only=True)
class ForecasterSettings(LongTableSettings):
    hidden_size: int = 32
    layers: int = 1
    dropout: float = 0.05
    batch_size: int = 64
    learning_rate: float = 0.005
    horizon: int | None = None
    season: int | None = None
    target: Columns = field(default=None, metadata={"option": _column("The columns to forecast.", list)})
    repeats: str | None = field(
        default=None, metadata={"option": OPTIONS["repeats"]._replace(choices=("mean", "sum", "last"))}
    )
    absent: str | None = None
    static: Columns = None
    future: Columns = None
    past: Columns = None
    distribution: str | None = None
    samples: int = 200
    mase_season: int | None = None


@dataclass(frozen=True, kw_only=True)
class Seq2SeqSettings(Settings):
    dropout: float = 0.2
    source: Columns = None
    decimal: str | None = None
    target: str | None = None
    unit: str | None = None
    source_unit: str | None = None
    vocabulary: int | None = None
    beam: int = 4


@dataclass(frozen=True, kw_only=True)
class TranscriberSettings(Settings):
    hidden_size: int = 128
    layers: int = 2
    dropout: float = 0.2
    learning_rate: float = 0.004
    audio: str | None = None
    target: str | None = None
    unit: str | None = None
    unidirectional: bool = False
    word_times: bool = False
