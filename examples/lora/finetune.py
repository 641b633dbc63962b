"""An ordinary Trainer script: LoRA on Python's standard library. It knows nothing of slimgrad.

torchrun --nproc-per-node 2 -m slimgrad --compression auto finetune.py
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="EleutherAI/pythia-14m")
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--output", default="finetuned")
parser.add_argument("--resume", action="store_true", help="from the last checkpoint in --output")
parser.add_argument("--report-to", default="none", help="such as tensorboard or wandb")
args = parser.parse_args()

set_seed(0)
settings = TrainingArguments(
    args.output,
    max_steps=args.steps,
    learning_rate=1e-3,
    per_device_train_batch_size=4,
    save_steps=100,
    save_on_each_node=True,  # The hosts share no disk.
    logging_steps=50,
    report_to=args.report_to,
    ddp_find_unused_parameters=False,
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
)
text = Path(sysconfig.get_path("stdlib"), "argparse.py").read_text("utf-8")
tokens = torch.tensor(AutoTokenizer.from_pretrained(args.model)(text, verbose=False).input_ids)
examples = [{"input_ids": window, "labels": window} for window in tokens.unfold(0, 32, 32)]
model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))

held_out, training = examples[::20], [each for i, each in enumerate(examples) if i % 20]
trainer = Trainer(model, settings, train_dataset=training, eval_dataset=held_out)
trainer.train(resume_from_checkpoint=args.resume)
loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"held-out loss {loss:.3f}")
