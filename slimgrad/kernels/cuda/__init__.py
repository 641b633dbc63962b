"""The kernels for CUDA, in Triton. All but the softmax's equal `reference` bit for bit.

They are queued on the current stream of their operands' device. Only `at_least`, whose result has
no size known in advance, waits for the device.
"""

from slimgrad.kernels.cuda.arithmetic import assign, gather
from slimgrad.kernels.cuda.blocks import encode_signs, signs
from slimgrad.kernels.cuda.halves import displace, round_into, take_back
from slimgrad.kernels.cuda.indices import pack_indices
from slimgrad.kernels.cuda.packing import (
    dequantize,
    pack_mask,
    pack_places,
    quantize,
    unpack_mask,
    unpack_places,
)
from slimgrad.kernels.cuda.picking import add_picks, check_picks, extract_picks
from slimgrad.kernels.cuda.receiving import receive
from slimgrad.kernels.cuda.scaling import scale
from slimgrad.kernels.cuda.sharded import at_least, encode_shards, extract_shards, top_k
from slimgrad.kernels.cuda.sketching import sketch
from slimgrad.kernels.cuda.softmax import exponentials, normalizers
from slimgrad.kernels.cuda.thinning import thin, unthin

HALTS = True  # They look at the flag of `halting` themselves.

__all__ = [
    "add_picks",
    "assign",
    "at_least",
    "check_picks",
    "dequantize",
    "displace",
    "encode_shards",
    "encode_signs",
    "exponentials",
    "extract_picks",
    "extract_shards",
    "gather",
    "normalizers",
    "pack_indices",
    "pack_mask",
    "pack_places",
    "quantize",
    "receive",
    "round_into",
    "scale",
    "signs",
    "sketch",
    "take_back",
    "thin",
    "top_k",
    "unpack_mask",
    "unpack_places",
    "unthin",
]
