"""Tensor parallelism, experts and pipelines inside a node, under DeepSpeed."""

import math
from functools import partial

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import groups

import ds_plugins
from slimgrad import ConfigError
from tests.comm import journal
from tests.launch import plan, register
from tests.models import assert_same
from tests.nodes import zero_models as models
from tests.nodes.common import LOSSLESS, LOSSY
from tests.nodes.jobs import logged, owed, with_key
from tests.nodes.zero import OFFLOAD, WIDE
from tests.nodes.zero_models import Split, adam, own_groups

CASES = {}
STAGES = {"autotp": range(4), "mpu": range(4), "experts": range(3), "pipeline": range(2)}
LAYOUTS = [(kind, stage) for kind, stages in STAGES.items() for stage in stages]
TOPK, DRIFT = (LOSSLESS[name].split(",exclude")[0] for name in ("topk", "drift"))


def case(*variants):
    return lambda function: register(CASES, *variants)(own_groups()(function))


def in_nodes(spec, size=2):
    return with_key(spec, f"node_size={size}")


def assert_equals_stock(start, specs, tolerance=2e-6):
    stock = start(None)
    before = stock.weights()
    stock.train(range(3))
    assert (stock.weights() - before).abs().max() > 4 * tolerance
    for spec in specs:
        job = start(spec)
        job.train(range(3))
        torch.testing.assert_close(job.weights(), stock.weights(), rtol=0, atol=tolerance)
        job.assert_copies_identical()


def assert_resumes(start, folder):
    job, resumed = start(), start()
    job.train(range(2))
    job.engine.save_checkpoint(folder)
    job.train(range(2, 4))
    with logged() as lines:
        assert resumed.engine.load_checkpoint(folder)[0]
    assert not lines, lines
    resumed.train(range(2, 4))
    assert_same(resumed.weights(), job.weights())
    assert_same(resumed.state(), job.state())


@case(*LAYOUTS)
def a_lossless_spec_equals_stock(kind, stage, ranks):
    start = partial(Split, ranks, kind, stage)
    assert_equals_stock(start, [in_nodes(DRIFT)])
    assert_equals_stock(partial(start, gradient_clipping=0.1), [in_nodes(TOPK)])


@case(
    ("mpu", 1, WIDE),
    ("experts", 1, WIDE),
    ("pipeline", 1, WIDE),
    ("pipeline", 0, {"dtype": "bf16"}),
    ("autotp", 0, {"dtype": "bf16"}),
    ("mpu", 2, {"dtype": "bf16"}),
    ("mpu", 2, {"zero": OFFLOAD}),
    ("autotp", 3, {"zero": OFFLOAD}),
)
def other_optimizers_of_deepspeed_equal_stock(kind, stage, options, ranks):
    fast = partial(torch.optim.SGD, lr=0.15, momentum=0.9)  # Far beyond the rounding.
    start = partial(Split, ranks, kind, stage, optimizer=fast, gradient_clipping=0.3, **options)
    assert_equals_stock(start, [in_nodes(TOPK)], 0.004 if "dtype" in options else 2e-6)


