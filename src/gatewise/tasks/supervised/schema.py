"""What a classifier or a regressor notes of its training data."""

from typing import Any, Literal, TypedDict

from gatewise.data.table.labels import Label
from gatewise.data.text.vectors import VectorSchema


class ColumnNames(TypedDict, total=False):
    text: str
    #: A list where each label has a column of 0 and 1.
    label: str | list[str]


class Resolutions(TypedDict):
    """The reservoir reads a sequence at `count` resolutions, from the one that is halved `skipped` times."""

    skipped: int
    count: int


class Schema(TypedDict, total=False):
    input: Literal["text", "signals"]
    columns: ColumnNames
    #: Whether each step of a sequence has an answer.
    per_step: bool

    # Texts
    #: The number of features that have a vector.
    embedded: int
    vectors: VectorSchema | None

    # Sensors and sound
    layout: dict[str, Any]
    #: The frames that make one step.
    stride: int
    #: The steps that a one-way classifier of whole sequences pools.
    span: int
    reservoir: Resolutions

    # A classifier
    classes: list[Label]
    #: The form in which rows with any number of labels were given.
    multilabel: Literal["lists", "matrix"]

    # A regressor
    targets: list[str]
    outputs: int
    #: The network's answers lack these.
    offsets: list[float]
    #: For texts, each target's quartiles. The evidence is for lying above each.
    quartiles: list[list[float]]
