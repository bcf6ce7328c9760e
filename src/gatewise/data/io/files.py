"""Opening the files that users name, and reading a text file line by line in its own encoding."""

import codecs
import io
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from gatewise.data.options import NO_OPTIONS, ReadOptions
from gatewise.errors import InputError
from gatewise.outputs import StrPath

MAX_FILE_BYTES = 1 << 30
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_BLOCK_BYTES = 1 << 20
_ORDINARY_BYTES = b"\t\n\r" + bytes(range(0x20, 0x100))
# Text in another encoding hardly ever forms such a line by chance.
_UTF8_LINE = re.compile(
    rb"^[\x00-\x09\x0b-\x7f]*+(?:(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})[\x80-\xbf]"
    rb"[\x00-\x09\x0b-\x7f]*+)++$",
    re.MULTILINE,
)


def is_path(data: Any) -> bool:
    return isinstance(data, str | os.PathLike)


def suffix_of(data: Any) -> str:
    return Path(data).suffix.lower() if is_path(data) else ""


def is_folder(data: Any) -> bool:
    return is_path(data) and os.path.isdir(data)


@contextmanager
def reporting_read_errors(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_bytes(path: StrPath) -> bytes:
    with reporting_read_errors(path), open(path, "rb") as file:
        # A pipe has no size until it is read.
        is_large = os.fstat(file.fileno()).st_size > MAX_FILE_BYTES
        content = b"" if is_large else file.read() if file.seekable() else file.read(MAX_FILE_BYTES + 1)
    if is_large or len(content) > MAX_FILE_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES >> 30} GiB for a file")
    return content


class TextFile:
    """It can be read any number of times, and is never held whole unless it is a pipe.

    `usual_encoding` is the one that its format prescribes, and serves where its own is in doubt.
    """

    def __init__(
        self, path: StrPath, options: ReadOptions = NO_OPTIONS, usual_encoding: str | None = None
    ) -> None:
        self.source, content = str(path), read_bytes(path)
        self._piped = None if os.path.isfile(path) else content
        if not content:
            raise InputError(f"{path} is empty")
        self.encoding = options.encoding or self._detected(
            content, options.settled("encoding") or usual_encoding
        )

    @property
    def remarks(self) -> tuple[str, ...]:
        return () if self.encoding.lower() in ("ascii", "utf-8", "utf-8-sig") else (f"in {self.encoding}",)

    def lines(self, newline: str | None = None) -> Iterator[str]:
        """Each with its end. `newline` is that of `open`."""
        with self._opened(newline) as file:
            if first := file.readline().removeprefix("\ufeff"):
                yield first
            yield from file

    def text(self) -> str:
        """With each kind of line end as a line feed."""
        with self._opened(None) as file:
            return file.read().removeprefix("\ufeff")

    @contextmanager
    def _opened(self, newline: str | None) -> Iterator[IO[str]]:
        try:
            with reporting_read_errors(self.source), self._binary() as binary:
                try:
                    file = io.TextIOWrapper(binary, self.encoding, newline=newline)
                except LookupError as error:
                    raise InputError(
                        f"there is no encoding named {self.encoding!r}; try utf-8, cp1256 or cp1252"
                    ) from error
                with file:
                    yield file
        except UnicodeError as error:
            problem = self._first_fault(self._piped or read_bytes(self.source), self.encoding)
            raise InputError(f"{problem}; correct it, or name the right encoding with --encoding") from error

    def _binary(self) -> Any:
        return open(self.source, "rb") if self._piped is None else io.BytesIO(self._piped)

    def _detected(self, content: bytes, if_unsure: str | None) -> str:
        if _is_plain_utf8(content):
            return "utf-8"
        # Loading its models takes longer than predicting for a small file does.
        import chardet

        found = chardet.detect(
            content, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(content) + 1
        )
        encoding = found["encoding"]
        if encoding is None:
            raise InputError(
                f"{self.source} is not text, nor another kind of file that this task reads; "
                "if it is text with control characters in it, name its encoding with --encoding"
            )
        if encoding.lower().startswith(("ascii", "utf")):
            return encoding
        if content.isascii() and found["confidence"] < chardet.MINIMUM_THRESHOLD:
            return "ascii"
        if _UTF8_LINE.search(content):
            advice = "other lines are UTF-8, so correct this one; or name the encoding with --encoding"
        elif found["confidence"] >= chardet.MINIMUM_THRESHOLD or if_unsure:
            return if_unsure or encoding
        else:
            advice = "save the file as UTF-8, or name its encoding with --encoding, such as cp1256 or cp1252"
        raise InputError(f"{self._first_fault(content, 'UTF-8')}; {advice}")

    def _first_fault(self, content: bytes, encoding: str) -> str:
        try:
            content.decode(encoding)
        except UnicodeDecodeError as error:
            before = error.object[: error.start].decode(encoding, "replace")
            line = 1 + max(before.count("\n"), before.count("\r"))
            return f"{self.source}, line {line}: the byte 0x{error.object[error.start]:02x} is not {encoding}"
        return f"{self.source} may not be {encoding}"


def _is_plain_utf8(content: bytes) -> bool:
    """Valid UTF-8 with no control character, and none of the escapes that encodings within ASCII use."""
    blocks = (content[start : start + _BLOCK_BYTES] for start in range(0, len(content), _BLOCK_BYTES))
    decoder = codecs.getincrementaldecoder("utf-8")()
    try:
        for block in blocks:
            if block.translate(None, _ORDINARY_BYTES):
                return False
            decoder.decode(block)
        decoder.decode(b"", final=True)
    except UnicodeDecodeError:
        return False
    return b"~{" not in content


def read_text(path: StrPath, options: ReadOptions = NO_OPTIONS) -> str:
    return TextFile(path, options).text()
