"""An ordinary Trainer script that goes on from its last checkpoint. It knows nothing of slimgrad.

It trains a small Llama on the bytes of Python's standard library. README.md has the commands.
"""

import argparse
import sysconfig
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--output", type=Path, default="checkpoints", help="all hosts must share it")
parser.add_argument("--steps", type=int, default=400)
parser.add_argument("--save-every", type=int, default=40)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--fsdp", action="store_true", help="FSDP2 in place of DDP; it needs GPUs")
args = parser.parse_args()

settings = TrainingArguments(
    str(args.output),
    max_steps=args.steps,
    save_steps=args.save_every,
    logging_steps=args.save_every,
    learning_rate=3e-3,
    warmup_steps=args.steps // 20,
    per_device_train_batch_size=8,
    per_device_eval_batch_size=64,
    seed=args.seed,
    ddp_timeout=300,  # A host that vanishes without a word is noticed only after so many seconds.
    use_cpu=not torch.cuda.is_available(),
    disable_tqdm=True,
    **{"fsdp": True, "fsdp_config": {"version": 2}} if args.fsdp else {},
)
files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:40]
text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
examples = [{"input_ids": window, "labels": window} for window in text.long().unfold(0, 32, 32)]
held_out, training = examples[::40], [each for i, each in enumerate(examples) if i % 40]

set_seed(args.seed)
shape = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=256, num_hidden_layers=2, use_cache=False, **shape))
trainer = Trainer(model, settings, train_dataset=training, eval_dataset=held_out)

# Trainer writes this file last, so a checkpoint without it was cut short.
whole = [path.parent for path in args.output.glob("checkpoint-*/trainer_state.json")]
last = max(whole, key=lambda path: int(path.name.split("-")[1]), default=None)
trainer.train(resume_from_checkpoint=last and str(last))
loss = trainer.evaluate()["eval_loss"]
if trainer.is_world_process_zero():
    print(f"held-out loss {loss:.3f}")
