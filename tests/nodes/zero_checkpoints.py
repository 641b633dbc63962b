"""DeepSpeed's checkpoints over nodes: other disks, other partitions, and earlier releases.

`SLIMGRAD_WRITE_FIXTURES=1` writes the fixtures that are missing. Never rewrite a committed one.
"""

import os
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from deepspeed.utils import safe_get_full_optimizer_state
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

from ds_plugins.states import FORMAT
from slimgrad import ConfigError
from tests.compatibility import released
from tests.compatibility.job import start as start_released
from tests.ds_plugins.running import masters
from tests.launch import plan, register, run
from tests.models import adam, assert_same, flat
from tests.nodes.common import LOSSLESS, assert_resumes_exactly
from tests.nodes.jobs import Real, assert_one_model, launched_on, logged, owed, start
from tests.nodes.zero import KINDS, OFFLOAD, WIDE, grouped

FIXTURES = Path(__file__).parents[1] / "fixtures"
CASES = {}


def in_pairs(ranks):
    return launched_on(ranks, *[2] * (ranks.size // 2))


def whole(job, key):
    if job.stage < 3:  # DeepSpeed 0.19 links loaded state to its parameters only in the next step.
        job.engine.optimizer._lazy_init_hp_params_optimizer_state()
    trained = (p for p in job.model.parameters() if p.requires_grad)
    return flat(safe_get_full_optimizer_state(p, key) for p in trained)


def partly_frozen():
    model = Real()
    model.norm.requires_grad_(False)
    return model


@register(CASES, *KINDS)
def hosts_need_not_share_a_disk(kind, ranks):
    disk = ranks.folder / f"disks-{kind}" / f"host{ranks.rank // 2}"
    with logged() as lines:
        assert_resumes_exactly(kind, ranks, "auto", disk, optimizer=adam)
    assert not any("lacks" in line for line in lines)
    assert len(list(disk.glob("*/slimgrad_rank_*.pt"))) == 2
    assert not list(disk.rglob(".*"))


@register(CASES, ("fp32",), ("bf16",), ("fp16",))
def stage_0_saves_each_nodes_optimizer_once(dtype, ranks):
    folder, options = ranks.folder / f"once-{dtype}", {} if dtype == "fp32" else {"dtype": dtype}
    assert_resumes_exactly("zero0", ranks, "auto", folder, optimizer=adam, **options)
    states = (torch.load(file)["optimizer"]["state"] for file in folder.glob("*/slimgrad_rank_*"))
    rows = [held["exp_avg"]["slimgrad.rows"] for state in states for held in state.values()]
    entries = sum(part.numel() for by_name in rows for part in by_name.values())
    assert entries == len(flat(Real().parameters())) * ranks.size // 2


@register(
    CASES,
    ("zero1", WIDE),
    ("zero2", {"dtype": "bf16", "zero": OFFLOAD}),
    ("zero3", {"dtype": "bf16"}),
)
def bf16_and_offload_resume_bit_for_bit(kind, options, ranks):
    folder = ranks.folder / f"narrow-{kind}"
    assert_resumes_exactly(kind, ranks, "auto", folder, optimizer=adam, accumulate=2, **options)


@register(CASES, *KINDS[1::2])
def zero_to_fp32_gives_the_shared_weights_on_each_host(kind, ranks):
    disk = ranks.folder / f"fp32-{kind}" / f"host{ranks.rank // 2}"
    start(kind, ranks, None, optimizer=adam).engine.save_checkpoint(disk, "reused")
    job = start(kind, ranks, "auto", optimizer=adam)
    job.train(range(3))
    job.engine.save_checkpoint(disk, "reused")
    saved = get_fp32_state_dict_from_zero_checkpoint(disk)
    assert_same(flat(saved[name] for name, _ in job.model.named_parameters()), job.weights())


_SAVED_AS = [
    ("zero1", {"zero": {"round_robin_gradients": True}}),
    ("zero1", WIDE),
    ("zero2", {"zero": {"parameter_alignment": True} | OFFLOAD}),
    ("zero2", {"zero": {"elastic_checkpoint": True}}),
    ("zero3", {"zero": {"sub_group_size": 100}}),
]


@register(CASES, *_SAVED_AS)
def a_stock_checkpoint_is_partitioned_anew(kind, options, ranks):
    folder = ranks.folder / f"stock-{_SAVED_AS.index((kind, options))}"
    options = options | {"optimizer": grouped, "model": partly_frozen}
    stock = start(kind, ranks, None, **options)
    stock.train(range(3))
    stock.save(folder)

    def otherwise():
        model = partly_frozen()
        for p in model.parameters():
            p.data += 1
        return model

    job = start(kind, ranks, LOSSLESS["topk"], **options | {"model": otherwise})
    job.load(folder)
    assert job.engine.global_steps == 3
    assert_same(job.weights(), stock.weights())
    for each in (stock, job):
        each.train(range(3, 6))
    narrow = {"rtol": 0, "atol": 0.01} if "dtype" in options else {}
    torch.testing.assert_close(job.weights(), stock.weights(), **narrow)


@register(CASES, *KINDS[1:])
def auto_from_all_ranks_goes_on_over_nodes(kind, ranks):
    before = start(kind, ranks, "auto", None, optimizer=adam)
    before.train(range(3))
    before.save(folder := ranks.folder / f"auto-{kind}")
    with in_pairs(ranks):
        job = start(kind, ranks, "auto", None, optimizer=adam)
    job.load(folder)
    assert (job.state()["method"], job.state()["node_size"]) == ("topk", 2)
    assert_same(masters(job.engine), masters(before.engine))
    for key in ("exp_avg", "exp_avg_sq"):
        assert_same(whole(job, key), whole(before, key))
    torch.testing.assert_close(owed(job), owed(before))
    job.train([3])
    assert {int(state["step"]) for state in job.engine.basic_optimizer.state.values()} == {4}
    assert_one_model(job)


@register(CASES, *[(stage,) for stage in range(4)])
def a_checkpoint_of_release_0_1_goes_on_over_nodes(stage, ranks):
    saved = released.Saved("deepspeed", next(iter(released.GROUPS)), "auto_sgd", stage)
    folder = saved.unpack(ranks.folder / f"released{ranks.rank}")
    with launched_on(ranks, *[ranks.size // 2] * 2):
        job = start_released(saved, ranks.rank, "auto")
    job.load(folder)
    if stage:
        expected = get_fp32_state_dict_from_zero_checkpoint(folder)
    else:
        expected = torch.load(next(folder.glob("*/mp_*")), weights_only=False)["module"]
    names = (name for name, _ in job.model.named_parameters())
    assert_same(masters(job.engine), flat(expected[name] for name in names))
    job.train(released.AFTER, 0)
    assert job.stats()["steps"] == released.AFTER.stop
    assert job.stats()["bytes_inside_node"] > 0


@register(CASES, ("zero2", 2), ("zero3", 2), *[("zero0", v) for v in range(3, FORMAT + 1)])
def each_format_with_nodes_opens_on_any_nodes(kind, version, ranks):
    """The fixtures are of 2 nodes of 2. Here the other hosts have no files at all."""
    fixture = FIXTURES / f"deepspeed_format{version}" / kind
    job = start(kind, ranks, "auto", optimizer=adam)
    if os.environ.get("SLIMGRAD_WRITE_FIXTURES") and not any(
        ranks.gather(torch.tensor(fixture.exists()))
    ):
        job.train(range(3))
        job.save(fixture)
        record = {"weights": job.weights(), "owed": owed(job)}
        job.train(range(3, 5))
        record["result"] = job.weights()
        if ranks.rank == 0:
            torch.save(record, fixture / "record.pt")
            for script in fixture.glob("*.py"):
                script.unlink()
        dist.barrier()
    disk, record = (
        ranks.folder / f"{version}{kind}-{ranks.rank // 2}",
        torch.load(fixture / "record.pt"),
    )
    if ranks.rank == 0:
        shutil.copytree(fixture, disk)
    dist.barrier()
    job.load(disk)
    assert_same(job.weights(), record["weights"])
    torch.testing.assert_close(owed(job), record["owed"])
    job.train(range(3, 5))
    assert_one_model(job)
    if ranks.size == 4:
        torch.testing.assert_close(job.weights(), record["result"])


@register(CASES)
def a_lost_host_costs_only_what_it_had_not_sent(ranks):
    job = start("zero2", ranks, "topk")
    job.train(range(3))
    job.save(folder := ranks.folder / "lost")
    own = next(folder.glob(f"*/slimgrad_rank_{ranks.rank}.pt"))
    if ranks.rank == 0:
        own.unlink()
    dist.barrier()
    with pytest.raises(ConfigError, match=r"cannot load .*slimgrad_rank_0.pt"):
        start("zero2", ranks, "topk").load(folder)
    if ranks.rank == 1:
        own.unlink()
    dist.barrier()
    for node_size in (2, 1):  # With a spare host in its place, or with other nodes.
        resumed = start("zero2", ranks, "topk", node_size)
        with logged() as lines:
            resumed.load(folder)
        assert ranks.rank or any("no host has the files of ranks [0, 1]" in line for line in lines)
        assert_same(resumed.weights(), job.weights())
        assert 0 < owed(resumed).norm() < owed(job).norm()


@register(CASES)
def weights_alone_load_into_a_model_that_trains_more(ranks):
    stock = start("zero2", ranks, None, model=partly_frozen)
    stock.train(range(2))
    stock.save(folder := ranks.folder / "weights_alone")
    job = start("zero2", ranks, "auto")
    job.engine.load_checkpoint(folder, load_module_only=True)
    assert_same(masters(job.engine), stock.weights())


@register(CASES)
def auto_from_nodes_goes_on_on_one_host(ranks):
    job = start("zero3", ranks, "auto", optimizer=adam)
    job.train(range(3))
    job.save(folder := ranks.folder / "one_host")
    resumed = start("zero3", ranks, "auto", None, optimizer=adam)
    with logged() as lines:
        resumed.load(folder)
    assert ranks.rank or any("the residuals start from zero" in line for line in lines)
    assert_same(resumed.weights(), job.weights())
    resumed.train([3])


@register(CASES)
def a_missing_partition_is_named_and_nothing_changes(ranks):
    start("zero2", ranks, None).save(folder := ranks.folder / "missing")
    if ranks.rank == 0:
        next(folder.glob("*/zero_pp_rank_3_*")).unlink()
    dist.barrier()
    job = start("zero2", ranks, "topk")
    job.train([0])
    before = job.weights()
    with pytest.raises(ConfigError, match="optim_states file of rank 3 is missing"):
        job.load(folder)
    assert_same(job.weights(), before)


@register(CASES)
def a_flipped_bit_is_named_and_nothing_changes(ranks):
    for spec, name in (("topk", "slimgrad_rank_3.pt"), (None, "zero_pp_rank_3_")):
        saved = start("zero2", ranks, spec)
        saved.train([0])
        saved.save(folder := ranks.folder / f"flipped_{spec}")
        if ranks.rank == 0:
            path = next(folder.glob(f"*/{name}*"))
            with zipfile.ZipFile(path) as archive:
                record = next(r for r in archive.infolist() if r.filename.endswith("data/0"))
                values = archive.read(record)
            data = bytearray(path.read_bytes())
            data[data.index(values, record.header_offset)] ^= 1
            path.write_bytes(data)
        dist.barrier()
        job = start("zero2", ranks, "topk")
        before = job.weights()
        with pytest.raises(ConfigError, match=f"{name}.*fails its checksum"):
            job.load(folder)
        assert_same(job.weights(), before)


@register(CASES)
def a_universal_checkpoint_takes_the_residuals_along(ranks):
    job = start("zero2", ranks, "topk", None, optimizer=adam)
    job.train(range(3))
    job.engine.save_checkpoint(folder := ranks.folder / "universal", "tag")
    if ranks.rank == 0:
        command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
        command += ["--input_folder", folder / "tag", "--output_folder", folder / "converted"]
        status, log = run([*command, "--num_extract_workers", "1", "--num_merge_workers", "1"])
        assert status == 0, log
        for file in folder.glob("tag/slimgrad_rank_*.pt"):
            shutil.copy(file, folder / "converted")
    dist.barrier()
    resumed = start("zero2", ranks, "topk", optimizer=adam, checkpoint={"load_universal": True})
    resumed.load(folder)
    assert_same(resumed.weights(), job.weights())
    torch.testing.assert_close(owed(resumed), owed(job))


_ON_SIX = r"anew.*round_robin|release_0_1.*\[3|each_format"
PLAN = plan(CASES, {("deepspeed", 4): "", ("deepspeed", 6): _ON_SIX})
