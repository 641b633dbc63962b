"""Refusing, before the engine is built, what would bypass compression or make it wrong."""

from collections.abc import Mapping
from typing import Any

from ds_plugins.config import ENTRY, Options
from slimgrad.config.settings import Spec, Whole
from slimgrad.errors import ConfigError
from slimgrad.methods.auto import SHARDED
from slimgrad.methods.registry import METHODS, check_over_nodes, method_type

INSTEAD = f"Use {SHARDED}, which measured best there with Adam, or auto."
_OWN_PATH = "it moves gradients or weights by a path of its own"

# A setting, the values that leave it off, and why it cannot be on.
_REFUSED: list[tuple[str, tuple[object, ...], str]] = [
    ("zero_optimization.zero_quantized_gradients", (False,), _OWN_PATH),
    ("zero_optimization.zero_quantized_weights", (False,), _OWN_PATH),
    ("zero_optimization.zero_hpz_partition_size", (0, 1), _OWN_PATH),
    ("zero_optimization.mics_shard_size", (-1, 0), _OWN_PATH),
    ("zero_optimization.zenflow", (False,), _OWN_PATH),
    ("zero_optimization.reflow", (False,), _OWN_PATH),
    ("zero_optimization.offload_optimizer.super_offload", (False,), _OWN_PATH),
    (
        "zero_optimization.offload_optimizer.ratio",
        (1,),
        "partial offload needs a GPU, and is untested",
    ),
    ("zero_optimization.offload_optimizer.device", ("cpu", "none"), "NVMe offload is untested"),
    ("zero_optimization.offload_param.device", ("cpu", "none"), "NVMe offload is untested"),
    ("compile.deepcompile", (False,), _OWN_PATH),
    ("hybrid_engine.enabled", (False,), _OWN_PATH),
    ("expert_parallel.enabled", (False,), _OWN_PATH),
    ("sparse_gradients", (False,), "top-k is sparse already"),
    ("amp.enabled", (False,), "Apex keeps its loss scale to itself"),
    ("sequence_parallel_size", (0, 1), "its gradients are summed over other groups"),
]


def refuse(reason: str) -> ConfigError:
    return ConfigError(f'"{ENTRY}": {reason}')


def check_config(config: Mapping[str, Any], spec: Spec, options: Options) -> None:
    for path, off, why in _REFUSED:
        value = _look_up(config, path)
        if value not in (None, {"enabled": False}, *off):
            raise refuse(f"{path}={value} cannot be used with it: {why}. Remove one of the two.")
    stage, method = _stage(config), method_type(spec)
    if (spec.node_size or 1) > 1:
        try:
            check_over_nodes(spec, whole_model=stage == 0)
        except ConfigError as error:
            raise refuse(
                f"at ZeRO stage {stage} with node_size={spec.node_size}, {error}"
            ) from None
    elif stage > 0 and spec.node_size and (why_not := method.why_not_sharded(spec)):
        raise refuse(
            f"at ZeRO stage {stage} each rank updates a slice of one model, "
            f"but {why_not}. {INSTEAD}"
        )
    if stage > 1 and _look_up(config, "managed_gradient_accumulation") is False:
        raise refuse(
            f"at ZeRO stage {stage}, managed_gradient_accumulation=false hides which backward pass "
            "is a step's last. Remove it, and call engine.set_gradient_accumulation_boundary."
        )
    if options.weights != "dense" and stage not in (1, 2):
        raise refuse(f"weights={options.weights} needs ZeRO stage 1 or 2, not {stage}. Remove it.")
    if not options.hold_gradients and stage < 2:
        raise refuse(f"hold_gradients=false saves nothing at ZeRO stage {stage}. Remove it.")
    able = ["auto", *(name for name, other in METHODS.items() if other.traits.absorbs)]
    if not options.hold_gradients and spec.method not in able:
        others = " or ".join(able)
        raise refuse(f"{spec.method} needs each step's whole gradient. Hold it, or use {others}.")


def _stage(config: Mapping[str, Any]) -> int:
    if config.get("zero_optimization") is True:  # DeepSpeed's short spelling of stage 1.
        return 1
    given = _look_up(config, "zero_optimization.stage") or 0
    try:
        return Whole(0, 3).parse(1 if given is True else given)
    except ValueError as error:
        raise ConfigError(f"zero_optimization.stage={given!r} is not allowed: {error}") from None


def _look_up(config: Any, path: str) -> Any:
    for key in path.split("."):
        config = config.get(key) if isinstance(config, Mapping) else None
    # DeepSpeed takes an "auto" that nobody has filled in for the default.
    return None if config == "auto" and path.startswith("zero_optimization.") else config
