"""Trainer with its defaults, which notes the collectives between its ranks in each step."""

import json
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from tests.comm import journal


class Noting(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        calls.append(len(journal.CALLS))
        journal.CALLS.clear()
        if state.global_step == 3 and args.process_index == 0:
            kwargs["model"].eval()  # Trainer undoes it, but only after it has counted the tokens.


class NotingLosses(Trainer):
    def compute_loss(self, model, inputs, *args, **kwargs):
        with torch.no_grad():
            own = self.model(**inputs).loss.item()
        losses.append([(loss := super().compute_loss(model, inputs, *args, **kwargs)).item(), own])
        return loss


calls, losses = [], []
journal.record()
settings = TrainingArguments("out", max_steps=8, use_cpu=True, save_strategy="no")
torch.manual_seed(0)
shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=50, num_hidden_layers=1, **shape))
data = [{"input_ids": row, "labels": row} for row in torch.randint(50, (128, 9))]
NotingLosses(model, settings, train_dataset=data, callbacks=[Noting()]).train()
Path(f"rank{settings.process_index}.json").write_text(json.dumps([calls, losses]))
torch.distributed.barrier()
