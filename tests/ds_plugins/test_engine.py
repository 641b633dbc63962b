"""Ways in, refusals and checkpoints, on real ranks."""

import base64
import inspect
import json
import logging
import shutil
from argparse import Namespace
from contextlib import contextmanager
from functools import partial
from itertools import product
from logging.handlers import BufferingHandler

import deepspeed
import pytest
import torch
import torch.distributed as dist
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn

import ds_plugins
from slimgrad import ConfigError
from tests import launch
from tests.contract.test_contract import held_back
from tests.dropit import sharded
from tests.dropit.equations import expected
from tests.ds_plugins.running import (
    Real,
    Streamed,
    assert_replicas_identical,
    build,
    configure,
    masters,
    shared_folder,
    state,
    train,
    weights,
)
from tests.models import assert_same, flat, seeded, sgd

pytestmark = pytest.mark.slow

LOSSLESS = "topk:density=1,values=fp32"
FIXTURES = launch.ROOT / "tests/fixtures"
CASES = {}
cases = partial(launch.register, CASES)


@contextmanager
def logged():
    log, handler, lines = logging.getLogger("slimgrad"), BufferingHandler(100), []
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    yield lines
    log.removeHandler(handler)
    lines += [record.getMessage() for record in handler.buffer]


@cases()
def the_configuration_may_come_in_any_way(ranks):
    config = configure({"method": "topk", "density": "0.05"}, 0)
    text = json.dumps(config, indent=1)
    with shared_folder() as folder:
        (plain := folder / f"{ranks.rank}.json").write_text(text)
        windows = folder / f"{ranks.rank}.windows.json"
        windows.write_bytes(("# A comment\n" + text).replace("\n", "\r\n").encode("utf-8-sig"))
        results = []
        for way in [
            {"config": config},
            {"config": str(plain)},
            {"config": plain},
            {"config": str(windows)},
            {"config": base64.urlsafe_b64encode(text.encode()).decode()},
            {"config_params": config},
            {"args": Namespace(deepspeed_config=str(plain), local_rank=ranks.rank)},
        ]:
            model = Streamed()
            engine, optimizer, _, _ = ds_plugins.initialize(
                model=model, optimizer=sgd(model), **way
            )
            assert optimizer is engine.optimizer
            train(engine, range(2))
            results.append({"weights": weights(engine), **state(engine)})
    for result in results:
        assert_same(result, results[0])
    assert "density=0.05" in results[0]["spec"]


@cases()
def without_the_entry_the_engine_is_stock(ranks):
    assert inspect.signature(ds_plugins.initialize) == inspect.signature(deepspeed.initialize)
    model = Real()
    stock = deepspeed.initialize(model=model, optimizer=sgd(model), config=configure(None, 2))[0]
    engine = build(Real(), None, 2)
    assert vars(engine).keys() == vars(stock).keys()
    assert vars(engine.optimizer).keys() == vars(stock.optimizer).keys()
    with pytest.raises(ConfigError, match="does not compress"):
        ds_plugins.stats(engine)


@cases()
def the_size_of_the_state_is_logged(ranks):
    with logged() as lines:
        build(nn.Linear(1000, 500, bias=False), "topk", 2)
        build(nn.Linear(1000, 500, bias=False), "topk:residual=bf16", 2)
    sizes = [line.split("takes ")[1][:6] for line in lines if "takes" in line]
    assert sizes == (["2.0 MB", "1.0 MB"] if ranks.rank == 0 else [])


@cases()
def stats_go_to_deepspeeds_monitor(ranks):
    with shared_folder() as folder:
        monitor = {"enabled": True, "output_path": str(folder), "job_name": "job"}
        train(build(Real(), "topk:density=0.25", 0, csv_monitor=monitor), range(2))
        if ranks.rank == 0:
            rows = (folder / "job/slimgrad_density.csv").read_text().split()[1:]
            assert [float(row.split(",")[1]) for row in rows] == pytest.approx([0.25] * 2, abs=0.01)


@cases()
def what_cannot_work_is_refused_on_every_rank(ranks):
    for entry, stage, more, message in [
        (f"topk:density=0.{ranks.rank + 1}", 0, {}, "rank 1 has topk:density=0.2"),
        ("topk:exclude=haed", 0, {}, "'haed' matches no parameter"),
        ("liec:residual=bf16", 0, {}, "residual=bf16 has no effect"),
        ("momentum_delta", 1, {"optimizer": lambda m: torch.optim.Adam(m.parameters())}, "is Adam"),
    ]:
        with pytest.raises(ConfigError, match=message):
            build(Real(), entry, stage, **more)


