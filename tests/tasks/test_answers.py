"""Several labels a row, weights, numbers from text, and scikit-learn's tools."""

import json
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn import metrics
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from tasks.reviews import FILLERS, reviews
from tasks.samples import SMALL, long_table, river, trained, untrained, waves

import gatewise
from gatewise.errors import InputError
from gatewise.tasks.classify.scores import label_scores

TOPICS = {"card": "visa", "loan": "mortgage", "رصيد": "حسابي"}
STARS = {"bad": 1.0, "mixed": 3.0, "good": 5.0}


def requests(count, seed=0):
    """Each has any number of topics, or none."""
    rng = np.random.default_rng(seed)
    labels = [[topic for topic in TOPICS if rng.random() < 0.4] for _ in range(count)]
    words = ([*rng.choice(FILLERS, 3), *map(TOPICS.get, own)] for own in labels)
    return [" ".join(rng.permutation(each)) for each in words], labels


def matrix_of(labels):
    return np.array([[topic in own for topic in TOPICS] for own in labels], int)


def quick(**options):
    return gatewise.Classifier(**SMALL | {"epochs": 2, "batch_size": 8} | options)


@cache
def of_topics():
    return quick(epochs=4, learning_rate=0.02).fit(*requests(80))


def test_lists_of_labels_are_learnt_and_given_back(tmp_path):
    of_topics().save(tmp_path / "model")
    model, (texts, labels) = gatewise.load(tmp_path / "model"), requests(30, seed=1)
    assert model.predict(texts) == labels
    assert model.evaluate(texts, labels) == {"micro_f1": 1.0, "macro_f1": 1.0, "accuracy": 1.0}
    assert model.evaluate(["visa", "visa"], ["card", "new"])["micro_f1"] == 0.5
    (tmp_path / "own.csv").write_bytes(model.predict_bytes(texts))
    assert model.score(tmp_path / "own.csv", target="prediction") == 1
    assert json.loads(model.predict_bytes(["visa حسابي"], "a.jsonl"))["prediction"] == ["card", "رصيد"]
    assert gatewise.inspect(model, texts, labels[::-1])


def test_every_form_of_several_labels_gives_the_same_model(tmp_path):
    texts, labels = requests(24)
    matrix, model = matrix_of(labels), quick(epochs=1)
    marks = pd.DataFrame(matrix, columns=list(TOPICS))
    pl.DataFrame({"text": texts, "labels": labels}).write_ndjson(tmp_path / "a.jsonl")
    pd.DataFrame({"text": texts, "labels": labels}).to_csv(tmp_path / "a.csv")
    expected = model.fit(texts, labels).predict_proba(texts)
    for data, options in [
        ([tmp_path / "a.jsonl"], {}),
        ([tmp_path / "a.csv"], {}),
        ([texts, list(map(set, labels))], {}),
        ([texts, [" | ".join(own) for own in labels]], {"label_separator": "|"}),
        ([marks.assign(text=texts)], {"target": list(TOPICS)}),
        ([texts, marks], {}),
        ([texts, matrix.tolist()], {}),
        ([texts, matrix], {}),
    ]:
        np.testing.assert_allclose(model.fit(*data, **options).predict_proba(texts), expected, atol=1e-6)
    np.testing.assert_array_equal(model.predict(texts), expected > 0.5)
    assert model.classes == [0, 1, 2]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (np.array([[0, 1], [2, 0]]), {}, "index 1: '2' in column '0' is not 0 or 1"),
        ([["a"], None], {}, "index 1: no label"),
        ([[], []], {}, "has no label"),
        ([["a"], [["b"]]], {}, "index 1: the label is a list"),
        (["a"], {}, "differ in length: 2 and 1"),
        (["a", "b"], {"sample_weight": [1]}, "1 weight for 2 answers"),
        (["a", "b"], {"sample_weight": [1, -1]}, "index 1: -1.0 is not a weight"),
        (["a", "b"], {"sample_weight": [0, 0]}, "every weight is 0"),
        (["a", "b"], {"class_weight": {"c": 2}}, "class_weight names 'c'"),
        (["a", "b"], {"class_weight": "even"}, "class_weight is balanced, or"),
        (["a", "b"], {"weight": "w"}, "has no column 'w'"),
    ],
)
def test_unsuitable_answers_are_named(labels, options, message):
    with pytest.raises(InputError, match=message):
        quick().fit(["fine soup", "cold soup"], labels, **options)


