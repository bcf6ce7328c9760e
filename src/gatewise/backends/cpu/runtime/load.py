"""How many cores other processes leave to this one.

Threads that work together wait for the slowest, and one that shares its core with another process is away for
milliseconds at a time. Fewer threads are then faster.
"""

import sys
import time

from gatewise.backends.cpu import system

# Systems count idle time in ticks of 10 to 16 ms.
_WINDOW_SECONDS = 0.1
# Between looks while cores are short, so that a core is used again soon after it has become free.
_SHORT_WAIT_SECONDS = 0.02
# Looks take at most this share of the time.
_TIME_SHARE = 0.01
# A core of which others take less than this share is still worth a thread.
_TOLERATED_SHARE = 0.35


class LoadMeter:
    """`due` is the `time.monotonic()` from which `free_cores` is worth asking again."""

    def __init__(self) -> None:
        self._system, self._own, self._clock = system.idle_time(), time.process_time(), time.monotonic()
        self._average = self._latest = sys.maxsize
        self.due = 0.0

    def free_cores(self, usable: int) -> int:
        """A core counts as taken if it has been on average, and was at this look and at the one before."""
        started, free, wait = time.thread_time(), min(usable, self._on_average()), _WINDOW_SECONDS
        if free < usable:
            free, wait = min(usable, max(free, system.free_cores_now())), _SHORT_WAIT_SECONDS
        before, self._latest = min(usable, self._latest), free
        self.due = time.monotonic() + min(
            _WINDOW_SECONDS, max(wait, (time.thread_time() - started) / _TIME_SHARE)
        )
        return max(before, free)

    def _on_average(self) -> int:
        """Over the last window. The answer stands until the system has counted another."""
        if time.monotonic() - self._clock < _WINDOW_SECONDS:
            return self._average
        now, own, clock = system.idle_time(), time.process_time(), time.monotonic()
        counted = now.total - self._system.total
        if now.cpus != self._system.cpus or counted < 0:
            self._average = sys.maxsize
        elif counted < now.cpus * _WINDOW_SECONDS / 2:
            return self._average
        else:
            idle = now.cpus * (now.idle - self._system.idle) / counted
            self._average = max(1, int(idle + (own - self._own) / (clock - self._clock) + _TOLERATED_SHARE))
        self._system, self._own, self._clock = now, own, clock
        return self._average
