"""A label for each row of a log, and classifiers that stream."""

from functools import cache

import numpy as np
import onnxruntime
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax
from tasks.samples import SMALL, trained, waves

import gatewise
from gatewise.data.ragged import Ragged
from gatewise.errors import InputError
from gatewise.tasks.classify.splitting import split_log
from gatewise.tasks.signal.steps import StepExamples, step_outputs

QUICK = {"window": 16, "epochs": 12, "learning_rate": 0.03, **SMALL}


def log(runs, seed=0):
    """A reading alone says nothing: walking changes its sign seldom, and running at every step."""
    rng = np.random.default_rng(seed)
    is_running = np.repeat(np.arange(runs) % 2 == 1, rng.integers(20, 40, runs))
    signs = np.cumprod(np.where(is_running | (np.arange(len(is_running)) % 6 == 0), -1, 1))
    readings = signs + 0.1 * rng.normal(size=len(signs))
    columns = {
        "time": np.arange(len(signs)),
        "swing": readings.round(2) + 5000,
        "other": rng.random(len(signs)),
    }
    return pl.DataFrame(columns | {"activity": np.where(is_running, "run", "يمشي")})


@cache
def of_rows(unidirectional):
    return gatewise.Classifier(unidirectional=unidirectional, **QUICK).fit(log(30))


@pytest.mark.parametrize("unidirectional", [False, True])
def test_each_row_of_an_unbroken_log_gets_its_label(unidirectional):
    model, table = of_rows(unidirectional), log(12, seed=1)
    predicted = model.predict(table.drop("activity"))
    assert model.evaluate(table)["accuracy"] == (table["activity"] == pl.Series(predicted)).mean() > 0.88
    assert model.predict(table.reverse()) == predicted[::-1]
    details = model.results(table.reverse()).table()
    assert details.names[4:] == ["actual", "prediction", "probability", "correct"]
    assert details.columns[4].to_list() == table["activity"].to_list()[::-1]
    assert details.columns[5].to_list() == model.predict_table(table).columns[4].to_list()[::-1]


def test_a_stream_gives_each_rows_probabilities(tmp_path, monkeypatch):
    of_rows(True).save(tmp_path / "model")
    table = log(4, seed=2)
    streamed = gatewise.Stream(tmp_path / "model").run(table.select("swing", "other").to_numpy()[:, None])
    monkeypatch.setattr("gatewise.tasks.signal.steps.MAX_BATCH_STEPS", 64)
    np.testing.assert_allclose(
        streamed[:, 0], gatewise.load(tmp_path / "model").predict_proba(table), atol=2e-3
    )
    for model in (of_rows(False), trained("signals")):
        with pytest.raises(InputError, match="train it with --unidirectional"):
            gatewise.Stream(model)
    with pytest.raises(InputError, match="unidirectional is for sensors and sound"):
        gatewise.Classifier(unidirectional=True).fit(["a", "b"], [0, 1])


def test_a_classifier_of_windows_streams_and_can_be_left_running():
    model = gatewise.Classifier(unidirectional=True, epochs=25, learning_rate=0.03, **SMALL).fit(*waves(80))
    arrays, labels = waves(20, seed=1)
    assert model.predict(arrays) == labels
    stream = gatewise.Stream(model)
    running = [model.classes[stream.run(array[:, None])[-1, 0].argmax()] for array in arrays]
    assert np.mean(np.equal(running, labels)) >= 0.9
    stream.reset()
    np.testing.assert_allclose(stream.run(arrays[0][:, None])[-1], model.predict_proba(arrays[:1]), atol=1e-4)


def test_a_table_given_labels_and_arrays_give_the_same_model():
    table = log(6).with_columns(id=pl.col("time") // 100)
    parts = table.partition_by("id")
    arrays = [part.select("swing", "other").to_numpy() for part in parts]
    model = gatewise.Classifier(**QUICK | {"epochs": 1})
    expected = model.fit(table).predict_proba(table)
    np.testing.assert_array_equal(
        model.fit(table.drop("activity"), table["activity"]).predict_proba(table), expected
    )
    model.fit(arrays, [part["activity"].to_list() for part in parts])
    np.testing.assert_array_equal(np.concatenate(model.predict_proba(arrays)), expected)
    assert list(map(len, model.predict(arrays))) == list(map(len, parts))
    assert model.predict_table(arrays).names[:3] == ["sequence", "step", "prediction"]
    # A recording of one activity still has a label in each row.
    assert model.results(arrays[:1], ["run"]).truth.tolist() == [0] * 100


def test_a_row_of_a_log_may_have_several_labels():
    table = log(20).with_columns(running=pl.col("activity") == "run", high=(pl.col("other") > 0.5).cast(int))
    model = gatewise.Classifier(target=["running", "high"], **QUICK | {"epochs": 30}).fit(table)
    assert model.classes == ["running", "high"]
    assert (model.predict(table) == table.select("running", "high").to_numpy()).mean() > 0.9


def test_the_only_run_of_a_label_is_never_held_out():
    def held(labels):
        frames = Ragged(np.zeros((len(labels), 1), np.float32), np.array([len(labels)]))
        return split_log(StepExamples.whole(frames, labels), np.random.default_rng(0))[1]

    changing = np.arange(2000) % 2
    assert held(changing).places().tolist() == list(range(1700, 2000))
    assert held(np.append(changing, [2] * 50)) is None
    assert held(np.arange(2000) // 100 % 2) is None


class Neighbours:
    """A network whose output is each step's frame, and the sum of those beside it."""

    def __call__(self, _, batch):
        x = batch.frames * (np.arange(len(batch.frames))[:, None] < batch.lengths)[..., None]
        padded = np.pad(x, [(1, 1), (0, 0), (0, 0)])
        return np.concatenate([x, padded[2:] + padded[:-2]], axis=2)

    def map(self, function, items):
        return list(map(function, items))


@given(st.lists(st.integers(1, 70), min_size=1, max_size=6), st.integers(2, 9))
def test_stretches_of_a_long_series_cover_it_with_context_on_both_sides(lengths, window):
    frames = Ragged(np.arange(1, 1 + sum(lengths), dtype=np.float32)[:, None], np.array(lengths))
    found = step_outputs(Neighbours(), StepExamples.whole(frames), 2, window)
    beside = [np.convolve(part[:, 0], [1, 0, 1])[1:-1] for part in frames.split()]
    np.testing.assert_array_equal(found, np.column_stack([frames.values, np.concatenate(beside)]))


def test_the_report_shows_a_log():
    assert "step" in gatewise.inspect(of_rows(False), log(4)).html


def test_onnx_gives_the_scores_of_a_log(tmp_path):
    model, table = of_rows(False), log(2)[:50]
    (path,) = model.export_onnx(tmp_path / "model.onnx")
    batch = model.examples(table).batch(np.array([0]))
    (scores,) = onnxruntime.InferenceSession(path).run(
        None, {"frames": batch.frames, "lengths": batch.lengths}
    )
    np.testing.assert_allclose(softmax(scores[:, 0], axis=1), model.predict_proba(table), atol=1e-5)
