"""Unchanged scripts under the runner, with more than data parallelism inside each host."""

import contextlib
import gc
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint, fsdp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor, Shard
from torch.utils._python_dispatch import TorchDispatchMode

import slimgrad
from slimgrad import ConfigError, parse_spec
from slimgrad.integrations.frameworks import Compressing
from slimgrad.runners.command import Flags, start
from slimgrad.runners.torchrun import RUNNER
from tests.comm import journal
from tests.launch import ALL, plan, register
from tests.models import adam, assert_same, flat, sgd
from tests.nodes import meshes
from tests.nodes.jobs import launched_on, logged
from tests.nodes.meshes import Network, Targets, mesh

CASES, _ON_EIGHT = {}, {}
LAYOUTS = [
    (name,)
    for name in (
        *("tensor_and_hybrid", "tensor_and_sharded", "context_as_accelerate", "named_dimensions"),
        *("experts_by_placement", "experts_by_hand", "two_replicas_on_a_host", "replicas_alone"),
        "tensor_and_replicas",
    )
]
LOSSLESS = "topk:density=1,values=fp32", "drift:lead=0,density=1,values=fp32,momentum=keep"


@contextlib.contextmanager
def running(ranks, spec, host=None):
    """Give the log. On 8 ranks a host has 4, and otherwise 2."""
    host = host or host_of(ranks)
    with launched_on(ranks, *[host] * (ranks.size // host)), logged() as lines:
        undo = start(RUNNER, Flags(spec and parse_spec(spec), None, None, 3)) if spec else None
        try:
            yield lines
        finally:
            undo and undo()


def host_of(ranks):
    return 4 if ranks.size == 8 else 2


def whole(tensors):
    return flat(t.full_tensor() if hasattr(t, "full_tensor") else t for t in tensors)


def train(model, optimizer, steps, watch=lambda: None):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        (loss := model(step)).backward()
        watch()
        optimizer.step()
        losses.append(loss.item())
    return losses


def crossing(ranks, since):
    """Return the entries, or bytes, that this rank has given to collectives between hosts."""
    host = host_of(ranks)
    calls = (c for c in journal.CALLS[since:] if len({rank // host for rank in c.members}) > 1)
    return sum(sum(c.sent) if c.sent else c.form[2] for c in calls if c.sent or c.form[2:])


def assert_alike(ranks, values, every=1):
    gathered = ranks.gather(values)
    assert values.isfinite().all()
    assert_same(gathered[ranks.rank % every], values)


@register(
    CASES, *LAYOUTS, ("a_factor_and_forced_sums",), ("loaded_after_sharding",), ("an_idle_expert",)
)
def a_lossless_spec_equals_stock(layout, ranks):
    found = []
    for spec in None, *(f"{each},node_size={host_of(ranks)}" for each in LOSSLESS):
        with running(ranks, spec) as lines:
            model = getattr(meshes, layout)(host_of(ranks))
            train(model, sgd(model), range(3))
        found.append(whole(model.parameters()))
        assert not spec or ranks.rank or any(f"nodes of {host_of(ranks)}" in x for x in lines)
    for weights in found[1:]:
        torch.testing.assert_close(weights, found[0])


@register(CASES, *LAYOUTS)
def auto_trains_one_model_and_resumes_exactly(layout, ranks):
    folder, norms, by_hand = ranks.folder / layout, [], layout == "experts_by_hand"

    def build():
        model = getattr(meshes, layout)(host_of(ranks))
        optimizer = adam(model, lr=0.03)
        return model, optimizer, slimgrad.register_fsdp_hook(model, optimizer, "auto:ramp=4")

    def watch():
        norms.append(whole(p.grad for p in model.parameters()).norm())

    with running(ranks, "auto:ramp=4"):
        model, optimizer, hook = build()
        losses = train(model, optimizer, [0] * 10, watch)
        state = hook.state_dict()
        assert (state["method"], state["node_size"]) == ("adam_residual", host_of(ranks))
        assert sum(ranks.gather(torch.tensor(losses[-1] / losses[0]))) < 0.8 * ranks.size
        assert_alike(ranks, whole(model.parameters()), 2 if by_hand else 1)
        if by_hand:  # No distributed checkpoint can tell such experts apart, in stock either.
            assert not torch.equal(*ranks.gather(whole(model.expert.parameters()))[:2])
            return
        for other in ranks.gather(torch.stack(norms)):
            torch.testing.assert_close(other, torch.stack(norms))

        def distributed():
            return dict(zip(("model", "adam"), get_state_dict(model, optimizer), strict=True))

        checkpoint.save(distributed(), checkpoint_id=folder)
        hook.save(folder / "slimgrad.pt")
        train(model, optimizer, range(3))
        expected = whole(model.parameters())
        model, optimizer, hook = build()
        checkpoint.load(saved := distributed(), checkpoint_id=folder)
        parts = {"model_state_dict": saved["model"], "optim_state_dict": saved["adam"]}
        set_state_dict(model, optimizer, **parts)
        hook.load(folder / "slimgrad.pt")
        train(model, optimizer, range(3))
        assert_same(whole(model.parameters()), expected)


@register(CASES)
def copies_stay_equal_under_a_lossy_gradient_method(ranks):
    with running(ranks, "topk:density=0.1,two_way=true"):
        model = meshes.tensor_and_sharded(host_of(ranks))
        train(model, sgd(model), range(4))
    assert_alike(ranks, whole(model.parameters()))


@register(CASES)
def copies_stay_equal_once_the_hook_is_removed(ranks):
    with running(ranks, None):
        model = meshes.tensor_and_hybrid(host_of(ranks))
        hook = slimgrad.register_fsdp_hook(model, optimizer := adam(model), "auto:ramp=0")
        train(model, optimizer, range(4))
        hook.remove()
        train(model, optimizer, range(2))
    assert_alike(ranks, whole(model.parameters()))


@register(_ON_EIGHT)
def stages_of_a_pipeline_form_their_own_nodes(ranks):
    found = []
    for spec in None, LOSSLESS[0]:
        with running(ranks, spec, host=ranks.size // 4):
            model = meshes.stages(None)
            train(model, sgd(model), range(3))
        found.append(whole(model.parameters()))
    assert next(model.parameters()).device_mesh.shape == (2, ranks.size // 4)
    torch.testing.assert_close(*found)


def _seeded_by_rank(ranks, **options):
    model = Network(seed=ranks.rank)
    model.first.requires_grad_(False)
    model.reader = ranks.rank
    for module in model.up, model:
        fsdp.fully_shard(module, **options)
    return model


@register(CASES)
def ranks_that_seed_for_themselves_train_one_model(ranks):
    with running(ranks, "auto"):
        teacher = _seeded_by_rank(ranks).requires_grad_(False)
        model = _seeded_by_rank(ranks, reshard_after_forward=False)
        optimizer = adam(model)
        with torch.no_grad():
            teacher(0), model(0)
            assert_alike(ranks, whole(teacher.parameters()))
            model.up.reshard()
            model.up.weight.to_local().normal_()
            model(0)  # It leaves every module gathered.
        train(model, optimizer, range(3))
    assert_alike(ranks, whole(model.parameters()))


@register(CASES)
def weights_that_are_drawn_anew_become_one_model_again(ranks):
    with running(ranks, "topk"):
        model = _seeded_by_rank(ranks)
        train(model, optimizer := sgd(model), range(2))
        model.up.weight.detach().to_local().normal_()
        train(model, optimizer, range(50))
    assert_alike(ranks, whole(model.parameters()))


@register(CASES)
def frozen_weights_never_cross_between_hosts(ranks):
    with running(ranks, "auto:ramp=0"):
        model = Targets(base=(1000, 1000), down=(4, 100), up=(100, 4))
        model.base.requires_grad_(False)
        model.reader, since = ranks.rank, len(journal.CALLS)
        fsdp.fully_shard(model)
        train(model, adam(model), range(3))
    assert 0 < crossing(ranks, since) < 20_000


class Groups(TorchDispatchMode):
    """Notes the ranks of DTensor's own collectives."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if func.namespace == "_c10d_functional" and isinstance(args[-1], str):
            self.seen.add(tuple(dist.get_process_group_ranks(_resolve_process_group(args[-1]))))
        return func(*args, **kwargs or {})


@register(CASES)
def muons_products_stay_inside_a_node(ranks):
    gc.collect()  # An earlier model on this mesh may have a hook.
    found = []
    for spec in None, "auto:density=1,values=fp32,common_gradients=true":
        with running(ranks, spec):
            model = Targets(wide=(64, 256), tall=(256, 64), square=(64, 64))
            model.reader = ranks.rank
            fsdp.fully_shard(model, mesh=mesh(copy=-1, shard=2))
            optimizer, before = torch.optim.Muon(model.parameters(), 0.1), whole(model.parameters())
            model(0).backward()
            with Groups() as groups:
                optimizer.step()
            crosses = any(len({r // host_of(ranks) for r in each}) > 1 for each in groups.seen)
            assert crosses == (spec is None), groups.seen
        found.append(whole(model.parameters()) - before)
    assert (found[1] - found[0]).norm() < 0.05 * found[0].norm()  # It multiplies in bf16.


class Container(torch.optim.Optimizer):
    def __init__(self, model):
        self.optimizers = [adam(model.up), adam(model.down)]
        super().__init__([*model.up.parameters(), *model.down.parameters()], {})

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()


@register(CASES)
def a_list_of_optimizers_is_followed_as_those(ranks):
    found = []
    for listed in True, False:
        with running(ranks, "auto") as lines:
            model = _seeded_by_rank(ranks)
            model.norm.requires_grad_(False)
            optimizer = Container(model)
            if not listed:
                inner = vars(optimizer).pop("optimizers")
                optimizer = contextlib.nullcontext()
                optimizer.zero_grad = model.zero_grad
                optimizer.step = lambda inner=inner: [each.step() for each in inner]
            train(model, optimizer, range(3))
        found.append(whole(model.parameters()))
        assert ranks.rank or any(line.startswith("adam_residual") for line in lines)
        assert not any(line.startswith("auto") for line in lines)
    assert_same(*found)


@register(CASES)
def a_head_with_backward_passes_of_its_own_equals_stock(ranks):
    """As torchtitan's chunked loss, which reduces the head's gradient in its last chunk."""
    found = []
    for spec in None, LOSSLESS[0]:
        with running(ranks, spec):
            model = Targets(body=(9, 7))
            model.head, model.reader = fsdp.fully_shard(Targets(weight=(5, 7))), ranks.rank
            model.children = lambda: ()
            fsdp.fully_shard(model)
            optimizer = sgd(model)
            hook = spec and slimgrad.register_fsdp_hook(model, optimizer, spec)
            loss = model(0)
            for chunk in range(4):
                model.head.set_requires_gradient_sync(chunk == 3)
                model.head(chunk, ranks.rank).backward()
                assert not hook or (hook.stats()["dense_bytes"] > 0) == (chunk == 3)
                assert not hook or (hook.stats()["bytes_sent"] > 0) == (chunk == 3)
            loss.backward()
            optimizer.step()
        found.append(whole(model.parameters()))
    torch.testing.assert_close(*found)


@register(CASES)
def composable_replicate_is_compressed(ranks):
    from torch.distributed._composable import replicate

    with running(ranks, "auto") as lines:
        model = replicate(Network())
        model.reader = ranks.rank
        train(model, adam(model), range(3))
    assert ranks.rank or any(f"nodes of {host_of(ranks)} rank(s)" in line for line in lines)
    assert_alike(ranks, whole(model.parameters()))


def _version_1():
    return fsdp.FullyShardedDataParallel(Network(), device_id=torch.device("cpu"))


def _experts_across_hosts():
    over = mesh(ep=-1, efsdp=2)
    model = Targets(router=(7, 9))
    model.expert = Targets(weight=(12, 5)).spread(over["ep"], weight=[Shard(0)])
    fsdp.fully_shard(model.expert, mesh=over["efsdp"])
    return fsdp.fully_shard(model)


def _experts_by_their_own_numbers():
    model = Targets(router=(7, 9))
    expert = fsdp.fully_shard(Targets(weight=(12, 5)), mesh=mesh(efsdp=-1, ep=2)["efsdp"])
    model.add_module(f"expert{dist.get_rank() % 2}", expert)
    return fsdp.fully_shard(model)


def _plain_blocks():
    over = mesh(shard=-1, tp=2)
    model = Targets(dist.get_rank() % 2, block=(4, 4), split=(4, 4))
    return fsdp.fully_shard(model.spread(over["tp"], split=[Shard(0)]), mesh=over["shard"])


def _tensor_parallel_under_ddp():
    model = meshes.split_in_two(over := mesh(copy=-1, tp=2))
    return torch.nn.parallel.DistributedDataParallel(model, device_mesh=over["copy"])


@register(CASES)
def what_cannot_be_compressed_is_refused_before_the_first_step(ranks):
    for build, message in [
        (_version_1, "fsdp_version: 2"),
        (_experts_across_hosts, "Keep expert parallelism inside a host"),
        (_tensor_parallel_under_ddp, "copies drift. In DDP's place, call fully_shard"),
        (_experts_by_their_own_numbers, "'expert[01].weight'.* own experts from 0"),
        (_plain_blocks, "'block' is no DTensor.*Give them one seed"),
    ]:
        with running(ranks, "auto"):
            model = build()
            with pytest.raises(ConfigError, match=message):
                train(model, adam(model), [0], partial(pytest.fail, "it got to its step"))


@register(CASES)
def a_callback_names_the_fix_for_a_model_that_it_cannot_compress(ranks):
    def in_parts():
        model = Network()
        for module in model.up, model.down:
            fsdp.fully_shard(module, mesh=mesh(copy=-1, shard=2))
        return model

    for build, message in [
        (_version_1, "fsdp_version: 2"),
        (in_parts, "fully_shard on the whole"),
        (Network, "eval_on_start=True"),
    ]:
        with pytest.raises(ConfigError, match=message):
            Compressing()._start(model := build(), [adam(model)])


@register(CASES)
def a_job_is_told_early_that_nothing_is_compressed(ranks):
    def across_hosts():
        over = mesh(tp=-1, shard=2)
        model = Targets(split=(12, 4)).spread(over["tp"], split=[Shard(0)])
        return fsdp.fully_shard(model, mesh=over["shard"])

    wrappers = []

    def bypassed():
        wrappers.append(torch.nn.parallel.DistributedDataParallel(model := Network()))
        return model

    for build, message in [
        (Network, "nothing was compressed. Wrap the model"),
        (bypassed, "has not trained its model through the wrapper"),
        (across_hosts, "FSDP shards over one node, so nothing is compressed"),
    ]:
        with running(ranks, "auto") as lines:
            model = build()
            model.reader = 0
            train(model, adam(model), range(4))
            assert [message in line for line in lines] == [True] * (ranks.rank == 0), lines


@register(CASES)
def a_mesh_that_spans_hosts_is_told_so_without_the_runner(ranks):
    with running(ranks, None, host=1) as lines:
        model = fsdp.fully_shard(Network(), mesh=mesh(copy=-1, shard=2))
        slimgrad.register_fsdp_hook(model, adam(model), "auto")
    assert ranks.rank or any("2 ranks, which span hosts" in line for line in lines)


_BOTH_INSIDE = "context_as_accelerate|named_dimensions|experts_by_placement|copies_stay"
PLAN = plan(
    CASES,
    {
        ("ddp", 4): "^(?!.*copies_stay_equal_under)",
        ("ddp", 6): "auto_trains.*(tensor_and_hybrid|experts_by_hand)",
        ("ddp", 8): _BOTH_INSIDE,
    },
)
PLAN += plan(_ON_EIGHT, {("ddp", 8): ALL})
CASES |= _ON_EIGHT
