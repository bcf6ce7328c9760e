import json

import numpy as np
import pytest
import torch
from cli.running import status_of
from report.pages import boxes, fits_the_screen, has_focus, left_edges, overlap, tick_places

import gatewise
from gatewise.report.lab.gradients import SCALES, lab_input, scaled_layer
from gatewise.report.page import asset


@pytest.fixture(scope="module")
def lab():
    return gatewise.lab()


def test_plain_gradient_vanishes_or_explodes_while_the_carousel_stays_at_one(lab):
    curves = lab.data["gradients"]["curves"]["memory"]
    assert curves["rnn"][0][-1] < 1e-12
    assert curves["rnn"][-1][-1] > 1e6
    assert np.array_equal(curves["lstm1997"], np.ones((len(SCALES), 61)))


@pytest.mark.parametrize(("cell", "stepper"), [("rnn", "RNNCell"), ("lstm", "LSTMCell"), ("gru", "GRUCell")])
def test_curves_are_those_of_torchs_own_cells(lab, cell, stepper):
    theirs = getattr(torch.nn, stepper)(8, 32).double()
    theirs.load_state_dict({name[:-3]: w for name, w in scaled_layer(cell, 1.5).state_dict().items()})
    state, memories = None, []
    for x in lab_input()[:, None]:
        state = theirs(x, state)
        memories.append(state[1] if cell == "lstm" else state)
    gradients = torch.autograd.grad((state[0] if cell == "lstm" else state).sum(), memories[::-1])
    norms = torch.cat(gradients).norm(dim=1)
    shown = lab.data["gradients"]["curves"]["every"][cell][SCALES.index(1.5)]
    np.testing.assert_allclose(shown, norms / norms[0], rtol=1e-3)


@pytest.mark.parametrize("language", ["en", "ar"])
def test_network_writes_the_number_keeps_it_and_reveals_it(lab, language):
    model = lab.data["agreement"][language]
    assert model["accuracy"] >= 0.99
    for sentence in model["sentences"]:
        i, c, h, kept, written = (np.array(sentence[name]) for name in ("i", "c", "h", "kept", "written"))
        np.testing.assert_allclose(kept + written, c, atol=0.02)
        assert i[:, 0].argmax() == model["subject"]
        assert np.abs(c[model["subject"] :, 0]).min() > 0.5
        assert np.abs(h[:-1, 0]).max() < 0.2
        assert sentence["chances"][-1][sentence["number"]] > 0.9


def test_both_languages_have_the_same_entries():
    def keys(words):
        return {key: keys(value) for key, value in words.items()} if isinstance(words, dict) else type(words)

    assert keys(json.loads(asset("lab-en.json"))) == keys(json.loads(asset("lab-ar.json")))


def test_command_writes_the_page(lab, tmp_path, monkeypatch, capsys):
    assert status_of("lab", "-o", tmp_path / "lab.html", "--language", "fr") == 1
    assert "en and ar" in capsys.readouterr().err
    monkeypatch.setattr("gatewise.report.lab.lab", lambda language: lab)
    assert status_of("lab", "-o", tmp_path / "lab.html") == 0
    assert (tmp_path / "lab.html").read_text(encoding="utf-8") == lab.html


def test_slider_diagram_and_steps_in_the_browser(lab, open_page):
    tab = open_page(lab.html)
    for key, scale, fate in (("Home", 0, "vanishes"), ("End", -1, "explodes")):
        tab.press("#scale", key)
        drawn = tab.eval_on_selector("#gradient-chart", "chart => chart.data.map(line => line.y)")
        assert drawn == [curves[scale] for curves in lab.data["gradients"]["curves"]["memory"].values()]
        plain, carousel, *_ = tab.locator(".reading").all_inner_texts()
        assert fate in plain
        assert "1.00" in carousel
    tab.click("text=Every path")
    assert "1.00" not in tab.locator(".reading").nth(1).inner_text()
    assert tab.locator("#gradients .legend span").all_inner_texts() == list(
        lab.data["words"]["en"]["gradients"]["cells"].values()
    )
    for scale in (2, 7, 9, 11):
        tab.fill("#scale", str(scale))
        for text, curves in zip(
            tab.locator(".reading").all_inner_texts(),
            lab.data["gradients"]["curves"]["every"].values(),
            strict=True,
        ):
            assert text.endswith("arrives") == (0.5 <= curves[scale][-1] < 2)

    for cell, letters in (("lstm", "figoch"), ("gru", "rznh")):
        tab.click(f"#cells button[value={cell}]")
        for (part, (name, _)), letter in zip(
            lab.data["words"]["en"]["cells"][cell].items(), letters, strict=True
        ):
            tab.locator(f"[data-part={part}] text").first.click()
            assert tab.inner_text("#role h3") == name
            assert tab.inner_text("p.formula.chosen")[0] == letter

    tab.click("#next")
    assert "must be written" in tab.inner_text("#narration")
    assert tab.inner_text(".sentence .verb") == "…"
    for number, verb in ((0, "wait"), (1, "waits")):
        tab.select_option("#sentence", index=number)
        tab.locator(".sentence button").last.click()
        assert tab.inner_text(".sentence .verb") == verb
        assert tab.is_disabled("#next")
        _, _, _, memory, revealed = tab.locator(".carrier td").all_inner_texts()
        told = tab.inner_text("#narration").replace("\u2066", "").replace("\u2069", "")
        assert f"holds {memory.strip()}." in told
        assert told.endswith(f"reveals {revealed.strip()}.")


def test_focus_and_settings_stay(lab, open_page):
    tab = open_page(lab.html)
    tab.fill("#scale", "7")
    tab.click("text=Every path")
    tab.click("#cells button[value=gru]")
    tab.locator("[data-part=update] text").first.click()
    tab.select_option("#sentence", index=2)
    words = tab.locator(".sentence button")
    words.nth(-2).press("Enter")
    assert has_focus(words.nth(-2))
    tab.press("#next", "Enter")
    assert has_focus(words.last)

    english = tab.inner_text("main")
    tab.press("#language", "Enter")
    assert has_focus(tab.locator("#language"))
    assert (tab.input_value("#scale"), tab.input_value("#sentence")) == ("7", "2")
    assert tab.get_attribute("[data-part=update]", "aria-pressed") == "true"
    tab.keyboard.press("Enter")
    assert tab.inner_text("main") == english


def test_arabic_reads_right_to_left_with_formulas_left_to_right(lab, open_page):
    tab = open_page(lab.html, width=360)
    assert fits_the_screen(tab)
    tab.click("#language")
    assert fits_the_screen(tab)
    assert (tab.get_attribute("html", "lang"), tab.get_attribute("html", "dir")) == ("ar", "rtl")
    directions = tab.eval_on_selector_all(
        ".formula", "all => all.map(one => getComputedStyle(one).direction)"
    )
    assert set(directions) == {"ltr"}
    first, second, *_ = left_edges(tab, ".sentence button")
    assert first > second
    words, places = lab.data["agreement"]["ar"]["sentences"][0]["words"], tick_places(tab, "#carrier-chart")
    assert places[words[0]] > places[words[1]] > places[words[2]]
    tab.select_option("#sentence", index=2)
    for _ in ("ar", "en"):
        tab.locator(".sentence button").last.click()
        labels = boxes(tab, "#carrier-chart .xtick text")
        assert len(labels) >= 10
        assert not overlap(labels)
        assert tab.eval_on_selector_all(
            ".units th, .units td", "all => all.every(one => one.scrollWidth <= one.clientWidth)"
        )
        tab.click("#language")
