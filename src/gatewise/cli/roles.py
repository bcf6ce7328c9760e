"""The options that give an ONNX file's inputs their roles, as `Stream`'s arguments of the same names do."""

import json
import re
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from gatewise.capture.roles import Roles
from gatewise.errors import InputError

_MOST_ELEMENTS = 1 << 25


def _stored(path: str) -> np.ndarray:
    array = np.lib.format.open_memmap(path, "r")
    if array.size > _MOST_ELEMENTS or array.dtype.kind not in "fiub":
        raise ValueError(f"it has to hold at most {_MOST_ELEMENTS:,} real numbers")
    return np.array(array)


def _example(text: str) -> np.ndarray:
    if text.endswith(".npy"):
        return _stored(text)
    if not re.fullmatch(r"[1-9]\d*([x,][1-9]\d*)*|", text, re.ASCII):
        raise ValueError("a shape is written as 1x576")
    if prod(shape := list(map(int, re.findall(r"\d+", text)))) > _MOST_ELEMENTS:
        raise ValueError(f"it is past the limit of {_MOST_ELEMENTS:,} elements")
    return np.zeros(shape, np.float32)


def _constant(text: str) -> np.ndarray:
    if text.endswith(".npy"):
        return _stored(text)
    if not re.fullmatch(r"([-+\d.eE, \[\]]|true|false)+", text):
        raise ValueError("a constant is a number, true, false or a list of those")
    return np.array(json.loads(text))


def _named(option: str, given: list[str], read: Callable[[str], Any]) -> dict[str, Any]:
    """Each is NAME=VALUE, or several of those with commas between."""
    found = {}
    for pair in (pair for text in given for pair in re.split(r",(?=[^,=]+=)", text)):
        name, is_named, value = pair.partition("=")
        try:
            if not is_named or name in found:
                raise ValueError("it takes NAME=VALUE, once for each input")
            found[name] = read(value)
        except (ValueError, OSError) as error:
            raise InputError(f"{option} {pair}: {getattr(error, 'strerror', error)}") from error
    return found


def roles_of(example: list[str], state: list[str], constants: list[str], time_axis: list[str]) -> Roles:
    is_one_for_all = len(time_axis) == 1 and re.fullmatch(r"-?\d+", time_axis[0])
    return Roles(
        _named("--example", example, _example) or None,
        _named("--state", state, str),
        _named("--constants", constants, _constant),
        int(time_axis[0]) if is_one_for_all else _named("--time-axis", time_axis, int) or None,
    )
