import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import torch
from tasks.reviews import reviews

from gatewise.errors import InputError, ModelFileError
from gatewise.runtime.modelfile import ModelFile
from gatewise.tasks.classify.estimator import Classifier

STORED = Path(__file__).with_name("stored")


@pytest.fixture(scope="module")
def model():
    return Classifier(epochs=3).fit(*reviews(300))


def quick(**settings):
    return Classifier(epochs=1, batch_size=8, **settings)


def test_it_learns(model):
    assert model.evaluate(*reviews(200, seed=1)) == {"accuracy": 1.0, "macro_f1": 1.0}


def test_unseen_forms_of_a_word_are_known_by_their_subwords(model):
    assert model.predict(["Deliciously!", "terribly", "المُمتـاز"]) == ["good", "bad", "good"]


def test_a_prediction_does_not_depend_on_the_other_rows(model):
    texts = [*reviews(8, seed=2)[0], "", "soup " * 300]
    together = model.predict_proba(texts)
    np.testing.assert_allclose(together, [model.predict_proba([text])[0] for text in texts], atol=1e-5)
    np.testing.assert_allclose(together.sum(axis=1), 1)
    assert model.predict([]) == []


def test_random_labels_are_not_learnt_from_their_own_counts(caplog):
    rng = np.random.default_rng(0)
    texts = [" ".join(f"{number:x}" for number in rng.integers(2**30, size=5)) for _ in range(400)]
    history = Classifier(epochs=1).fit(texts, rng.integers(2, size=400)).history
    assert history.best.loss > 0.6
    assert history.best.validation["loss"] > 0.6
    assert "no better than guessing" in caplog.text


def test_a_handful_of_rows_is_enough():
    texts = ["great food", "lovely place", "great place", "awful food", "dirty place", "awful service"]
    model = Classifier().fit(texts, [1, 1, 1, 0, 0, 0])
    assert model.predict(["great", "awful"]) == [1, 0]


def test_a_batch_of_only_empty_texts_trains():
    model = Classifier(batch_size=1).fit(["great", "great", "awful", "awful", ""], [1, 1, 0, 0, 0])
    assert model.predict(["great", "awful"]) == [1, 0]


def test_a_path_a_frame_and_lists_give_the_same_model_for_a_seed(tmp_path):
    texts, labels = reviews(60)
    frame = pl.DataFrame({"id": range(60), "label": labels, "text": texts})
    frame.write_csv(tmp_path / "data.csv")
    state = torch.get_rng_state()
    expected = quick().fit(texts, labels).predict_proba(texts)
    assert torch.equal(state, torch.get_rng_state())
    for data in (frame, tmp_path / "data.csv"):
        np.testing.assert_array_equal(quick().fit(data).predict_proba(data), expected)
    assert not np.array_equal(quick(seed=1).fit(frame).predict_proba(texts), expected)


def test_given_validation_rows_are_scored_and_never_learnt():
    valid = reviews(50, seed=3)
    model = quick().fit(*reviews(60), valid=valid)
    assert model.history.best.validation["accuracy"] == model.evaluate(*valid)["accuracy"]
    other = quick().fit(*reviews(60), valid=(valid[0], valid[1][::-1]))
    np.testing.assert_array_equal(model.predict_proba(valid[0]), other.predict_proba(valid[0]))
    with pytest.raises(InputError, match="index 1: the label 'new' is not in the training data"):
        quick().fit(*reviews(60), valid=(["a", "b"], ["good", "new"]))


def test_unseen_labels_count_as_wrong(model, caplog):
    scores = model.evaluate(["delicious", "terrible"], ["GOOD", "spam"])
    assert scores == pytest.approx({"accuracy": 1 / 2, "macro_f1": 1 / 3})
    assert "'spam'" in caplog.text
    with pytest.raises(InputError, match="none that it knows"):
        model.evaluate(["delicious"], [1])


def test_a_row_of_totals_is_not_a_class():
    with pytest.raises(InputError, match="index 2: every text with the label '17' is empty"):
        quick().fit(["fine", "poor", ""], [1, 0, 17])


@pytest.mark.parametrize(
    "settings",
    [{}, {"cell": "gru", "layers": 2, "hidden_size": 7}, {"cell": "rnn", "dropout": np.float32(0.1)}],
    ids=str,
)
def test_saving_and_loading_change_nothing(tmp_path, settings):
    texts, labels = reviews(60)
    model = quick(**settings).fit(texts, [label == "good" for label in labels])
    model.save(tmp_path / "model")
    loaded = Classifier.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict_proba(texts), model.predict_proba(texts))
    assert (loaded.settings, repr(loaded.classes)) == (model.settings, "[False, True]")


def test_saving_never_replaces_the_training_data(tmp_path):
    path = tmp_path / "data.csv"
    path.write_text("text,label\nfine,a\npoor,b\n")
    with pytest.raises(InputError, match="also an input"):
        quick().fit(path).save(path)


def test_an_untrained_model_says_so():
    with pytest.raises(InputError, match="not trained"):
        Classifier().predict(["text"])


def test_a_model_stored_in_format_1_still_gives_its_probabilities():
    expected = json.loads((STORED / "classifier-v1.json").read_text(encoding="utf-8"))
    model = Classifier.load(STORED / "classifier-v1.safetensors")
    np.testing.assert_allclose(model.predict_proba(list(expected)), list(expected.values()), atol=1e-5)


@pytest.mark.parametrize(
    ("config", "tensors"),
    [
        ({"schema": {"classes": ["one"]}}, {}),
        ({"settings": {"hidden_size": 10**9}}, {}),
        ({"settings": {"hidden_size": 5}}, {}),
        ({"history": {"best": 99}}, {}),
        ({}, {"data.hashes": np.zeros(3, np.uint64)}),
        ({}, {"output.bias": np.zeros(9, np.float32)}),
    ],
)
def test_parts_that_disagree_are_reported(tmp_path, config, tensors):
    stored = ModelFile.read(STORED / "classifier-v1.safetensors")
    config = {name: stored.config[name] | changes for name, changes in config.items()}
    ModelFile(stored.kind, stored.config | config, stored.tensors | tensors).write(tmp_path / "model")
    with pytest.raises(ModelFileError, match="is inconsistent"):
        Classifier.load(tmp_path / "model")
