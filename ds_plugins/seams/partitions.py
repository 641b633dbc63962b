"""DeepSpeed's own files: who writes them, and loading those of another number of partitions."""

import math
import re
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from deepspeed.utils import groups

from ds_plugins.seams.backend import (
    Backend,
    Fragment,
    fragments_of,
    require,
    stage3_fragments,
)
from ds_plugins.seams.nodes import InsideNode
from slimgrad.checkpoint import files
from slimgrad.errors import ConfigError
from slimgrad.patching import replaced

_PARTITION = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_(optim|model)_states\.pt")
_FROZEN, _DATA_FIRST = "frozen_param_fragments", "use_data_before_expert_parallelism"

Sources = dict[str, list[tuple[int, Fragment]]]  # By parameter: each saved rank's range of it.


@contextmanager
def writing(backend: Backend, folder: Path, writes: bool, node_size: int) -> Iterator[None]:
    """Have this rank write its part of a node's files, or none."""
    engine, rank, size = backend.engine, dist.get_rank() % node_size, node_size
    with ExitStack() as stack:

        def pretend(owner: Any, **values: object) -> None:
            for name, value in values.items():
                stack.enter_context(replaced(owner, name, value))

        if isinstance(backend, InsideNode):  # Experts and stages each find their own writers.
            inside = backend.layout.inside
            rank, size = inside[""].rank(), inside[""].size()
            pretend(groups, _get_data_parallel_rank=lambda: rank)
            pretend(groups, _EXPERT_DATA_PARALLEL_GROUP=engine.expert_data_parallel_group)
            if engine.pipeline_parallelism:
                pretend(engine.grid, data_parallel_id=rank, data_parallel_size=size)
        if not writes:
            pretend(engine.checkpoint_engine, save=lambda *_, **__: None)
        own_model = rank == 0 or engine.zero_optimization_partition_weights()
        pretend(engine, save_non_zero_checkpoint=own_model)
        pretend(engine, save_zero_checkpoint=writes and backend.partitioned)
        yield
    for path in folder.iterdir() if writes and dist.get_rank() % node_size == 0 else ():
        # Under a tag that is used again, zero_to_fp32 would stumble over those of more ranks.
        if (found := _PARTITION.fullmatch(path.name)) and int(found[1]) >= size:
            path.unlink()


