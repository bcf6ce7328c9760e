"""The report on each kind of trained task."""

from functools import cache

import numpy as np
import polars as pl
import pytest
from cli.running import status_of
from report.pages import advice, fits_the_screen, left_edges
from tasks.reviews import reviews
from tasks.samples import RECIPES, SMALL, river, shops, trained, untrained

import gatewise

PICTURES = {
    "text": {"confusion", "table"},
    "signals": {"confusion", "table"},
    "steps": {"scatter", "series"},
    "tagger": {"tagged", "confusion"},
    "words": {"table"},
    "forecaster": {"series"},
    "seq2seq": {"table", "alignment"},
    "transcriber": {"table", "writing"},
}


@cache
def report(name):
    return gatewise.inspect(trained(name), *RECIPES[name][1]())


def pictures(page, kind):
    return [picture for picture in page.data["task"]["pictures"] if picture["kind"] == kind]


@pytest.mark.parametrize("name", RECIPES)
def test_each_task_shows_its_scores_training_gates_and_own_picture(name, open_page):
    page, model = report(name), trained(name)
    scores = model.evaluate(*RECIPES[name][1]())
    assert page.data["task"]["scores"]
    for tile in page.data["task"]["scores"]:
        assert tile["value"] == pytest.approx(scores[tile["name"]], rel=1e-3)
        assert tile["meaning"]
    clipped = np.mean(np.array(model.history.gradient_norms) > 1)
    assert page.data["task"]["training"]["clipped"] == pytest.approx(clipped, rel=1e-3)

    tab = open_page(page.html, width=390)
    tab.wait_for_selector("#example canvas")
    assert set(drawn_kinds(tab)) == PICTURES[name]
    assert fits_the_screen(tab)
    assert "layers." not in tab.inner_text("main")
    assert "--cell" not in advice(page)
    for chart in tab.locator("#training .chart, #health .chart").all():
        ticks = chart.locator(".ytick text").all_text_contents()
        assert len(set(ticks)) == len(ticks) > 1
    if name == "tagger":
        assert tab.locator("#training .chart").nth(1).locator(".ytick text").first.text_content() == "0%"


def test_the_confusion_matrix_counts_the_models_predictions():
    arrays, labels = RECIPES["signals"][1]()
    labels = ["apart", "apart", "together", "together", *labels[4:]]
    model = trained("signals")
    (picture,) = pictures(gatewise.inspect(model, arrays, labels), "confusion")
    pairs = list(zip(labels, model.predict(arrays), strict=True))
    assert picture["counts"] == [[pairs.count((a, b)) for b in picture["labels"]] for a in picture["labels"]]


def test_a_fan_is_the_forecast_from_the_steps_before_it(open_page):
    series = shops().filter(unique_id="small")
    page = gatewise.inspect(trained("forecaster"), series)
    (fan,) = pictures(page, "series")
    forecast = trained("forecaster").predict(series[:-7])
    np.testing.assert_allclose(fan["predicted"], forecast["prediction"], rtol=1e-6)
    np.testing.assert_allclose(fan["bands"][0][1:], forecast.select("q0.1", "q0.9").to_numpy().T, rtol=1e-6)
    np.testing.assert_allclose(fan["actual"][-7:], series["y"][-7:])
    np.testing.assert_allclose(fan["baseline"]["values"], series["y"][-14:-7])
    assert fan["times"][-7:] == series["ds"][-7:].cast(str).to_list()

    tab = open_page(page.html)
    assert "1 window of 7 steps, starting at 2024-04-23" in tab.inner_text("#scores")
    assert f"seasonal naive {np.abs(series['y'].diff(7)[-7:]).mean():.4g}" in tab.inner_text("#results")
    assert "Apr" in tab.locator("#results .xaxislayer-above").text_content()
    assert tab.locator("#results .ytitle").text_content() == "y"
    swatches = tab.eval_on_selector_all("#results .legend i", "all => all.map(one => one.style.cssText)")
    assert len(set(swatches)) == 5


def test_the_command_scores_the_windows_and_shows_the_steps_that_it_is_asked_for(tmp_path, open_page):
    trained("forecaster").save(tmp_path / "model")
    shops().write_csv(tmp_path / "shops.csv")
    choices = "--windows", "4", "--examples", "5", "--steps", "2:6", "-o", tmp_path / "report.html"
    assert status_of("inspect", tmp_path / "model", tmp_path / "shops.csv", *choices) == 0
    tab = open_page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "12 windows of 7 steps, in 3 series." in tab.inner_text("#scores")
    assert tab.input_value("#choose-example").startswith("No. 5, medium from 2024-04-09")
    assert tab.locator(".map-labels bdi").all_text_contents() == ["2", "3", "4", "5"]


