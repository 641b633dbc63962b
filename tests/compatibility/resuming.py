"""Cases for the ranks: release 0.1's checkpoints resume, and its named methods give its results."""

import functools

from tests.compatibility.job import start
from tests.compatibility.released import AFTER, BEFORE, TOLERANCE, assert_reached, saved_runs

_SAMPLE = ("grid", None), ("drift", 0), ("momentum_delta_estk", 1), ("co3", 2), ("topk", 3)


def resume(saved, engine, call):
    """Return the weights after the resumed steps, and release 0.1's record of the same."""
    # A copy for each rank, so that none waits for another's files.
    folder = saved.unpack(engine.folder / f"rank{engine.rank}" / call)
    same_run = engine.size == 2 and not saved.case.changed
    record = saved.record("unbroken" if same_run else f"resumed_on_{engine.size}")
    job = start(saved, engine.rank, saved.case.resume_as or saved.case.spec)
    getattr(job, call)(folder)
    loaded = job.stats()
    job.train(AFTER, record["seed"])
    weights = job.weights()
    if call != "load_without_state":
        assert (loaded["steps"], job.stats()["steps"]) == (AFTER.start, AFTER.stop)
        for key in ("bytes_sent", "bytes_received", "dense_bytes"):
            assert 0 < loaded[key] < job.stats()[key], key
    return weights, record


def load(saved, engine):
    assert_reached(*resume(saved, engine, "load"))


def load_state_dict(saved, engine):
    assert_reached(*resume(saved, engine, "load_state_dict"))


def differs_without_state(saved, engine):
    weights, record = resume(saved, engine, "load_without_state")
    assert (weights - record["weights"]).abs().max() > 20 * TOLERANCE


def from_the_start(saved, engine):
    record, job = saved.record("unbroken"), start(saved, engine.rank, saved.case.spec)
    job.train(BEFORE, record["seed"])
    job.save(engine.folder / "saved" / saved.folder)  # It averages replicas, as it did then.
    job.train(AFTER, record["seed"])
    assert_reached(job.weights(), record)


def cases(engine):
    """Yield each case's number of ranks, name and function."""
    for saved in saved_runs(engine):
        method, checks = saved.case.method, [(2, load)]
        if engine != "deepspeed":
            checks.append((2, load_state_dict))
        if saved.on_three:
            checks.append((3, load))
        # These two are of the method more than of the engine, so DDP runs them all.
        if engine == "ddp" or (saved.name, saved.stage) in _SAMPLE or saved.case.deepspeed_only:
            if method != "auto":  # Its choice for a fresh run may change.
                checks.append((2, from_the_start))
            plain = not (saved.case.resume_as or saved.case.deepspeed_only)
            if plain and method not in ("none", "fp16", "auto"):
                checks.append((2, differs_without_state))
        for ranks, check in checks:
            yield ranks, f"{saved.folder}-{check.__name__}", functools.partial(check, saved)
