import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gatewise.data.ragged import Ragged
from gatewise.tasks.text.bags import sum_bags


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 3), max_size=5), min_size=1, max_size=9), st.booleans())
def test_sums_and_gradients_equal_plain_indexing(lists, sparse):
    generator = torch.Generator().manual_seed(0)
    table = torch.randn(7, 3, dtype=torch.float64, generator=generator, requires_grad=True)
    rows = np.array([1, 2, 4, 6]) if sparse else np.arange(7)
    bags = Ragged(
        np.array([row for bag in lists for row in bag], np.int64), np.array([len(b) for b in lists])
    )
    ours = sum_bags(table, bags, rows if sparse else None)
    plain = torch.stack([table[rows[bag]].sum(0) for bag in lists])
    upstream = torch.randn(3, len(lists), dtype=torch.float64, generator=generator).T
    (gradient,), (expected,) = (torch.autograd.grad(each, table, upstream) for each in (ours, plain))
    assert gradient.is_sparse == sparse
    torch.testing.assert_close([ours, gradient.to_dense()], [plain, expected], rtol=0, atol=1e-10)
