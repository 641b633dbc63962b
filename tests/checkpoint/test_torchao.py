"""torchao's quantized Adams train under `auto`, and resume exactly."""

import zipfile

import pytest
import torch

from slimgrad import ConfigError
from slimgrad.checkpoint.resuming import fingerprint, resume
from slimgrad.checkpoint.saver import Saver
from slimgrad.checkpoint.state_folder import StateFolder
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.state import load_local
from tests.launch import check, plan, register
from tests.models import Stream, assert_same
from tests.nodes.jobs import Streamed, assert_one_model, start

CASES = {}


class Wide(Streamed):
    def __init__(self):
        Stream.__init__(self, [(64, 128), (131,)])  # Only shards of 4,096 entries are quantized.


@register(
    CASES,
    ("ddp", "AdamW8bit", "auto"),
    ("ddp", "AdamWFp8", "auto:values=int8"),  # It measures gains.
    ("fsdp", "AdamW8bit", "auto:values=int8"),
    ("fsdp", "AdamW4bit", "auto"),
    ("fsdp", "AdamWFp8", "auto"),
)
@torch.compiler.set_stance("force_eager")  # To compile its step would take minutes.
def it_resumes_from_one_file_and_from_the_folder(kind, name, spec, ranks):
    from torchao import optim

    def build():
        made = getattr(optim, name)
        return start(kind, ranks, spec, model=Wide, optimizer=lambda m: made(m.parameters(), 0.01))

    root = ranks.folder / f"{kind}-{name}"
    job, folder = build(), StateFolder(root / "model-0", ranks.rank, ranks.size, keep=2)
    first = job.weights()
    job.train(range(3))
    assert job.state()["method"] == "drift"
    assert (job.weights() - first).abs().max() > 0.005
    job.hook.save(root / "slimgrad.pt")
    folder.write("run-1-step-3", Saver(job.hook._synchronizer).entry())
    folder.mark("run-1-step-3", fingerprint(job.hook._synchronizer))
    weights = {key: value.clone() for key, value in job.model.state_dict().items()}
    job.train(range(3, 5))
    for how in "load", "state":
        resumed = build()
        if how == "state":  # It stands for the optimizer that a script loads.
            resumed.train([7])
        resumed.model.load_state_dict(weights)
        if how == "state":
            resume(resumed.hook._synchronizer, folder)
        else:
            resumed.hook.load(root / "slimgrad.pt")
        resumed.train(range(3, 5))
        assert_same(resumed.weights(), job.weights())
    with zipfile.ZipFile(root / "slimgrad.pt") as file:
        pickled = file.read("archive/data.pkl")
    assert b"torchao" in pickled
    assert b"ctorchao" not in pickled  # It imports none of its classes.
    job.hook.remove()
    job.train([5])
    assert_one_model(job)


def test_a_file_can_name_only_classes_that_torch_takes_as_safe():
    optimizer = torch.optim.AdamW([torch.zeros(3)])
    named = {"slimgrad.wrapper": "torch.distributed.Other", "tensors": {}, "context": None}
    with pytest.raises(ConfigError, match=r"Other, which torch does not know as safe"):
        load_local(Optimizers(optimizer), optimizer.state_dict() | {"state": {0: {"a": named}}})
    assert not optimizer.state


PLAN = plan(CASES, {("ddp", 4): ""})


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "ranks", "name"), PLAN)
def test_on_real_ranks(engine, ranks, name):
    check(__name__, name, engine, ranks)
