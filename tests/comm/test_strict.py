"""Every method keeps NCCL's rules in every topology, and breaking a rule is noticed."""

import threading
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from slimgrad import parse_spec
from slimgrad.comm import owners
from slimgrad.comm.background import reaching
from slimgrad.comm.transport import TorchTransport
from slimgrad.drivers import mean_service
from slimgrad.kernels import readback
from slimgrad.layout.gradients import Gradients
from slimgrad.methods.registry import METHODS, method_type
from slimgrad.plan.timing import Rank
from tests import engines, launch
from tests.comm import order
from tests.comm.strict import run_strictly
from tests.models import Stream, adam, assert_same, flat, seeded, sgd, train

CPU = torch.device("cpu")
SPECS = [
    *(f"{method}:" for method in METHODS if method != "local_steps"),  # It has no common verdict.
    "topk:two_way=true,",
    "drift:two_way=true,",
    "drift:lead=0,two_way=false,",
    "drift:lead=0,blocks=true,",
    "liec:codec=topk,period=2,",
    "momentum_delta:predictor=estk,",
    "momentum_delta:codec=sign,",
]
AHEAD = "auto:", "drift:lead=0,two_way=false,"
CASES = {}
cases = partial(launch.register, CASES)


def in_several_buckets(spec):
    return f"{spec}bucket_size=218,warmup_steps=1"


def submit_in_own_order(step, rank, submissions):
    for each in (submissions, submissions[::-1], submissions[1::2] + submissions[::2])[rank % 3]:
        step.submit(*each)
    step.finish()


def replicas(spec, transport):
    """Rank 1 has an inf in two steps, which all then skip. Rank 0 alone looks at the figures."""
    rank, adaptive = transport.rank, spec.startswith(("auto", "adam", "drift:lead=0"))
    model, wrapped = engines.start(spec, transport, adam if adaptive else sgd)
    for step, finite in enumerate([True, True, False, True, False, True]):
        wrapped.optimizer.zero_grad()
        model.backward([g / (finite or rank != 1) for g in model.gradients(rank, step)])
        gradients = [(name, p.grad) for name, p in model.named_parameters()]
        submit_in_own_order(wrapped.synchronizer.step, rank, gradients)
        if rank == 0:
            wrapped.stats()
        if step == 4:  # As GradScaler skips for a fused optimizer: it still calls the step.
            with mock.patch.object(wrapped.optimizer, "param_groups", []):
                wrapped.optimizer.step()
        elif finite:
            wrapped.optimizer.step()
    wrapped.average_parameters()
    assert (wrapped.stats()["steps"], wrapped.stats()["skipped_steps"]) == (4, 2)
    wrapped.remove()
    return flat(model.parameters())


def with_owners(spec, transport):
    """As under ZeRO. Return the collectives of the last step."""
    rank = Rank(in_several_buckets(spec), transport, [437, 1, 131, 900], owners=True)
    for step in range(3):
        rank.gradient.normal_(generator=seeded(transport.rank, step))
        before = len(transport.started)
        named = [(name, part, rank._outputs[name]) for name, part in rank._named]
        submit_in_own_order(rank.synchronizer.step, transport.rank, named)
        rank.synchronizer.step.before_update()
        rank.synchronizer.step.after_update()
    assert rank.synchronizer.stats()["steps"] == 3
    return transport.started[before:]


def why_not(topology, spec, *args):
    parsed = parse_spec(spec.strip(":,"))
    return getattr(method_type(parsed), f"why_not_{topology}")(parsed, *args)


def topologies(specs):
    for spec in specs:
        yield from ((spec, ranks) for ranks in (2, 3, 4) if ranks == 3 or launch.FULL)
        if not why_not("over_nodes", spec, True):
            yield from ((f"{spec}node_size=2,", ranks) for ranks in (4, 6)[: 1 + launch.FULL])


