import copy
import html

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from report.pages import boxes, decoded, fits_the_screen, left_edges, overlap
from torch.nn.utils.rnn import pack_padded_sequence

import gatewise
from gatewise import nn
from gatewise.errors import InputError
from gatewise.report.page import Page

MARKUP = ["</script><script>alert(1)</script>", "<b>bold</b>", "<!--<script>", "<img src=x>", "&amp;", "%{z}"]


def findings(page):
    return " ".join(f"{each['text']} {each['advice']}" for each in page.data["findings"])


def test_vanishing_gradient_is_measured_and_named():
    layer, x = torch.nn.RNN(8, 32, batch_first=True), torch.randn(1, 50, 8)
    page = gatewise.inspect(layer, x)
    step = torch.nn.RNNCell(8, 32).double()
    step.load_state_dict({name[:-3]: weight for name, weight in layer.state_dict().items()})
    states = [None]
    for frame in x[0, :, None].double():
        states.append(step(frame, states[-1]))
    expected = torch.cat(torch.autograd.grad(states[-1].sum(), states[:0:-1])).norm(dim=1)
    health = page.data["health"][0]
    np.testing.assert_allclose(health["gradients"]["h"], expected[health["distances"]], rtol=1e-3)
    assert f"below 1e-6 after {(expected >= 1e-6).sum()} steps; your sequences are 50 long" in findings(page)
    assert type(layer) is torch.nn.RNN
    assert layer.training
    assert all(weight.grad is None for weight in layer.parameters())


def test_the_advice_cures_the_vanishing_gradient():
    x = torch.randn(100, 2, 8)
    assert "chrono=100" in findings(gatewise.inspect(nn.LSTM(8, 32), x))
    assert "neither vanishes nor explodes" in findings(gatewise.inspect(nn.LSTM(8, 32, chrono=100), x))


def test_maps_and_influence_follow_torchs_layer_in_every_layout():
    layer = torch.nn.GRU(8, 32, 2, bidirectional=True, batch_first=True)
    x, lengths, hx = torch.randn(3, 9, 8), [4, 9, 6], torch.randn(4, 3, 32)
    packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    example = gatewise.inspect(layer, packed, hx, examples=[2]).data["examples"][0]
    with torch.no_grad():
        output, final = layer(x[2, :6], hx[:, 2])
        moved = (final - layer(torch.zeros(6, 8), hx[:, 2])[1])[2:].norm().item()
    for direction, expected in zip(example["directions"][2:], output.chunk(2, 1), strict=True):
        states = direction["maps"][-1]
        np.testing.assert_allclose(decoded(states), expected, atol=states["high"] / 200)
    assert sum(example["influence"]["values"]) == pytest.approx(moved, rel=2e-3)
    ours = gatewise.accelerate(copy.deepcopy(layer))
    for page in (
        gatewise.inspect(ours, x, hx, lengths=lengths, examples=[2]),
        gatewise.inspect(ours, x[2, :6].numpy(), hx[:, 2]),
    ):
        values = page.data["examples"][0]["influence"]["values"]
        np.testing.assert_allclose(values, example["influence"]["values"], rtol=2e-3, atol=1e-5)


def test_nothing_moves_the_output_across_a_reset():
    page = gatewise.inspect(nn.RNN(8, 32), torch.randn(6, 8), resets=torch.arange(6) == 4)
    assert np.flatnonzero(page.data["examples"][0]["influence"]["values"]).tolist() == [4, 5]


@torch.no_grad()
def test_half_lives_with_a_gate_and_without():
    half_lives = torch.linspace(0.5, 40, 32)
    kept = 0.5 ** (1 / half_lives)
    gated, plain = nn.LSTM(8, 32), nn.RNN(8, 32)
    for weight in (*gated.parameters(), *plain.parameters()):
        weight.zero_()
    gated.bias_ih_l0[32:64] = kept.logit()
    plain.weight_hh_l0.copy_(kept.diag())
    for layer in (gated, plain):
        health = gatewise.inspect(layer, torch.randn(60, 8)).data["health"][0]
        np.testing.assert_allclose(health["halfLives"], half_lives, rtol=0.01)
    assert gatewise.inspect(nn.Recurrent("rnn", 8, 32), torch.randn(1, 8)).data["health"][0]["dead"] == []