@given(arrays(bool, st.tuples(st.just(2), st.integers(1, 9), st.integers(2, 5))))
def test_scores_of_several_labels_equal_scikit_learns(both):
    truth, predicted = both
    present = np.flatnonzero(both.any(axis=(0, 1))).tolist() or None
    f1 = (metrics.f1_score(*both, labels=present, average=own, zero_division=1) for own in ("micro", "macro"))
    found = label_scores(truth.astype(np.float32), predicted - 0.5)
    assert list(found.values()) == pytest.approx([*f1, metrics.accuracy_score(*both)])


@pytest.mark.parametrize("inputs", [["plain soup"] * 60, [np.ones((4, 2))] * 60], ids=["text", "signals"])
def test_weights_decide_what_the_inputs_leave_open(inputs):
    labels = np.array(["usual", "usual", "rare"] * 20)
    model = quick(epochs=6, learning_rate=0.05)
    assert model.fit(inputs, labels).predict(inputs[:1]) == ["usual"]
    for options in ({"class_weight": {"rare": 8}}, {"sample_weight": 1 + 7 * (labels == "rare")}):
        assert model.fit(inputs, labels, **options).predict_proba(inputs[:1])[0, 0] == pytest.approx(
            0.8, abs=0.15
        )
    balanced = model.fit(inputs, labels, class_weight="balanced")
    assert balanced.predict_proba(inputs[:1])[0, 0] == pytest.approx(0.5, abs=0.1)


def test_a_row_of_weight_zero_counts_for_nothing_and_a_weight_is_no_input():
    texts, labels = reviews(40)
    expected = quick().fit(texts, labels).predict_proba(texts)
    table = {"text": texts * 2, "label": labels + labels[::-1], "trust": [2] * 40 + [0] * 40}
    np.testing.assert_allclose(quick(weight="trust").fit(table).predict_proba(texts), expected, atol=1e-4)

    table = river(200).with_columns(trust=pl.int_range(200) % 2, flow=2 * pl.col("rain"))
    wild = table.with_columns(pl.col("flow") + 1000 * (1 - pl.col("trust"))).reverse()
    model = untrained("steps", epochs=1, weight="trust")[0].fit(wild)
    np.testing.assert_allclose(model.predict(table.drop("trust")), table["flow"], atol=0.05)


def test_numbers_are_learnt_from_text(tmp_path):
    def rated(count, seed):
        texts, labels = reviews(count, seed)
        return pl.DataFrame({"review": texts, "stars": [STARS[label] for label in labels]})

    model = gatewise.Regressor(epochs=6, batch_size=8, learning_rate=0.02, **SMALL).fit(rated(150, 0))
    model.save(tmp_path / "model")
    test = rated(40, 1)
    predicted = gatewise.load(tmp_path / "model").predict(test["review"].to_list())
    assert model.score(test) == pytest.approx(metrics.r2_score(test["stars"], predicted))
    assert model.score(test) > 0.85
    assert model.predict(["delicious wonderful " * 9, "terrible disgusting " * 9]).tolist() == [5, 1]
    assert model.results(test).table().names == ["review", "stars", "actual", "prediction", "error"]
    assert gatewise.inspect(model, test)
    assert model.fit(test["review"], np.ones((40, 2)), epochs=1).predict(["soup"]).shape == (1, 2)


def test_a_log_with_a_column_of_remarks_is_still_a_log():
    table = river(40).with_columns(comment=pl.lit("gauge checked"))
    assert untrained("steps", epochs=1)[0].fit(table).schema["per_step"]


