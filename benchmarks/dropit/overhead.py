"""What `auto` costs the host for each Llama block and step, on one thread.

The blocks are as small as DropIT still rounds, so nearly all that it adds is Python. A GPU hides
this time only if a block's own work takes longer.
"""

import statistics
import sys

import torch
import transformers as hf

from benchmarks import records
from benchmarks.dropit.cost import DTYPES, step, variant
from benchmarks.harness import markdown
from slimgrad.plan.timing import seconds

RECORD = "dropit/overhead"
NAMES = "stock", "auto", "checkpointing"
TARGET = 1.5e-3
_BLOCKS = 32


def measure(dtype: str, rounds: int) -> dict[str, float]:
    """Return stock's seconds for a block, and what each other variant adds."""
    torch.set_num_threads(1)
    size = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=64, num_hidden_layers=_BLOCKS, use_cache=False, **size)
    model, tokens = hf.LlamaForCausalLM(config), torch.randint(64, (2, 32))
    twins, batch = [variant(name, model) for name in NAMES], {"input_ids": tokens, "labels": tokens}
    table = [[seconds(lambda m=m: step(m, batch, dtype)) for m in twins] for _ in range(rounds + 2)]
    columns = zip(
        *([row[0], *(time - row[0] for time in row[1:])] for row in table[2:]), strict=True
    )
    return {k: statistics.median(v) / _BLOCKS for k, v in zip(NAMES, columns, strict=True)}


def draw(results: dict[str, dict[str, float]]) -> str:
    rows = [
        [dtype, *(f"{1e3 * found[name]:{'' if name == 'stock' else '+'}.1f} ms" for name in NAMES)]
        for dtype, found in results.items()
    ]
    return markdown(["for each block", *NAMES], rows)


def main() -> None:
    parser = records.parser("benchmarks.dropit.overhead", __doc__)
    parser.add_argument("--rounds", type=int, default=60)
    if (args := parser.parse_args()).rounds < 1:
        parser.error("--rounds is 1 or more")
    results = {dtype: measure(dtype, args.rounds) for dtype in DTYPES}
    records.save(args.records, RECORD, results)
    print(draw(results))
    missed = [dtype for dtype, found in results.items() if found["auto"] > TARGET]
    sys.exit(f"Missed: {1e3 * TARGET:g} ms in {' and '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