@cases()
def a_missing_seam_names_the_supported_versions(ranks):
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer

    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(DeepSpeedZeroOptimizer, "average_tensor")
        with pytest.raises(ConfigError, match=r"no average_tensor.*0\.19\.9 to 0\.20\.3"):
            build(Real(), "topk", 2)
        patch.setattr(deepspeed, "__version__", "0.18.9")
        with pytest.raises(ConfigError, match=r"This is DeepSpeed 0\.18\.9; install one from"):
            build(Real(), "topk", 0)


@cases()
def a_step_that_went_around_the_seam_is_an_error(ranks):
    engine = build(Real(), "topk", 0)
    engine.enable_backward_allreduce = False
    with pytest.raises(RuntimeError, match="did not pass through slimgrad"):
        train(engine, [0])
    assert_same(weights(engine), flat(Real().parameters()))


@cases((0,), (2,), (3,))
def checkpoints_pass_to_and_from_stock(stage, ranks):
    with shared_folder() as folder:
        train(stock := build(Real(), None, stage), range(2))
        stock.save_checkpoint(folder, "stock")
        train(ours := build(Real(), "topk", stage), range(2))
        assert inspect.signature(ours.save_checkpoint) == inspect.signature(stock.save_checkpoint)
        with logged() as lines:
            ours.load_checkpoint(folder)
        assert_same(weights(ours), weights(stock))
        assert state(ours)["state"] == {}
        assert sum("residuals start from zero" in line for line in lines) == (ranks.rank == 0)

        train(ours, range(2))
        ours.save_checkpoint(folder, client_state={"epoch": 7})
        assert stock.load_checkpoint(folder)[1]["epoch"] == 7
        assert_same(weights(stock), weights(ours))
        wanted = masters(ours)
        if stage:
            merged = get_fp32_state_dict_from_zero_checkpoint(str(folder))
            assert_same(flat(merged[name] for name in Real().state_dict()), wanted)


@cases()
def state_files_of_format_1_open_on_any_number_of_ranks(ranks):
    """The fixtures are those of two ranks, after three steps of this engine."""
    engine = build(Streamed(), "liec:codec=topk,density=0.1", 0)
    with shared_folder() as folder:
        engine.save_checkpoint(folder, "tag")
        if ranks.rank == 0:
            (folder / "tag/slimgrad_rank_2.pt").unlink(missing_ok=True)
            shutil.copytree(FIXTURES / "deepspeed_format1", folder / "tag", dirs_exist_ok=True)
        dist.barrier()
        engine.load_checkpoint(folder)
        saved = [
            torch.load(folder / f"tag/slimgrad_rank_{r}.pt", weights_only=True) for r in (0, 1)
        ]
    if ranks.size == 2:
        assert_same(state(engine)["served_state"], saved[ranks.rank]["teams"][""]["served_state"])
        assert_same(engine.optimizer.state_dict()["state"], saved[ranks.rank]["optimizer"]["state"])
    owed = sum(held_back(engine.module, file["teams"][""]) for file in saved)
    assert_same(sum(ranks.gather(held_back(engine.module, state(engine)))), owed)
    train(engine, [3])
    assert ds_plugins.stats(engine)["steps"] == 4
    engine.eval()


@cases(("truncated",), ("missing",), ("another method",))
def a_bad_state_file_is_named_on_every_rank_and_nothing_changes(fault, ranks):
    with shared_folder() as folder:
        train(saver := build(Real(), "threshold" if fault == "another method" else "topk", 1), [0])
        saver.save_checkpoint(folder, "tag")
        file = folder / "tag/slimgrad_rank_1.pt"
        if ranks.rank == 1 and fault == "truncated":
            file.write_bytes(file.read_bytes()[:500])
        elif ranks.rank == 1 and fault == "missing":
            file.unlink()
        dist.barrier()
        train(engine := build(Real(), "topk", 1), range(2))
        before = {"weights": weights(engine), **state(engine)}
        with pytest.raises(ConfigError, match=r"cannot load .*slimgrad_rank_\d.pt"):
            engine.load_checkpoint(folder)
        assert_same({"weights": weights(engine), **state(engine)}, before)


