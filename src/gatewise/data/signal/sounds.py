"""Sound files, and pairs of samples and their rate, as log-mel frames."""

import io
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import soundfile

from gatewise.data.io.files import is_path, read_bytes, suffix_of
from gatewise.data.io.folder import AUDIO_SUFFIXES
from gatewise.data.ragged import Ragged
from gatewise.data.signal.audio import FRAMES_A_SECOND, RATES, Framer
from gatewise.errors import InputError

MAX_SECONDS = 3600
MAX_TOTAL_SECONDS = 100 * 3600
_BLOCK_SAMPLES = 1 << 18
_CUT_SHORT = re.compile(r"^ *(?:data|SSND) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
# Programs that write to a pipe put a size from here up in the header, or else 0.
_UNKNOWN_SIZE = 1_000_000_000


def is_audio(cell: Any) -> bool:
    """A path to a sound file, or samples and their rate, in either order."""
    if isinstance(cell, tuple):
        return (
            len(cell) == 2 and sorted(map(np.iterable, cell)) == [False, True] and str not in map(type, cell)
        )
    return is_path(cell) and suffix_of(str(cell).strip()) in AUDIO_SUFFIXES


def read_sounds(
    sounds: Sequence[Any], folder: Path, rate: int | None, where: Callable[[int], str]
) -> tuple[Ragged, int]:
    """The frames of each sound at `rate`, or else at the one that suits most of them; and that rate."""
    sounds = [_located(sound, folder) for sound in sounds]
    if rate is None:
        rates: Counter[int] = Counter()
        for row in range(0, len(sounds), len(sounds) // 50 + 1):
            with _opened(sounds[row], where(row)) as (own_rate, _):
                rates[RATES[own_rate >= RATES[1]]] += 1
        rate = rates.most_common(1)[0][0]
    frames, total = [], 0
    for row, sound in enumerate(sounds):
        with _opened(sound, where(row)) as (own_rate, blocks):
            framer = Framer(own_rate, rate)
            frames.append(np.concatenate([*map(framer.feed, blocks), framer.feed([], last=True)]))
            total += len(frames[-1])
            if not len(frames[-1]):
                raise InputError("it has no samples")
            if total > MAX_TOTAL_SECONDS * FRAMES_A_SECOND:
                raise InputError(f"the sounds so far pass the limit of {MAX_TOTAL_SECONDS // 3600} hours")
    return Ragged.of(frames, np.float32), rate


def _located(sound: Any, folder: Path) -> Any:
    """A table's paths start at its folder, and may have been written on Windows."""
    if isinstance(sound, tuple):
        return sound
    name = str(sound or "").strip()
    places = [folder / name, folder / name.replace("\\", "/"), Path(name)]
    return next((place for place in places if os.path.isfile(place)), places[0])


@contextmanager
def _opened(sound: Any, place: str) -> Iterator[tuple[int, Iterator[np.ndarray]]]:
    """The sample rate and the blocks of samples. Errors gain the place."""
    name = "the sound" if isinstance(sound, tuple) else sound
    try:
        if isinstance(sound, tuple):
            if not is_audio(sound):
                raise InputError("a sound is a path, or (samples, rate)")
            samples, rate = sound if np.iterable(sound[0]) else sound[::-1]
            yield int(rate), iter([samples])
            return
        if not os.path.isfile(sound):
            raise InputError("there is no such file")
        with _sound_file(sound) as file:
            if file.frames > MAX_SECONDS * file.samplerate:
                raise InputError(f"it is longer than the limit of {MAX_SECONDS // 60} minutes")
            # libsndfile reads what there is of a file that was cut short, and says so only in its log.
            if (cut := _CUT_SHORT.search(file.extra_info)) and int(cut[2]) + 1 < int(cut[1]) < _UNKNOWN_SIZE:
                raise InputError("it is cut short")
            yield file.samplerate, _blocks(file)
    except (InputError, soundfile.LibsndfileError) as error:
        raise InputError(f"{place}: cannot use {name}: {getattr(error, 'error_string', error)}") from error


def _sound_file(path: Path) -> Any:
    file = soundfile.SoundFile(path)
    if file.frames or not file.format.startswith("WAV"):
        return file
    # The header declares no samples, so it gets the size that stands for "up to the file's end".
    file.close()
    return soundfile.SoundFile(
        io.BytesIO(read_bytes(path).replace(b"data\0\0\0\0", b"data\xff\xff\xff\xff", 1))
    )


def _blocks(file: Any) -> Iterator[np.ndarray]:
    """Not `file.blocks`, which has to seek, as GSM and some ADPCM files cannot."""
    while len(block := file.read(_BLOCK_SAMPLES, dtype="float32")):
        yield block
