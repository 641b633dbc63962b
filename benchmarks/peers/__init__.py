"""Other ways of sending less, over the same transports and with their bytes counted alike.

A peer is named like a spec, as in ``DiLoCo:period=12,outer_rate=0.7``.
"""

import json

import torch

from benchmarks.peers.demo import DeMo
from benchmarks.peers.diloco import DiLoCo
from benchmarks.peers.peer import Peer
from benchmarks.peers.powersgd import PowerSGD
from benchmarks.peers.sparseloco import SparseLoCo
from slimgrad.comm.transport import Transport

_ALL = {kind.__name__: kind for kind in (DiLoCo, SparseLoCo, DeMo, PowerSGD)}


def is_peer(text: str) -> bool:
    return text.partition(":")[0] in _ALL


def build(text: str, transport: Transport, optimizer: torch.optim.Optimizer) -> Peer:
    name, _, keys = text.partition(":")
    pairs = (item.split("=") for item in keys.split(",") if item)
    return _ALL[name](transport, optimizer, **{key: json.loads(value) for key, value in pairs})
