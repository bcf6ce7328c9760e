"""What the user said about how to read some data."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

#: What a user gives: a path, a data frame, a list or an array. Only the readers look inside.
Data = object


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """`gatewise.tasks.settings` explains each field. None leaves the matter to the data."""

    target: Any = None
    text: str | None = None
    audio: str | None = None
    source: Sequence[str] | None = None
    id: str | None = None
    time: str | None = None
    features: Sequence[str] | None = None
    static: Sequence[str] | None = None
    future: Sequence[str] | None = None
    past: Sequence[str] | None = None

    encoding: str | None = None
    sheet: str | None = None
    header: str | None = None
    decimal: str | None = None
    time_format: str | None = None
    letter_case: str | None = None
    label_separator: str | None = None
    repeats: str | None = None
    absent: str | None = None
    max_gap: int | None = None

    #: Those that a model was trained with.
    trained: "ReadOptions | None" = None

    @classmethod
    def of(cls, settings: object, trained: object = None) -> Self:
        """Takes the fields that a task's settings have."""
        own = cls(**{each.name: getattr(settings, each.name, None) for each in fields(cls)})
        return own if trained is None else replace(own, trained=cls.of(trained))

    def settled(self, name: str) -> Any:
        """For a matter that the data leaves open: the choice of this call, or else that of training."""
        own = getattr(self, name)
        return getattr(self.trained, name, None) if own is None else own


NO_OPTIONS = ReadOptions()
