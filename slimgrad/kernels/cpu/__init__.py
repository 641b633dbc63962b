"""The kernels for CPUs: numba, with explicit vector code.

All but the softmax's equal `reference` bit for bit.
"""

from slimgrad.kernels.cpu.arithmetic import gather, signs
from slimgrad.kernels.cpu.indices import pack_indices, unpack_indices
from slimgrad.kernels.cpu.packing import dequantize, pack_mask, quantize, unpack_mask
from slimgrad.kernels.cpu.picking import add_picks, check_picks, extract_picks
from slimgrad.kernels.cpu.receiving import assign, assign_in_turn, receive
from slimgrad.kernels.cpu.scaling import scale
from slimgrad.kernels.cpu.selection import at_least, top_k
from slimgrad.kernels.cpu.sharded import encode_shards, extract_shards
from slimgrad.kernels.cpu.sign_messages import encode_signs
from slimgrad.kernels.cpu.sketching import sketch
from slimgrad.kernels.cpu.softmax import exponentials, normalizers
from slimgrad.kernels.cpu.thinning import thin, unthin
from slimgrad.kernels.reference import displace, pack_places, round_into, take_back, unpack_places

__all__ = [
    "add_picks",
    "assign",
    "assign_in_turn",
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
    "unpack_indices",
    "unpack_mask",
    "unpack_places",
    "unthin",
]
