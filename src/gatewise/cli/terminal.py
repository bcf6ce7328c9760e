"""Messages on standard error. Users' text is shown as it is: never as markup or as terminal commands."""

import io
import logging
import os
import re
import sys
from functools import cache
from typing import IO, TYPE_CHECKING, Any, cast

if TYPE_CHECKING:
    from rich.console import Console


class _StandardError:
    """A terminal or pipe that has closed loses the messages, and must not cost a run its model."""

    def write(self, text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


@cache
def console() -> "Console":
    from rich.console import Console

    return Console(file=cast(IO[str], _StandardError()))


_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def write_utf8() -> None:
    """Windows gives files and pipes a code page that holds few of the world's scripts.

    Its console has all.
    """
    if sys.platform == "win32" and not os.environ.get("PYTHONIOENCODING"):
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)


def printable(text: str) -> str:
    """Spells out control characters other than tabs and line breaks."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text.replace("\r\n", "\n"))


def say(message: str, style: str = "") -> None:
    line = printable(message).replace("\n", "\\n")
    if sys.stderr.isatty():
        console().print(line, style=style, markup=False, emoji=False, highlight=False, soft_wrap=True)
    else:
        _StandardError().write(f"{line}\n")


class NoticeHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"warning: {record.getMessage()}", style="yellow")
        else:
            say(record.getMessage())
