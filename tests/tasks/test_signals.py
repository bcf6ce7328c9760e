"""The classifier and the regressor on sensors and sound."""

import numpy as np
import polars as pl
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from tasks.samples import SMALL, long_table, melodies, melody, river, trained, untrained, waves, write_sounds

import gatewise
from gatewise.data.ragged import Ragged
from gatewise.errors import InputError
from gatewise.tasks.scores import regression_scores
from gatewise.tasks.signal.steps import StepExamples, split_steps


def test_windows_of_unequal_length_are_learnt_and_do_not_affect_each_other():
    model, (arrays, labels) = trained("signals"), waves(40, seed=1)
    assert model.evaluate(arrays, labels) == {"accuracy": 1.0, "macro_f1": 1.0}
    alone = [model.predict_proba([array])[0] for array in arrays[:6]]
    np.testing.assert_allclose(model.predict_proba(arrays)[:6], alone, atol=1e-5)


def test_arrays_a_shuffled_long_table_and_a_ts_file_give_the_same_model(tmp_path):
    model, (arrays, labels) = untrained("signals", epochs=1)
    expected = model.fit(arrays, labels).predict_proba(arrays)
    table = long_table(arrays, activity=labels)
    table = table.sort(pl.col("id").str.slice(1).cast(int), -pl.col("step"))
    cases = (
        ":".join([*(",".join(map(str, channel)) for channel in array.T), label])
        for array, label in zip(arrays, labels, strict=True)
    )
    (tmp_path / "data.ts").write_text("@classLabel true together apart\n@data\n" + "\n".join(cases))
    for data in (table, tmp_path / "data.ts"):
        np.testing.assert_array_equal(model.fit(data).predict_proba(data), expected)
    assert model.predict_table(tmp_path / "data.ts").names[:3] == ["case", "target", "prediction"]


def test_a_missing_reading_takes_the_one_before_it(caplog):
    model, (array,) = trained("signals"), waves(1)[0]
    array[3] = array[2]
    expected = model.predict_proba([array])
    array[3] = np.nan
    np.testing.assert_array_equal(model.predict_proba([array]), expected)
    assert "an input is missing" in caplog.text
    assert np.isfinite(model.predict_proba([array * np.nan, array[:1]])).all()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ([np.ones((5, 3))], "holds 3 channels, and the model was trained on 2"),
        ([np.ones((5, 2)), np.ones((0, 2))], "index 1: a sequence is"),
        ([np.full((5, 2), np.inf)], "past the limit"),
        ([(np.ones(900), 8000)], "holds sound"),
    ],
)
def test_unsuitable_sequences_are_named(data, message):
    with pytest.raises(InputError, match=message):
        trained("signals").predict(data)


def test_a_model_of_whole_sequences_needs_one_label_for_each():
    table = long_table(waves(2)[0], label=["together", "apart"])
    table[3, "label"] = "apart"
    with pytest.raises(InputError, match="index 3: the label differs"):
        trained("signals").evaluate(table)


def test_sounds_are_known_at_any_rate_in_stereo_and_silence_is_no_error(tmp_path):
    sounds, notes = melodies(30, longest=1)
    model = untrained("signals")[0].fit(write_sounds(tmp_path, sounds, label=notes))
    stereo = np.stack([melody("mi", 44_100)] * 2, axis=1)
    assert model.predict([(stereo, 44_100), (melody("do", 11_025), 11_025), tmp_path / "sounds/0.wav"]) == [
        "mi",
        "do",
        notes[0],
    ]
    assert np.isfinite(model.predict_proba([(np.zeros(800), 8000)])).all()


def test_a_number_for_each_step_is_learnt_from_the_inputs_past():
    assert trained("steps").evaluate(river(300, seed=1))["r2"] > 0.9


