"""The objects that go to ``hvd.DistributedOptimizer(..., compression=)``."""

import functools
import weakref
from collections.abc import Mapping
from typing import Any, ClassVar, NoReturn

import horovod.torch as hvd
import torch
from horovod.torch.compression import Compressor

from hvd_compress import seam
from hvd_compress.adapter import Adapter, check_supported
from slimgrad.checkpoint.format import Checkpoint
from slimgrad.config.parsing import SpecLike
from slimgrad.config.settings import Spec
from slimgrad.errors import ConfigError
from slimgrad.integrations.handle import Handle
from slimgrad.logs import log
from slimgrad.methods.method import Averaging
from slimgrad.methods.registry import method_type, parse_spec
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.patching import Undo, replace, together
from slimgrad.synchronizer import Synchronizer


class Compression(Handle, Compressor):
    """One method, and its state, for one optimizer."""

    def __init__(self, spec: SpecLike, optimizer: torch.optim.Optimizer) -> None:
        usage = "Call TopK(optimizer, density=0.01) or from_spec(spec, optimizer)"
        optimizers = Optimizers(optimizer, usage)
        if len(optimizers.members) > 1:
            raise ConfigError("Horovod wraps each optimizer by itself: make a compression for each")
        super().__init__()
        self._spec = parse_spec(spec)
        method_type(self._spec)(self._spec, optimizers)  # It may refuse the optimizer.
        self._adapter: Adapter | None = None
        self._early_state: Mapping[str, Any] | None = None
        self._await_wrapper()

    def __getstate__(self) -> dict[str, Any]:
        """A copy is a new compression with the same spec, for an optimizer of its own."""
        return {"spec": self._spec, "state": self._early_state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__init__()
        self._spec, self._early_state, self._adapter = state["spec"], state["state"], None
        self._await_wrapper()

    def _await_wrapper(self) -> None:
        """Horovod tells a compression nothing, so its constructor is watched until it has run."""
        undo = seam.watch(functools.partial(_on_given, weakref.ref(self)))
        self._unwrapped = weakref.finalize(self, undo)
        self._installed.callback(self._unwrapped)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what this rank saved. Call it on every rank, between steps."""
        if self._synchronizer or self._last_stats:
            super().load_state_dict(state)
        else:  # Parameters get their names from the wrapper.
            self._early_state = Checkpoint.from_dict(state).to_dict()

    def _check_between_steps(self) -> None:
        if self._adapter and self._synchronizer:
            in_step = self._adapter.in_backward or self._synchronizer.step.reduced
            if in_step and isinstance(self._synchronizer.method, Averaging):
                raise RuntimeError(
                    "the replicas cannot be averaged in the middle of a step; "
                    "do it after optimizer.step() and before the next backward()"
                )

    def remove(self) -> None:
        """Go back to stock Horovod, with no compression. Call it on every rank, between steps."""
        if self._adapter and self._adapter.in_backward:
            raise RuntimeError(
                "slimgrad cannot be removed while gradients are in flight; "
                "do it after optimizer.step() and before the next backward()"
            )
        super().remove()
        self._adapter = None

    def compress(self, tensor: torch.Tensor) -> NoReturn:
        raise ConfigError(
            f"{self._spec.method} keeps state for one optimizer's parameters, so it works only as "
            "hvd.DistributedOptimizer(optimizer, compression=...), not on a single tensor. For "
            "further optimizers, make one for each"
        )

    def decompress(self, tensor: torch.Tensor, ctx: object) -> NoReturn:
        self.compress(tensor)

    def _refreshed(self) -> Synchronizer:
        if self._adapter:
            self._adapter.refresh()
        return self._attached()

    def _attached(self) -> Synchronizer:
        if self._adapter is None and self._last_stats is None:
            raise RuntimeError(
                "there is no state on this rank: pass this object to hvd.DistributedOptimizer first"
            )
        return super()._attached()

    def _attach(self, wrapper: seam.Wrapper, spec: Spec) -> None:
        if not self._unwrapped.alive:
            raise ConfigError("this compression already serves an optimizer; make one for each")
        check_supported(wrapper)
        self._spec = spec
        if issubclass(method_type(spec), Averaging):  # Also on ranks outside the process set.
            self._installed.callback(seam.name_every_collective())
        if wrapper.optimizer.process_set.included():
            self._adapter = Adapter(spec, wrapper, self._installed)
            self._synchronizer = self._adapter.synchronizer
        self._unwrapped()
        if wrapper.compression is self:
            self._installed.callback(wrapper.go_dense)
        if self._adapter and self._early_state is not None:
            self.load_state_dict(self._early_state)
            self._early_state = None


class _OneMethod(Compression):
    """The keywords are the keys of the method's spec."""

    _method: ClassVar[str]

    def __init__(self, optimizer: torch.optim.Optimizer, **settings: Any) -> None:
        if "method" in settings:
            raise ConfigError(
                f"{self._method}: the class sets the method; to choose one, use from_spec"
            )
        super().__init__({"method": self._method, **settings}, optimizer)


class TopK(_OneMethod):
    """Error-feedback top-k. The keywords are the keys of the ``topk`` spec."""

    _method = "topk"


class Drift(_OneMethod):
    """Top-k of each rank's own steps. The keywords are the keys of the ``drift`` spec."""

    _method = "drift"


class Threshold(_OneMethod):
    """The error-feedback hard threshold. The keywords are the keys of the ``threshold`` spec."""

    _method = "threshold"


class LIEC(_OneMethod):
    """LIEC-SGD. The keywords are the keys of the ``liec`` spec."""

    _method = "liec"


class MomentumDelta(_OneMethod):
    """Momentum-delta coding. The keywords are the keys of the ``momentum_delta`` spec."""

    _method = "momentum_delta"


class CSER(_OneMethod):
    """Error reset with partial synchronisation. The keywords are the keys of the ``cser`` spec."""

    _method = "cser"


class SignSGD(_OneMethod):
    """signSGD with majority vote. The keywords are the keys of the ``signsgd`` spec."""

    _method = "signsgd"


class CO3(_OneMethod):
    """Small floats, entropy-coded. The keywords are the keys of the ``co3`` spec."""

    _method = "co3"


def from_spec(spec: SpecLike, optimizer: torch.optim.Optimizer) -> Compression:
    """Make the compression that a spec describes, such as ``"topk:density=0.01"``."""
    return Compression(spec, optimizer)


class Override:
    """The spec of a --compression flag, which replaces whatever the script passes."""

    spec: Spec | None = None
    used = False

    @classmethod
    def set(cls, spec: Spec) -> Undo:
        undos = [seam.watch(_override)] if cls.spec is None else []
        return together([*undos, replace(cls, "spec", spec)])


def _on_given(compression: weakref.ref[Compression], wrapper: seam.Wrapper) -> None:
    if Override.spec is None and (given := compression()) is wrapper.compression and given:
        given._attach(wrapper, given._spec)


def _override(wrapper: seam.Wrapper) -> None:
    given, spec = wrapper.compression, Override.spec
    assert spec is not None
    Override.used = True
    own = given._spec if isinstance(given, Compression) else given
    if own not in (spec, hvd.Compression.none) and hvd.rank() == 0:
        shown = getattr(own, "__name__", own)
        log.warning(f"--compression {spec} overrides the script's compression={shown}")
    # The script's own object is kept, so that its stats() and state_dict() tell the truth.
    if not isinstance(given, Compression):
        given = Compression(spec, wrapper.optimizer)
    given._attach(wrapper, spec)
