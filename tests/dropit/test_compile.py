"""Under torch.compile, a model keeps the same tensors and gets the same gradients."""

from functools import partial

import pytest
import torch
import transformers as hf
from accelerate.utils import convert_outputs_to_fp32
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import slimgrad
from benchmarks.dropit.models import SHAPES
from benchmarks.gpu.steps import alone
from slimgrad.dropit.checkpointing import checkpoint_blocks
from slimgrad.dropit.logits import Logits
from tests.dropit import test_exact_passes as exact
from tests.dropit import test_head as heads
from tests.dropit.equations import backward, distance, loss_and_gradients
from tests.dropit.test_use import Block, Model, X, ours
from tests.launch import FULL

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def forget_compiled_code():
    torch.compiler.reset()
    yield
    assert not torch.overrides._get_current_function_mode_stack()


def with_saved_bytes(model, function):
    saved = {}

    def note(x):
        if type(x) is not Logits:
            saved[torch._C._data_address(x)] = x.untyped_storage().nbytes()
        return x.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        result = function()
    for held in (*model.parameters(), *model.buffers()):
        saved.pop(torch._C._data_address(held), None)
    return result, sum(saved.values())


def check(model, compiled, x=X):
    (wanted, eager), (found, size) = (
        with_saved_bytes(model, partial(backward, model, x, run)) for run in (model, compiled)
    )
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    assert size < 1.05 * eager


@pytest.mark.parametrize(
    "options", [{"select": "fair"}, {"other_layers": "quantize"}, {"drop": "auto"}]
)
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_one_graph_serves_every_step_and_every_batch_size(options, backend):
    model, counter = ours(**options), CompileCounterWithBackend(backend)
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    for _ in range(2):
        check(model, compiled)
    assert counter.frame_count == 1
    for size in (10, 12, 14):
        check(model, compiled, torch.cat([X, -X])[:size])
    assert counter.frame_count == 2


def test_compiled_code_follows_the_settings():
    model, stock = Model(), backward(Model(), X)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(backward(model, X, compiled), stock)
    handle = slimgrad.apply_dropit(compiled, 0.9)
    assert distance(backward(model, X, compiled)["head.weight"], stock["head.weight"]) > 0.1
    handle.remove()
    torch.testing.assert_close(backward(model, X, compiled), stock)


def with_a_break(function, x):
    torch._dynamo.graph_break()
    return function(x)


@pytest.mark.parametrize("through", [with_a_break, partial(checkpoint, use_reentrant=False)])
def test_graph_breaks_and_checkpoints(through):
    model = ours(Model(through), other_layers="quantize")
    model.block.forward = partial(without_dropout, model.block)
    check(model, torch.compile(model, backend="aot_eager"))


def without_dropout(block, x):
    return block.down(F.gelu(block.up(block.norm(x))))


@pytest.mark.parametrize("what", ["module", "method"])
def test_blocks_that_are_compiled_one_by_one_share_their_code(what):
    def blocks():
        torch.manual_seed(0)
        parts = (nn.Sequential(nn.LayerNorm(64), nn.Linear(64, 64), nn.GELU()) for _ in range(3))
        return ours(nn.Sequential(*map(Residual, parts)), drop="auto")

    model, counter, x = blocks(), CompileCounterWithBackend("aot_eager"), torch.randn(128, 64)
    for block in model:
        if what == "module":
            block.compile(backend=counter, fullgraph=True)
        else:
            block.forward = torch.compile(block.forward, backend=counter, fullgraph=True)
    torch.testing.assert_close(backward(model, x), backward(blocks(), x), rtol=1e-4, atol=1e-4)
    assert counter.frame_count == 1


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return (x + F.silu(self.inner(x))).flip(0)  # Nothing is rebuilt across blocks.


@pytest.mark.parametrize("autocast", [False, True])
def test_a_compiled_head_never_holds_its_logits_and_they_stay_usable(autocast):
    def uses(loss, logits):
        return loss + logits.float().mul_(2).square().mean()

    def cast(model):
        model.forward = torch.autocast("cpu", enabled=autocast)(model.forward)
        return model

    compiled = torch.compile(cast(heads.sliced(heads.plain)), backend="aot_eager", fullgraph=True)
    for after in (uses, lambda loss, _: loss):
        stock = heads.step(cast(heads.Head(heads.plain)), after)
        results = heads.step(compiled, after)
        for found, wanted in zip(results.values(), stock.values(), strict=True):
            assert distance(found, wanted) < (0.01 if autocast else 1e-5)
    with torch.profiler.profile(profile_memory=True) as profile:
        loss, logits = compiled(heads.X)
        loss.backward()
    assert sum(event.self_cpu_memory_usage >= logits.nbytes for event in profile.events()) == 0


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_language_model_compiles_by_block_and_never_holds_its_logits(checkpointing):
    """Autocast begins inside the graph, as under Accelerate, and the batches differ in length."""
    torch.manual_seed(0)
    config = SHAPES["Llama"](small=True)[0].config
    config.update({"vocab_size": 8000, "num_hidden_layers": 3})
    model, counter = hf.LlamaForCausalLM(config), CompileCounterWithBackend("aot_eager")
    model.forward = convert_outputs_to_fp32(torch.autocast("cpu")(model.forward))
    if checkpointing:
        checkpoint_blocks(model)
    slimgrad.apply_dropit(model, "auto")
    compiled = torch.compile(model, backend=counter, dynamic=True)
    for length in (40, 56):
        batch = dict.fromkeys(["input_ids", "labels"], heads.LABELS[:, :length].contiguous())
        wanted, found = (loss_and_gradients(model, batch, run) for run in (model, compiled))
        assert distance(found[0], wanted[0]) < 1e-3
        assert distance(found[1], wanted[1]) < 0.1
        logits = compiled(**batch).logits
        assert type(logits) is Logits
        torch.testing.assert_close(logits, model(**batch).logits, rtol=0.02, atol=0.02)
    assert counter.frame_count >= 3


