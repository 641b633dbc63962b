"""Reading an optimizer's state, and making it the same on every rank."""

from collections.abc import Iterator, Sequence

import torch

from slimgrad.comm.agreement import agree
from slimgrad.comm.transport import Transport
from slimgrad.layout.buckets import Parameter

_SECOND_MOMENTS = "exp_avg_sq", "square_avg"  # Adam's name, and RMSprop's.


def second_moments(
    optimizer: torch.optim.Optimizer, parameters: Sequence[Parameter]
) -> Iterator[torch.Tensor | None]:
    """Give each parameter's running mean of squared gradients, if the optimizer keeps one."""
    moments = {
        held: state[key]
        for held, state in optimizer.state.items()
        for key in _SECOND_MOMENTS
        if isinstance(state, dict) and key in state
    }
    by_storage = {held.untyped_storage().data_ptr(): held for held in moments}
    for parameter in parameters:
        weights = parameter.weights
        if parameter.model is None:
            yield moments.get(weights)
        elif (master := by_storage.get(weights.untyped_storage().data_ptr())) is None:
            yield None
        else:  # One flat master copy may hold many parameters.
            start = int(weights.storage_offset() - master.storage_offset())
            yield moments[master].reshape(-1)[start : start + weights.numel()]


@torch.no_grad()
def average_over_ranks(
    optimizer: torch.optim.Optimizer, transport: Transport, device: torch.device, gradients: bool
) -> None:
    """Give every rank the mean state, and rank 0's where it is in whole numbers. All call it."""
    tensors = {}
    for index, p in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        held = optimizer.state.get(p, {}) | {"grad": p.grad if gradients else None}
        for key in sorted(held, key=str):
            if torch.is_tensor(held[key]) and held[key].numel():
                tensors[f"'{key}' of the optimizer's parameter {index}"] = held[key]
    agree(transport, [f"{name} {list(t.shape)}" for name, t in tensors.items()], False, device)
    for tensor in tensors.values():
        flat = tensor.to_dense().to(device, torch.float32, copy=True).reshape(-1)
        if not tensor.is_floating_point() and transport.rank:
            flat.zero_()
        total = transport.all_reduce("optimizer", flat)().view(tensor.shape)
        total /= transport.size if tensor.is_floating_point() else 1
        tensor.copy_(total.to_sparse(tensor.sparse_dim()) if tensor.is_sparse else total)
