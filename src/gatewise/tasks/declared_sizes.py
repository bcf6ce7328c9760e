"""A model file only declares its sizes, so nothing is allocated for them that its arrays do not bear out."""

from typing import Any


def check_within(name: str, value: Any, low: int, high: int) -> None:
    """For a size that no weight's shape depends on."""
    if type(value) is not int or not low <= value <= high:
        raise ValueError(f"its {name} is {str(value)[:40]}, and not a whole number from {low:,} to {high:,}")
