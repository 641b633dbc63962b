"""Noting a real rank's collectives. Every launch does, and order.py judges them."""

import functools
import threading

import torch
import torch.distributed as dist

from tests.comm.order import Call

CALLS = []  # On all of the job's groups, whoever starts them.
_call = functools.cache(Call)  # Or a long run would seem to leak.

_METHODS = {  # Of ProcessGroup: the kind, and the argument that is alike on all ranks.
    "_allgather_base": ("all_gather", 1),
    "all_gather_single": ("all_gather", 1),
    "allgather": ("all_gather", 1),
    "_reduce_scatter_base": ("reduce_scatter", 0),
    "reduce_scatter_single": ("reduce_scatter", 0),
    "reduce_scatter": ("reduce_scatter", 0),
    "reduce": ("reduce", 0),
    "gather": ("gather", 1),
    "scatter": ("scatter", 0),
    "barrier": ("barrier", None),
}


@functools.cache
def record():
    """Fill the journal from now on. Groups that are Gloo's on a GPU too are not ProcessGroups."""
    for name, (kind, position) in _METHODS.items():
        _before(name, functools.partial(_note_method, kind, position))
    for name in "alltoall_base", "all_to_all_single":
        _before(name, _note_all_to_all)
    # DDP starts these two from C++, where only the dispatcher sees them. That way is slower.
    library = torch.library.Library("c10d", "IMPL")
    for name, detail in ("allreduce_", lambda reduction: reduction.op()), ("broadcast_", int):
        noting = functools.partial(_note_operator, getattr(torch.ops.c10d, name).default, detail)
        library.impl(name, noting, "BackendSelect", with_keyset=True)
    return library  # The cache keeps it, and so its kernels.


def _before(name, note):
    def method(group, *args, **kwargs):
        note(group, *args)
        return stock(group, *args, **kwargs)

    stock = getattr(dist.ProcessGroup, name)
    setattr(dist.ProcessGroup, name, method)


def _note_method(kind, position, group, *args):
    _note(group, (kind, *([] if position is None else _layout(args[position]))))


def _note_all_to_all(group, result, messages, received, sent, *_):
    sent, received = (
        tuple(sizes or [len(tensor) // group.size()] * group.size())
        for sizes, tensor in ((sent, messages), (received, result))
    )
    _note(group, ("all_to_all", str(messages.dtype)), sent, received)


def _note_operator(operator, detail, keys, tensors, group, setting, *args):
    _note(dist.ProcessGroup.unbox(group), (str(operator), *_layout(tensors), detail(setting)))
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    return operator.redispatch(keys & below, tensors, group, setting, *args)


def _layout(tensors):
    tensor = tensors if isinstance(tensors, torch.Tensor) else tensors[0]
    return str(tensor.dtype), tensor.numel()


def _note(group, form, *sizes):
    if group.size() > 1:
        members = tuple(dist.get_process_group_ranks(group))
        main = threading.current_thread() is threading.main_thread()
        CALLS.append(_call(group.group_name, members, form, *sizes, in_main_thread=main))