@cases(("fp32",), ("bf16",))
def liec_gives_one_rank_the_mean_to_evaluate(dtype, ranks):
    train(engine := build(Real(), "liec", 0, dtype), range(3))
    mean = sum(ranks.gather(masters(engine))) / ranks.size
    if ranks.rank == 0:
        engine.eval()
    dist.barrier()
    engine.eval()
    torch.testing.assert_close(masters(engine), mean, rtol=0, atol=1e-6)
    assert_same(weights(engine), masters(engine).to(engine.module.head.bias.dtype).float())
    assert_replicas_identical(ranks, engine)


@cases(*product((0, 1, 2, 3, "zero.Init"), (None, LOSSLESS)))
def dropit_follows_its_equations(stage, entry, ranks):
    def layers():
        parts = nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16, 9), nn.Linear(9, 5)
        return nn.Sequential(*parts, nn.Linear(5, 2))

    torch.manual_seed(0)
    plain, initial = layers(), stage == "zero.Init"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.functional, "linear", torch._C._nn.linear)  # zero.Init never restores it.
        with deepspeed.zero.Init(config_dict_or_path=configure(None, 3), enabled=initial):
            model = layers()
        assert (nn.functional.linear is torch._C._nn.linear) != initial
        for network in (model, plain):
            network[4].requires_grad_(False)
        dropit = {"drop": 0.6, "exclude": ["5"], "select": "paper"}
        engine = build(model, entry, 3 if initial else stage, dropit=dropit)
        optimizer = sgd(plain)
        with deepspeed.zero.GatheredParameters(list(model.parameters())):
            plain.load_state_dict(model.state_dict())
        for step in range(3):
            batches = torch.randn(ranks.size, 6, 3, 4, 4, generator=seeded(step))
            y = engine(batches[ranks.rank])
            engine.backward((y * torch.randn(y.shape, generator=seeded(7))).sum())
            engine.step()
            each = [expected(plain, x, 0.6, ["0", "3"]) for x in batches]
            for name, p in plain.named_parameters():
                p.grad = sum(own[name] for own in each) / ranks.size if p.requires_grad else None
            optimizer.step()
    torch.testing.assert_close(weights(engine), flat(plain.parameters()), rtol=0, atol=1e-5)
    with pytest.raises(ConfigError, match="'haed' matches no module"):
        build(Real(), None, 0, dropit={"exclude": "haed"})


@cases((False,), (True,))
def dropit_at_auto_saves_as_much_under_stage_3(initial, ranks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.functional, "linear", torch._C._nn.linear)
        with deepspeed.zero.Init(config_dict_or_path=configure(None, 3), enabled=initial):
            model = sharded.Decoder()
        optimizer = {"type": "SGD", "params": {"lr": 1.0}}
        engine = build(model, None, 3, optimizer=optimizer, dropit="auto")

        def finish(loss):
            engine.backward(loss)
            engine.step()

        sharded.check(engine, finish, partial(weights, engine))


@cases()
def zero_init_and_frozen_layers_train(ranks):
    results = []
    for entry in (None, LOSSLESS):
        with deepspeed.zero.Init(config_dict_or_path=configure(None, 3)):
            model = Real()
        model.norm.requires_grad_(False)
        train(engine := build(model, entry, 3), range(3))
        results.append(weights(engine))
    torch.testing.assert_close(*results, rtol=0, atol=1e-6)


@cases((0,), (2,), (3,))
def the_plugins_patches_can_be_undone(stage, ranks):
    ours, stock = (build(Real(), entry, stage) for entry in (LOSSLESS, None))
    train(ours, range(2))
    ours.slimgrad_plugin.remove()
    assert vars(ours).keys() - vars(stock).keys() == {"slimgrad_plugin"}
    train(ours, range(2, 4))
    train(stock, range(4))
    torch.testing.assert_close(weights(ours), weights(stock), rtol=0, atol=1e-6)


PLAN = launch.plan(CASES, {("deepspeed", 2): None, ("deepspeed", 3): launch.ALL})


@pytest.mark.parametrize(("engine", "ranks", "case"), PLAN)
def test_on_real_ranks(engine, ranks, case):
    launch.check(__name__, case, engine, ranks)
