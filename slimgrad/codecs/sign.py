"""The scaled sign, ``mean|x| * sign(x)`` by block: the count, the bits, then the scales."""

from functools import lru_cache

from slimgrad import kernels
from slimgrad.codecs.codec import Codec, Cuts, Packet
from slimgrad.kernels.operands import Operand, Vector, shape_of
from slimgrad.kernels.shards import Messages, SignShards

_layout = lru_cache(maxsize=1 << 14)(SignShards)


class SignCodec(Codec):
    """A block never spans two parameters, whose scales may be far apart. `unit` makes them 1."""

    def __init__(self, block: int, values: str, unit: bool = False) -> None:
        self._settings = block, values, unit

    def layout(self, shape: Vector, cuts: Cuts = None) -> SignShards:
        return _layout(tuple(shape.sizes), cuts or (0, shape.size), *self._settings)

    def encode(self, source: Operand, cuts: Cuts = None) -> Packet:
        message = kernels.encode_signs(source, layout := self.layout(shape_of(source), cuts))
        return Packet(message, Messages(message, layout))
