"""The CPU as a GPU with streams, on which every operation's reads, writes and frees are seen.

Operations still run at once. A race is reported if nothing would have ordered them on a GPU.
"""

import contextlib
import functools
import linecache
import sys
import threading
import weakref
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.streams.clocks import Access, Block, Memory, Queue

aten = torch.ops.aten
_HERE = str(Path(__file__).parent)
_TORCH = str(Path(torch.__file__).parent)
_READ_BY_HOST = aten._local_scalar_dense.default, aten.equal.default


class Stream(Queue):
    def __init__(self, device, name=None, priority=0):
        super().__init__(name or f"the stream of {_place()}")
        self._device = device

    def wait_stream(self, stream):
        self._device.wait(self, stream.clock)

    def wait_event(self, event):
        self._device.wait(self, event.clock)

    def record_event(self):
        event = Event(self._device)
        event.record(self)
        return event

    def synchronize(self):
        self._device.wait(self._device.host, self.clock)


class Event:
    def __init__(self, device, **_):
        self._device, self.clock = device, {}

    def record(self, stream=None):
        self.clock = dict((stream or self._device.current).clock)

    def wait(self, stream=None):
        (stream or self._device.current).wait_event(self)

    def synchronize(self):
        self._device.wait(self._device.host, self.clock)

    def query(self):
        return False  # The host is as far ahead as it can be.


class Device(TorchDispatchMode):
    """`without` leaves out each wait or record_stream whose call stack has all of these texts."""

    def __init__(self, without=()):
        super().__init__()
        self._without, self._begun, self.left_out = without, False, 0
        self.is_blind = False
        self._memory, self._blocks, self._works = Memory(), {}, {}
        self.races, self.host, self._streams = self._memory.races, Queue("the host"), []
        self.host_reads = []  # The places that made the host wait for a value.
        self.default = self.current = self.new_stream("the default stream")
        self._of_group = functools.cache(lambda name: self.new_stream(f"NCCL's stream {name}"))

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled, and the guard against that is slow.

    def new_stream(self, name=None, priority=0):
        self._streams.append(Stream(self, name))
        return self._streams[-1]

    def new_event(self, **options):
        return Event(self, **options)

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream or self.current
        try:
            yield
        finally:
            self.current = before

    def synchronize(self, *_):
        for stream in self._streams:
            stream.synchronize()

    @contextlib.contextmanager
    def blind(self):
        """For work whose accesses the caller will report itself."""
        before, self.is_blind = self.is_blind, True
        try:
            with torch._C._DisableTorchDispatch():
                yield
        finally:
            self.is_blind = before

    def begin(self):
        """Forget what came before, and leave out the waits that `without` names from now on."""
        self.synchronize()
        self.races.clear()
        self.host_reads.clear()
        self._begun = True

    def report(self):
        lines = (f"{n} x {r.kind}: {r.earlier}, then {r.later}" for r, n in self.races.items())
        return "\n".join(lines)

    def wait(self, queue, clock):
        if not self._is_left_out():
            queue.join(clock)

    def record_stream(self, tensor, stream):
        if not self._is_left_out():
            self._block(tensor).recorded.add(stream)

    def offload(self, tensor):
        """Say that its memory is the host's, which only copies reach from a stream."""
        block = self._block(tensor)
        block.owner, block.accesses = None, {}

    def launch(self, stream, reads, writes, place=None):
        self._queue(stream)
        place = place or _place()
        for tensors, is_write in ((reads, False), (writes, True)):
            for tensor in tensors:
                self._touch(tensor, stream, is_write, place, stream.clock)

    def allocate(self, tensor, stream, place=None):
        storage = tensor.untyped_storage()
        self._block(tensor)
        self._renew(storage, stream, place or _place())

    @contextlib.contextmanager
    def installed(self):
        """torch.cpu stands where torch.cuda would, for FSDP2 and for slimgrad alike."""
        resize, tolist, wait = torch.UntypedStorage.resize_, torch.Tensor.tolist, dist.Work.wait

        def resized(storage, size):
            result = resize(storage, size)
            if storage._cdata in self._blocks:
                self._renew(storage, self.current, _place())
            return result

        def listed(tensor):
            if threading.current_thread() is threading.main_thread() and not self.is_blind:
                self.run([tensor], [], [], aten._local_scalar_dense.default)
            return tolist(tensor)

        def waited(work, *args, **kwargs):
            if work not in self._works:
                return wait(work, *args, **kwargs)
            self.current.wait_event(self._works.pop(work)[0])
            return True

        module = {
            "Stream": self.new_stream,
            "Event": self.new_event,
            "stream": self.stream,
            "current_stream": lambda *_: self.current,
            "default_stream": lambda *_: self.default,
            "synchronize": self.synchronize,
        }
        tensor = {"tolist": listed, "record_stream": lambda *args: self.record_stream(*args)}
        with (
            mock.patch.multiple(torch.cpu, create=True, **module),
            mock.patch.multiple(torch.Tensor, **tensor),
            mock.patch.object(torch.accelerator, "current_stream", module["current_stream"]),
            mock.patch.object(torch.UntypedStorage, "resize_", resized),
            mock.patch.object(dist.Work, "wait", waited),
            self,
        ):
            yield self

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # It comes back with its local tensors.
        kwargs, (names, written, is_view) = kwargs or {}, _signature(op)
        if is_view:
            return op(*args, **kwargs)
        given = dict(zip(names, args, strict=False)) | kwargs
        if op.namespace == "c10d":
            return self._collective(op, given)
        reads = _tensors([value for name, value in given.items() if name not in written])
        writes = _tensors([given.get(name) for name in written])
        result = op(*args, **kwargs)
        self.run(reads, writes, _tensors([result]), op, len(args) > 2 and args[2] is True)
        return result

    def run(self, reads, writes, results, op=None, non_blocking=False):
        """Queue an operation on the current stream. Its part in offloaded memory is the host's."""
        stream, place, name = self.current, _place(), op.__name__ if op else ""
        known = {tensor.untyped_storage()._cdata for tensor in (*reads, *writes)}
        fresh = [tensor for tensor in results if tensor.untyped_storage()._cdata not in known]
        if "_like" in name or name.startswith("new_"):
            reads = []
        self._queue(stream)
        for tensor in fresh:
            self.allocate(tensor, stream, place)
        self.host.tick()
        stream.join(self.host.clock)
        is_copy, on_host = op is aten.copy_.default, False
        for tensors, is_write in ((reads, False), (writes, True)):
            for tensor in tensors:
                if self._block(tensor).owner or (is_copy and non_blocking):
                    self._touch(tensor, stream, is_write, place, stream.clock)
                else:  # A copy that blocks comes after the stream's work.
                    clock, on_host = (stream if is_copy else self.host).clock, True
                    self._touch(tensor, self.host, is_write, place, clock)
        if op in _READ_BY_HOST and not on_host and not _is_an_optimizers_count():
            self.host_reads.append(place)
            stream.synchronize()

    def _collective(self, op, given):
        """NCCL has a stream for each group, and holds the tensors until `wait` has joined it."""
        held = {name: value for name, value in given.items() if _tensors([value])}
        reads = _tensors([value for name, value in held.items() if name.startswith("input")])
        writes = _tensors([value for name, value in held.items() if not name.startswith("input")])
        # Gloo's threads would free tensors at no fixed moment, so they get copies.
        copies = {name: _cloned(value) for name, value in held.items()}
        result = op(**(given | copies))
        work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)
        work.wait()
        for name in (name for name in held if not name.startswith("input")):
            for tensor, copy in zip(_tensors([held[name]]), _tensors([copies[name]]), strict=True):
                tensor.data.copy_(copy)
        # DDP's own collectives are waited for in C++, out of sight.
        from_python = _is_called_from_python()
        stream = self.current
        if given.get("async_op", True) and from_python:
            stream = self._of_group(dist.ProcessGroup.unbox(given["process_group"]).group_name)
            stream.join(self.current.clock)
        self.launch(stream, reads, writes)
        if from_python:
            self._works[work] = stream.record_event(), held
        return result

    def _queue(self, stream):
        stream.join(self.host.clock)
        stream.tick()

    def _touch(self, tensor, queue, writes, place, clock):
        for start, stop in _ranges(tensor):
            self._memory.touch(
                self._block(tensor), Access(queue, start, stop, writes), place, clock
            )

    def _block(self, tensor):
        storage = tensor.untyped_storage()
        if (key := storage._cdata) not in self._blocks:
            self._blocks[key] = Block(self.current)
            weakref.finalize(storage, self._free, key).atexit = False
        return self._blocks[key]

    def _renew(self, storage, stream, place):
        self._free(storage._cdata)
        self._queue(stream)
        self._blocks[storage._cdata] = (
            self._memory.allocate(stream, storage.nbytes(), place)
            if storage.nbytes()
            else Block(stream)
        )

    def _free(self, key):
        self._memory.free(self._blocks.pop(key))

    def _is_left_out(self):
        if not (self._begun and self._without):
            return False
        places = [(frame.f_code.co_filename, frame.f_lineno) for frame in _frames()]
        stack = "".join(file + linecache.getline(file, line) for file, line in places)
        found = all(text in stack for text in self._without)
        self.left_out += found
        return found


