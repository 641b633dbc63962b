"""The keys of methods that work over either codec."""

from dataclasses import dataclass
from typing import ClassVar

from slimgrad.codecs.codec import Codec
from slimgrad.codecs.sign import SignCodec
from slimgrad.codecs.sparse import TopKCodec
from slimgrad.config.settings import Choice, Share, Spec, Whole, setting
from slimgrad.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class CodecSpec(Spec):
    default_codec: ClassVar[str]

    codec: str = setting(None, Choice("sign", "topk"))
    density: float = setting(None, Share())
    block: int = setting(None, Whole(64, 1 << 28, multiple=64))

    def __post_init__(self) -> None:
        self._default("codec", "topk" if self.density else "sign" if self.block else None)
        self._default("codec", self.default_codec)
        if self.codec == "topk":
            self._default("density", 0.01)
        else:
            self._default("block", 128)
        if self.codec == self.values == "sign":
            raise ConfigError(f"{self.method}: values=sign needs codec=topk; remove one of the two")
        if self.density and self.block:
            key, other = ("block", "sign") if self.codec == "topk" else ("density", "topk")
            raise ConfigError(
                f"{self.method}: '{key}' has no effect with codec={self.codec}; "
                f"remove it, or use codec={other}"
            )

    def make_codec(self) -> Codec:
        if self.codec == "topk":
            return TopKCodec(self.density, self.values)
        return SignCodec(self.block, self.values)
