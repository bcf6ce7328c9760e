"""The report on modules that call `gatewise.scan`."""

import numpy as np
import pytest
import torch
from report.pages import decoded, fits_the_screen

import gatewise
from gatewise.errors import InputError


class Gated(torch.nn.Module):
    """torch's GRU, with its weights."""

    def __init__(self, **options):
        super().__init__()
        self.gru, self.options = torch.nn.GRU(8, 32), options

    def forward(self, xs, lengths=None, resets=None):
        w, u, b, d = self.gru.parameters()

        def step(h, x):
            (xr, xz, xn), (hr, hz, hn) = (x @ w.T + b).chunk(3, 1), (h @ u.T + d).chunk(3, 1)
            r, z = torch.sigmoid(xr + hr), (xz + hz).sigmoid()
            n = torch.tanh(xn + r * hn)
            h = z * h + (1 - z) * n
            return h, h

        start = xs.new_zeros(xs.shape[1], 32)
        return gatewise.scan(step, start, xs, lengths=lengths, resets=resets, **self.options)[1]


def maps_of(page, example=0, direction=0):
    return {each["name"]: each for each in page.data["examples"][example]["directions"][direction]["maps"]}


def test_a_scan_is_shown_as_the_layer_with_the_same_equations():
    model, x = Gated(backend="reference"), torch.randn(12, 3, 8)
    options = {"lengths": [7, 12, 3], "resets": torch.arange(36).view(12, 3) == 12, "examples": [0, 2]}
    page, expected = (gatewise.inspect(own, x, **options) for own in (model, gatewise.accelerate(model.gru)))
    for example in (0, 1):
        ours, theirs = maps_of(page, example), maps_of(expected, example)
        assert list(ours) == list(theirs) == ["r", "z", "n", "h"]
        for name in ours:
            np.testing.assert_allclose(decoded(ours[name]), decoded(theirs[name]), atol=0.01)
        influences = (own.data["examples"][example]["influence"]["values"] for own in (page, expected))
        np.testing.assert_allclose(*influences, rtol=2e-3, atol=1e-5)
    assert page.data["health"][0]["gates"] == expected.data["health"][0]["gates"]


def test_a_reverse_scan_is_shown_in_the_order_of_its_input():
    model, x = Gated(reverse=True, backend="reference"), torch.randn(9, 2, 8)
    arguments = x, [9, 6], torch.arange(18).view(9, 2) == 7
    page = gatewise.inspect(model, *arguments, examples=[1])
    assert page.data["health"][0]["name"] == "scan, backward"
    np.testing.assert_allclose(decoded(maps_of(page)["h"]), model(*arguments)[:6, 1].detach(), atol=0.01)


class Attention(torch.nn.Module):
    """Each head's matrix halves in its own number of steps."""

    half_lives = torch.tensor([2.0, 5.0, 9.0])

    def forward(self, x):
        def step(memory, inputs):
            q, k, decay = inputs
            memory = decay[..., None, None] * memory + k[..., None] * q[..., None, :]
            return memory, (q[..., None] * memory).sum(-2)

        q, k = x.unflatten(-1, (2, 3, 4)).unbind(2)
        decay = (0.5 ** (1 / self.half_lives)).expand(*x.shape[:2], 3)
        self.last, ys = gatewise.scan(step, x.new_zeros(x.shape[1], 3, 4, 4), (q, k, decay))
        return ys.flatten(2)


def test_matrix_states_beside_a_layer(open_page):
    model, x = torch.nn.Sequential(Attention(), torch.nn.GRU(12, 32)), torch.randn(30, 2, 24)
    page = gatewise.inspect(model, x, tokens=[list("abcdefghij" * 3)] * 2)
    maps, health = maps_of(page), page.data["health"][0]
    assert list(maps) == ["decay", "memory"]
    np.testing.assert_allclose(decoded(maps["memory"])[-1], model[0].last[0].norm(dim=(1, 2)), rtol=0.02)
    np.testing.assert_allclose(health["halfLives"], Attention.half_lives, rtol=0.01)
    # Far back, only the slowest head is left.
    assert health["gradients"]["memory"][-10] / health["gradients"]["memory"][-1] == pytest.approx(2, rel=0.1)

    tab = open_page(page.html, width=360)
    assert tab.locator(".map-name b").all_inner_texts() == ["decay", "memory, norm of each matrix"]
    assert tab.locator("#choose-layer option").all_inner_texts() == ["0", "1"]
    assert fits_the_screen(tab)


def test_a_scan_over_token_numbers_that_closes_over_its_batch():
    class Reader(torch.nn.Module):
        def forward(self, words, context):
            def step(carry, word):
                return {
                    "count": carry["count"] + 1,
                    "h": torch.tanh(0.01 * carry["h"] + context * word[:, None]),
                }, None

            start = {"h": torch.zeros_like(context), "count": torch.zeros(len(context), dtype=torch.long)}
            return gatewise.scan(step, start, words, backend="reference")[0]

    page = gatewise.inspect(Reader(), torch.randint(1, 3, (20, 2)), torch.rand(2, 5))
    assert page.data["examples"][0]["influence"] is None
    assert "falls below 1e-6" in page.data["findings"][0]["text"]
    assert "Recurrent" not in page.data["findings"][0]["advice"]
    with pytest.raises(InputError, match=r"nor gatewise\.scan"):
        gatewise.inspect(torch.nn.Linear(2, 2), torch.ones(2))