@case(*[(*layout, dtype) for layout in LAYOUTS for dtype in ("fp32", "bf16")])
def auto_trains_and_sends_little(kind, stage, dtype, ranks):
    job = Split(ranks, kind, stage, "auto", adam, dtype=dtype, gradient_clipping=1.0)
    assert (job.state()["method"], job.state()["node_size"]) == ("adam_residual", 2)
    before, first = job.tensors(), job.train([0])
    start = len(journal.CALLS)
    assert job.train(range(1, 8)) < 0.8 * first
    for call in journal.CALLS[start:]:  # The engine's own sums and gathers stay inside.
        if len({rank // 2 for rank in call.members}) > 1 and call.form[1:2] != ("torch.uint8",):
            assert call.members == tuple(range(ranks.rank % 2, ranks.size, 2)) or call.form[2] < 3
    for name, now in job.tensors().items():
        assert (now != before[name]).float().mean() > 0.5, name
    job.assert_copies_identical()


@case(*LAYOUTS)
def lossy_specs_keep_copies_identical(kind, stage, ranks):
    falls = []
    for spec in None, LOSSY["two_way"], LOSSY["drift"]:
        job = Split(ranks, kind, stage, in_nodes(spec), gradient_accumulation_steps=1)
        falls.append(job.train([0]) - job.train([0] * 7))
        job.assert_copies_identical()
    assert min(falls) > 0.4 * falls[0] > 0, falls


@case(*[(*layout, {}) for layout in LAYOUTS], ("experts", 1, WIDE), ("mpu", 0, {"dtype": "bf16"}))
def hosts_resume_bit_for_bit_from_their_own_disks(kind, stage, options, ranks):
    disk = ranks.folder / f"own-{kind}{stage}{len(options)}" / f"host{ranks.rank // 2}"
    assert_resumes(partial(Split, ranks, kind, stage, "auto", adam, **options), disk)


@case(("mpu", 0), ("experts", 2), ("pipeline", 1))
def an_inf_in_one_node_skips_the_step_everywhere(kind, stage, ranks):
    job = Split(ranks, kind, stage, "auto", adam, gradient_clipping=1.0)
    job.train([0])
    before = job.weights()
    job.train([1], weight=math.inf if ranks.rank >= 2 else 1.0)
    assert not job.engine.was_step_applied()
    assert_same(job.weights(), before)
    job.train([2])
    assert job.engine.was_step_applied()
    job.assert_copies_identical()


@case(("autotp", 0), ("mpu", 2), ("pipeline", 1))
def stock_keeps_copies_identical_after_our_checkpoint(kind, stage, ranks):
    job = Split(ranks, kind, stage, "auto:ramp=0", adam)
    job.train(range(3))
    job.engine.save_checkpoint(folder := ranks.folder / f"moments-{kind}")
    for file in folder.glob(f"*/slimgrad_rank_{ranks.rank}.pt"):
        file.unlink()
    dist.barrier()
    dense = Split(ranks, kind, stage, in_nodes("none"), adam)
    dense.engine.load_checkpoint(folder)
    dense.train([3])
    dense.assert_copies_identical()


@case(*LAYOUTS[3:])
def a_stock_checkpoint_is_partitioned_anew(kind, stage, ranks):
    stock = Split(ranks, kind, stage, None)
    stock.train(range(2))
    stock.engine.save_checkpoint(folder := ranks.folder / f"stock-{kind}{stage}")
    job = Split(ranks, kind, stage, in_nodes(TOPK))
    job.engine.load_checkpoint(folder)
    for each in stock, job:
        each.train(range(2, 4))
    torch.testing.assert_close(job.weights(), stock.weights())


@case(("experts", 0), ("experts", 2), ("pipeline", 1))
def a_run_without_nodes_goes_on_over_nodes(kind, stage, ranks):
    """As `auto` saved it while experts and pipelines cost it its nodes."""
    before = Split(ranks, kind, stage, "auto:node_size=1")
    before.train(range(2))
    before.engine.save_checkpoint(folder := ranks.folder / f"flat-{kind}{stage}")
    job = Split(ranks, kind, stage, "auto")
    job.engine.load_checkpoint(folder)
    assert (job.state()["node_size"], ds_plugins.stats(job.engine)["steps"]) == (2, 2)
    assert_same(job.weights(), before.weights())

    total = torch.zeros(1)  # Of all that is owed. A rank's residual counts by its share in a mean.
    for experts, made in before.engine.slimgrad_plugin._reduction.synchronizers.items():
        store, share = made.context.store, made.meter.size / ranks.size if experts else 1
        total += sum(t.sum() for t in store.tensors()) * share / made.meter.size
        total += sum(t.sum() for t in store.tensors(served=True)) * share
    assert sum(ranks.gather(total)).abs() > 1e-3
    torch.testing.assert_close(owed(job).sum().view(1), sum(ranks.gather(total)))
    job.train([2])
    job.assert_copies_identical()

    job.engine.save_checkpoint(folder)
    back = Split(ranks, kind, stage, "auto:node_size=1")
    with logged() as lines:
        back.engine.load_checkpoint(folder)
    assert ranks.rank or any("the residuals start from zero" in line for line in lines)
    assert_same(back.weights(), job.weights())


@case()
def a_stage_may_thaw_its_own_parameters(ranks):
    def start(spec):
        model = models.pipeline()
        frozen = [p for name, p in model.named_parameters() if name.startswith("2.")]
        for p in frozen:
            p.requires_grad_(False)
        job = Split(ranks, "pipeline", 0, spec, model=lambda: model)
        job.train([9])
        for p in frozen:
            p.requires_grad_(True)
        return job

    assert_equals_stock(start, [in_nodes(DRIFT)])


@case((0,), (2,))
def rows_of_a_split_matrix_may_be_copies(stage, ranks):
    options = {"autotp_size": 2, "tp": {"tp_grain_size": 1}}
    start = partial(Split, ranks, "autotp", stage, model=models.MultiQueryModel)
    assert_equals_stock(partial(start, tensor_parallel=options), [in_nodes(DRIFT)])
    job = start("auto:ramp=0", adam, tensor_parallel=options)
    fused = job.model.h[0].attn.c_attn.weight
    before = fused.detach().clone()
    job.train(range(4))
    if not hasattr(fused, "_ds_replicated_kv_reducer"):  # Older releases train them apart.
        assert deepspeed.__version__.startswith("0.19")
        return
    first, second, *_ = ranks.gather(fused.detach())
    assert_same(first[4:], second[4:])
    assert not torch.equal(first[:4], second[:4])
    assert not torch.equal(fused[4:], before[4:])


@case()
def autotp_takes_a_model_from_zero_init(ranks):
    job = Split(ranks, "autotp", 3, "auto", adam, model=models.under_zero_init)
    first = job.train([0])
    assert job.train(range(1, 8)) < 0.8 * first
    job.assert_copies_identical()


@case(("mpu", 0), ("experts", 1), ("pipeline", 0))
def fp16_lowers_its_loss_scale_everywhere(kind, stage, ranks):
    fp16 = {"enabled": True, "initial_scale_power": 6, "hysteresis": 1}
    job = Split(ranks, kind, stage, "auto", adam, dtype="fp16", fp16=fp16)
    first = job.train([0])
    job.train([1], weight=math.inf if ranks.rank >= 2 else 1.0)
    assert (job.engine.skipped_steps, job.engine.slimgrad_plugin._backend.loss_scale) == (1, 32)
    assert job.train(range(2, 8)) < 0.9 * first
    job.assert_copies_identical()


@case()
def tensor_parallelism_is_refused_with_a_fix_that_works(ranks):
    start = partial(Split, ranks, "mpu", 1)
    for spec, message, fixed in [
        ("topk", "node_size is 1. Write node_size=2", "topk:node_size=2"),
        ("co3", "co3 cannot run between nodes. Use auto", "auto"),
        ("auto:weights=sign", "weights=sign.* Remove that key", "auto"),
    ]:
        with pytest.raises(ConfigError, match=message):
            start(spec)
        start(fixed).train([0])
    with pytest.raises(ConfigError, match=r"'up.weight' differs .* tensor_model_parallel = True"):
        start("auto", model=lambda: models.Sliced(models.mpu_of_pairs(), mark=False))
    with pytest.raises(ConfigError, match=r"'stem.bias' differs .* the same values"):
        start("auto", model=partial(_with_other_bias, ranks.rank))
    apart = models.mpu_of_pairs(consecutive=False)
    with pytest.raises(ConfigError, match=r"over several nodes. Split them over consecutive ranks"):
        start("auto", model=partial(models.Sliced, apart), mpu=apart)


def _with_other_bias(rank):
    model = models.MODELS["mpu"]()
    model.stem.bias.data += rank
    return model


@case()
def tensor_parallelism_gets_nodes_on_any_hosts(ranks):
    for host in 1, ranks.size:
        with logged() as lines:
            job = Split(ranks, "autotp", 2, "auto", adam, host=host)
        assert ranks.rank or any("auto takes node_size=2, since tensor" in line for line in lines)
        job.train(range(2))
        job.assert_copies_identical()


@case()
def what_spans_hosts_goes_on_without_nodes_and_says_why(ranks):
    half = ranks.size // 2
    for kind, model, fix in [
        (
            "pipeline",
            partial(models.pipeline, ["pipe", "data"]),
            f"topology=ProcessTopology(['data', 'pipe'], [{half}, 2])",
        ),
        ("experts", partial(models.Mixture, ranks.size), "Take an ep_size that divides 2"),
    ]:
        groups.mpu = None
        with pytest.raises(
            ConfigError, match=r"node_size=2 cannot be used .* or write node_size=1"
        ):
            Split(ranks, kind, 1, in_nodes("topk"), model=model)
        with logged() as lines:
            job = Split(ranks, kind, 1, "auto", adam, model=model)
        assert ranks.rank or any("cannot with" in line and fix in line for line in lines), lines
        job.train([0])
        assert job.state()["node_size"] == 1


@case()
def stage_0_needs_an_optimizer_of_the_whole_model(ranks):
    def without_the_first(groups):
        return adam([groups[0] | {"params": groups[0]["params"][1:]}, *groups[1:]])

    with pytest.raises(ConfigError, match="does not hold just the model's trained parameters"):
        Split(ranks, "experts", 0, in_nodes("auto"), without_the_first)

    def partly_frozen():
        model = models.Mixture(2)
        model.scale.requires_grad_(False)
        return model

    job = Split(ranks, "experts", 0, "auto", without_the_first, model=partly_frozen)
    job.train([0])
    job.engine.optimizer.add_param_group({"params": [job.model.scale.requires_grad_()]})
    with pytest.raises(RuntimeError, match="Give it all of them from the start"):
        job.train([1])


@case()
def tied_weights_stay_identical_without_nodes(ranks):
    job = Split(ranks, "pipeline", 0, "auto:node_size=1", adam)
    job.train(range(6))
    job.assert_copies_identical()


def with_several_replicas_in_a_node(kind, stage, options, ranks):
    """ZeRO then partitions over a part of the node, and at stage 0 its replicas are copies."""
    start = partial(Split, ranks, kind, stage, host=4, gradient_clipping=0.3, **options)
    assert_equals_stock(start, [in_nodes(TOPK, 4)], 0.002 if options else 2e-6)
    folder = ranks.folder / f"wide-{kind}{stage}{len(options)}"
    assert_resumes(partial(start, "auto", adam), folder / f"host{ranks.rank // 4}")
    job = start("auto", adam)
    first = job.train([0])
    assert job.train(range(1, 8)) < 0.8 * first
    job.assert_copies_identical()
    # Two nodes become four.
    job.engine.save_checkpoint(folder / "shared")
    narrow = start("auto", adam, host=2)
    narrow.engine.load_checkpoint(folder / "shared")
    assert_same(narrow.weights(), job.weights())
    narrow.train([8])
    narrow.assert_copies_identical()


_ON_EIGHT = {}
register(_ON_EIGHT, *[(*layout, {}) for layout in LAYOUTS], ("experts", 1, WIDE))(
    own_groups()(with_several_replicas_in_a_node)
)
# By default, each layout is in some case, and each case has several layouts.
_ON_FOUR = (
    r"lossless.*(autotp', [03]|mpu', 2|experts', [02]|pipeline', 0)"
    r"|other_optimizers.*(experts|pipeline', 1|mpu', 2, {'dtype)"
    r"|auto_trains.*(autotp', [03], 'bf|mpu', [01], 'fp|experts', 0|experts', 2, 'bf|pipeline', 0)"
    r"|lossy.*(mpu', 1|pipeline', 0)"
    r"|hosts_resume.*(autotp', 3|mpu', 0, {'|experts', [02]|pipeline', 1)"
    r"|an_inf.*mpu|fp16.*pipeline|stock_keeps.*mpu|anew.*(autotp', 3|experts', 1)|without_nodes"
    r"|thaw|rows_of.*2|zero_init|tensor_parallelism|spans_hosts|stage_0"
)
_ON_SIX = (
    r"lossless.*(mpu', 3|experts', 1|pipeline', 1)|hosts_resume.*pipeline', 0"
    r"|auto_trains.*(autotp', 2, 'fp|experts', 1, 'fp|pipeline', 1, 'bf)"
)
PLAN = plan(CASES, {("deepspeed", 4): _ON_FOUR, ("deepspeed", 6): _ON_SIX})
PLAN += plan(_ON_EIGHT, {("deepspeed", 8): None})
CASES |= _ON_EIGHT
