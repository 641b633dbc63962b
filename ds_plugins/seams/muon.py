"""DeepSpeed's Muon under ZeRO, which makes a gradient orthogonal before its optimizer gets it."""

from functools import partial
from typing import Any

from ds_plugins.seams.backend import Backend
from ds_plugins.support import refuse
from slimgrad.config.settings import Spec
from slimgrad.optimizer.ensemble import Optimizers
from slimgrad.optimizer.momentum import MomentumCap


def is_in_zero(backend: Backend) -> bool:
    return backend.partitioned and "muon" in type(backend.engine.basic_optimizer).__name__.lower()


def check_engine(backend: Backend) -> None:
    if not backend.nodes:
        raise refuse(
            "Muon needs whole matrices, and ranks receive slices. Give node_size, so that ZeRO "
            "stays inside each node, or use stage 0."
        )
    if not type(backend.engine.basic_optimizer).__module__.startswith("deepspeed."):
        raise refuse(
            "ZeRO hands its optimizer flat slices, and only DeepSpeed's own Muon can take those. "
            'Give "optimizer": {"type": "Muon"} in the configuration, or use stage 0.'
        )


def attach(backend: Backend, spec: Spec) -> None:
    """ZeRO reads the momentum outside the optimizer's step, so the cap must hold there too."""
    if spec.method not in ("drift", "local_steps") or spec.warmup_steps:
        raise refuse(
            "ZeRO runs Muon on each node's own gradient, so the nodes can only share its steps. "
            "Use auto or local_steps, with no warmup_steps or common_gradients."
        )
    zero, basic = backend.optimizer, backend.engine.basic_optimizer
    cap = MomentumCap(Optimizers(basic), warns=False)
    cap.follow(spec)

    def capped(stock: Any, *args: Any, **kwargs: Any) -> Any:
        cap.lower(basic)
        try:
            return stock(*args, **kwargs)
        finally:
            cap.put_back()

    def momentum() -> float:
        return next(group["momentum"] for group in basic.param_groups if group["use_muon"])

    if hasattr(zero, "get_flat_partition"):  # Stages 1 and 2, at the end of backward.
        backend.patch(zero, get_flat_partition=partial(capped, zero.get_flat_partition))
    if getattr(zero, "muon_beta", None):  # Stage 3 reads it once.
        backend.patch(zero, muon_beta=capped(momentum))
