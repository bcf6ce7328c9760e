"""Runs that are killed, and input that is far too large."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import polars as pl
import pytest
from cli.running import python, status_of
from tasks.samples import story, trained

import gatewise
from gatewise.runtime.modelfile import MAX_FILE_BYTES, ModelFile


def test_after_a_kill_resuming_gives_the_file_of_an_unbroken_run(tmp_path):
    (tmp_path / "story.txt").write_text("\n".join(story(400)), encoding="utf-8")
    options = ["--hidden-size", "16", "--epochs", "8", "--window", "10", "--batch-size", "8"]
    arguments = ["train", "lm", tmp_path / "story.txt", *options, "-o"]
    assert status_of(*arguments, tmp_path / "unbroken") == 0

    # With a checkpoint at every step, the kill is likely to land in the middle of writing one.
    script = (
        "from gatewise.training import checkpoint as c; c._SECONDS_BETWEEN, c._TIME_SHARE = 0, 1e9; "
        "import gatewise.__main__"
    )
    line = [sys.executable, "-c", script, *arguments, tmp_path / "model"]
    with subprocess.Popen(line, stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if line.startswith(b"epoch"))
        time.sleep(0.01)
        process.kill()
    assert not (tmp_path / "model").exists()
    assert ModelFile.read(tmp_path / "model.checkpoint").tensors["history.losses"].size
    assert status_of(*arguments, tmp_path / "model", "--resume") == 0
    assert (tmp_path / "model").read_bytes() == (tmp_path / "unbroken").read_bytes()


def test_a_text_of_a_megabyte_and_an_empty_one_each_get_their_row(tmp_path, capsys):
    trained("text").save(tmp_path / "model")
    pl.DataFrame({"id": [1, 2], "text": ["so delicious " * 80_000, ""]}).write_csv(tmp_path / "new.csv")
    assert status_of("predict", tmp_path / "model", tmp_path / "new.csv", "-o", tmp_path / "out.jsonl") == 0
    rows = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text("utf-8").splitlines()]
    assert [len(row["text"]) for row in rows] == [1_040_000, 0]
    assert rows[0]["prediction"] == "good"
    assert 1 / 3 <= rows[1]["probability"] <= 1


CAPPED = """
import resource, shlex, sys
from gatewise.cli import main
import gatewise.tasks.classify.estimator
resource.setrlimit(resource.RLIMIT_DATA, (3 << 30, 3 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for command in sys.argv[1:]:
    try:
        main(shlex.split(command))
    except SystemExit as stop:
        print("status", stop.code, file=sys.stderr)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_input_past_a_limit_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    for name in ("huge", "huge.csv"):
        (tmp_path / name).write_bytes(b"\0" * 8 + b"{")
        os.truncate(tmp_path / name, MAX_FILE_BYTES + 1)
    gatewise.save(gatewise.nn.GRU(2, 2), tmp_path / "graph")
    stored = ModelFile.read(tmp_path / "graph")
    stored.config["network"]["step"]["nodes"] *= 5000
    stored.write(tmp_path / "graph")
    pl.DataFrame({"text": ["a " * 700_000, "b"], "label": ["x", "y"]}).write_csv(tmp_path / "texts.csv")
    pl.DataFrame({"source": ["ab" * 600, "b"], "target": ["x", "y"]}).write_csv(tmp_path / "pairs.csv")
    steps = np.append(np.arange(20), 10**12)
    pl.DataFrame({"step": steps, "y": 1.5}).write_csv(tmp_path / "gap.csv")
    refusals = {
        "evaluate huge texts.csv": "limit of 8 GiB",
        "export graph -o graph.onnx": "limit of 50,000 nodes",
        "train classify huge.csv -o model": "limit of 1 GiB",
        "train classify texts.csv -o model": "1,250,000",
        "train classify texts.csv -o model --hidden-size 100000": "to 2,048",
        "train seq2seq pairs.csv -o model": "limit of 1,000 tokens",
        "train forecast gap.csv -o model": "gap too long",
    }
    lines = python(CAPPED, *refusals, cwd=tmp_path).stderr.splitlines()
    errors = [line for line in lines if line.startswith("error: ")]
    assert lines.count("status 1") == len(errors) == len(refusals), lines
    for error, expected in zip(errors, refusals.values(), strict=True):
        assert expected in error
