"""PowerSGD: Vogels et al. (2019), arXiv:1905.13727."""

import torch
from torch.nn.utils import parameters_to_vector

from benchmarks.peers.peer import Peer
from slimgrad.comm.transport import Transport


class PowerSGD(Peer):
    """As in PyTorch's hook: error feedback, a warm start, dense vectors."""

    def __init__(self, transport: Transport, optimizer: torch.optim.Optimizer, rank: int) -> None:
        super().__init__(transport, optimizer)
        self._matrices = [p for p in self._parameters if p.dim() > 1]
        generator = torch.Generator().manual_seed(0)
        self._errors = [torch.zeros_like(p).flatten(1) for p in self._matrices]
        self._qs = [torch.randn(e.shape[1], rank, generator=generator) for e in self._errors]

    @torch.no_grad()
    def step(self) -> None:
        for error, p in zip(self._errors, self._matrices, strict=True):
            error += p.grad.flatten(1)
        ps = [error @ q for error, q in zip(self._errors, self._qs, strict=True)]
        self._average(ps + [p.grad for p in self._parameters if p.dim() <= 1])
        ps = [torch.linalg.qr(p).Q for p in ps]
        self._qs = [error.T @ p for error, p in zip(self._errors, ps, strict=True)]
        self._average(self._qs)
        for weights, error, p, q in zip(self._matrices, self._errors, ps, self._qs, strict=True):
            weights.grad = (p @ q.T).view_as(weights)
            error -= weights.grad.flatten(1)
        self.optimizer.step()
        self._count_step()

    def _average(self, tensors: list[torch.Tensor]) -> None:
        flat = self._meter.all_reduce("peer", parameters_to_vector(tensors))() / self._meter.size
        for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.copy_(mean.view_as(tensor))
