"""Writes files so that nothing is lost: never over an input, and never in part."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from gatewise.errors import InputError

StrPath = str | os.PathLike[str]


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
        tempfile.TemporaryFile(dir=target.parent).close()


def write_atomically(path: StrPath, content: bytes | Iterable[bytes]) -> None:
    """After any failure, `path` holds either what it held before or all of `content`."""
    check_output(path)
    target = Path(path).resolve()
    # Not mkstemp: its files are private, where a new output should follow the umask.
    draft = target.with_name(f".gatewise-{secrets.token_hex(8)}.tmp")
    with reporting_write_errors(path):
        try:
            with draft.open("xb") as file:
                if target.exists():
                    shutil.copymode(target, draft)
                file.writelines([content] if isinstance(content, bytes) else content)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


@contextmanager
def reporting_write_errors(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
