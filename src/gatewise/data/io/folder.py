"""A folder of sounds or texts as a table, with a label for each file where a folder holds each class."""

import os
from pathlib import Path

from gatewise.data.io.files import TextFile, reporting_read_errors
from gatewise.data.options import ReadOptions
from gatewise.data.table.cells import column_of
from gatewise.data.table.columns import counted
from gatewise.data.table.table import Table, listing
from gatewise.errors import InputError

AUDIO_SUFFIXES = (".wav", ".flac", ".ogg", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf")
_TEXT_SUFFIXES = (".txt", ".text", ".md", "")
_SPLITS = {"train", "training", "test", "testing", "valid", "validation", "val", "dev"}


def read_folder(folder: Path, options: ReadOptions) -> Table:
    files = _visible_files(folder)
    sounds = [path for path in files if path.suffix.lower() in AUDIO_SUFFIXES]
    texts = [path for path in files if path.suffix.lower() in _TEXT_SUFFIXES]
    kept = sounds if 2 * len(sounds) >= len(texts) else texts
    if not kept:
        raise InputError(f"{folder} is a folder without sounds or .txt files; name a file, or such a folder")
    are_sounds, nested = kept is sounds, [path for path in kept if len(path.parts) > 1]
    kept = nested if len(nested) > len(kept) / 2 else kept
    if splits := sorted(
        {path.parts[0] for path in kept if len(path.parts) > 2 and path.parts[0].lower() in _SPLITS}
    ):
        raise InputError(f"{folder} holds {listing(splits)}, each with folders of its own; name one of them")
    cells = {"path": [path.as_posix() for path in kept]}
    if not are_sounds:
        cells["text"] = [_text(folder / path, options) for path in kept]
    if kept is nested:
        cells["label"] = [path.parts[0] for path in kept]
    left_out = sorted(set(files) - set(kept))
    remarks = (f"{counted(len(left_out), 'file')} left out ({listing(left_out, 2)})",) * bool(left_out)
    return Table(
        list(cells),
        list(map(column_of, cells.values())),
        str(folder),
        range(1, len(kept) + 1),
        "file",
        folder=folder,
        remarks=remarks,
        options=options,
    )


def _visible_files(folder: Path) -> list[Path]:
    """From the folder, in order of name. Links to folders are followed only for the classes themselves."""

    def fail(error: OSError) -> None:
        raise error

    found: list[Path] = []
    with reporting_read_errors(folder):
        entries = [entry for entry in folder.iterdir() if _is_visible(entry.name)]
        for entry in filter(Path.is_dir, entries):
            for parent, folders, names in os.walk(entry, onerror=fail):
                folders[:] = filter(_is_visible, folders)
                found += (Path(parent, name) for name in filter(_is_visible, names))
        return sorted(path.relative_to(folder) for path in (*entries, *found) if path.is_file())


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name != "__MACOSX"


def _text(path: Path, options: ReadOptions) -> str:
    return TextFile(path, options).text().strip() if path.stat().st_size else ""