def assert_one_model(spec, ranks):
    first, *others = run_strictly(ranks, partial(replicas, in_several_buckets(spec)))
    assert first.isfinite().all()
    assert not torch.equal(first, flat(Stream().parameters()))
    for other in others:
        assert_same(other, first)
    return first


@pytest.mark.parametrize(("spec", "ranks"), list(topologies(SPECS)))
def test_replicas(spec, ranks):
    assert_one_model(spec, ranks)


@pytest.mark.parametrize(("spec", "ranks"), list(topologies(AHEAD)))
def test_replicas_that_run_ahead_of_the_verdict(spec, ranks):
    with mock.patch.object(readback, "runs_ahead", return_value=True):
        ahead = assert_one_model(spec, ranks)
    assert_same(ahead, assert_one_model(spec, ranks))


@pytest.mark.parametrize("most_held", [owners._MOST_HELD, 64])
@pytest.mark.parametrize("ranks", [2, 3, 4] if launch.FULL else [3])
@pytest.mark.parametrize("spec", [s for s in SPECS if s != "auto:" and not why_not("sharded", s)])
def test_owners(spec, ranks, most_held, monkeypatch):
    monkeypatch.setattr(owners, "_MOST_HELD", most_held)
    assert "owners.1" in run_strictly(ranks, partial(with_owners, spec))[0]


def test_buckets_that_start_as_they_fill_are_noticed(monkeypatch):
    def full(self, buckets):
        started = vars(self).setdefault("started", set())
        for index, bucket in enumerate(buckets):
            if index not in started and all(
                p.parameter.name in self.tensors for p in bucket.pieces
            ):
                started.add(index)
                yield index, bucket

    monkeypatch.setattr(Gradients, "full", full)
    with pytest.raises(RuntimeError, match="in the same place"):
        assert_one_model("topk:", 3)


def test_messages_that_one_rank_holds_for_less_long_are_noticed(monkeypatch):
    def send(self, *args):
        self._bytes += owners._MOST_HELD * self._transport.rank
        return stock(self, *args)

    stock = owners.ToOwners.send
    monkeypatch.setattr(owners.ToOwners, "send", send)
    with pytest.raises((AssertionError, RuntimeError), match=r"in the same place|other sizes"):
        run_strictly(3, partial(with_owners, "topk:"))


def byte(value=0):
    return torch.full([1], value, dtype=torch.uint8)


def swapped(transport):
    pending = [transport.all_gather(name, byte(), [1, 1]) for name in ("ab", "ba")[transport.rank]]
    return [wait() for wait in pending]


def overwritten(transport):
    wait = transport.all_gather("a", message := byte(), [1, 1])
    message += 1
    wait()


def read_early(transport):
    wait = transport.all_reduce("a", total := torch.ones(1))
    early = total.clone()
    assert early.equal(wait()), "garbage"


def unpaired(transport):
    transport.all_to_all("a", byte(), [1, 0], [1, 0])()


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (swapped, "in the same place"),
        (overwritten, "written before its wait"),
        (read_early, "garbage"),
        (unpaired, "other sizes"),
        (lambda t: t.all_reduce("a", torch.ones(1 + t.rank))(), "in the same place"),
        (lambda t: t.all_reduce("a", torch.ones(2, 2).T)(), "strided"),
        (lambda t: t.rank and t.all_reduce("a", torch.ones(1)), "left over"),
    ],
)
def test_a_broken_rule_is_noticed(body, complaint):
    with pytest.raises((AssertionError, RuntimeError), match=complaint):
        run_strictly(2, body)


def test_groups_that_wait_in_a_circle_are_noticed():
    """No two ranks share two groups here, so no pair of journals shows it."""
    a, b, c = (order.Call("", members, ("barrier",)) for members in ((0, 1), (1, 2), (0, 2)))
    assert not order.fault([[a, c], [a, b], [b, c]])
    assert "deadlock" in order.fault([[c, a], [a, b], [b, c]])


