import random

import pytest
import torch

import gatewise

norm, total, weight = torch.nn.BatchNorm1d(3), torch.zeros(3, 3), torch.randn(3, 3)
REFUSED = [
    (lambda h, x: (h - x.mean(0), h), "each row"),
    (lambda h, x: (h @ x, h), "each row"),
    (lambda h, x: (weight @ h + x, h), "each row"),
    (lambda h, x: (h.roll(1, 0) + x, h), "each row"),
    (lambda h, x: (h.T + x, h), "each row"),
    (lambda h, x: (h + x[0], h), "each row"),
    (lambda h, x: (h / x.abs().max(), h), "each row"),
    (lambda h, x: (h + x, h.sum()), "mix rows"),
    (lambda h, x: (norm(h + x), h), "in place|each row"),
    (lambda h, x: (h + x if x[0, 0] > 0 else h, h), "where"),
    (lambda h, x: (h * x.sum().item(), h), "cannot leave torch"),
    (lambda h, x: (h, total.add_(x)), "in place"),
    (lambda h, x: (h * random.random(), h), "something else each time"),
    (lambda h, x: (h + torch.digamma(x), h), "digamma"),
    (lambda h, x: (torch.cat([h, x], 1), h), "the carry goes from"),
    (lambda h, x: h + x, "a pair"),
    (lambda h, x: ((h, x), h), "nested as init"),
]


@pytest.mark.parametrize(("step", "cause"), REFUSED)
def test_what_cannot_be_fused_raises_at_its_line(step, cause):
    with pytest.raises(gatewise.CellError, match=cause) as raised:
        gatewise.scan(step, torch.randn(3, 3), torch.randn(4, 3, 3))
    assert f"line {step.__code__.co_firstlineno}" in str(raised.value)
    assert not total.any()


def test_the_line_that_mixes_rows_is_named():
    def step(h, x):
        h = torch.tanh(h + x)
        h = h.softmax(0)
        return h * 2, h

    with pytest.raises(gatewise.CellError, match=r"h\.softmax\(0\)"):
        gatewise.scan(step, torch.randn(2, 3), torch.randn(4, 2, 3))


def test_a_value_kept_from_inside_cannot_be_used():
    kept = []
    gatewise.scan(lambda h, x: (kept.append(h) or h + x, None), torch.ones(2, 3), torch.ones(4, 2, 3))
    with pytest.raises(gatewise.CellError, match="has been kept"):
        torch.stack(kept)


def test_bad_arguments():
    table = torch.nn.Embedding(4, 3)
    with pytest.raises(ValueError, match="time before the batch"):
        gatewise.scan(lambda h, x: (h + x, h), torch.ones(2, 3), torch.ones(2, 5, 3))
    with pytest.raises(ValueError, match="resets has to be"):
        gatewise.scan(lambda h, x: (h + x, h), torch.ones(2, 3), torch.ones(5, 2, 3), resets=torch.ones(2, 5))
    with pytest.raises(IndexError, match="index 4"):
        gatewise.scan(lambda h, x: (h + table(x), h), torch.ones(1, 3), torch.tensor([[0], [4]]))
