"""The calls of `gatewise.scan` that a module makes, each measured while its step still means what it did."""

import inspect
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from gatewise.nn.scan import runner
from gatewise.report.scans.measures import MeasuredScan
from gatewise.report.scans.replay import Replay

#: Later calls are not shown: a module may call `scan` once for each of very many chunks.
_MOST_SCANS = 24


@contextmanager
def _running_scans_with(function: Callable[..., Any]) -> Iterator[None]:
    token = runner.set(function)
    try:
        yield
    finally:
        runner.reset(token)


def _caller(paths: dict[int, str]) -> str:
    """The path of the innermost module that is at work."""
    frame = inspect.currentframe()
    while frame and id(frame.f_locals.get("self")) not in paths:
        frame = frame.f_back
    return paths[id(frame.f_locals["self"])] if frame else ""


@contextmanager
def recording_scans(
    module: torch.nn.Module, rows: Collection[int] | None, is_first: Callable[[], bool]
) -> Iterator[list[MeasuredScan]]:
    """Yields the scans in order of use. `is_first` tells whether no recurrent layer has run yet."""
    found: list[MeasuredScan] = []
    run, paths = runner.get(), {id(part): path for path, part in module.named_modules()}

    def observe(step: Any, init: Any, xs: Any, static: Any, options: Any) -> Any:
        with _running_scans_with(run):
            result = run(step, init, xs, static, options)
            replay = Replay(step, init, xs, static, options)
            if replay.floats and replay.steps and len(found) < _MOST_SCANS:
                name = _caller(paths) or "scan"
                name += ", backward" * options.reverse
                earlier = sum(scan.name.partition(", call ")[0] == name for scan in found)
                name += f", call {earlier + 1}" * bool(earlier)
                found.append(MeasuredScan(name, replay, rows, is_first=is_first() and not found))
        return result

    with _running_scans_with(observe):
        yield found
