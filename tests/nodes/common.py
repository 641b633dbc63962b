"""What must hold over nodes under every engine. Each case takes the kind of job first."""

import math
from functools import partial
from unittest import mock

import pytest
import torch

from benchmarks.in_process import run_ranks
from slimgrad import ConfigError, kernels, parse_spec
from slimgrad.errors import MessageError
from slimgrad.kernels import readback
from tests import engines
from tests.contract import blockwise
from tests.models import Stream, adam, assert_same, flat, sgd
from tests.nodes.jobs import SHAPES, Streamed, assert_one_model, launched_on, logged, owed, start

LOSSLESS = {
    "none": "none",
    "topk": "topk:density=1,values=fp32,bucket_size=100,exclude=head.bias",
    "two_way": "topk:density=1,values=fp32,two_way=true",
    "threshold": "threshold:threshold=1e-30,values=fp32",
    "momentum_delta": "momentum_delta:density=1,values=fp32",
    "drift": "drift:lead=0,density=1,values=fp32,momentum=keep,bucket_size=100,exclude=head.bias",
}
LOSSY = {
    "topk": "topk:density=0.1,warmup_steps=1",
    "two_way": "topk:density=0.1,two_way=true",
    "threshold": "threshold:density=0.1",
    "momentum_delta": "momentum_delta:density=0.1,predictor=estk",
    "drift": "drift:lead=0,density=0.1",
    "two_bit": "two_bit",
    "liec": "liec:period=3,density=0.1",
    "fp16": "fp16",
}


def assert_equals_stock(kind, ranks, specs, tolerance=2e-6, steps=range(4), **options):
    stock = start(kind, ranks, None, **options)
    stock.train(steps)
    for spec in specs:
        job = start(kind, ranks, spec, **options)
        before = job.weights()
        job.train(steps)
        assert (job.weights() - before).abs().max() > 5 * tolerance
        torch.testing.assert_close(
            job.weights(),
            stock.weights(),
            rtol=0,
            atol=tolerance,
            msg=lambda m, s=spec: f"{s}: {m}",
        )
        assert_one_model(job)


def a_lossless_spec_equals_stock(kind, ranks):
    assert_equals_stock(kind, ranks, LOSSLESS.values())


