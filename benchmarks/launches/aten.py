"""What torch's own operators cost on a GPU."""

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

# One launch of a `_foreach` operator takes about so many tensors, or so many chunks of this size.
_FOREACH, _CHUNKS, _CHUNK = 64, 320, 1 << 16
# These launch nothing. The last is made on the host, where a GPU is given a number.
_FREE = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"),
    *("_unsafe_view", "set_", "resize_", "record_stream", "scalar_tensor"),
}
_BLIND = {  # These do not read their first argument.
    *("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"),
    *("new_zeros", "new_ones", "new_full", "zeros_like", "ones_like", "full_like"),
}


def name_of(operator: Any) -> str:
    return operator.overloadpacket.__name__


def tensors_in(*trees: object) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, torch.Tensor)]


def launches(operator: Any, args: tuple[Any, ...], result: object) -> int:
    """Count kernels, memsets and copies. A sort or a scan, which may take several, is one."""
    name = name_of(operator)
    if operator.is_view or torch.Tag.inplace_view in operator.tags or name in _FREE:
        return 0
    if name.startswith("_foreach_"):
        chunks = sum(-(-x.numel() // _CHUNK) for x in args[0])
        return max(-(-len(args[0]) // _FOREACH), -(-chunks // _CHUNKS))
    return int(any(x.numel() for x in tensors_in(result) or tensors_in(args)))


def traffic(operator: Any, args: tuple[Any, ...], result: object) -> tuple[int, int]:
    """Return the bytes read and written: each argument and each result, whole and once."""
    read = tensors_in(args[1:] if name_of(operator) in _BLIND else args)
    written = tensors_in(args[:1] if result is None else result)
    return sum(map(_bytes, read)), sum(map(_bytes, written))


def _bytes(x: torch.Tensor) -> int:
    return min(x.nbytes, x.untyped_storage().nbytes())
