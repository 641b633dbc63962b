"""Cases for the ranks: each engine's calls, as the released docs show them."""

import argparse
import base64
import json
from functools import partial
from pathlib import Path

import pytest
import torch

import slimgrad
from tests.compatibility import released
from tests.compatibility.job import ENTRIES, DDPJob, DeepSpeedJob, HorovodJob, configuration
from tests.compatibility.probe import Probe, assert_settings, assert_stock
from tests.compatibility.released import AFTER, BEFORE, METHODS, Saved, assert_reached

JOBS = {"ddp": DDPJob, "horovod": HorovodJob, "deepspeed": DeepSpeedJob}
TIMES = "encode_seconds", "wait_seconds", "decode_seconds"
COUNTS = "steps", "bytes_sent", "bytes_received", "dense_bytes"


def assert_trains_as(kind, name, job):
    record = Saved(kind, "methods", name, 0 if kind == "deepspeed" else None).record("unbroken")
    job.train(BEFORE, record["seed"])
    job.weights()  # The save averaged the replicas.
    job.train(AFTER, record["seed"])
    assert_reached(job.weights(), record)


def the_ranks_run_this_checkout(kind, engine):
    assert Path(slimgrad.__file__).resolve().is_relative_to(Path(__file__).resolve().parents[2])


def stats(kind, engine):
    job = JOBS[kind](engine.rank, METHODS["topk"], "topk:density=0.1")
    keys = *COUNTS, *TIMES, "skipped_steps", "density", "residual_ratio"
    assert [job.stats()[key] for key in ("steps", "dense_bytes", "skipped_steps")] == [0, 0, 0]
    assert job.stats().keys() >= set(keys)
    job.train(range(21), 0)
    figures = job.stats()
    assert (figures["steps"], figures["skipped_steps"]) == (21, 0)
    assert figures["dense_bytes"] == 21 * 4 * ENTRIES
    assert 21 * 40 < figures["bytes_sent"] == figures["bytes_received"] < 21 * ENTRIES
    assert figures["density"] == pytest.approx(20 / ENTRIES)
    assert 0.5 < figures["residual_ratio"] < 10
    assert all(figures[key] > 0 for key in TIMES)
    job.step((0, engine.rank, 0), float("inf") if engine.rank else 0.0, 0)
    assert (job.stats()["steps"], job.stats()["skipped_steps"]) == (21, 1)


def each_form_of_a_spec(kind, engine):
    case = METHODS["topk_keys"]
    keys = {"method": "topk", **released.specs()[case.spec]["keys"]}
    # DeepSpeed's configuration holds only what JSON can.
    parsed = [] if kind == "deepspeed" else [slimgrad.parse_spec(case.spec)]
    for spec in (keys, released.specs()[case.spec]["full"], *parsed):
        assert_trains_as(kind, "topk_keys", JOBS[kind](engine.rank, case, spec))


def pickled_specs_train(kind, engine):
    names = "none fp16 topk_keys threshold drift liec_topk momentum_delta_estk cser signsgd co3"
    for name in names.split() if kind == "ddp" else ["drift"]:
        spec = released.pickled_args()[METHODS[name].spec].compression
        assert_trains_as(kind, name, JOBS[kind](engine.rank, METHODS[name], spec))


def auto_trains_and_takes_its_keys(kind, engine):
    bare = "auto" if kind == "deepspeed" else released.pickled_args()["auto"].compression
    for name in ("auto_sgd", "auto_adamw"):
        # By block, a run's first steps and so small a model's tensors are sent nearly whole.
        for spec, least, most in ((bare, 0, 1.01), ("auto:density=0.25,values=bf16", 0.24, 0.26)):
            job = JOBS[kind](engine.rank, METHODS[name], spec)
            before = job.weights()
            job.train(BEFORE, 0)
            after = job.weights()
            assert torch.equal(*engine.gather(after))
            assert not torch.equal(before, after)
            assert least < job.stats()["density"] < most


def state_by_keyword(kind, engine):
    def started():
        return JOBS[kind](engine.rank, METHODS["topk"], "topk")

    folder, first = engine.folder / "by_keyword", started()
    first.train(BEFORE, 0)
    first.save(folder)
    first.compression.save(path=str(folder / "again.pt"))
    state, counts = first.compression.state_dict(), first.stats()
    first.train(AFTER, 0)
    expected = first.weights()
    engine.gather(expected)  # Rank 0 has written the model by now.
    for call, keywords in (
        ("load", {"path": str(folder / "again.pt")}),
        ("load_state_dict", {"state": state}),
    ):
        job = started()
        job.load_without_state(folder)
        getattr(job.compression, call)(**keywords)
        assert all(job.stats()[key] == counts[key] for key in COUNTS[::3])
        job.train(AFTER, 0)
        assert torch.equal(job.weights(), expected)


def another_methods_checkpoint_is_a_config_error(kind, engine):
    saved = Saved(kind, "methods", "signsgd", 0 if kind == "deepspeed" else None)
    folder = saved.unpack(engine.folder / f"other{engine.rank}")
    job = JOBS[kind](engine.rank, METHODS["topk"], "topk")
    with pytest.raises(slimgrad.ConfigError):
        job.load(folder)


