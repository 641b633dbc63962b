"""The tasks, by the name that a run gives them."""

from benchmarks.convergence import jobs
from benchmarks.convergence.finetunes import Classification, CommonWords, FineTune
from benchmarks.convergence.optimizers import OPTIMIZERS
from benchmarks.convergence.tasks import CNN, GPT, LargerLlama, Llama, LongLlama, with_optimizer

_ENCODER = "sentence-transformers/paraphrase-MiniLM-L3-v2"

TASKS = {
    "cnn": CNN(),
    "gpt": GPT(),
    "llama": Llama(),
    "long llama": LongLlama(),
    "larger llama": LargerLlama(),
    "tied": jobs.Words(tied=True),
    "untied": jobs.Words(tied=False),
    "raced words": jobs.RacedWords(tied=True),
    "experts": jobs.Mixture(),
    "vit": jobs.ViT(by_label=False),
    "sorted": jobs.ViT(by_label=True),
    "batch": jobs.LargeBatch(),
    "warm-up": jobs.ShortWarmUp(),
    **{f"lora{n}": FineTune("EleutherAI/pythia-14m", n, lora=True) for n in (50, 300)},
    "lora150": CommonWords("EleutherAI/pythia-14m", 150),
    **{f"full{n}": Classification(_ENCODER, n) for n in (50, 300)},
    "distilgpt2": FineTune("distilbert/distilgpt2", 50, lora=True),
}
TASKS |= {
    f"{job}, {name}": with_optimizer(TASKS[job], name, 500 if job == "llama" else None)
    for job in ("llama", "tied", "vit", "lora150", "experts")
    for name in OPTIMIZERS
}
