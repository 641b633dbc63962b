"""Parameters that a node did not use. Other nodes, or a residual, may give them a gradient."""

from collections.abc import Mapping, Sequence

import torch

from slimgrad.comm.transport import Transport
from slimgrad.integrations.fsdp_layout import Placed
from slimgrad.layout.shards import ParameterShard


class Unused:
    """`node` lists the ranks of `inside`, which hold so many `replicas`."""

    def __init__(
        self,
        inside: Transport,
        placed: Sequence[Placed],
        node: Sequence[int],
        replicas: int,
        device: torch.device,
    ) -> None:
        self._inside, self._node, self._device = inside, node, device
        self._places = {p.name: (index, p.ranks) for index, p in enumerate(placed)}
        # Ranks that reduce together have used the same. Others may not have, as with experts.
        self._may_differ = any(len(p.row) * replicas < len(node) for p in placed)

    def hand_over(self, results: Mapping[ParameterShard, torch.Tensor]) -> None:
        """Set each result that is not zero in all shards. All ranks of the node call it."""
        if not (results or self._may_differ):
            return
        places = [self._places[shard.name] for shard in results]
        own = torch.zeros(len(self._places), dtype=torch.uint8, device=self._device)
        if results:
            found = torch.stack([shard.cut(result).any() for shard, result in results.items()])
            own[[index for index, _ in places]] = found.to(own)
        told = self._inside.all_gather("unused", own, [len(own)] * len(self._node))()
        by_rank = told.view(len(self._node), -1).tolist() if results else []
        for (shard, result), (index, ranks) in zip(results.items(), places, strict=True):
            pairs = zip(self._node, by_rank, strict=True)
            has_one = any(flags[index] for rank, flags in pairs if rank in ranks)
            shard.held.grad = result if has_one else None
