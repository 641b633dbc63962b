"""DropIT on a GPU, where dropout, norms and attention save other tensors than on the CPU."""

import pytest
import torch

import slimgrad
from benchmarks.dropit.models import SHAPES
from tests.dropit.equations import backward, expected
from tests.dropit.test_layers import LAYERS
from tests.dropit.test_other_layers import LOSSLESS, QUANTIZED, check_a_whole_model, compare, data
from tests.dropit.test_rebuild import CHAINS, check_a_chain
from tests.models import assert_same, seeded

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")

GPU = "cuda"
DTYPES = torch.float32, torch.bfloat16, torch.half


@pytest.fixture(autouse=True)
def repeatable_convolutions():
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        yield


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_only_the_weights_gradient_changes(name, autocast):
    make, shape = LAYERS[name]
    layer, x = make().to(GPU), torch.randn(shape, generator=seeded(1)).to(GPU)
    run = torch.autocast(GPU, enabled=autocast)(layer)
    wanted = expected(layer, x, 0.8, [""], run)
    slimgrad.apply_dropit(layer, drop=0.8, select="paper")
    # The backward passes of some paddings add in no fixed order.
    tolerance = {"rtol": 0.01, "atol": 0.01} if autocast else {}
    torch.testing.assert_close(backward(layer, x, run), wanted, **tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", LOSSLESS)
def test_lossless(name, dtype):
    stock, ours, smaller = compare(LOSSLESS[name][0], "lossless", data(dtype).to(GPU))
    assert_same(ours, stock)
    assert smaller > 7 or name in ("dropout of all", "attention")


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
@pytest.mark.parametrize("name", QUANTIZED)
def test_quantize(name, dtype):
    function, _, error = QUANTIZED[name]
    stock, ours, smaller = compare(function, "quantize", data(dtype).to(GPU))
    assert_same(ours["output"], stock["output"])
    for key, gradient in stock.items():
        assert (ours[key] - gradient).norm() <= (error + 0.01) * gradient.norm()
    assert smaller > 0.8 * dtype.itemsize


@pytest.mark.parametrize("name", CHAINS)
def test_rebuild(name):
    check_a_chain(name, data().to(GPU))


@pytest.mark.parametrize("precision", ["fp32", "autocast"])
@pytest.mark.parametrize("name", SHAPES)
def test_unmodified_hugging_face_models(name, precision):
    check_a_whole_model(name, precision, GPU, noise=1e-5 if precision == "fp32" else 0.01)
