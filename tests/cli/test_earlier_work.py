"""No run of `gatewise train` costs the user what an earlier one left."""

import os
import signal
import subprocess
import sys

import pytest
from cli.running import status_of
from tasks.samples import story

import gatewise
from gatewise.runtime.modelfile import ModelFile
from gatewise.training.earlier_work import locked
from gatewise.training.trainer import Trainer

OPTIONS = ["--hidden-size", "16", "--window", "10", "--batch-size", "8"]


@pytest.fixture
def train(tmp_path, monkeypatch):
    """Runs the command, which gets the signal `number` in its step `stop_at`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "story.txt").write_text("\n".join(story(100)), encoding="utf-8")
    step = Trainer._step

    def train(*options, stop_at=None, number=signal.SIGTERM):
        def signalled(self, *arguments):
            if len(self._history.losses) + 1 == stop_at:
                signal.raise_signal(number)
            return step(self, *arguments)

        monkeypatch.setattr(Trainer, "_step", signalled)
        return status_of("train", "lm", "story.txt", "-o", "model", "--epochs", 3, *OPTIONS, *options)

    return train


def steps_in(folder):
    files = (path for path in folder.iterdir() if path.suffix != ".txt")
    return {path.name: len(ModelFile.read(path).tensors["history.losses"]) for path in files}


@pytest.mark.parametrize("name", [name for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)])
def test_a_schedulers_signal_saves_a_model_and_a_checkpoint(train, tmp_path, name):
    number = getattr(signal, name)
    previous = signal.signal(number, signal.SIG_DFL)
    assert train(stop_at=5, number=number) == 130
    assert signal.signal(number, previous) == signal.SIG_DFL
    assert steps_in(tmp_path) == {"model": 5, "model.checkpoint": 5}
    assert gatewise.load("model").history.stop == "interrupted"


def test_a_signal_that_the_program_ignores_stays_ignored(train, tmp_path):
    previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)
    assert train(stop_at=5) == 0
    assert signal.signal(signal.SIGTERM, previous) == signal.SIG_IGN


def test_a_fresh_run_keeps_each_earlier_checkpoint_and_a_longer_runs_model(train, tmp_path, capsys):
    assert [train(stop_at=step) for step in (9, 4, 2)] == [130] * 3
    assert "the earlier checkpoint is kept as model.checkpoint.old-2" in capsys.readouterr().err
    models = {"model": 9, "model.interrupted": 4, "model.interrupted-2": 2}
    assert steps_in(tmp_path) == models | {"model.checkpoint.old": 9, "model.checkpoint.old-2": 4} | {
        "model.checkpoint": 2
    }
    os.replace("model.checkpoint.old", "model.checkpoint")
    assert train("--resume", stop_at=12) == 130
    assert steps_in(tmp_path)["model"] == 12


def test_an_unfinished_run_never_costs_a_finished_model(train, tmp_path, capsys):
    assert train() == 0
    finished = (tmp_path / "model").read_bytes()
    assert (train(stop_at=3), train("--resume", stop_at=6)) == (130, 130)
    assert "saved model.interrupted; model is left as it was" in capsys.readouterr().err
    assert (tmp_path / "model").read_bytes() == finished
    assert steps_in(tmp_path).items() >= {"model.interrupted": 6, "model.checkpoint": 6}.items()

    assert train("--resume", "--max-time", 1e-6) == 0
    assert (steps_in(tmp_path)["model"], (tmp_path / "model.old").read_bytes()) == (7, finished)


@pytest.mark.parametrize("content", [b"notes\n", b"\x02\0\0\0\0\0\0\0{}", "checkpoint"])
def test_the_output_replaces_only_a_model(train, tmp_path, capsys, content):
    if content == "checkpoint":
        ModelFile("checkpoint", {}, {}).write("model")
    else:
        (tmp_path / "model").write_bytes(content)
    before = (tmp_path / "model").read_bytes()
    assert train() == 1
    assert "it exists and is not a model" in capsys.readouterr().err
    assert (tmp_path / "model").read_bytes() == before


def test_an_empty_file_is_replaced_and_no_other_output_replaces_a_model(train, tmp_path, capsys):
    (tmp_path / "model").touch()
    assert train() == 0
    os.link("model", "page.html")
    assert status_of("lab", "-o", "page.html") == 1
    assert "it holds a model" in capsys.readouterr().err


def test_two_runs_cannot_share_an_output_or_a_checkpoint(train, tmp_path, capsys):
    with locked(tmp_path / "model"):
        assert train() == 1
    assert "another run is writing model" in capsys.readouterr().err
    with locked("run"), pytest.raises(ValueError, match="another run"):
        gatewise.LanguageModel().fit("story.txt", checkpoint=tmp_path / "run")
    assert [path.name for path in tmp_path.iterdir()] == ["story.txt"]


@pytest.mark.skipif(os.name != "posix", reason="needs a terminal to close")
def test_closing_the_terminal_saves_the_model(train, tmp_path):
    ours, theirs = os.openpty()
    script = "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL); import gatewise.__main__"
    line = [sys.executable, "-c", script, "train", "lm", "story.txt", "-o", "model", "--epochs", "9999"]
    with subprocess.Popen([*line, *OPTIONS], stderr=theirs) as process:
        os.close(theirs)
        while b"loss" not in os.read(ours, 4096):
            pass
        os.close(ours)
        process.send_signal(signal.SIGHUP)
    assert (process.returncode, gatewise.load("model").history.stop) == (130, "interrupted")


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"RANK": "1", "WORLD_SIZE": "2"}, "MASTER_ADDR and MASTER_PORT not"),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}, "and MASTER_PORT not"),
        ({"RANK": "0", "WORLD_SIZE": "two"}, "WORLD_SIZE must be a whole number"),
        ({"RANK": "2", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}, "less than"),
        ({"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "x"}, "cannot join"),
    ],
)
def test_half_a_launchers_environment_is_named(train, monkeypatch, capsys, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert train() == 1
    assert message in capsys.readouterr().err