@functools.cache
def _signature(op):
    arguments = op._schema.arguments
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    is_view = op.is_view or torch.Tag.inplace_view in op.tags or op is aten._unsafe_view.default
    return [each.name for each in arguments], written, is_view


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += _tensors(value)
        elif isinstance(value, torch.Tensor):
            found += [value._indices(), value._values()] if value.is_sparse else [value]
    return [tensor for tensor in found if not tensor.is_meta]


def _cloned(value):
    return value.detach().clone() if torch.is_tensor(value) else [_cloned(v) for v in value]


def _ranges(tensor):
    """Give the bytes from its first entry to its last, gaps and all."""
    if not tensor.numel():
        return []
    start = tensor.storage_offset()
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return [(start * tensor.itemsize, (start + last + 1) * tensor.itemsize)]


def _frames():
    frame = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


@functools.cache
def _is_plumbing(file):
    own = file.startswith(_HERE) and "test_" not in file
    return own or (file.startswith(_TORCH) and "fsdp" not in file) or "contextlib" in file


def _first_file_outside():
    files = (frame.f_code.co_filename for frame in _frames())
    return next(file for file in files if file != __file__)


def _is_called_from_python():
    caller = _first_file_outside()
    return caller.endswith("_c10d.py") or not caller.startswith(_TORCH)


def _is_an_optimizers_count():
    """torch.optim keeps the step's number in the host's memory, so reading it is no wait."""
    return _first_file_outside().startswith(f"{_TORCH}/optim/")


def _place():
    frame = sys._getframe(1)
    while _is_plumbing(frame.f_code.co_filename):
        frame = frame.f_back
    file = "/".join(frame.f_code.co_filename.rsplit("/", 2)[-2:])
    return f"{file}:{frame.f_lineno} {frame.f_code.co_name}"
