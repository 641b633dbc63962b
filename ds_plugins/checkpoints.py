"""Carrying each rank's state in DeepSpeed's checkpoints, as one more file for each rank."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ds_plugins.reduction import Reduction
from ds_plugins.seams.backend import Backend
from ds_plugins.seams.partitions import Repartition, writing
from ds_plugins.states import PATTERN, States
from slimgrad.checkpoint import saves
from slimgrad.checkpoint.disks import Disks
from slimgrad.comm.transport import TorchTransport
from slimgrad.logs import log


def carry_state(backend: Backend, reduction: Reduction) -> None:
    engine = backend.engine
    stock_save, stock_load = engine.save_checkpoint, engine.load_checkpoint
    disks = Disks(TorchTransport(), engine.device)
    states = States(backend, reduction, disks)

    @functools.wraps(stock_save)  # Trainer reads the signature.
    @saves.unnoticed()  # --state need not keep a second copy.
    def save_checkpoint(*args: Any, **kwargs: Any) -> Any:
        given = _arguments(stock_save, args, kwargs)
        rank, node_size = dist.get_rank(), reduction.node_size
        if not given["save_dir"]:
            return stock_save(**given)
        reduction.average()
        reduction.join_moments()
        tag = f"global_step{engine.global_steps}" if given["tag"] is None else str(given["tag"])
        folder = Path(given["save_dir"], tag)
        states.write(folder)  # First, so that `latest` never names a checkpoint without it.
        if not reduction.has_nodes:
            return stock_save(**given)
        # Nodes have the same weights and file names, so on each disk the first node writes.
        writes = rank == min(r for r in disks.sharing(folder) if r % node_size == rank % node_size)
        with writing(backend, folder, writes, node_size):
            result = stock_save(**given)
        names_it = writes and given["save_latest"] and rank > 0 and rank % node_size == 0
        disks.everywhere(lambda: _write_latest(Path(given["save_dir"]), tag) if names_it else None)
        return result

    @functools.wraps(stock_load)
    def load_checkpoint(*args: Any, **kwargs: Any) -> Any:
        given = _arguments(stock_load, args, kwargs)
        root = Path(given["load_dir"])
        if given["tag"] is None:
            latest = root / ("latest_universal" if engine.load_universal_checkpoint() else "latest")
            tags = disks.gather(latest.read_text().strip() if latest.is_file() else None)
            given["tag"] = next(filter(None, tags), None)  # Stock writes it on the first host only.
        folder = None if given["tag"] is None else root / str(given["tag"])
        # Before stage 3, the weights are in a file of their own.
        needs_masters = (
            not given["load_module_only"] or engine.zero_optimization_partition_weights()
        )
        unwanted = [PATTERN] if needs_masters else [PATTERN, "*_optim_states.pt"]
        if folder and reduction.has_nodes:
            disks.fetch(folder, lambda _, name: not any(map(Path(name).match, unwanted)))
        resuming = given["load_optimizer_states"] and not given["load_module_only"]
        saved = states.read(folder) if folder and resuming else None
        partitions = disks.everywhere(
            lambda: Repartition(backend, folder if needs_masters else None)
        )
        reduction.average()
        with partitions.loading():
            result = stock_load(**given)
        if result[0] is not None:
            backend.forget()
            states.restore(saved)
            if not saved and dist.get_rank() == 0:
                absent = f"{folder} holds no state of slimgrad that this run can use"
                cause = absent if resuming else "weights were loaded alone"
                log.warning(f"{cause}, so the residuals start from zero")
        return result

    backend.patch(engine, save_checkpoint=save_checkpoint, load_checkpoint=load_checkpoint)


def _arguments(function: Callable[..., Any], args: Any, kwargs: Any) -> dict[str, Any]:
    call = inspect.signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call.arguments


def _write_latest(root: Path, tag: str) -> None:
    (partial := root / ".latest.partial").write_text(tag)
    partial.replace(root / "latest")