def test_a_steps_answer_needs_no_later_input_nor_any_answer_and_streams(tmp_path):
    model, table = trained("steps"), river(60, seed=1)
    whole = model.predict(table)
    np.testing.assert_allclose(model.predict(table[:25].drop("flow")), whole[:25], rtol=1e-6)
    np.testing.assert_array_equal(model.predict(table.reverse()), whole[::-1])
    model.save(tmp_path / "model")
    frames = table.select("rain", "heat").to_numpy()[:, None]
    np.testing.assert_allclose(gatewise.Stream(tmp_path / "model").run(frames)[:, 0, 0], whole, rtol=1e-5)


def test_several_targets_with_gaps_count_only_where_they_are_known():
    table = river(300).with_columns(
        double=2 * pl.col("rain"), flow=pl.when(pl.int_range(300) % 3 > 0).then("flow")
    )
    model = untrained("steps", epochs=1, target="flow,double")[0].fit(table)
    predicted = model.predict(table)
    np.testing.assert_allclose(predicted[:, 1], table["double"], atol=0.02)
    errors = np.abs(predicted - table.select("flow", "double").to_numpy())
    assert model.evaluate(table)["mae"] == pytest.approx(np.nanmean(errors))
    assert model.predict_table(table).names[-2:] == ["prediction_flow", "prediction_double"]


def test_a_number_for_each_sequence_is_learnt_from_arrays_or_a_long_table():
    arrays, labels = waves(60)
    numbers = [1000.0 + (label == "apart") for label in labels]
    model = gatewise.Regressor(epochs=12, learning_rate=0.02, **SMALL).fit(long_table(arrays, y=numbers))
    assert model.evaluate(arrays, numbers)["r2"] > 0.9
    assert model.predict_table(long_table(arrays)).columns[0][:2].to_list() == ["s0", "s1"]


def test_constant_inputs_and_answers_give_that_constant():
    model = untrained("steps", epochs=1, target="y")[0].fit({"a": [0] * 9, "b": [7] * 9, "y": [3.0] * 9})
    np.testing.assert_allclose(model.predict({"a": [0, 0], "b": [7, 7]}), 3.0)


@given(st.lists(st.integers(1, 60), min_size=1, max_size=25), st.integers(1, 20))
def test_no_answer_is_both_trained_on_and_validated_and_none_is_lost(lengths, window):
    total = sum(lengths)
    frames = Ragged(np.zeros((total, 1), np.float32), np.array(lengths))
    training, validation = split_steps(
        StepExamples.whole(frames, np.arange(total)[:, None] * 1.0), np.random.default_rng(0)
    )

    def answers(examples):
        values = examples.batch(np.arange(len(examples.lengths))).answers
        return set(values[~np.isnan(values)].tolist())

    learnt, held = answers(training.windows(window, window)), answers(validation)
    assert learnt.isdisjoint(held)
    assert learnt | held == set(range(total))


def test_regression_scores_equal_scikit_learns():
    truth, predicted = np.random.default_rng(0).normal(size=(2, 30, 2))
    expected = [
        metrics.mean_squared_error(truth, predicted) ** 0.5,
        metrics.mean_absolute_error(truth, predicted),
        metrics.r2_score(truth, predicted),
    ]
    assert list(regression_scores(truth, predicted).values()) == pytest.approx(expected)


@pytest.mark.parametrize("form", ["table", "arrays", "sequences"])
def test_a_large_offset_costs_no_precision(form, tmp_path):
    x = np.random.default_rng(0).integers(-40, 40, (30, 10)) / 8
    scores = []
    for offset in (0, 1.7e9):
        inputs, answers = x + offset, 0.25 * x - offset
        data = {
            "table": ({"x": inputs.ravel(), "y": answers.ravel()},),
            "arrays": (inputs, answers),
            "sequences": (inputs, answers.mean(1)),
        }[form]
        gatewise.Regressor(epochs=2, **SMALL).fit(*data).save(tmp_path / "model")
        model = gatewise.load(tmp_path / "model")
        scores.append(model.evaluate(*data)["rmse"])
        written = model.predict_table(data[0]).columns[-1]
        np.testing.assert_allclose(written + offset, np.ravel(model.predict(data[0])) + offset, atol=1e-5)
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)


