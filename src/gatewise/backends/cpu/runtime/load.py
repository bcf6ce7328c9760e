"""How many cores other processes leave to this one.

Threads that work together wait for the slowest, and one that shares its core with another process is away for
milliseconds at a time. Fewer threads are then faster.
"""

import time

from gatewise.backends.cpu import system

# Systems count idle time in ticks of 10 to 16 ms.
WINDOW_SECONDS = 0.1
# A core of which others take less than this share is still worth a thread.
_TOLERATED_SHARE = 0.35


class LoadMeter:
    def __init__(self) -> None:
        self._system, self._own, self._clock = system.idle_time(), time.process_time(), time.monotonic()
        self._free = system.usable_cores()

    def free_cores(self) -> int:
        """On average since the last answer; that answer again if the system has counted too little since."""
        now, own, clock = system.idle_time(), time.process_time(), time.monotonic()
        counted = now.total - self._system.total
        if now.cpus != self._system.cpus or counted < 0:
            self._free = system.usable_cores()
        elif counted < now.cpus * WINDOW_SECONDS / 2 or clock <= self._clock:
            return self._free
        else:
            idle = now.cpus * (now.idle - self._system.idle) / counted
            self._free = max(1, int(idle + (own - self._own) / (clock - self._clock) + _TOLERATED_SHARE))
        self._system, self._own, self._clock = now, own, clock
        return self._free