def test_a_compiled_pass_whose_gradient_is_read_is_exact_or_refused():
    def saliency(run):
        run(x := exact.X.clone().requires_grad_()).sum().backward()
        return x.grad

    stock = saliency(model := exact.Network().eval())
    slimgrad.apply_dropit(model, "auto")
    for trains_first in (False, True):
        torch.compiler.reset()
        compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
        if trains_first:
            compiled(x := nn.Parameter(exact.X) * 1).sum().backward()
        torch.testing.assert_close(saliency(compiled), stock)
    with pytest.raises(RuntimeError, match="compiled model cannot"):
        torch.autograd.grad(compiled(x).sum(), x)


def test_ddp_cuts_the_graph_at_its_buckets():
    torch.manual_seed(0)
    model, batch = SHAPES["Llama"](small=True)
    _, stock = loss_and_gradients(model, batch)
    slimgrad.apply_dropit(model, "auto")
    (_, wanted), eager = with_saved_bytes(model, partial(loss_and_gradients, model, batch))
    counter = CompileCounterWithBackend("aot_eager")
    with alone(model.device):
        compiled = torch.compile(DistributedDataParallel(model, bucket_cap_mb=1), backend=counter)
        run = partial(loss_and_gradients, model, batch, compiled)
        (_, found), size = with_saved_bytes(model, run)
    assert counter.frame_count > 1
    assert distance(found, stock) < 1.2 * distance(wanted, stock)
    assert size < 1.3 * eager  # Nothing is rebuilt across a cut.


USUAL = [("Llama", "inductor", False), ("ResNet-50", "aot_eager", False), ("T5", "aot_eager", True)]
EVERY = [(n, b, a) for n in SHAPES for b in ("aot_eager", "inductor") for a in (False, True)]


@pytest.mark.parametrize(("name", "backend", "autocast"), EVERY if FULL else USUAL)
def test_unmodified_hugging_face_models(name, backend, autocast):
    torch.manual_seed(0)
    model, batch = SHAPES[name](small=True)
    _, stock = loss_and_gradients(model, batch, autocast=autocast)
    slimgrad.apply_dropit(model, "auto")
    with torch._inductor.config.patch(fallback_random=name in ("GPT-2", "T5")):  # Same dropout.
        (wanted, eager), (found, size) = (
            with_saved_bytes(model, partial(loss_and_gradients, model, batch, run, autocast))
            for run in (model, torch.compile(model, backend=backend, fullgraph=True))
        )
    assert distance(found[0], wanted[0]) < (0.01 if autocast else 1e-5)
    assert distance(found[1], stock) < 1.2 * distance(wanted[1], stock)
    assert size < 1.05 * eager


def test_a_whole_step_may_be_compiled_and_older_logits_stay_right():
    def trained(model):
        optimizer = torch.optim.SGD(model.parameters(), 10)

        @torch.compile(backend="aot_eager")
        def step():
            loss, logits = model(heads.X)
            loss.backward()
            optimizer.step()
            return logits

        return model(-heads.X)[1], step(), model.linear.weight

    torch.testing.assert_close(trained(heads.sliced(heads.plain)), trained(heads.Head(heads.plain)))


def test_blocks_that_share_a_changing_buffer_stay_in_one_graph():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.blocks = nn.ModuleList(Block() for _ in range(3))
            self.register_buffer("count", torch.ones(8))

        def forward(self, x):
            for block in self.blocks:
                self.count += 1
                x = block(x) * self.count.clone()
            return x

    x, model = torch.randn(512, 8), ours(Counting(), drop="auto")
    found = backward(model, x, torch.compile(model, backend="aot_eager", fullgraph=True))
    torch.testing.assert_close(found["output"], backward(Counting(), x)["output"])


def test_a_layer_norm_of_a_narrow_input_with_wide_weights():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(96, 96), nn.LayerNorm(96), nn.Linear(96, 96))
    slimgrad.apply_dropit(model, "auto")
    x, found = torch.randn(2, 41, 96), []
    for run in model, torch.compile(model, backend="aot_eager"):
        with torch.autocast("cpu"):
            loss = run(x).float().square().sum()
        found.append(torch.autograd.grad(loss, model[2].weight)[0])
    assert distance(*found) < 0.01