class Repartition:
    """This rank's part of a ZeRO checkpoint, cut anew if it has another number of partitions.

    Making it changes nothing. It keeps only the ranges that this rank needs.
    """

    def __init__(self, backend: Backend, folder: Path | None) -> None:
        self._backend, engine = backend, backend.engine
        self._optimizer: dict[str, Any] | None = None
        by_parts = engine.zero_optimization() and not engine.load_universal_checkpoint()
        if not (by_parts and folder and folder.is_dir()):
            return
        part = engine.checkpoint_mp_rank
        found = ((_PARTITION.fullmatch(path.name), path) for path in sorted(folder.iterdir()))
        self._paths = {(m[3], int(m[1])): path for m, path in found if m and int(m[2]) == part}
        if (model := folder / f"mp_rank_{part:02d}_model_states.pt").exists():  # Before stage 3.
            self._paths["model", 0] = model
        self._folder, self._stage3 = folder, engine.zero_optimization_partition_weights()
        self._size, self._rank = engine.seq_dp_world_size, engine.seq_data_parallel_group.rank()
        if not {("optim", 0), ("model", 0)} <= self._paths.keys():
            return
        first = self._read("model", 0)
        self._count = first["dp_world_size"]
        if self._count != self._size and first["mp_world_size"] == engine.mp_world_size:
            self._verify()
            self._convert()

    @contextmanager
    def loading(self) -> Iterator[None]:
        with ExitStack() as stack:
            for name, stand_in in self._stand_ins().items() if self._optimizer else ():
                stack.enter_context(replaced(self._backend.engine, name, stand_in))
            yield

    def _stand_ins(self) -> dict[str, Callable[..., Any]]:
        engine = self._backend.engine
        load_module, load_zero = engine.load_module_state_dict, engine._load_zero_checkpoint

        def load_partition(*args: Any, **kwargs: Any) -> Any:
            engine.loaded_checkpoint_dp_world_size = self._size
            return load_zero(*args, **kwargs)

        stand_ins: dict[str, Callable[..., Any]] = {
            "_load_zero_checkpoint": load_partition,
            "_get_all_zero_checkpoints": lambda *_: [self._optimizer] * self._size,
        }
        if self._stage3:  # Each rank has a file for the model too.
            models = sorted(self._folder.glob("zero_pp_rank_0_mp_rank_*_model_states.pt"))
            stand_ins["_get_all_ckpt_names"] = lambda *_: list(map(str, models))
            stand_ins["load_module_state_dict"] = lambda checkpoint, **options: load_module(
                checkpoint=checkpoint | {_FROZEN: self._frozen}, **options
            )
        return stand_ins

    def _convert(self) -> None:
        backend = self._backend
        require(backend.engine, "_get_all_ckpt_names", "_get_all_zero_checkpoints")
        saved = [self._read("optim", rank)["optimizer_state_dict"] for rank in range(self._count)]
        if ("fp32_flat_groups" in saved[0]) != self._stage3:
            raise ConfigError(f"{self._folder} is of another ZeRO stage. Resume at its own.")
        weights, base = "single_partition_of_fp32_groups", "base_optimizer_state"
        if self._stage3:
            weights, base = "fp32_flat_groups", "optimizer_state_dict"
            models = [self._read("model", rank) for rank in range(self._count)]
            self._frozen = self._cut_frozen(models)
            sources = self._sources_at_stage3(models[0]["param_shapes"])
        else:
            sources = self._sources(saved[0], self._read("model", 0))
        bases = [self._as_state_dict(each[base], each) for each in saved]
        masters = [torch.zeros_like(master, device="cpu") for master in backend.masters()]
        state: dict[int, dict[str, Any]] = defaultdict(dict)
        for p, own in backend.fragments().items():
            name = backend.engine.param_names[p]
            if sum(part.size for _, part in sources[name]) != getattr(p, "ds_numel", p.numel()):
                raise ConfigError(
                    f"{self._folder} does not hold '{name}' as a trained parameter of this size. "
                    "Resume with the same model, and freeze the same parameters."
                )
            for rank, part in sources[name]:
                flat, new = saved[rank][weights][part.master], state[own.master]
                _copy(flat, part, masters[own.master], own)
                for key, value in bases[rank]["state"].get(part.master, {}).items():
                    if (
                        not torch.is_tensor(value)
                        or value.numel() == 1 != len(flat)
                        or not value.dim()
                    ):
                        new[key] = value.clone() if torch.is_tensor(value) else value
                    elif value.dim() == 1 and len(value) >= len(flat):
                        if key not in new:
                            new[key] = value.new_zeros(len(masters[own.master]))
                        _copy(value, part, new[key], own)
                    else:
                        raise ConfigError(
                            f"the optimizer's '{key}' in {self._folder} cannot be partitioned "
                            "anew. Resume on the same ranks, with node_size=1."
                        )
        places = backend.master_groups()
        settings = [
            group | {"params": [i for i, place in enumerate(places) if place == index]}
            for index, group in enumerate(bases[0]["param_groups"])
        ]
        self._optimizer = saved[0] | {weights: masters}
        self._optimizer[base] = {"state": dict(state), "param_groups": settings}
        if padding := getattr(backend.optimizer, "round_robin_bit16_padding", None):
            self._optimizer["param_alignment_paddings"] = padding

    def _read(self, kind: str, rank: int) -> dict[str, Any]:
        if (path := self._paths.get((kind, rank))) is None:
            raise ConfigError(
                f"{self._folder} has {self._count} partitions and this run has {self._size}, so "
                f"all are needed, but the {kind}_states file of rank {rank} is missing. Copy it in."
            )
        with files.naming(path):
            # As DeepSpeed itself reads them: they hold its loss scaler.
            return torch.load(path, "cpu", weights_only=False, mmap=zipfile.is_zipfile(path))

    def _verify(self) -> None:
        """Each rank takes a share of the files. Only zips have checksums."""
        for path in filter(zipfile.is_zipfile, [*self._paths.values()][self._rank :: self._size]):
            with files.naming(path):
                files.verify(path)

    def _as_state_dict(self, base: Any, saved: dict[str, Any]) -> dict[str, Any]:
        if isinstance(base, dict):
            return base
        step = saved.get("base_optimizer_state_step")  # elastic_checkpoint saves no groups.
        held = self._backend.engine.basic_optimizer.param_groups
        settings = [group | ({} if step is None else {"step": step}) for group in held]
        return {"state": dict(enumerate(base)), "param_groups": settings}

    def _sources(self, first: dict[str, Any], model: dict[str, Any]) -> Sources:
        sources: Sources = defaultdict(list)
        shapes = model["param_shapes"]
        paddings = first.get("param_alignment_paddings") or [[]] * len(shapes)
        for master, group in enumerate(shapes):
            room = len(first["single_partition_of_fp32_groups"][master])
            if "zero_stage" in first:  # Unlike BF16_Optimizer, it saves no padding at the end.
                room += first["group_paddings"][master]
            sizes = [math.prod(shape) for shape in group.values()]
            for place, rank in enumerate(self._holders(first, model["ds_config"], master)):
                parts = fragments_of(sizes, paddings[master], master, room, place)
                for name, part in zip(group, parts, strict=True):
                    sources[name].append((rank, part))
        return sources

    def _holders(self, first: dict[str, Any], config: Any, master: int) -> range:
        """Give the saved ranks that had a flat group. For experts, it is one in every `ep_size`."""
        engine, partitions = self._backend.engine, self._backend.partitions()
        if not engine.has_moe_layers:
            return range(self._count)
        step = self._count / first["partition_count"][master]
        steps = [self._size / len(partition.shared) for partition in partitions[master:]]
        in_runs = config.get(_DATA_FIRST) or engine._config.use_data_before_expert_parallel_
        if in_runs or step % 1 or steps[:1] != [step]:
            raise ConfigError(
                f"the experts in {self._folder} cannot be partitioned anew. Resume with the ranks, "
                f"the nodes, the ep_size and the {_DATA_FIRST} that saved them."
            )
        return range(self._rank % int(step), self._count, int(step))

    def _sources_at_stage3(self, shapes: Any) -> Sources:
        sources: Sources = defaultdict(list)
        for master, group in enumerate(shapes):
            offset = 0
            for name, shape in group.items():
                parts = stage3_fragments(math.prod(shape), self._count, master, offset)
                sources[name] = list(enumerate(parts))
                offset += math.ceil(math.prod(shape) / self._count)
        return sources

    def _cut_frozen(self, models: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor] | None:
        if models[0].get(_FROZEN) is None:
            return None
        frozen = {}
        for name, shape in models[0]["frozen_param_shapes"].items():
            size = math.prod(shape)
            frozen[name] = models[0][_FROZEN][name].new_zeros(math.ceil(size / self._size))
            own = stage3_fragments(size, self._size)[self._rank]
            for model, part in zip(models, stage3_fragments(size, self._count), strict=True):
                _copy(model[_FROZEN][name], part, frozen[name], own)
        return frozen


def _copy(source: torch.Tensor, held: Fragment, target: torch.Tensor, wanted: Fragment) -> None:
    first = max(held.start, wanted.start)
    if (size := min(held.start + held.size, wanted.start + wanted.size) - first) > 0:
        overlap = source.detach().narrow(0, held.offset + first - held.start, size)
        target.narrow(0, wanted.offset + first - wanted.start, size).copy_(overlap)
