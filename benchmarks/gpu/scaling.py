"""The time of a GPT's step under DDP, with one rank on each GPU."""

from functools import partial

from benchmarks.gpu.steps import AUTO, SETTLED, STOCK, measure

_SPECS = {STOCK: "", AUTO: SETTLED, "`topk`": "topk"}
CASES = {name: partial(measure, spec, "") for name, spec in _SPECS.items()}
