"""The kernels for CUDA, in Triton. They equal `reference` bit for bit.

They are queued on the current stream of their operands' device. Only `at_least`, whose result has
no size known in advance, waits for the device.
"""

from slimgrad.kernels.cuda.arithmetic import assign, gather, peak, signs
from slimgrad.kernels.cuda.indices import pack_indices, unpack_indices
from slimgrad.kernels.cuda.packing import (
    dequantize,
    pack_mask,
    pack_places,
    quantize,
    unpack_mask,
    unpack_places,
)
from slimgrad.kernels.cuda.selection import at_least, top_k
from slimgrad.kernels.cuda.sharded import add_shards, decode_shards, encode_shards, extract_shards
from slimgrad.kernels.cuda.thinning import thin, unthin

__all__ = [
    "add_shards",
    "assign",
    "at_least",
    "decode_shards",
    "dequantize",
    "encode_shards",
    "extract_shards",
    "gather",
    "pack_indices",
    "pack_mask",
    "pack_places",
    "peak",
    "quantize",
    "signs",
    "thin",
    "top_k",
    "unpack_indices",
    "unpack_mask",
    "unpack_places",
    "unthin",
]
