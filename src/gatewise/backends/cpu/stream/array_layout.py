"""The words of a NumPy array, and of the table in which the built-in functions find what they expect."""

from enum import IntEnum, auto

# An object's header ends with its type.
HEAD_WORDS = object.__basicsize__ // 8
MAX_ARRAYS, MAX_AXES = 128, 12
READABLE = 0x101  # C_CONTIGUOUS and ALIGNED
WRITEABLE = READABLE | 0x400


class Field(IntEnum):
    """The words of an array."""

    DATA, AXES, SHAPE = HEAD_WORDS, HEAD_WORDS + 1, HEAD_WORDS + 2
    TYPE, FLAGS = HEAD_WORDS + 5, HEAD_WORDS + 6


class Context(IntEnum):
    """What the functions know of one kernel.

    The kernel's own words follow, then an `Expected` for each array.
    """

    KERNEL = 0
    NONE, NDARRAY, INPUTS, OUTPUTS, OVERLAP_BYTES, END = auto(), auto(), auto(), auto(), auto(), auto()


class Expected(IntEnum):
    TYPE, AXES, SHAPE, END = 0, 1, 2, 2 + MAX_AXES
