"""Writes files so that nothing is lost: never over an input, and never in part."""

import os
import secrets
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gatewise.errors import InputError

StrPath = str | os.PathLike[str]
_RETRY_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3)


def check_output(path: StrPath, inputs: Iterable[StrPath] = ()) -> None:
    """Raises `InputError` unless `path` can be written and is none of `inputs`, under any name."""
    with reporting_write_errors(path):
        target = Path(path).resolve()
        if target.exists():
            if not target.is_file():
                raise InputError(f"cannot write {path}: it is a folder or a device; name a file")
            if any(Path(source).exists() and target.samefile(source) for source in inputs):
                raise InputError(f"cannot write {path}: it is also an input; choose another name")
            if not os.access(target, os.W_OK):
                raise InputError(f"cannot write {path}: it is read-only")
        # Not tempfile: on Windows it goes on trying for hours in a folder that it may not write to.
        with draft_beside(target) as draft:
            draft.touch(exist_ok=False)


def write_atomically(path: StrPath, content: bytes | Iterable[bytes]) -> None:
    """After any failure, `path` holds either what it held before or all of `content`."""
    check_output(path)
    target = Path(path).resolve()
    with reporting_write_errors(path), draft_beside(target) as draft:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        _replace(draft, target)


@contextmanager
def draft_beside(target: Path) -> Iterator[Path]:
    """An unused name, whose file is removed afterwards. Unlike mkstemp's files, it follows the umask."""
    draft = target.with_name(f".gatewise-{secrets.token_hex(8)}.tmp")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _replace(draft: Path, target: Path) -> None:
    """Windows refuses while anyone has either file open, as a virus scanner or a reader does for a moment."""
    for seconds in _RETRY_SECONDS if sys.platform == "win32" else ():
        with suppress(PermissionError):
            draft.replace(target)
            return
        time.sleep(seconds)
    draft.replace(target)


@contextmanager
def reporting_write_errors(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