def classes_and_from_spec(kind, engine):
    import hvd_compress

    def by_position(make, keys, optimizer):
        return make(optimizer, **keys)

    for title, usual, keyed in [
        ("TopK", "topk", ["topk_keys", "topk_two_way"]),
        ("Drift", "drift", ["drift_keys"]),
        ("Threshold", "threshold", ["threshold_density", "threshold_fixed"]),
        ("LIEC", "liec", ["liec_sign", "liec_topk"]),
        ("MomentumDelta", "momentum_delta", ["momentum_delta_sign", "momentum_delta_linear"]),
        ("CSER", "cser", ["cser_keys"]),
        ("SignSGD", "signsgd", ["signsgd_beta"]),
        ("CO3", "co3", ["co3_keys"]),
    ]:
        make = getattr(hvd_compress, title)
        job = HorovodJob(engine.rank, METHODS[usual], {}, partial(by_position, make))
        assert isinstance(job.compression, make)
        assert_trains_as(kind, usual, job)
        for name in keyed:
            keys = released.specs()[METHODS[name].spec]["keys"]
            keys = {key: value for key, value in keys.items() if value is not None}
            job = HorovodJob(engine.rank, METHODS[name], keys, partial(by_position, make))
            assert_trains_as(kind, name, job)
    job = HorovodJob(engine.rank, METHODS["topk"], "topk", hvd_compress.from_spec)
    assert_trains_as(kind, "topk", job)


def state_may_be_loaded_before_wrapping(kind, engine):
    import hvd_compress

    saved = Saved(kind, "methods", "topk", None)
    folder, record = saved.unpack(engine.folder / f"early{engine.rank}"), saved.record("unbroken")

    def make(spec, optimizer):
        compression = hvd_compress.from_spec(spec, optimizer)
        own = torch.load(folder / f"rank_{engine.rank}.pt", weights_only=True)
        compression.load_state_dict(own["state"])
        return compression

    job = HorovodJob(engine.rank, saved.case, "topk", make)
    job.load_without_state(folder)
    job.train(AFTER, record["seed"])
    assert_reached(job.weights(), record)


def each_way_to_initialize(kind, engine):
    import deepspeed

    import ds_plugins

    config = configuration("topk")
    (file := engine.folder / f"config{engine.rank}.txt").write_text(json.dumps(config))
    text = base64.urlsafe_b64encode(file.read_bytes()).decode()

    def by_position(model, optimizer, **_):
        return ds_plugins.initialize(
            argparse.Namespace(deepspeed_config=str(file)), model, optimizer
        )

    def by_keyword(keywords, model, optimizer, **_):
        results = ds_plugins.initialize(model=model, optimizer=optimizer, **keywords)
        assert (results[0].module, *results[2:]) == (model, None, None)
        return results

    def installed(**keywords):
        stock = deepspeed.initialize
        ds_plugins.install()
        try:
            return deepspeed.initialize(**keywords)
        finally:
            deepspeed.initialize = stock

    sources = {"config": file}, {"config": str(file)}, {"config": text}, {"config_params": config}
    for way in (by_position, installed, *(partial(by_keyword, source) for source in sources)):
        job = DeepSpeedJob(engine.rank, METHODS["topk"], "topk", initialize=way)
        assert_trains_as(kind, "topk", job)
        assert ds_plugins.stats(engine=job.engine)["steps"] == AFTER.stop


def deepspeeds_keys_in_a_dict(kind, engine):
    usual = {"weights": "dense", "residual": "fp32", "hold_gradients": True}
    for name, keys in [
        ("topk", {"density": 0.01, **usual}),
        ("weights_topk", {"weights": "topk", "weight_density": 0.02}),
        ("residual_bf16", {"residual": "bf16"}),
        ("not_held", {"hold_gradients": False}),
    ]:
        record = Saved(kind, "methods", name, 2).record("unbroken")
        entry = {"method": "topk", "density": 0.1} | keys
        job = DeepSpeedJob(engine.rank, METHODS[name], entry, 2)
        job.train(range(AFTER.stop), record["seed"])
        assert_reached(job.weights(), record)


def each_form_of_the_dropit_entry(kind, engine):
    import ds_plugins

    def started(entry):
        model, config = Probe(), configuration(None) | {"dropit": entry}
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        return ds_plugins.initialize(model=model, optimizer=optimizer, config=config)[0].module

    keys = {"drop": 0.8, "other_layers": "quantize", "values": "bf16"}
    assert_settings(started(keys), **keys)
    assert_settings(started({"include": ["first"]}), layers="first")
    assert_settings(started({"exclude": ["first"]}), layers="second")
    assert_settings(started("0.5,other_layers=keep"), 0.5, "keep")
    assert_settings(started(0.9), 0.9)
    assert_settings(started(True))
    assert_stock(started(False))
    assert_stock(started(None))


def stats_reach_the_monitor(kind, engine):
    import ds_plugins

    def monitored(config, **keywords):
        monitor = {"enabled": True, "output_path": str(engine.folder), "job_name": "monitor"}
        return ds_plugins.initialize(config=config | {"csv_monitor": monitor}, **keywords)

    job = DeepSpeedJob(engine.rank, METHODS["topk"], "topk", initialize=monitored)
    job.train(BEFORE, 0)
    engine.gather(job.weights())  # Rank 0 has written by now.
    for key in COUNTS[::3]:
        last = (engine.folder / f"monitor/slimgrad_{key}.csv").read_text().split()[-1]
        assert float(last.split(",")[1]) == job.stats()[key]


_ALL = [
    the_ranks_run_this_checkout,
    stats,
    each_form_of_a_spec,
    auto_trains_and_takes_its_keys,
    another_methods_checkpoint_is_a_config_error,
]
_OWN = {
    "ddp": [pickled_specs_train, state_by_keyword],
    "horovod": [
        pickled_specs_train,
        state_by_keyword,
        classes_and_from_spec,
        state_may_be_loaded_before_wrapping,
    ],
    "deepspeed": [
        each_way_to_initialize,
        deepspeeds_keys_in_a_dict,
        each_form_of_the_dropit_entry,
        stats_reach_the_monitor,
    ],
}


def cases(engine):
    """Yield each case's number of ranks, name and function."""
    for case in (*_ALL, *_OWN[engine]):
        yield 2, case.__name__, partial(case, engine)