@torch.no_grad()
def test_saturated_and_dead_units_are_found():
    layer = nn.LSTM(8, 32)
    layer.bias_ih_l0[64:72] = 8
    layer.bias_ih_l0[96 + 20 : 96 + 25] = -30
    page = gatewise.inspect(layer, torch.randn(30, 8))
    health = page.data["health"][0]
    assert (health["saturated"], health["dead"]) == (list(range(8)), list(range(20, 25)))
    assert health["gates"]["o"][0][20:25] == [100] * 5
    assert "8 of 32 units are saturated" in findings(page)
    assert "5 of 32 units are dead" in findings(page)


def test_explosions_and_bad_inputs_are_named(open_page):
    layer, x = nn.RNN(8, 32, orthogonal=True), torch.randn(100, 8)
    assert "Input feature 3 is about" in findings(gatewise.inspect(layer, x + 500 * torch.eye(8)[3]))
    layer.weight_hh_l0.data *= 4
    assert "the gradient explodes" in findings(gatewise.inspect(layer, x)).lower()
    x[50, 0] = torch.nan
    tab = open_page(gatewise.inspect(layer, x).html)
    assert "The input holds NaN" in tab.inner_text("#findings")


def test_layers_inside_a_model_are_found():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.reader = torch.nn.Embedding(5, 8), torch.nn.LSTM(8, 32)

        def forward(self, words):
            return self.reader(self.embedding(words))[0]

    page = gatewise.inspect(Model(), torch.tensor([[1, 2], [3, 4], [0, 1]]), tokens=["abc", "xyz"])
    assert page.data["health"][0]["name"] == "reader"
    assert page.data["examples"][1]["influence"]["tokens"] == ["x", "y", "z"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"examples": [2]}, "numbered from 0 to 1"),
        ({"tokens": [["a"] * 5]}, "each of the 2 rows"),
        ({"tokens": [["a"] * 5, ["a"] * 4]}, "only 4 tokens"),
        ({"steps": slice(0, 4, 2)}, "without a stride"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(InputError, match=message):
        gatewise.inspect(nn.LSTM(8, 32), torch.randn(5, 2, 8), **options)


def test_ten_thousand_steps_stay_under_ten_megabytes(open_page):
    layer, x = nn.LSTM(8, 32), torch.randn(10_000, 20, 8)
    page = gatewise.inspect(layer, x, examples=range(12), tokens=[["كلمة"] * 10_000] * 20)
    assert len(page.html.encode()) < 10_000_000
    tab = open_page(page.html)
    assert tab.locator("#example canvas").count() == 6
    assert set(tab.locator(".map-labels bdi").all_text_contents()) == {"كلمة…"}


def test_each_word_stands_over_its_column_and_the_gates_names_stay(open_page):
    layer, x, words = nn.LSTM(8, 32), torch.randn(1200, 8), [f"كلمة{step}" for step in range(1200)]
    tab = open_page(gatewise.inspect(layer, x, tokens=words).html, width=360)
    assert fits_the_screen(tab)
    assert tab.locator(".map-labels bdi").all_text_contents() == words
    assert not overlap(boxes(tab, ".map-labels bdi"))

    tab.locator(".map-labels bdi").nth(700).evaluate("word => word.scrollIntoView({inline: 'center'})")
    (frame,), label, states = boxes(tab, ".maps"), boxes(tab, ".map-labels bdi")[700], boxes(tab, "canvas")[2]
    assert all(
        frame["left"] <= name["left"] < name["right"] <= frame["right"] for name in boxes(tab, ".map-name b")
    )
    tab.mouse.move(label["x"] + label["width"] / 2, states["top"] + 1)
    where, value = tab.inner_text(".readout").split(": ")
    assert where == f"g of unit 0 at step 700, {words[700]}"
    assert float(value) == pytest.approx(layer.trace(x)[0]["g"][700, 0].item(), abs=0.01)

    tab.click("text=Whole sequence")
    assert boxes(tab, "canvas")[0]["width"] <= 360


def test_a_slice_is_shown_step_by_step():
    layer, x = nn.RNN(8, 32), torch.randn(1500, 8)
    direction = gatewise.inspect(layer, x, steps=slice(700, 720)).data["examples"][0]["directions"][0]
    assert (direction["start"], direction["bin"]) == (700, 1)
    np.testing.assert_allclose(decoded(direction["maps"][0]), layer(x)[0][700:720].detach(), atol=0.005)


@settings(max_examples=10)
@given(st.lists(st.sampled_from(MARKUP) | st.text(st.characters())).map("".join))
def test_no_text_changes_the_markup_around_it(text):
    assert Page(text, {"text": text}, ()).html.count("<") == Page("", {}, ()).html.count("<")


def test_markup_stays_text_and_arabic_runs_from_the_right(open_page):
    arabic = ["Java", "ذهب", "الطالب", "إلى", "المدرسة"]
    tokens = [[token[:30] for token in MARKUP], [*arabic, "صباحا"]]
    page = gatewise.inspect(nn.GRU(8, 32, 2, bidirectional=True), torch.randn(6, 2, 8), tokens=tokens)
    tab = open_page(page.html)
    assert tab.locator(".passage span").all_inner_texts() == tokens[0]
    assert tab.locator(".map-labels bdi").all_text_contents() == tokens[0]
    assert tab.locator("main img, main script, .passage b, .map-labels b").count() == 0

    tab.select_option("#choose-example", index=1)
    for edges in (left_edges(tab, ".passage span"), left_edges(tab, ".map-labels bdi")):
        assert edges == sorted(edges, reverse=True)

    tab.select_option("#choose-layer", label="layer 2 of 2, backward")
    greens = tab.eval_on_selector(
        "canvas", "map => [...map.getContext('2d').getImageData(0, 0, 6, 32).data]"
    )[1::4]
    gates = decoded(page.data["examples"][1]["directions"][3]["maps"][0])
    assert np.corrcoef(greens, gates.T.ravel())[0, 1] < -0.95
    tab.select_option("#choose-health", index=1)
    assert (
        tab.eval_on_selector("#health .chart", "chart => chart.data[0].y")
        == page.data["health"][1]["gradients"]["h"]
    )


def test_a_notebook_shows_the_page_in_a_frame(open_page):
    page = gatewise.inspect(nn.RNN(8, 32), torch.randn(6, 8), tokens=MARKUP)
    tab = open_page(
        f"<link rel='icon' href='data:,'><p>{html.escape(repr(page))}</p>{page._repr_html_()}", width=390
    )
    frame = tab.frames[1]
    frame.wait_for_selector("#example canvas")
    assert frame.locator(".passage span").nth(1).inner_text() == "<b>bold</b>"
    assert fits_the_screen(frame)


def test_a_state_with_heads_is_drawn_as_a_norm_for_each():
    layer, x = nn.Recurrent("gated_deltanet", 8, 8, heads=2, backend="reference"), torch.randn(6, 8)
    name, page = next(iter(layer.cell.states)), gatewise.inspect(layer, x)
    (drawn,) = (own for own in page.data["examples"][0]["directions"][0]["maps"] if own["name"] == name)
    expected = layer.trace(x)[0][name].norm(dim=(2, 3)).detach()
    np.testing.assert_allclose(decoded(drawn), expected, atol=drawn["high"] / 200)
    assert page.data["health"][0]["units"] == 2