def test_unpaired_sizes_are_noticed():
    def call(sent, received):
        return [order.Call("", (0, 1), ("all_to_all",), sent, received)]

    assert not order.fault([call([1, 2], [1, 3]), call([3, 4], [2, 4])])
    assert "pair up" in order.fault([call([1, 2], [1, 3]), call([3, 4], [3, 4])])


def two_groups_in_another_order(engine):
    transports = [engine.transport, TorchTransport(dist.new_group())][:: 1 - 2 * engine.rank]
    for wait in [transport.all_gather("a", byte(), [1, 1]) for transport in transports]:
        wait()


def ddp_and_a_group_in_another_order(engine):
    front = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    start = partial(TorchTransport(dist.new_group()).all_reduce, "a", torch.ones(1))
    wait = start() if engine.rank else None
    front(torch.ones(1)).sum().backward()
    (wait or start())()


def other_types(engine):
    dist.broadcast(torch.zeros(1, dtype=(torch.int32, torch.float32)[engine.rank]), 0)


def from_a_thread(engine):
    thread = threading.Thread(target=dist.barrier)
    thread.start()
    thread.join()


# Gloo runs each of these to its end.
FAULTS = {
    "deadlock": [two_groups_in_another_order, ddp_and_a_group_in_another_order],
    "unlike collectives": [other_types],
    "a thread's collective": [from_a_thread],
}
CASES |= {case.__name__: case for each in FAULTS.values() for case in each}


@cases(("topk:two_way=true,",), ("threshold:",), ("none:",))
def what_nccl_cannot_reach_goes_over_gloo(spec, engine):
    """As weights that are offloaded to the CPU do."""
    with mock.patch.object(dist, "get_backend_config", return_value="cuda:nccl"):
        beside = reaching(dist.group.WORLD, CPU, CPU)
    assert beside.group is not dist.group.WORLD
    spec = in_several_buckets(spec)
    assert_same(replicas(spec, beside), replicas(spec, engine.transport))


class PretendMark:
    """As on NCCL, a collective lets the host go on, and holds up the script's stream."""

    queued, branched = [], threading.local()

    def __init__(self, devices):
        self._before = list(self.queued)

    def is_reached(self):
        return all(work.is_completed() for work in self._before)

    def branch(self):
        self.branched.behind = self._before

    @classmethod
    def read(cls, stock, *args):
        for work in getattr(cls.branched, "behind", cls.queued):
            deadline = time.monotonic() + 10
            while not work.is_completed():
                assert time.monotonic() < deadline, "the stream waits for the rank that asks"
                time.sleep(0.001)
        return stock(*args)


@cases((False,), (True,))
def a_rank_is_answered_while_the_stream_waits_for_it(asks_too, engine):
    model, read = Stream(), partial(PretendMark.read, mean_service._read)
    PretendMark.queued = []
    with mock.patch.multiple(mean_service, Mark=PretendMark, _read=read):
        wrapped = engine.wrap("liec:period=100", model, sgd(model))
        train(wrapped, model, engine.rank, range(3))
        wanted = sum(engine.gather(flat(model.parameters()))) / 2
        if engine.rank == 0:
            time.sleep(0.3)  # For the other rank to get ahead.
            model.eval()
        PretendMark.queued.append(work := dist.all_reduce(torch.ones(1), async_op=True))
        if asks_too:
            model.eval()
        work.wait()
        wrapped.remove()
    assert_same(flat(model.parameters()), wanted)


PLAN = launch.plan(CASES, {("ddp", 2): launch.ALL})


@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    if complaints := [complaint for complaint, each in FAULTS.items() if CASES[case] in each]:
        with pytest.raises(AssertionError, match=f"^on NCCL, {complaints[0]}"):
            launch.check(__name__, case, engine, ranks)
    else:
        launch.check(__name__, case, engine, ranks)