@pytest.mark.parametrize("repeats_old_labels", [True, False])
def test_a_text_classifier_goes_on_with_new_words_and_labels(repeats_old_labels):
    earlier, (texts, labels) = trained("text"), reviews(20 * repeats_old_labels, seed=4)
    adverts = [f"{word} buy bitcoin {other}" for word, other in zip(FILLERS, FILLERS[::-1], strict=True)]
    model = gatewise.Classifier().fit(texts + adverts, labels + ["advert"] * len(adverts), start_from=earlier)
    assert model.classes == [*earlier.classes, "advert"]
    assert model.predict(["we had bitcoin"]) == ["advert"]
    assert model.score(*reviews(100, seed=1)) >= earlier.score(*reviews(100, seed=1)) - 0.02


def test_texts_that_a_model_has_learnt_are_not_counted_again():
    for earlier, data in ((trained("text"), reviews(60)), (of_topics(), requests(80))):
        model = gatewise.Classifier(epochs=1, learning_rate=1e-12).fit(*data, start_from=earlier)
        found, expected = (own.examples(*data).batch(np.arange(20)) for own in (model, earlier))
        np.testing.assert_array_equal(found.evidence, expected.evidence)


def test_the_linear_model_of_several_labels_is_a_ridge_regression():
    texts, labels = requests(80)
    examples = of_topics().examples([*texts, ""], [*labels, []])
    features, values = examples.lexicon.tf_idf(examples.texts)
    dense = np.zeros((81, len(examples.lexicon.counts)))
    np.add.at(dense, (features.rows, features.values), values)
    expected = Ridge(0.3, fit_intercept=False).fit(dense[:80], matrix_of(labels)).predict(dense)
    np.testing.assert_allclose(examples.batch(np.arange(81)).linear_scores, 10 * expected - 4, atol=1e-2)


def test_a_new_label_joins_several():
    texts, labels = requests(20, seed=2)
    data = [f"{text} stolen" for text in texts] + texts, [[*own, "fraud"] for own in labels] + labels
    model = quick(epochs=4, learning_rate=0.02).fit(*data, start_from=of_topics())
    assert model.predict(["our visa was stolen", "a mortgage today"]) == [["card", "fraud"], ["loan"]]


def test_scikit_learns_tools_take_the_classifier():
    texts, labels = reviews(60)
    pipeline = make_pipeline(FunctionTransformer(np.char.upper), quick())
    search = GridSearchCV(pipeline, {"classifier__epochs": [1, 2]}, cv=2, scoring="neg_log_loss")
    assert search.fit(np.array(texts), labels).predict(["delicious"]) == ["good"]
    assert search.best_score_ > -np.log(3)
    # In the order of text, 10 would come before 2.
    numbers = [{"good": 2, "bad": 10, "mixed": 30}[label] for label in labels]
    assert cross_val_score(quick(), texts, numbers, cv=2, scoring="roc_auc_ovr").min() > 0.9
    texts, labels = requests(60)
    found = cross_val_predict(quick(epochs=4, learning_rate=0.02), texts, matrix_of(labels), cv=2)
    assert metrics.f1_score(matrix_of(labels), found, average="micro") > 0.9


def test_scikit_learns_tools_take_the_regressor():
    x = np.random.default_rng(0).normal(size=(80, 6))
    pipeline = make_pipeline(StandardScaler(), gatewise.Regressor(epochs=10, learning_rate=0.03, **SMALL))
    assert cross_val_score(pipeline, x, x.sum(axis=1), cv=2).min() > 0.7


def test_weights_for_the_rows_of_a_long_table_serve_its_sequences():
    sequences, labels = waves(12)
    weights, model = np.arange(12) % 3, quick(epochs=1)
    expected = model.fit(sequences, labels, sample_weight=weights).predict_proba(sequences)
    table = long_table(sequences, label=labels, trust=weights)
    np.testing.assert_allclose(model.fit(table, weight="trust").predict_proba(table), expected, atol=1e-6)
