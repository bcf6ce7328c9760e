"""The commands around training: going on from a model, TensorBoard's log, and each example's result."""

import json

import polars as pl
import pytest
from cli.running import status_of
from tasks.samples import spellings, story, trained
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gatewise


def test_training_goes_on_from_a_model_and_logs_for_tensorboard(tmp_path, capsys):
    earlier, later, text = tmp_path / "earlier", tmp_path / "later", tmp_path / "text.txt"
    trained("words").save(earlier)
    text.write_text("\n".join([*story(20), "the cow says moo"]))
    train = "train", "lm", text, "--start-from", earlier, "--epochs", 2, "--valid", text, "-o"
    assert status_of(*train, later, "--tensorboard", tmp_path / "runs") == 0
    model, log = gatewise.load(later), EventAccumulator(str(tmp_path / "runs")).Reload()
    assert (model.settings.hidden_size, model.predict(["the dog says"])) == (16, ["woof"])
    assert "moo" in model.vocabulary.tokens
    logged = [(event.step, event.value) for event in log.Scalars("validation/perplexity")]
    assert logged == [(e.number, pytest.approx(e.validation["perplexity"])) for e in model.history.epochs]
    assert status_of(*train, earlier) == 1
    assert status_of(*train, later, "--tensorboard", text) == 1
    assert "cannot write to" in capsys.readouterr().err


def test_evaluate_writes_each_examples_result(tmp_path, capsys):
    model, data, details = tmp_path / "model", tmp_path / "data.csv", tmp_path / "details.csv"
    trained("seq2seq").save(model)
    sources = list(dict.fromkeys(spellings(30, seed=1)[0]))
    targets = ["=1+1", *trained("seq2seq").predict(sources[1:])]
    pl.DataFrame({"source": sources, "target": targets}).write_csv(data)
    assert status_of("evaluate", model, data, "--json", "-o", details) == 0
    assert json.loads(capsys.readouterr().out)["sequence_error"] == 1 / len(sources)
    rows = pl.read_csv(details, infer_schema=False)
    assert rows["source"].to_list() == sources
    assert rows["prediction"][1:].to_list() == rows["actual"][1:].to_list() == targets[1:]
    assert rows["correct"].str.to_lowercase().to_list() == ["false"] + ["true"] * len(targets[1:])
    assert not rows["actual"][0].startswith("=")
    assert [status_of("evaluate", model, data, "-o", path) for path in (model, data, tmp_path / "x.png")] == [
        1
    ] * 3
