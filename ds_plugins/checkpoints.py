"""Carrying each rank's state in DeepSpeed's checkpoints, as one more file for each rank."""

import functools
import inspect
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ds_plugins.reduction import Reduction
from slimgrad.checkpoint import files
from slimgrad.checkpoint.resizing import hand_out
from slimgrad.comm.agreement import on_all_ranks
from slimgrad.comm.transport import TorchTransport
from slimgrad.errors import ConfigError

log = logging.getLogger("slimgrad")

FORMAT = 1
_PATTERN = "slimgrad_rank_*.pt"


def carry_state(engine: Any, reduction: Reduction, on_load: Callable[[], None]) -> None:
    stock_save, stock_load = engine.save_checkpoint, engine.load_checkpoint
    everywhere = functools.partial(on_all_ranks, TorchTransport(), engine.device)

    @functools.wraps(stock_save)  # Trainer reads the signature.
    def save_checkpoint(*args: Any, **kwargs: Any) -> Any:
        given = _arguments(stock_save, args, kwargs)
        if given["save_dir"]:
            reduction.average()
            tag = f"global_step{engine.global_steps}" if given["tag"] is None else given["tag"]
            # First, so that `latest` never names a checkpoint without it.
            everywhere(lambda: _write(Path(given["save_dir"], str(tag)), reduction))
        return stock_save(*args, **kwargs)

    @functools.wraps(stock_load)
    def load_checkpoint(*args: Any, **kwargs: Any) -> Any:
        given = _arguments(stock_load, args, kwargs)
        resuming = given["load_optimizer_states"] and not given["load_module_only"]
        folder = _folder(Path(given["load_dir"]), given["tag"]) if resuming else None
        saved = everywhere(lambda: _read(folder, reduction))
        reduction.average()
        result = stock_load(*args, **kwargs)
        if result[0] is not None:
            on_load()
            for team, synchronizer in reduction.synchronizers.items():
                synchronizer.restore(saved["teams"][team] if saved else None)
            if saved and saved["optimizer"] is not None:
                reduction.optimizer.load_state_dict(saved["optimizer"])
            if not saved and dist.get_rank() == 0:
                cause = (
                    f"{folder} holds no state of slimgrad"
                    if resuming
                    else "weights were loaded alone"
                )
                log.warning(f"{cause}, so the residuals start from zero")
        return result

    engine.save_checkpoint, engine.load_checkpoint = save_checkpoint, load_checkpoint


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


def _folder(root: Path, tag: object) -> Path | None:
    if tag is None and (root / "latest").is_file():
        tag = (root / "latest").read_text().strip()
    return None if tag is None else root / str(tag)


def _file(folder: Path, rank: int) -> Path:
    return folder / _PATTERN.replace("*", str(rank))


def _write(folder: Path, reduction: Reduction) -> None:
    states = {
        team: synchronizer.state_dict() for team, synchronizer in reduction.synchronizers.items()
    }
    optimizer = next(iter(reduction.synchronizers.values())).own_optimizer()
    content = {"format": FORMAT, "teams": states, "optimizer": optimizer}
    files.write(_file(folder, dist.get_rank()), content)


def _read(folder: Path | None, reduction: Reduction) -> dict[str, Any] | None:
    if folder is None or not any(folder.glob(_PATTERN)):
        return None
    synchronizers, rank, world = reduction.synchronizers, dist.get_rank(), dist.get_world_size()

    def read(rank: int, any_rank: bool) -> dict[str, Any]:
        advice = f" To resume with zero residuals, remove {_PATTERN} there."
        with files.reading(_file(folder, rank), "teams", FORMAT, advice) as saved:
            if saved["teams"].keys() != synchronizers.keys():
                raise ConfigError("it was saved with other groups of experts.")
            teams = {
                team: synchronizer.check_state(saved["teams"][team], any_rank)
                for team, synchronizer in synchronizers.items()
            }
            return {"teams": teams, "optimizer": saved["optimizer"]}

    # With pipelines or experts, there is no telling which files belong together.
    if synchronizers.keys() != {""} or synchronizers[""].meter.size != world:
        return read(rank, False)
    # Nodes need not share a disk, so a rank's own file is asked first.
    asked = rank if _file(folder, rank).exists() else 0
    first = read(asked, True)
    if (before := first["teams"][""].ranks) == world:
        return first if first["teams"][""].rank == rank else read(rank, False)
    states = (read(other, True)["teams"][""] for other in range(before))
    return {
        "teams": {"": hand_out(synchronizers[""].pool(states), rank, world)},
        "optimizer": None,
    }
