"""The system's account of processor time."""

from typing import NamedTuple


class IdleTime(NamedTuple):
    """The seconds since some fixed moment that `cpus` processors were idle, and that they counted at all."""

    idle: float
    total: float
    cpus: int
