"""The disk cache of compiled code. Whatever happens to it costs no more than a compilation."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from platformdirs import user_cache_path

from gatewise.outputs import draft_beside

MAX_BYTES = 512 << 20
_DIGEST_BYTES = hashlib.sha256().digest_size
# Only these are ever deleted: the folder may be one that holds other things too.
_ENTRIES = "[0-9a-f]" * 2 * _DIGEST_BYTES + ".o"


def _folder() -> Path:
    """Raises `RuntimeError` for a user without a home."""
    return Path(os.environ.get("GATEWISE_CACHE") or user_cache_path("gatewise")).expanduser()


def _entry(key: str) -> Path:
    return _folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.o"


def _checksum(path: Path, content: bytes) -> bytes:
    digest = hashlib.sha256(path.name.encode())
    digest.update(content)
    return digest.digest()


def fetch(key: str) -> bytes | None:
    with suppress(OSError, RuntimeError):
        path = _entry(key)
        with path.open("rb") as file:
            checksum, content = file.read(_DIGEST_BYTES), file.read()
        if checksum == _checksum(path, content):
            with suppress(OSError):
                path.touch()
            return content
    return None


def store(key: str, content: bytes) -> None:
    with suppress(OSError, RuntimeError):
        path = _entry(key)
        _store(path, _checksum(path, content) + content)


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """The bytes stored for `key`, or else those from `make`, which are then stored."""
    if (content := fetch(key)) is None:
        store(key, content := make())
    return content


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with draft_beside(path) as draft:
        draft.write_bytes(content)
        draft.replace(path)
    entries = [(entry.stat(), entry) for entry in path.parent.glob(_ENTRIES)]
    excess = sum(status.st_size for status, _ in entries) - MAX_BYTES
    for status, entry in sorted(entries, key=lambda pair: pair[0].st_mtime_ns):
        if excess <= 0:
            break
        entry.unlink(missing_ok=True)
        excess -= status.st_size
