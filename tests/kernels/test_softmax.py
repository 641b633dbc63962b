"""The softmax's kernels, against its equations in fp64."""

import pytest
import torch

from slimgrad.kernels import FLOATS, cpu, reference
from slimgrad.kernels.reference_softmax import ByRow
from tests.models import seeded


def assert_follows_the_equations(backend, dtype, columns, device="cpu"):
    x = torch.randn(9, columns + 2, generator=seeded(columns)).mul(8).to(dtype)[:, 1:-1]
    x[1] -= 3000  # Lanes past the row's end must not count as zeros.
    x[2, 1::2], x[3], x[4, -1], x[5, 0] = -torch.inf, -torch.inf, torch.nan, torch.inf
    tops, sums = backend.normalizers(x.to(device))
    found = (tops.double() + sums.double().log()).cpu()
    wanted = x.double().logsumexp(1, keepdim=True)
    torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5, equal_nan=True)

    places = torch.tensor([0, columns - 1, 1, -1, 0, 0, columns, 64, columns // 2])[:, None]
    factors, values = torch.rand(2, 9, 1, generator=seeded(0)) - 0.5
    by_row = ByRow(*(each.to(device) for each in (tops, factors, places + 500, values)))
    found = backend.exponentials(x.to(device), 500, by_row, dtype).cpu()
    wanted = (x.double() - tops.cpu()).exp() * factors + (torch.arange(columns) == places) * values
    assert found.dtype is dtype
    assert not found[4:6].isfinite().all(1).any()
    finite, limits = [0, 1, 2, 3, 6, 7, 8], torch.finfo(dtype)
    bounds = {"rtol": 1e-5 + limits.eps / 2, "atol": limits.tiny}
    torch.testing.assert_close(found[finite].double(), wanted[finite], **bounds)


@pytest.mark.parametrize("columns", [1, 63, 64, 200, 2500, 70_000])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("backend", [cpu, reference])
def test_the_kernels_follow_the_equations(backend, dtype, columns):
    assert_follows_the_equations(backend, dtype, columns)


def test_a_column_that_does_not_fit_is_refused():
    x, column = torch.ones(4, 9), torch.ones(4, 1)
    for tops in column[1:], column.double(), x[:, :1]:
        with pytest.raises(ValueError, match="a column of 4 entries"):
            cpu.exponentials(x, 0, ByRow(tops, column, column.long(), column), x.dtype)