def clipping_and_accumulation_equal_stock(kind, ranks):
    specs = LOSSLESS["topk"], LOSSLESS["momentum_delta"]
    assert_equals_stock(kind, ranks, specs, clip=0.05, accumulate=2, node_size=ranks.size // 2)


def _between_nodes(spec, job, optimizer, steps):
    """The method on this rank's shards alone, with one rank for each node.

    Without nodes, the contract tests hold it to its equations.
    """
    state, size = job.state(), job.node_size
    whole, ranges = Stream(SHAPES), list(state["ranges"].values())

    def cut(tensors):
        return [t.detach().view(-1)[slice(*own)] for t, own in zip(tensors, ranges, strict=True)]

    def node(transport):
        model = Stream([(stop - first,) for first, stop in ranges])
        for p, own in zip(model.parameters(), cut(whole.parameters()), strict=True):
            p.data.copy_(own)
        model, wrapped = engines.start(spec, transport, optimizer, model)
        for step in steps:
            members = range(transport.rank * size, (transport.rank + 1) * size)
            by_rank = zip(*(whole.gradients(rank, step) for rank in members), strict=True)
            wrapped.optimizer.zero_grad()
            model.backward(cut([sum(each) / size for each in by_rank]))
            wrapped.step()
        wrapped.average_parameters()
        return flat(model.parameters())

    found = job.weights().split([math.prod(shape) for shape in reversed(SHAPES)])
    return flat(cut(reversed(found))), run_ranks(job.ranks.size // size, node)[0]


def each_shard_follows_the_method(kind, ranks):
    for name, spec in LOSSY.items():
        if name == "liec" and kind not in ("ddp", "horovod", "zero0"):
            continue
        job = start(kind, ranks, spec, model=Streamed)
        job.train(range(5))
        torch.testing.assert_close(
            *_between_nodes(spec, job, sgd, range(5)), msg=lambda m, s=spec: f"{s}: {m}"
        )
        assert_one_model(job)
    if job.sharded:  # Where ranks hold whole tensors, so are those whose gain is measured.
        job = start(kind, ranks, LOSSY["drift"], model=Streamed, optimizer=adam)
        job.train(range(5))
        assert any(key.startswith("gain.") for key in job.state()["scalars"])
        torch.testing.assert_close(*_between_nodes(LOSSY["drift"], job, adam, range(5)))


def _on_this_shard(job, steps):
    """Return its ranges, what cuts them out of a flat model, and the nodes' gradients there."""
    sizes, nodes = [math.prod(shape) for shape in SHAPES[::-1]], job.ranks.size // 2
    ranges = list(job.state()["ranges"].values())[::-1]

    def cut(whole):
        return torch.cat(
            [t[slice(*own)] for t, own in zip(whole.split(sizes), ranges, strict=True)]
        )

    def of_node(node, step):
        return cut(sum(flat(Streamed().gradients(2 * node + i, step)) for i in (0, 1)) / 2)

    return ranges, cut, [[of_node(node, step) for node in range(nodes)] for step in steps]


def auto_on_each_shard_follows_its_equations(kind, ranks, optimizer=torch.optim.AdamW, **options):
    """The nodes' gradients are those of `blockwise`'s ranks."""
    settings, shapes = blockwise.Adam([0.01] * 5), SHAPES[::-1]

    def make(model):
        return optimizer(model.parameters(), lr=0.01, betas=(0.9, 0.99), eps=1e-3, weight_decay=0.1)

    job = start(kind, ranks, "auto:outer_rate=2", model=Streamed, optimizer=make, **options)
    before = job.weights()
    job.train(range(5))
    state, (ranges, cut, gradients) = job.state(), _on_this_shard(job, range(5))
    spec = parse_spec(state["spec"])
    expected = blockwise.simulate(spec, shapes, cut(before), gradients, settings, ranges)
    torch.testing.assert_close(cut(job.weights()), expected, rtol=0, atol=1e-5)
    assert (state["state"], bool(state["served_state"])) == ({}, ranks.size > 4)
    assert_one_model(job)


def auto_with_sgd_follows_its_equations_on_each_shard(kind, ranks):
    job, shapes = start(kind, ranks, "auto:ramp=4", model=Streamed), SHAPES[::-1]
    before = job.weights()
    job.train(range(5))
    ranges, cut, gradients = _on_this_shard(job, range(5))
    spec, rates = parse_spec(job.state()["spec"]), [0.05] * 5
    expected = blockwise.simulate_sgd(spec, shapes, cut(before), gradients, rates, ranges=ranges)
    torch.testing.assert_close(cut(job.weights()), expected, rtol=0, atol=1e-5)
    assert job.state()["state"] == {}
    assert_one_model(job)


def ranks_keep_only_their_share(kind, ranks):
    job = start(kind, ranks, "drift:lead=0", model=Streamed)
    job.train(range(2))
    state, total = job.state(), sum(map(math.prod, SHAPES))
    held = [t.numel() for t in state["state"]["residual"].values()]
    served = [len(t) for r in state["served_state"]["server_residual"].values() for t in r.values()]
    counts = torch.stack(ranks.gather(torch.tensor([sum(held), sum(served)])))
    assert counts.sum(0).tolist() == [total * ranks.size // 2, total]
    assert counts[:, 0].max() < 0.56 * total


def an_inf_in_one_shard_of_one_node_skips_the_step_everywhere(kind, ranks, specs=()):
    for spec in specs or (LOSSY["two_way"], LOSSY["drift"]):
        job = start(kind, ranks, spec, model=Streamed)
        job.train(range(2))
        before = job.weights(), job.state()
        poison = math.inf if ranks.rank == ranks.size - 1 else 1.0
        if kind.startswith("zero"):
            job.train([2], poison=poison)
            assert not job.engine.was_step_applied()
        else:
            job.step = getattr(job.hook, "synchronize", lambda: None)  # As GradScaler would skip.
            job.train([2], poison=poison)
            del job.step
            local = (getattr(p.grad, "_local_tensor", p.grad) for p in job.model.parameters())
            assert all(gradient.isnan().all() for gradient in local)
        assert_same(job.weights(), before[0])
        assert_same(job.state() | {"stats": 0}, before[1] | {"stats": 0})
        job.train([3])
        assert (job.stats()["steps"], job.stats()["skipped_steps"]) == (3, 1)
        assert_one_model(job)


def an_inf_does_so_when_the_host_runs_ahead(kind, ranks):
    with mock.patch.object(readback, "runs_ahead", return_value=True):
        an_inf_in_one_shard_of_one_node_skips_the_step_everywhere(kind, ranks, [LOSSY["drift"]])


def a_damaged_message_raises_everywhere(kind, ranks):
    receive = kernels.receive

    def damaged(message, *args):
        message = message.clone()
        message[-9:] ^= 4 * (ranks.rank == 1)
        return receive(message, *args)

    runs = [("topk:density=0.1", 2), (LOSSY["drift"], 2)]
    for spec, node_size in runs + [("topk:density=0.1", 1)] * kind.startswith("zero"):  # Owners.
        job = start(kind, ranks, spec, node_size, model=Streamed)
        job.train([0])
        with mock.patch.object(kernels, "receive", damaged):
            if spec.startswith("drift"):  # Its messages follow the optimizer's step.
                job.train([1])
            with pytest.raises(MessageError, match="damaged message"):
                job.train([2])


def assert_resumes_exactly(kind, ranks, spec, folder, **options):
    job, resumed = (start(kind, ranks, spec, **options) for _ in range(2))
    job.train(range(3))
    job.save(folder)
    job.train(range(3, 6))
    resumed.load(folder)
    resumed.train(range(3, 6))
    assert_same(resumed.weights(), job.weights())
    assert_same(resumed.state() | {"stats": 0}, job.state() | {"stats": 0})


def a_run_resumes_bit_for_bit(kind, ranks):
    folder = ranks.folder / f"exact-{kind}"
    assert_resumes_exactly(kind, ranks, "auto", folder / "auto", optimizer=adam)
    assert_resumes_exactly(kind, ranks, LOSSY["momentum_delta"], folder / "delta")


def other_nodes_take_over_what_was_not_sent(kind, ranks):
    """On 6 ranks, 3 nodes become 2. On 4, the nodes are given up, where the engine can."""
    node_size = 3 if ranks.size == 6 else 1
    spec = LOSSY["topk" if node_size == 1 and kind in ("zero1", "zero2", "zero3") else "drift"]
    job = start(kind, ranks, spec, optimizer=adam)
    job.train(range(3))
    job.save(folder := ranks.folder / f"resized-{kind}")
    resumed = start(kind, ranks, spec, node_size, optimizer=adam)
    resumed.load(folder)
    assert_same(resumed.weights(), job.weights())
    assert owed(job).abs().max() > 1e-3
    torch.testing.assert_close(owed(resumed), owed(job))
    resumed.train(range(3, 5))
    assert resumed.stats()["steps"] == 5
    assert_one_model(resumed)


def auto_takes_its_nodes_from_the_launcher(kind, ranks):
    with launched_on(ranks, *[2] * (ranks.size // 2)), logged() as lines:
        job = start(kind, ranks, "auto", None, optimizer=adam)
    job.train(range(2))
    assert (job.state()["method"], job.state()["node_size"]) == ("adam_residual", 2)
    told = [line for line in lines if f"{ranks.size // 2} nodes of 2 rank(s)" in line]
    assert len(told) == (ranks.rank == 0)
    assert all("update" in line and "MB on each rank" in line for line in told)
    if kind == "fsdp":
        return
    # Unequal hosts are cut into equal nodes. One host has no slow link to speak of.
    for sizes, node_size in [
        ((ranks.size - 2, 2), 2),
        ((ranks.size - 1, 1), 1),
        ((ranks.size,), 1),
    ]:
        with launched_on(ranks, *sizes), logged() as lines:
            job = start(kind, ranks, "auto", None, optimizer=adam)
        job.train(range(2))
        assert job.state()["node_size"] == node_size
        warned = any("Give every host the same number" in line for line in lines)
        assert warned == (len(set(sizes)) > 1 and ranks.rank == 0)


def stats_keep_the_links_apart(kind, ranks):
    job = start(kind, ranks, "none", model=Streamed)
    job.train(range(3))
    before = job.stats()
    job.train([3])
    step = {key: value - before[key] for key, value in job.stats().items()}
    node = torch.stack(ranks.gather(torch.tensor([step["bytes_sent"], step["dense_bytes"]])))[:2]
    size, nodes = 4 * sum(map(math.prod, SHAPES)), ranks.size // 2
    between = 2 * size * (nodes - 1) / nodes
    passes = {"zero1": 3, "zero2": 3, "zero3": 3}.get(kind, 2)
    stock = between if kind == "fsdp" else passes * size * (ranks.size - 1) / ranks.size
    sent, dense = node.sum(0).tolist()
    assert sent == pytest.approx(between, abs=4), sent
    padded = 1.15 if kind == "fsdp" else 1.02  # Stock sends the padding of uneven shards too.
    assert stock - 4 <= dense <= stock * padded, (dense, stock)
    assert size <= step["bytes_inside_node"] < 1.7 * size, step


def what_cannot_work_is_refused_by_name(kind, ranks):
    refused = {"drift": "only with lead=0", "cser": "cser cannot", "signsgd": "signsgd cannot"}
    if kind in ("fsdp", "zero1", "zero2", "zero3"):
        refused["liec"] = "liec's nodes hold different weights"
    for spec, message in refused.items():
        with pytest.raises(ConfigError, match=f"{message}.* Use auto"):
            start(kind, ranks, spec)
    if kind != "fsdp":
        with pytest.raises(ConfigError, match=f"node_size=5 does not divide the {ranks.size}"):
            start(kind, ranks, "topk", 5)


def one_node_is_stock(kind, ranks):
    with logged() as lines:
        assert_equals_stock(kind, ranks, ["drift:lead=0"], node_size=ranks.size)
    assert ranks.rank or "there is one node, so nothing is compressed" in lines


def local_gradients_are_clipped_by_the_mean_gradients_norm(kind, ranks):
    """One rank's gradient is far larger. Its node's shards must all be scaled alike."""
    moves, options = [], {"clip": 1.0, "optimizer": partial(sgd, momentum=0)}
    for spec in LOSSLESS["drift"], None:
        job = start(kind, ranks, spec, **options)
        before = job.weights()
        job.train([0], weight=300 if ranks.rank == 0 else 30)
        assert_one_model(job)
        moves.append(job.weights() - before)
    assert torch.cosine_similarity(*moves, dim=0) > 1 - 1e-4
    assert 0.7 < moves[0].norm() / moves[1].norm() < 1.3  # So small a model has a short sketch.


CASES = [
    local_gradients_are_clipped_by_the_mean_gradients_norm,
    a_lossless_spec_equals_stock,
    clipping_and_accumulation_equal_stock,
    each_shard_follows_the_method,
    auto_on_each_shard_follows_its_equations,
    auto_with_sgd_follows_its_equations_on_each_shard,
    ranks_keep_only_their_share,
    an_inf_in_one_shard_of_one_node_skips_the_step_everywhere,
    an_inf_does_so_when_the_host_runs_ahead,
    a_damaged_message_raises_everywhere,
    a_run_resumes_bit_for_bit,
    other_nodes_take_over_what_was_not_sent,
    auto_takes_its_nodes_from_the_launcher,
    stats_keep_the_links_apart,
    what_cannot_work_is_refused_by_name,
    one_node_is_stock,
]
ON_SIX = "clipping|follows|other_nodes|auto_takes"


def on_four_or_six(engine, six):
    """Each case runs on 3 nodes of 2 if it matches, and otherwise on 2 nodes of 2."""
    return {(engine, 4): f"^(?!.*({six}))", (engine, 6): six}
