"""Fine-tunes distilgpt2 on Python's standard library with Hugging Face Trainer."""

import argparse
import sysconfig
from pathlib import Path

import deepspeed
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import ds_plugins

ds_plugins.install()  # The one line that Trainer needs. The runner makes even this unnecessary.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--local_rank", type=int)
parser.add_argument("--deepspeed_config", default=str(Path(__file__).with_name("trainer.json")))
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="finetuned")
parser.add_argument("--resume", help="a checkpoint folder in --output")
args = parser.parse_args()

settings = TrainingArguments(
    args.output,
    deepspeed=args.deepspeed_config,
    max_steps=args.steps,
    save_steps=args.steps // 2,
    logging_steps=5,
    learning_rate=1e-4,
    per_device_train_batch_size=2,
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
)
deepspeed.init_distributed()  # On CPUs Trainer leaves this out, and stage 3 needs it.
text = Path(sysconfig.get_path("stdlib"), "argparse.py").read_text()
tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
examples = [{"input_ids": window, "labels": window} for window in tokens.unfold(0, 64, 64)]

trainer = Trainer(
    AutoModelForCausalLM.from_pretrained(args.model), settings, train_dataset=examples
)
trainer.train(resume_from_checkpoint=args.resume)
if trainer.is_world_process_zero():
    print(ds_plugins.stats(trainer.model_wrapped))
