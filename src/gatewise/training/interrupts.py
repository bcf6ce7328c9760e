"""Ctrl-C, and the signals with which schedulers and closing terminals end a job, as a request to stop."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# Windows has no SIGHUP, and only Windows has SIGBREAK.
_STOP_SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGBREAK") if hasattr(signal, name)
]
# torchrun passes on a Ctrl-C that its workers have just had from the terminal.
_ECHO_SECONDS = 0.5


@contextmanager
def deferred_interrupts() -> Iterator[threading.Event]:
    """Inside, these signals only set the event, except that a second Ctrl-C raises `KeyboardInterrupt`.

    A signal that the program handles itself, or ignores as under `nohup`, is left alone.
    """
    interrupted, first = threading.Event(), math.inf

    def defer(number: int, _: object) -> None:
        nonlocal first
        if number == signal.SIGINT and time.monotonic() - first > _ECHO_SECONDS:
            raise KeyboardInterrupt
        first = min(first, time.monotonic())
        interrupted.set()

    in_main_thread = threading.current_thread() is threading.main_thread()
    previous = {
        number: signal.signal(number, defer)
        for number in _STOP_SIGNALS
        if in_main_thread and signal.getsignal(number) in (signal.SIG_DFL, signal.default_int_handler)
    }
    try:
        yield interrupted
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
