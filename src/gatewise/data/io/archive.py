"""What the `.ts` and `.tsf` formats share: lines that start with `@`, then `@data` and lines of values."""

from collections.abc import Iterator

import numpy as np

from gatewise.data.io.files import TextFile
from gatewise.data.table.cells import WESTERN_DIGITS
from gatewise.data.table.numbers import MAX_MAGNITUDE
from gatewise.errors import InputError
from gatewise.outputs import StrPath

_PLAIN = str.maketrans({**WESTERN_DIGITS, "?": "nan"})


def numbered_lines(file: TextFile) -> Iterator[tuple[int, str]]:
    """Without empty ones and comments."""
    lines = ((number, line.strip()) for number, line in enumerate(file.lines(), 1))
    return ((number, line) for number, line in lines if line and line[0] not in "#%")


def declarations(lines: Iterator[tuple[int, str]], path: StrPath) -> list[tuple[str, list[str]]]:
    """Takes the lines up to `@data`: each one's key in small letters, and its further words."""
    found: list[tuple[str, list[str]]] = []
    for number, line in lines:
        key, *values = line.split()
        if not key.startswith("@"):
            raise InputError(f"{path}, line {number}: expected a line that starts with @, up to @data")
        if key.lower() == "@data":
            return found
        found.append((key[1:].lower(), values))
    raise InputError(f"{path} has no @data line")


def line_values(text: str, place: str) -> np.ndarray:
    """Numbers between commas."""
    text = text.replace("?", "nan") if text.isascii() else text.translate(_PLAIN)
    try:
        values = np.array(text.split(",") if text.strip() else [], np.float64)
    except ValueError as error:
        raise InputError(f"{place}: {str(error)[:80]}; write ? for a missing value") from error
    if (np.abs(values) > MAX_MAGNITUDE).any():
        raise InputError(f"{place}: a value is past the limit of {MAX_MAGNITUDE:g}")
    return values
