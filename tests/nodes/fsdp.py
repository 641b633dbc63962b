"""FSDP2, on a (replicate, shard) mesh."""

import functools

import pytest
import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

import slimgrad
from slimgrad import ConfigError
from tests.dropit import sharded
from tests.launch import plan, register
from tests.models import adam, assert_same, flat, sgd
from tests.nodes import common
from tests.nodes.common import LOSSLESS, LOSSY, assert_equals_stock
from tests.nodes.jobs import Real, assert_one_model, mesh_of, start

CASES = {each.__name__: functools.partial(each, "fsdp") for each in common.CASES}
BOTH = LOSSLESS["topk"], LOSSLESS["drift"]


class Mixed(Real):
    def forward(self, *args, **options):
        return super().forward(*args, **options).float()


@register(CASES)
def options_of_fully_shard_equal_stock(ranks):
    narrow = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    assert_equals_stock("fsdp", ranks, BOTH, 2e-3, model=Mixed, mp_policy=narrow)
    narrower = MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16)
    assert_equals_stock("fsdp", ranks, BOTH, 5e-3, model=Mixed, mp_policy=narrower)
    assert_equals_stock("fsdp", ranks, BOTH, reshard_after_forward=False)
    assert_equals_stock("fsdp", ranks, BOTH, offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert_equals_stock("fsdp", ranks, BOTH, node_size=1)

    def by_columns(p):
        return Shard(1) if p.dim() == 2 else None

    assert_equals_stock("fsdp", ranks, BOTH, shard_placement_fn=by_columns)
    common.assert_resumes_exactly(
        "fsdp",
        ranks,
        "auto",
        ranks.folder / "columns",
        optimizer=adam,
        shard_placement_fn=by_columns,
    )


@register(CASES, ("set_requires_gradient_sync",), ("set_is_last_backward",), (None,))
def every_way_to_accumulate_equals_stock(setter, ranks):
    found = []
    for spec in (None, *BOTH):
        job = start("fsdp", ranks, spec)
        for step in range(6):
            if setter:
                getattr(job.model, setter)(step % 2 == 1)
            job.model(ranks.rank, step).backward()
            if step % 2:
                job.optimizer.step()
                job.optimizer.zero_grad()
        found.append(job.weights())
        assert not (spec and setter) or job.stats()["steps"] == 3
    for weights in found[1:]:
        torch.testing.assert_close(weights, found[0])


@register(CASES)
def a_step_after_no_all_reduce_is_still_shared(ranks):
    job = start("fsdp", ranks, LOSSY["topk"])
    job.model.set_requires_all_reduce(False)
    job.train(range(3))
    assert_one_model(job)


@register(CASES)
def a_loss_scale_does_not_reach_the_state(ranks):
    job, scaled = (start("fsdp", ranks, LOSSY["topk"]) for _ in range(2))
    job.train(range(4))
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
    for step in range(4):
        scaled.optimizer.zero_grad()
        scaler.scale(scaled.model(ranks.rank, step)).backward()
        scaler.step(scaled.optimizer)
        scaler.update()
    torch.testing.assert_close(scaled.weights(), job.weights())


@register(CASES)
def frozen_and_unused_layers_are_left_alone(ranks):
    def model():
        made = Real()
        made.norm.requires_grad_(False)
        return made

    for spec in BOTH:
        jobs = [start("fsdp", ranks, each, model=model, clip=9.0) for each in (None, spec)]
        for job in jobs:
            job.train(range(2), branch=False)
            assert job.model.branch.weight.grad is None
            job.model.norm.requires_grad_(True)
            job.train(range(2, 4))
        torch.testing.assert_close(*(job.weights() for job in jobs))


@register(CASES)
def a_distributed_checkpoint_holds_the_shared_weights(ranks):
    job = start("fsdp", ranks, "auto", optimizer=adam)
    job.train(range(3))
    job.save(folder := ranks.folder / "shared")
    dcp_to_torch_save(folder, path := folder / f"whole{ranks.rank}.pt")
    saved = torch.load(path, weights_only=False)["model"]
    assert_same(flat(saved[name] for name, _ in job.model.named_parameters()), job.weights())


@register(CASES)
def remove_goes_back_to_stock(ranks):
    job = start("fsdp", ranks, "auto", optimizer=adam)
    job.train(range(3))
    with pytest.raises(ConfigError, match="call its remove"):
        slimgrad.register_fsdp_hook(job.model, job.optimizer, "topk")
    job.hook.remove()
    job.train(range(3, 6))
    assert_one_model(job)
    slimgrad.register_fsdp_hook(job.model, job.optimizer, "topk")


@register(CASES)
def a_model_that_cannot_work_is_told_what_to_write(ranks):
    def refused(message, model, spec="auto", optimizer=None, call=slimgrad.register_fsdp_hook):
        with pytest.raises(ConfigError, match=message):
            call(model, optimizer or sgd(model), spec)

    line = r'init_device_mesh\("cpu", \(nodes, ranks_a_node\), mesh_dim_names='
    refused(f"1-D mesh.*{line}", fully_shard(Real(), mesh=init_device_mesh("cpu", (ranks.size,))))
    refused("under fully_shard, got Real", Real())
    early = sgd(model := Real())
    fully_shard(model, mesh=mesh_of(2))
    refused("Make it after fully_shard", model, optimizer=early)
    refused("node_size=3, but the mesh shards over 2", model, "topk:node_size=3")
    refused("Call slimgrad.register_fsdp_hook", model, call=slimgrad.register_ddp_hook)
    refused("the ranks differ", model, f"topk:density=0.{1 + ranks.rank}")


@register(CASES)
def dropit_at_auto_saves_as_much(ranks):
    model = sharded.Decoder()
    for module in (*model.blocks, model.head, model):
        fully_shard(module, mesh=mesh_of(2))
    slimgrad.apply_dropit(model, "auto")
    optimizer = torch.optim.SGD(model.parameters(), 1.0)

    def finish(loss):
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    sharded.check(model, finish, lambda: flat(p.full_tensor() for p in model.parameters()))


PLAN = plan(CASES, common.on_four_or_six("ddp", f"{common.ON_SIX}|resumes"))
