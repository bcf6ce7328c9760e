"""The memory that `gatewise predict` takes for each task, as a multiple of its input file's size.

    python -m benchmarks.tasks.memory [--megabytes 20 200] [--rows text wide ...]

The files are generated, and each model has its default size. A figure is the command's peak resident memory
less its peak for the first 200 kB of the same data, which is Python, the kernels and the model.
It needs POSIX.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import datetime, timedelta
from pathlib import Path
from random import Random

START = datetime(2020, 1, 1)
SYLLABLES = [first + second for first in "bdfgklmnprstv" for second in "aeiou"]


def word(rng):
    """From 60,000, of which the first are far more common."""
    number, letters = int(60_000 ** rng.random()), ""
    while number:
        number, place = divmod(number, len(SYLLABLES))
        letters += SYLLABLES[place]
    return letters


def sentence(rng):
    return " ".join(word(rng) for _ in range(rng.randint(5, 30)))


def readings(rng, count):
    return ",".join(f"{rng.gauss(20, 5):.4f}" for _ in range(count))


def texts(rng, number):
    return f"{sentence(rng)},{'yes' if number % 2 else 'no'}\n"


def records(rng, number):
    return json.dumps({"id": number, "text": sentence(rng), "label": number % 2}) + "\n"


def windows(rng, number):
    return "".join(f"w{number},{step},{readings(rng, 6)},{'ab'[number % 2]}\n" for step in range(50))


def log(rng, number):
    return f"{START + timedelta(minutes=number)},{readings(rng, 5)}\n"


def sales(rng, number):
    return "".join(f"T{number},{START + timedelta(day):%Y-%m-%d},{rng.randint(0, 3)}\n" for day in range(300))


def wide(rng, number):
    return f"H{number},{readings(rng, 400)}\n"


def counts(rng, number):
    return f"item{number}," + ",".join(str(rng.randint(0, 3)) for _ in range(400)) + "\n"


def levels(rng, number):
    return ",".join(str(rng.randint(0, 99)) for _ in range(8)) + "\n"


def one_series(rng, number):
    return f"{START + timedelta(minutes=number)},{readings(rng, 1)}\n"


def cases(rng, number):
    return f"{readings(rng, 100)}:{readings(rng, 100)}:{'ab'[number % 2]}\n"


def tokens(rng, number):
    return "".join(f"{own}\t{'NOUN' if len(own) > 2 else 'DET'}\n" for own in sentence(rng).split()) + "\n"


def pairs(rng, number):
    return f"{sentence(rng)}\t{word(rng)}\n"


#: The task and its options, the file's suffix and header, and what writes a further piece of it.
ROWS = {
    "text": ("classify", ".csv", "text,label\n", texts),
    "json": ("classify", ".jsonl", "", records),
    "windows": ("classify", ".csv", "id,step,a,b,c,d,e,f,label\n", windows),
    "log": ("regress", ".csv", "date,a,b,c,d,y\n", log),
    "long": ("forecast", ".csv", "unique_id,ds,y\n", sales),
    "wide": ("forecast --season 24", ".csv", ",".join(f"V{n}" for n in range(1, 402)) + "\n", wide),
    "counts": ("forecast --season 7", ".csv", ",".join(f"V{n}" for n in range(1, 402)) + "\n", counts),
    "levels": ("regress", ".csv", "a,b,c,d,e,f,g,y\n", levels),
    "series": ("forecast --season 60 --horizon 10", ".csv", "ds,y\n", one_series),
    "ts": ("classify", ".ts", "@classLabel true a b\n@data\n", cases),
    "tokens": ("tag", ".conll", "", tokens),
    "lines": ("lm", ".txt", "", lambda rng, _: sentence(rng) + "\n"),
    "pairs": ("seq2seq", ".tsv", "source\ttarget\n", pairs),
}


def write(path, header, piece, size):
    rng = Random(0)
    with open(path, "w", encoding="utf-8") as file:
        size -= file.write(header)
        for number in itertools.count():
            if (size := size - file.write(piece(rng, number))) <= 0:
                return path


def peak_bytes(*arguments):
    line = [sys.executable, "-m", "gatewise", *map(str, arguments)]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True) as process:
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(messages)
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    arguments = parser.parse_args()
    for name in arguments.rows:
        task, suffix, header, piece = ROWS[name]
        with tempfile.TemporaryDirectory() as folder:
            data, model, output = (
                Path(folder, own)
                for own in (
                    f"data{suffix}",
                    "model",
                    "out" + (suffix if suffix in (".jsonl", ".conll") else ".csv"),
                )
            )
            peak_bytes(
                "train", *task.split(), write(data, header, piece, 200_000), "-o", model, "--epochs", 1
            )
            predict = "predict", model, data, "-o", output
            # The first call may compile kernels.
            fixed = min(peak_bytes(*predict) for _ in range(2))
            for size in arguments.megabytes:
                write(data, header, piece, size * 10**6)
                started = time.perf_counter()
                taken = peak_bytes(*predict) - fixed
                seconds = time.perf_counter() - started
                print(
                    f"{name}, {size} MB: {taken / size / 1e6:.1f}x; {taken / 1e6:.0f} MB above "
                    f"{fixed / 1e6:.0f} MB, in {seconds:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
