"""Scripts for Trainer, Accelerate and Lightning: ``frameworks.py NAME [callback]``.

Each trains 8 steps, and then again from its checkpoint at step 4.
"""

import json
import sys
from pathlib import Path
from unittest import mock

import torch
from torch import nn

DATA = torch.randn(256, 24, generator=torch.Generator().manual_seed(0))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(24, 96), nn.Tanh(), nn.Linear(96, 6))

    def forward(self, x):
        return {"loss": (self.layers(x) - x[:, :6]).square().mean()}


def trainer(callback):
    from transformers import Trainer, TrainingArguments

    def run(folder, resume=None):
        steps = {"max_steps": 8, "save_steps": 4, "logging_steps": 4}
        batches = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        arguments = TrainingArguments(
            folder, use_cpu=True, learning_rate=0.01, disable_tqdm=True, **steps, **batches
        )
        data, callbacks = [{"x": x} for x in DATA], []
        if callback:
            import slimgrad

            callbacks = [slimgrad.TrainerCallback("auto:ramp=0", dropit=0.5)]
        made = Trainer(Model(), arguments, train_dataset=data, callbacks=callbacks)
        made.train(resume_from_checkpoint=resume)
        return made.model, made.state.log_history[1]

    return run("whole"), run("resumed", "whole/checkpoint-4")


def lightning(callback):
    import pytorch_lightning as pl
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    from slimgrad.checkpoint.saver import Saver

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, x):
            return self.model(x)["loss"]

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.01)

    class Logger(pl.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step):
            self.last = metrics

    class Sharded(Module):
        shards_itself = True

        def configure_model(self):
            mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
            if self.shards_itself:
                register_fsdp_forward_method(fully_shard(self, mesh=mesh), "training_step")
            else:
                fully_shard(self.model, mesh=mesh)

    class Plugin(pl.plugins.TorchCheckpointIO):
        pass

    def run(folder, resume=None, module=Module, **changes):
        callbacks = [pl.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1)]
        if callback:
            import slimgrad

            callbacks.append(slimgrad.LightningCallback("auto:ramp=0", dropit=0.5))
        module, logger = module(), Logger()
        options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "log_every_n_steps": 4}
        options |= {"max_epochs": 2, "accumulate_grad_batches": 2, "gradient_clip_val": 1.0}
        options |= changes
        made = pl.Trainer(callbacks=callbacks, logger=logger, enable_progress_bar=False, **options)
        made.fit(module, torch.utils.data.DataLoader(DATA[:64], 4), ckpt_path=resume)
        return module.model, vars(logger).get("last")

    def sharded(*folders):
        strategy = pl.strategies.ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        model, _ = run(*folders, module=Sharded, strategy=strategy, gradient_clip_val=None)
        return torch.cat([p.full_tensor().view(-1) for p in model.parameters()])

    with mock.patch.object(Saver, "gather", None):  # It takes memory for the state of all ranks.
        runs = [run("whole"), run("resumed", "whole/step=4.ckpt")]
        if callback:
            unbroken = sharded("sharded")
            assert unbroken.equal(sharded("sharded_again", "sharded/step=4.ckpt"))
            Sharded.shards_itself = False
            assert unbroken.equal(sharded("sharded_inside"))
    if callback:  # A plugin is given the state in memory, and its files are the same.
        runs.append(run("plugin", plugins=[Plugin()]))
        runs.append(run("by_plugin", "whole/step=4.ckpt", plugins=[Plugin()]))
        runs.append(run("from_plugin", "plugin/step=4.ckpt"))
    return runs


def accelerate(callback):
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), Model()
    front, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 0.01))
    for x in DATA.view(16, 2, 8, 24)[:, accelerator.process_index]:
        with accelerator.accumulate(front):
            accelerator.backward(front(x)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    return [(model, None)]


if __name__ == "__main__":
    runs = globals()[sys.argv[1]](sys.argv[2:] == ["callback"])
    weights = [nn.utils.parameters_to_vector(model.parameters()).tolist() for model, _ in runs]
    result = {"weights": weights, "logs": [logs for _, logs in runs]}
    Path(f"rank{torch.distributed.get_rank()}.json").write_text(json.dumps(result))
    torch.distributed.barrier()
