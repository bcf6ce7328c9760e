"""The time and memory of `gatewise predict` for each task, from a cold process with a warm kernel cache.

    python -m benchmarks.tasks.serving [--rows text log ...] [--beside SRC] [--keep FOLDER]

The files are generated, and each model has its default size. One file has the least that a task takes, and
the other 100,000 rows. Texts are also given to scikit-learn's SVM on word and character n-grams, by a script
that reads the file, loads the model and writes the answers. `--beside` names the `src` folder of another
release. It needs POSIX.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from itertools import count
from pathlib import Path
from random import Random

from benchmarks.tasks.memory import ROWS, write

USUAL = ["text", "windows", "log", "tokens", "lines", "long", "pairs"]
SVM = """
import pickle, sys
import polars as pl
action, data, model = sys.argv[1:4]
rows = pl.read_csv(data)
if action == "train":
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.svm import LinearSVC
    words = TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True)
    letters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), sublinear_tf=True)
    fitted = make_pipeline(make_union(words, letters), LinearSVC()).fit(rows["text"], rows["label"])
    pickle.dump(fitted, open(model, "wb"))
else:
    answers = pickle.load(open(model, "rb")).predict(rows["text"])
    rows.with_columns(prediction=pl.Series(answers)).write_csv(sys.argv[4])
"""


def measured(arguments, source=None):
    """Seconds on the clock, seconds of the processors, and peak megabytes."""
    environment = os.environ | ({"PYTHONPATH": str(source)} if source else {})
    started = time.perf_counter()
    line = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(line, stderr=subprocess.PIPE, text=True, env=environment) as process:
        messages = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(messages)
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return time.perf_counter() - started, usage.ru_utime + usage.ru_stime, megabytes


def write_rows(path, header, piece, rows):
    rng, text = Random(1), header
    for number in count():
        text += (more := piece(rng, number))
        if (rows := rows - more.count("\n")) <= 0:
            path.write_text(text, encoding="utf-8")
            return path


def contenders(name, folder, beside):
    """Each one's command for a data file and an output, and its source folder. Trains what is missing."""
    task, suffix, header, piece = ROWS[name]
    training, found = write(folder / f"{name}{suffix}", header, piece, 200_000), {}
    for label, source in {"ours": None, **({"beside": beside} if beside else {})}.items():
        model = folder / f"{name}.{label}"
        if not model.exists():
            measured(["-m", "gatewise", "train", *task.split(), training, "-o", model, "--epochs", 1], source)
        found[label] = (
            lambda data, out, model=model: ["-m", "gatewise", "predict", model, data, "-o", out],
            source,
        )
    if name == "text":
        if not (svm := folder / "text.svm").exists():
            measured(["-c", SVM, "train", training, svm])
        found["SVM"] = lambda data, out: ["-c", SVM, "predict", data, svm, out], None
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=USUAL)
    parser.add_argument("--sizes", type=int, nargs="*", default=[1, 100_000])
    parser.add_argument(
        "--rounds", type=int, default=3, help="the best counts; the first may compile kernels"
    )
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--keep", type=Path, help="a folder for the models")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.rows:
            (_, suffix, header, piece), runs = (
                ROWS[name],
                contenders(name, arguments.keep or Path(scratch), arguments.beside),
            )
            for size in arguments.sizes:
                files = (
                    write_rows(Path(scratch, f"data{suffix}"), header, piece, size),
                    Path(scratch, "out.csv"),
                )
                rounds = [
                    [measured(command(*files), source) for command, source in runs.values()]
                    for _ in range(arguments.rounds)
                ]
                best = zip(runs, map(min, zip(*rounds, strict=True)), strict=True)
                shown = (
                    f"{label} {wall:.2f} s ({busy:.2f} s busy), {peak:.0f} MB"
                    for label, (wall, busy, peak) in best
                )
                print(f"{name}, {size:,} rows: {'; '.join(shown)}", flush=True)


if __name__ == "__main__":
    main()
