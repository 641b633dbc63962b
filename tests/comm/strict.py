"""A transport in memory that forgives no more than NCCL."""

import torch

from benchmarks.in_process import run_ranks
from slimgrad.comm.transport import gather_ragged

_SUMMED = torch.float32, torch.bfloat16, torch.half, torch.double


class Strict:
    """The transport inside matches by order. This adds that memory is busy until the wait."""

    def __init__(self, inner):
        self._inner, self.rank, self.size = inner, inner.rank, inner.size
        self.started = []

    def all_reduce(self, name, tensor):
        assert tensor.is_contiguous(), f"NCCL refuses the strided tensor of '{name}'"
        assert tensor.dtype in _SUMMED, f"'{name}' sums {tensor.dtype}"
        self.started.append(name)
        pending = self._inner.all_reduce(name, tensor.clone())
        tensor.fill_(torch.nan)

        def wait():
            assert tensor.isnan().all(), f"the tensor of '{name}' was written before its wait"
            return tensor.copy_(pending())

        return wait

    def all_gather(self, name, message, sizes):
        assert len(message) == sizes[self.rank], f"'{name}' has another size than it says"
        return self._send(self._inner.all_gather, name, message, sizes)

    def all_gather_ragged(self, name, message):
        return gather_ragged(self, name, message)  # In two rounds, as on real ranks.

    def all_to_all(self, name, messages, sent, received):
        return self._send(self._inner.all_to_all, name, messages, sent, received)

    def _send(self, collective, name, message, *sizes):
        assert (message.dtype, message.dim()) == (torch.uint8, 1), f"'{name}' is not bytes"
        assert message.is_contiguous(), f"NCCL refuses the strided message of '{name}'"
        self.started.append(name)
        before, pending = message.clone(), collective(name, message, *sizes)

        def wait():
            assert message.equal(before), f"the message of '{name}' was written before its wait"
            result = pending()
            assert len(result) == sum(sizes[-1]), f"'{name}' expects other sizes"
            return result

        return wait


def run_strictly(size, body):
    """Run `body` as each rank. A collective that some never join would hang a GPU, even unread."""
    transports = []

    def rank(inner):
        transports.append(transport := Strict(inner))
        return body(transport)

    results = run_ranks(size, rank)
    assert len({len(each.started) for each in transports}) == 1, "a collective is left over"
    return results
