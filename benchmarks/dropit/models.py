"""Hugging Face's own models, with their heads and losses, and random weights.

Each function returns a model and a batch with labels. `small` is for tests.
"""

from functools import partial

import torch
import transformers as hf

# A model that has to infer its problem does so in its first step, and then compiles again.
_CLASSES = {"num_labels": 1000, "problem_type": "single_label_classification"}


def _text(words, rows, length):
    tokens = torch.randint(words, (rows, length))
    return {"input_ids": tokens, "labels": tokens}


def _images(rows, side):
    return {
        "pixel_values": torch.randn(rows, 3, side, side),
        "labels": torch.randint(1000, (rows,)),
    }


def llama(small=False, words=16_000):
    width, depth, words = (128, 2, 1000) if small else (256, 12, words)
    config = hf.LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=width * 43 // 16,
        num_hidden_layers=depth,
        num_attention_heads=4,
        use_cache=False,
    )
    return hf.LlamaForCausalLM(config), _text(words, *((2, 64) if small else (4, 256)))


def gpt2(small=False):
    size = {"n_layer": 2, "n_embd": 96, "vocab_size": 1000} if small else {}
    config = hf.GPT2Config(use_cache=False, bos_token_id=0, eos_token_id=0, **size)
    model = hf.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # Otherwise it logs a warning, which breaks a compiled graph.
    return model, _text(config.vocab_size, *((2, 64) if small else (4, 256)))


def t5(small=False):
    size = {"num_layers": 1, "d_model": 64, "d_ff": 256, "num_heads": 2, "vocab_size": 1000}
    config = hf.T5Config(use_cache=False, decoder_start_token_id=0, **(size if small else {}))
    batch = _text(config.vocab_size, *((2, 48) if small else (4, 256)))
    batch["labels"] = batch["labels"][:, : 40 if small else 128].contiguous()
    return hf.T5ForConditionalGeneration(config), batch


def vit(small=False):
    config = hf.ViTConfig(
        hidden_size=192,
        num_hidden_layers=2 if small else 12,
        num_attention_heads=3,
        intermediate_size=768,
        **_CLASSES,
    )
    return hf.ViTForImageClassification(config), _images(1 if small else 16, 224)


def resnet50(small=False):
    size = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [2, 1]} if small else {}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(**_CLASSES, **size))
    return model, _images(8, 64 if small else 224)


SHAPES = {"Llama": llama, "GPT-2": gpt2, "T5": t5, "ViT": vit, "ResNet-50": resnet50}
LARGE_VOCABULARY = "Llama, 128,000 words"
MORE_SHAPES = {LARGE_VOCABULARY: partial(llama, words=128_000)}
