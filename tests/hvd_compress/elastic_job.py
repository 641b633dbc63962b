"""An elastic script. One rank dies within a step, and later one is added.

The rate is 1 and there is no momentum, so the weights show just which gradients have arrived.
"""

import os
import signal
import time
from pathlib import Path

import horovod.torch as hvd
import torch

import hvd_compress
from tests.contract.test_contract import held_back
from tests.engines import sleep_while_waiting
from tests.models import Stream, flat, sgd

hvd.init()
sleep_while_waiting(hvd)
models, parts, compressions = [], {}, []
specs = "topk:two_way=true,density=0.05", "liec:period=7", "drift:lead=1", "drift:lead=0,decay=1"
for i, spec in enumerate(specs):
    models.append(model := Stream())
    compressions.append(hvd_compress.from_spec(spec, optimizer := sgd(model, lr=1, momentum=0)))
    named = model.named_parameters()
    parts[f"model{i}"] = model
    parts[f"optimizer{i}"] = hvd.DistributedOptimizer(optimizer, named, compressions[-1])
initial = flat(model.parameters())
state = hvd.elastic.TorchState(**parts, sizes=())
victim = os.environ["HOROVOD_HOSTNAME"] == "127.0.0.1"


def held():
    return torch.stack([held_back(model, each.state_dict()) for each in compressions])


def die_at_step_6(_):
    if victim and len(state.sizes) == 6:
        os.kill(os.getpid(), signal.SIGKILL)


models[1].p0.register_hook(die_at_step_6)


@hvd.elastic.run
def train(state):
    while state.sizes[-8:] != (3,) * 8 or 2 not in state.sizes:
        for i, model in enumerate(models):
            parts[f"optimizer{i}"].zero_grad()
            model.backward(model.gradients(hvd.rank(), len(state.sizes)))
            parts[f"optimizer{i}"].step()
        state.sizes += (hvd.size(),)
        if len(state.sizes) % 4 == 0:
            state.commit()
            if victim:
                torch.save(held(), "lost.pt")
        if state.sizes.count(2) == 3 and hvd.rank() == 0:
            Path("hosts").write_text("localhost:2\n127.1:1\n")
        time.sleep(0.2 * (state.sizes.count(2) > 3 and hvd.size() == 2))


train(state)
owed = sum(
    flat(model.gradients(rank, step)) / size
    for step, size in enumerate(state.sizes)
    for rank in range(size)
)
applied = torch.stack([initial - flat(model.eval().parameters()) for model in models])
everyone = hvd.allgather_object([applied, held(), [c.stats()["steps"] for c in compressions]])
if hvd.rank() == 0:
    torch.save([state.sizes, owed, everyone], "result.pt")
