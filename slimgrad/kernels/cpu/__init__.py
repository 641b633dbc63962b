"""The kernels for CPUs: numba, with explicit vector code. They equal `reference` bit for bit."""

from slimgrad.kernels.cpu.arithmetic import assign, gather, signs
from slimgrad.kernels.cpu.indices import pack_indices, unpack_indices
from slimgrad.kernels.cpu.packing import dequantize, pack_mask, quantize, unpack_mask
from slimgrad.kernels.cpu.selection import at_least, top_k
from slimgrad.kernels.cpu.sharded import add_shards, decode_shards, encode_shards, extract_shards
from slimgrad.kernels.cpu.sweeps import peak
from slimgrad.kernels.cpu.thinning import thin, unthin
from slimgrad.kernels.reference import pack_places, unpack_places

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