def test_a_stream_takes_raw_values_with_an_offset_or_is_refused():
    x = np.random.default_rng(0).integers(-40, 40, 200) / 8
    model = gatewise.Regressor(epochs=1, **SMALL).fit({"x": x + 9000, "y": x - 20_000})
    streamed = gatewise.Stream(model).run(x[:, None, None] + 9000)[:, 0, 0]
    np.testing.assert_allclose(streamed, model.predict({"x": x + 9000}), rtol=2e-7)
    with pytest.raises(InputError, match="float32 cannot hold"):
        gatewise.Stream(model.fit({"x": x + 1.7e9, "y": x}))


def test_a_reading_is_not_carried_forward_without_limit():
    model, table, step = trained("steps"), river(200), pl.int_range(200)
    for kept, message in (
        (step < 5, "index 5: 'heat' .* 195 steps"),
        (step > 50, "index 0: 'heat' .* 51 steps"),
    ):
        with pytest.raises(InputError, match=message):
            model.predict(table.with_columns(pl.when(kept).then("heat")))
    for kept, options in ((step % 30 == 0, {}), (step < 5, {"max_gap": 195})):
        sparse = table.with_columns(pl.when(kept).then("heat"))
        np.testing.assert_array_equal(
            model.predict(sparse, **options), model.predict(sparse.fill_null(strategy="forward"))
        )


def test_repeated_times_are_kept_or_combined_as_the_user_says():
    model, table = trained("steps"), river(20)
    twice = pl.concat([table, table.with_columns(pl.col("rain") * 3)])
    with pytest.raises(InputError, match="--repeats mean, sum, last or keep"):
        model.predict(twice)
    expected = model.predict(table.with_columns(pl.col("rain") * 2))
    np.testing.assert_allclose(model.predict(twice.reverse(), repeats="mean"), expected[::-1], rtol=1e-6)
    assert len(model.predict(twice, repeats="keep")) == 40


def test_a_sequence_longer_than_a_batch_gets_the_answers_of_one_pass(monkeypatch):
    table = pl.concat([river(50).with_columns(id=1), river(9).with_columns(id=2)])
    whole = trained("steps").predict(table)
    monkeypatch.setattr("gatewise.tasks.signal.steps.MAX_BATCH_STEPS", 16)
    np.testing.assert_allclose(trained("steps").predict(table), whole, rtol=1e-6)


def test_columns_without_names_go_by_their_numbers(tmp_path):
    table = long_table(waves(6)[0]).with_columns(pl.col("id").str.slice(1))
    table.write_csv(tmp_path / "a.txt", separator=" ", include_header=False)
    models = [
        gatewise.Regressor(epochs=1, **SMALL, **roles).fit(data)
        for data, roles in ((table, {"target": "b"}), (tmp_path / "a.txt", {"id": 1, "time": 2, "target": 4}))
    ]
    np.testing.assert_array_equal(models[0].predict(table), models[1].predict(tmp_path / "a.txt"))


def test_a_folder_for_each_class_of_sounds_is_the_table_of_them(tmp_path):
    sounds, notes = melodies(9, longest=1)
    for number, ((samples, rate), note) in enumerate(zip(sounds, notes, strict=True)):
        (tmp_path / note).mkdir(exist_ok=True)
        soundfile.write(tmp_path / note / f"{number}.FLAC", samples, rate)
    paths = sorted(tmp_path.glob("*/*"))
    (tmp_path / "do" / "notes.txt").write_text("about")
    model = untrained("signals", epochs=1)[0]
    expected = model.fit(paths, [path.parent.name for path in paths]).predict_proba(paths)
    np.testing.assert_array_equal(model.fit(tmp_path).predict_proba(tmp_path), expected)
    assert trained("transcriber").evaluate(tmp_path)["wer"] == 0
