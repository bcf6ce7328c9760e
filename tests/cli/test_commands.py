import csv
import io
import json
import os
import re
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import polars as pl
import pytest
from cli.running import python, status_of
from tasks.reviews import reviews

from gatewise.cli.demo import SHORTEST_LAG, which_came_first
from gatewise.tasks.classify.estimator import Classifier


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    for name, seed in (("train.csv", 0), ("test.csv", 1)):
        texts, labels = reviews(200, seed)
        pl.DataFrame({"note": texts, "stars": 3, "verdict": labels}).write_csv(folder / name)
    options = ("--target", "verdict", "--epochs", 2, "--cell", "gru", "--valid", folder / "test.csv")
    assert status_of("train", "classify", folder / "train.csv", "-o", folder / "model", *options) == 0
    return folder


@pytest.fixture
def folder(trained, monkeypatch, capsys):
    monkeypatch.chdir(trained)
    return trained


def test_evaluate_prints_one_flat_object(folder, capsys):
    assert status_of("evaluate", "model", "test.csv", "--json") == 0
    assert json.loads(capsys.readouterr().out) == {"accuracy": 1.0, "macro_f1": 1.0}
    assert Classifier.load("model").settings.cell == "gru"


def test_predict_prints_each_row_with_its_probabilities(folder, capsys):
    assert status_of("predict", "model", "test.csv") == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert [(row["note"], row["prediction"]) for row in rows] == list(zip(*reviews(200, 1), strict=True))
    for row in rows:
        assert row["probability"] == row[f"probability_{row['prediction']}"]


@pytest.mark.parametrize(("name", "read"), [("a.jsonl", pl.read_ndjson), ("a.xlsx", pl.read_excel)])
def test_predict_writes_the_format_that_the_name_asks_for(folder, name, read):
    assert status_of("predict", "model", "test.csv", "-o", name) == 0
    assert read(name)["prediction"].to_list() == reviews(200, 1)[1]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train classify absent.csv -o new", "cannot read absent.csv"),
        ("train classify train.csv -o new", "with --target"),
        ("train classify train.csv -o new --cell nonesuch", "no cell named 'nonesuch'"),
        ("train classify train.csv -o absent/new --target verdict", "cannot write absent/new"),
        ("train classify train.csv -o ./train.csv --target verdict", "also an input"),
        ("train classify train.csv -o test.csv --valid test.csv", "also an input"),
        ("train classify train.csv -o model --target stars", "at least two"),
        ("evaluate test.csv model", "not a gatewise model"),
        ("evaluate model test.csv --target [bold]x[/]\x1b", "no column '[bold]x[/]\\x1b'"),
        ("predict model test.csv -o test.csv", "also an input"),
        ("predict model test.csv -o model", "also an input"),
        ("predict model model", "is not text"),
    ],
)
def test_a_mistake_costs_one_line_and_no_file(folder, capsys, command, message):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert status_of(*command.split()) == 1
    output = capsys.readouterr()
    *read, line = output.err.splitlines()
    assert all(each.startswith("train.csv: 200 rows") for each in read)
    assert line.startswith("error: ")
    assert message in line
    assert not output.out
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.skipif(os.name != "posix", reason="sends SIGINT")
def test_ctrl_c_saves_the_best_model_so_far(folder, tmp_path):
    script = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import gatewise.__main__"
    )
    arguments = ["train", "classify", "train.csv", "-o", tmp_path / "model", "--target", "verdict"]
    with subprocess.Popen([sys.executable, "-c", script, *arguments], stderr=subprocess.PIPE) as process:
        next(line for line in process.stderr if line.startswith(b"epoch"))
        process.send_signal(signal.SIGINT)
        assert b"interrupted; kept epoch" in process.stderr.read()
    assert process.returncode == 130
    assert Classifier.load(tmp_path / "model").evaluate("test.csv")["accuracy"] > 0.9


def test_without_the_extra_help_works_and_commands_name_it():
    script = "import sys; sys.modules.update(torch=None, polars=None); import gatewise.__main__"
    helped = python(script, "train", "classify", "--help")
    assert helped.returncode == 0
    assert "[default: lstm]" in helped.stdout
    refused = python(script, "demo")
    assert refused.returncode == 1
    assert refused.stderr.strip().endswith('pip install ".[tasks]"')


def test_no_n_gram_holds_both_markers_of_the_demo_task():
    for text, label in zip(*which_came_first(200, np.random.default_rng(0)), strict=True):
        words = text.split()
        assert Counter(words)["red"] == Counter(words)["blue"] == 1
        first, second = sorted([words.index("red"), words.index("blue")])
        assert (words[first], second - first > SHORTEST_LAG) == (label, True)


def test_the_demo_learns_its_task_and_times_both_sides(capsys):
    assert status_of("demo") == 0
    output = capsys.readouterr().out
    assert float(re.search(r"accuracy ([\d.]+)", output)[1]) > 0.95
    assert len(re.findall(r"[\d.]+ ms +[\d.]+ ms +[\d.]+x", output)) == 3
