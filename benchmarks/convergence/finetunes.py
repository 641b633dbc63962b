"""Fine-tunes of pretrained models, with the optimizer, schedule, clipping and batch of Trainer."""

from functools import cache

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.convergence.tasks import GPT, by_frequency, source_files, tokens


class FineTune(GPT):
    """A causal language model on Python source. Dropout is off, so that runs can be paired."""

    batch, context, clip = 8, 12, 1.0
    pretrained = True

    def __init__(self, name: str, steps: int, lora: bool) -> None:
        self._name, self.steps, self._lora = name, steps, lora
        kind = "LoRA on" if lora else "full fine-tune of"
        self.title = f"{kind} {name.split('/')[1]}, {steps} steps"

    def model(self) -> nn.Module:
        from peft import LoraConfig, get_peft_model
        from transformers import AutoModelForCausalLM

        model = AutoModelForCausalLM.from_pretrained(self._name, use_cache=False, dtype="float32")
        if self._lora:
            config = LoraConfig(target_modules="all-linear", fan_in_fan_out="gpt2" in self._name)
            model = get_peft_model(model, config)
        return model.eval()

    def optimizer(self, model: nn.Module, rate: float, momentum: float) -> torch.optim.Optimizer:
        trained = [p for p in model.parameters() if p.requires_grad]
        return torch.optim.AdamW(trained, rate, (momentum, 0.999), weight_decay=0.0, fused=True)

    def schedule(self, done: int, steps: int) -> float:
        return 1 - done / steps

    def text(self, split: str) -> torch.Tensor:
        return tokens(self._name, split)

    def predict(self, model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
        logits = model(windows[:, :-1]).logits
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class CommonWords(FineTune):
    """LoRA that predicts only the commonest tokens, since the whole head is most of the work."""

    _WORDS = 2048

    def __init__(self, name: str, steps: int) -> None:
        super().__init__(name, steps, lora=True)

    def model(self) -> nn.Module:
        model = super().model()
        head = model.get_output_embeddings()
        kept = by_frequency(self._name, len(head.weight))[0][: self._WORDS]
        head.weight = nn.Parameter(head.weight[kept], requires_grad=False)
        return model

    def predict(self, model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
        places = by_frequency(self._name, model.config.vocab_size)[1][windows[:, 1:].flatten()]
        logits = model(windows[:, :-1]).logits.flatten(0, 1)
        return F.cross_entropy(logits, places.clamp(max=self._WORDS), ignore_index=self._WORDS)


class Classification(FineTune):
    """An encoder names the module of the standard library that a few tokens come from."""

    _MODULES = 16

    def __init__(self, name: str, steps: int) -> None:
        super().__init__(name, steps, lora=False)

    def model(self) -> nn.Module:
        from transformers import AutoModelForSequenceClassification as Auto

        return Auto.from_pretrained(self._name, num_labels=self._MODULES).eval()

    def text(self, split: str) -> torch.Tensor:
        """Each entry is a token, and the module that it is from."""
        return _labelled(self._name, self._MODULES, split)

    def predict(self, model: nn.Module, windows: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(model(windows[..., 0]).logits, windows[:, 0, 1])


@cache
def _labelled(name: str, modules: int, split: str) -> torch.Tensor:
    from transformers import AutoTokenizer

    tokenizer, found = AutoTokenizer.from_pretrained(name), []
    largest = sorted(source_files(), key=lambda file: -file.stat().st_size)[:modules]
    for label, file in enumerate(largest):
        ids = torch.tensor(tokenizer(file.read_text("utf-8"), verbose=False).input_ids)
        runs = ids.unfold(0, 128, 128)
        place = torch.arange(len(runs)) % 8
        own = runs[{"test": place == 0, "tune": place == 1, "train": place > 1}[split]].flatten()
        found.append(torch.stack([own, torch.full_like(own, label)], 1))
    return torch.cat(found)
