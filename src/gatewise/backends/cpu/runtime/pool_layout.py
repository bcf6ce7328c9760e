"""The words through which Python and the threads of our own pool talk."""

from enum import IntEnum, auto

LINE_WORDS = 16


class Slot(IntEnum):
    """The words of one thread in our own pool. The first line has only STATE and THREADS, for the whole."""

    STATE = 0
    FIRST, STOP, LOCK, FUNCTION, ARGUMENTS, THREADS = auto(), auto(), auto(), auto(), auto(), auto()