@pytest.mark.parametrize("stop", [{"max_time": 1e-9}, {"epochs": 1, "learning_rate": 0.002}])
def test_a_run_that_ended_too_soon_is_told_to_train_for_longer(stop):
    model, data = untrained("tagger", **stop)
    page = gatewise.inspect(model.fit(*data), *data, examples=[0])
    first, *others = page.data["findings"]
    assert first["level"] == "problem"
    assert first["advice"].startswith("Train for longer")
    assert advice(page) == first["advice"]
    assert "fine" not in [finding["level"] for finding in others]


def drawn_kinds(tab):
    return tab.eval_on_selector_all("#results figure", "nodes => nodes.map(node => node.dataset.kind)")


def test_several_labels_are_counted_one_by_one(open_page):
    texts, moods = reviews(60)
    labels = [[mood, "long"][: 1 + (len(text) % 2)] for text, mood in zip(texts, moods, strict=True)]
    model = untrained("text")[0].fit(texts, labels)
    page = gatewise.inspect(model, texts, labels, examples=[0])
    (picture,) = pictures(page, "outcomes")
    for name, *counts in zip(picture["names"], *picture["counts"].values(), strict=True):
        pairs = [
            (name in own, name in given) for own, given in zip(labels, model.predict(texts), strict=True)
        ]
        assert counts == [pairs.count(pair) for pair in ((True, True), (True, False), (False, True))]
    assert drawn_kinds(open_page(page.html)) == ["outcomes", "table"]


def test_a_label_for_each_step_is_drawn_along_the_steps(open_page):
    log = river(200).select(
        "rain", "heat", sky=pl.when(pl.col("rain") > 1).then(pl.lit("wet")).otherwise(pl.lit("dry"))
    )
    model = gatewise.Classifier(**SMALL, target="sky", epochs=2).fit(log)
    page = gatewise.inspect(model, log)
    (picture,) = pictures(page, "timeline")
    for side, expected in (("actual", log["sky"]), ("predicted", model.predict(log))):
        assert [picture["levels"][int(number)] for number in picture[side]] == list(expected)
    ticks = open_page(page.html).locator("[data-kind=timeline] .ytick text")
    assert ticks.all_text_contents() == ["dry", "wet"]


def test_a_number_from_a_text_is_traced_to_its_words():
    texts, _ = reviews(60)
    model = gatewise.Regressor(**SMALL, epochs=1).fit(texts, list(map(len, texts)))
    page = gatewise.inspect(model, texts[:2], [1, 2], examples=[0])
    assert page.data["examples"][0]["directions"][0]["tokens"] == texts[0].lower().split()
    assert {row[0][0] for row in pictures(page, "table")[0]["rows"]} == set(texts[:2])


def test_a_sound_shows_the_words_that_were_heard():
    sounds, _ = RECIPES["transcriber"][1]()
    for picture in pictures(report("transcriber"), "writing"):
        assert (
            picture["tokens"] == trained("transcriber").predict([sounds[picture["examples"][0]]])[0].split()
        )


def test_each_row_of_an_alignment_sums_to_one():
    for picture in pictures(report("seq2seq"), "alignment"):
        assert np.shape(picture["weights"]) == (len(picture["outputs"]), len(picture["tokens"]))
        np.testing.assert_allclose(np.sum(picture["weights"], axis=1), 1, atol=0.005)


def test_the_command_keeps_a_files_markup_as_text_and_its_arabic_in_order(tmp_path, open_page, capsys):
    model, arabic = trained("text"), "ذهب الطالب مع صديقه"
    texts = [arabic, "</script><img src=x onerror=alert(1)>"]
    # Every row gets the label that the model does not give it, so that all are among the worst errors.
    wrong = [next(label for label in model.classes if label != own) for own in model.predict(texts)]
    pl.DataFrame({"text": texts, "label": wrong}).write_csv(tmp_path / "test.csv")
    model.save(tmp_path / "model")
    inputs = tmp_path / "model", tmp_path / "test.csv"
    assert status_of("inspect", *inputs, "-o", tmp_path / "report.html", "--examples", "0") == 0
    assert "The model is right on 0%" in capsys.readouterr().err

    tab = open_page((tmp_path / "report.html").read_text(encoding="utf-8"))
    assert set(texts) <= set(tab.locator("#results td").all_inner_texts())
    assert tab.locator("main img").count() == 0
    assert tab.locator(".passage span").all_inner_texts() == arabic.split()
    edges = left_edges(tab, ".passage span")
    assert edges == sorted(edges, reverse=True)
    tab.locator("#results tr", has_text=texts[1]).click()
    assert tab.input_value("#choose-example").startswith("No. 1, wrong")
    assert "alert" in tab.inner_text(".passage")
    assert tab.eval_on_selector("#examples", "section => Math.abs(section.getBoundingClientRect().top)") < 2
