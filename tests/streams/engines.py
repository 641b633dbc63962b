"""What autograd, DeepSpeed and Horovod do with streams on a GPU, and leave out on the CPU."""

import functools
import itertools
import threading
from contextlib import ExitStack, contextmanager
from unittest import mock

import torch


def hooks_on(device, streams):
    """Have the parameters take turns among these streams, to make gradients and to run hooks.

    Autograd uses the stream on which a parameter's accumulator was made. That waits for the
    gradient, and the stream that called backward waits for them all before the final callbacks.
    """
    stock, turns, places = torch.autograd.backward, itertools.cycle(streams), {}

    def backward(loss, *args, **kwargs):
        caller, root = device.current, loss.view_as(loss)

        def join():
            for stream in streams:
                caller.wait_stream(stream)

        def enter(stream, gradients):
            stream.wait_stream(caller)
            for gradient in gradients:
                (gradient._values() if gradient.is_sparse else gradient).record_stream(stream)
                if gradient.is_sparse:
                    gradient._indices().record_stream(stream)
            device.current = stream
            return tuple(gradient.clone() for gradient in gradients)  # As if it were made there.

        def leave(*_):
            device.current = caller

        root.register_hook(lambda _: torch.autograd.Variable._execution_engine.queue_callback(join))
        with ExitStack() as hooks:
            for node in _accumulators(root.grad_fn):
                if id(node.variable) not in places:
                    places[id(node.variable)] = next(turns)
                stream = places[id(node.variable)]
                hooks.enter_context(node.register_prehook(functools.partial(enter, stream)))
                hooks.enter_context(node.register_hook(leave))
            stock(root, *args, **kwargs)

    return mock.patch.object(torch.autograd, "backward", backward)


def _accumulators(root):
    nodes = [root]
    for node in nodes:
        for following, _ in node.next_functions:
            if following and following not in nodes:
                nodes.append(following)
    return [node for node in nodes if hasattr(node, "variable")]


def deepspeed_on(device):
    import deepspeed

    return mock.patch.multiple(
        type(deepspeed.get_accelerator()),
        is_synchronized_device=lambda _: False,
        use_host_timers=lambda _: True,
        Stream=device.new_stream,
        Event=device.new_event,
        stream=device.stream,
        current_stream=lambda *_: device.current,
        default_stream=lambda *_: device.default,
        synchronize=device.synchronize,
    )


@contextmanager
def horovod_on(device):
    """A collective waits for an event on the caller's stream, and runs on one of Horovod's own.

    Horovod's thread allocates gathered results, and has its current stream wait for the end. That
    is the default stream, whoever calls `synchronize`.
    """
    from horovod.torch import mpi_ops

    own, flying = device.new_stream("Horovod's stream"), {}
    stock_wait = mpi_ops.mpi_lib.horovod_torch_wait_and_clear

    def watched(stock):
        @functools.wraps(stock)
        def start(*args, **kwargs):
            handle = stock(*args, **kwargs)
            if threading.current_thread() is threading.main_thread() and not device.is_blind:
                tensor, *_, output = mpi_ops._handle_map[handle]
                output = output[0] if isinstance(output, tuple) else output
                own.wait_stream(device.current)
                in_place = stock.__name__ in ("_allreduce_async", "_broadcast_async")
                device.launch(own, [tensor], [output] if in_place else [])
                flying[handle] = own.record_event(), None if in_place else output
            return handle

        return start

    def wait(handle):
        stock_wait(handle)
        if handle in flying:
            done, gathered = flying.pop(handle)
            device.default.wait_event(done)
            if gathered is not None:
                device.allocate(gathered, device.default)

    names = [f"_{kind}_async" for kind in ("allreduce", "allgather", "alltoall", "broadcast")]
    with (
        mock.patch.multiple(mpi_ops, **{name: watched(getattr(mpi_ops, name)) for name in names}),
        mock.patch.object(mpi_ops.mpi_lib, "horovod_torch_wait_and_clear", wait),
    ):
        yield
