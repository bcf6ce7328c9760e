"""What the operating system says about the processor. Each system's module has the same functions.

- `cache_bytes()` is a core's L1 data cache and its share of the L2, or None where the system does not say.
- `usable_cores()` is how many threads of this process can run at full speed on an otherwise idle machine.
- `idle_time()` is an `IdleTime` for the processors that this process may run on.
- `free_cores_now()` is how many of those are surely not running another process at this moment.
"""

import sys

if sys.platform == "win32":
    from gatewise.backends.cpu.system.windows import cache_bytes, free_cores_now, idle_time, usable_cores
elif sys.platform == "darwin":
    from gatewise.backends.cpu.system.macos import cache_bytes, free_cores_now, idle_time, usable_cores
else:
    from gatewise.backends.cpu.system.linux import cache_bytes, free_cores_now, idle_time, usable_cores

__all__ = ["cache_bytes", "free_cores_now", "idle_time", "usable_cores"]
