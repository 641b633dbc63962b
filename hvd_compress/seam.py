"""Every use of a private name of Horovod. All changes are made in memory.

`Compressor.compress` is given no names, ranks or reduction op, is bypassed by sparse gradients,
and is followed by an all-reduce for each tensor. So slimgrad takes over one step earlier, where
the stock wrapper's hook would start that all-reduce.
"""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import horovod
import horovod.torch as hvd
import torch
from horovod.torch import mpi_ops
from horovod.torch import optimizer as stock

from slimgrad.errors import ConfigError
from slimgrad.patching import Undo, intercept, replace, together

_SUPPORTED = "0.28.1"
_WRAPPER_NAMES = (
    "_allreduce_delay",
    "_allreduce_grad_async",
    "_grad_accs",
    "_groups",
    "_handles",
    "_synchronized",
)
_STARTS = [
    f"_{grouped}{kind}_async"
    for kind in ("allreduce", "allgather", "reducescatter")
    for grouped in ("", "grouped_")
] + ["_alltoall_async", "_broadcast_async"]
_unnamed: Counter[int] = Counter()  # By process set.


@dataclass
class Wrapper:
    """What `hvd.DistributedOptimizer` returned, and what it was given."""

    optimizer: Any
    named_parameters: list[tuple[str, torch.Tensor]]
    compression: object

    @property
    def has_new_gradients(self) -> bool:
        return bool(self.optimizer._handles)

    @property
    def op(self) -> object:
        return getattr(self.optimizer, "op", hvd.Adasum)  # Adasum's own class has no `op`.

    def take_over(
        self,
        on_gradient: Callable[[torch.Tensor], None],
        finish: Callable[[], None],
        on_zero_grad: Callable[[], None],
    ) -> Undo:
        """Report each finished gradient, and call `finish` in place of Horovod's own wait."""
        optimizer = self.optimizer
        _require(optimizer, *_WRAPPER_NAMES)

        def start(parameter: torch.Tensor) -> tuple[object, None]:
            on_gradient(parameter)
            return "slimgrad", None  # Any handle keeps Horovod's own checks on call order working.

        def synchronize() -> None:
            try:
                finish()
            finally:
                optimizer._handles.clear()
                optimizer.set_backward_passes_per_step(optimizer.backward_passes_per_step)
            optimizer._synchronized = True

        def zero_grad() -> None:
            type(optimizer).zero_grad(optimizer)
            on_zero_grad()

        replaced = {
            "zero_grad": zero_grad,
            "synchronize": synchronize,
            "_allreduce_grad_async": start,
            "_groups": None,  # Buckets do their job.
        }
        return together([replace(optimizer, name, value) for name, value in replaced.items()])

    def before_accumulating(self, call: Callable[[Any], None]) -> Undo:
        """Call it before autograd adds to a parameter's gradient."""
        return together([node.register_prehook(call).remove for node in self.optimizer._grad_accs])

    def go_dense(self) -> None:
        """Have the stock wrapper do without the compression that it was given."""
        self.optimizer._compression = hvd.Compression.none


def watch(on_built: Callable[[Wrapper], None]) -> Undo:
    """Call `on_built` for each new `hvd.DistributedOptimizer`, until the undo."""

    def init(
        stock_init: Any, self: Any, groups: Any, named: Any, compression: Any, *options: Any
    ) -> None:
        named = None if named is None else list(named)
        stock_init(self, groups, named, compression, *options)
        try:
            on_built(Wrapper(self, named or [], compression))
        except BaseException:
            self._grad_accs.clear()  # Its hooks go with them, so the model can be wrapped again.
            raise

    classes = "_DistributedOptimizer", "_DistributedAdasumOptimizer"
    _require(stock, *classes)
    return together([intercept(getattr(stock, name), "__init__", init) for name in classes])


def name_every_collective() -> Undo:
    """Let a thread run collectives beside a script that does not name its own.

    Horovod names those by a count of all collectives, which the thread would advance at
    different moments on each rank.
    """

    def named(signature: inspect.Signature, start: Any, /, *args: Any, **kwargs: Any) -> int:
        given = signature.bind(*args, **kwargs).arguments
        ranks = given["process_set"].process_set_id
        if not given["name"]:
            _unnamed[ranks] += 1
            given["name"] = f"slimgrad_noname.{_unnamed[ranks]}"
        return start(**given)

    return together(
        [intercept(mpi_ops, name, partial(named, s)) for name, s in _signatures().items()]
    )


@cache
def _signatures() -> dict[str, inspect.Signature]:
    _require(mpi_ops, *_STARTS)
    return {name: inspect.signature(getattr(mpi_ops, name)) for name in _STARTS}


def restart_names() -> None:
    """After an elastic reset, count as the new ranks do."""
    _unnamed.clear()


def _require(owner: object, *names: str) -> None:
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ConfigError(
            f"Horovod {horovod.__version__} has no {', '.join(missing)}. hvd_compress supports "
            f"Horovod {_SUPPORTED}: run python -m hvd_compress.install"
        )
