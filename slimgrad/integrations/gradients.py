"""Making a parameter's gradient fit to be overwritten by its reduction."""

import torch


def own_dense_gradient(weights: torch.Tensor) -> torch.Tensor:
    """Return `weights.grad`, replaced first if it is missing, sparse or shares its memory."""
    if weights.grad is None:
        weights.grad = torch.zeros_like(weights)
    elif weights.grad.is_sparse:
        weights.grad = weights.grad.to_dense()
    elif _shares_memory(weights.grad):
        weights.grad = weights.grad.clone()
    return weights.grad


def _shares_memory(tensor: torch.Tensor) -> bool:
    """Say whether autograd gave this gradient memory that another tensor uses too."""
    if tensor._base is not None:  # A view that the user made, such as one of a flat buffer.
        return False
    # One reference is the tensor's, and one is the storage object's.
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2
