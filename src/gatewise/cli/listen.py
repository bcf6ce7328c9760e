"""`gatewise listen`: the words in a stream of samples, as they are spoken."""

import sys
from typing import Annotated

import typer
from typer import Option

from gatewise.cli.commands import Model
from gatewise.cli.terminal import printable
from gatewise.errors import InputError

_BLOCKS_A_SECOND = 20
_SOUND_FILE_MARKS = (b"RIFF", b"fLaC", b"OggS", b"FORM", b".snd", b"ID3")


def listen(
    model: Model,
    rate: Annotated[int, Option(metavar="HZ", help="Samples a second.", show_default=False)],
) -> None:
    """Print the time, text and probability of each word in raw 16-bit mono samples on standard input."""
    import numpy as np

    from gatewise.tasks.transcribe.listener import Listener

    listener, size = Listener.load(model, rate), 2 * (rate // _BLOCKS_A_SECOND)
    if sys.stdin.isatty():
        raise InputError("listen reads samples from a pipe, such as that of `arecord -t raw -f S16_LE -r HZ`")
    block = sys.stdin.buffer.read(size)
    if block.startswith(_SOUND_FILE_MARKS):
        raise InputError("this is a sound file, not raw samples; give it to `gatewise predict --word-times`")
    while True:
        for word in listener.hear(np.frombuffer(block, "<i2", len(block) // 2), last=not block):
            typer.echo(f"{word.time:.2f}\t{printable(word.text)}\t{word.probability:.3f}")
        if not block:
            return
        block = sys.stdin.buffer.read(size)
