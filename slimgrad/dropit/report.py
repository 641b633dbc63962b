"""What a training step keeps in memory, with DropIT, with checkpointing and with neither."""

import inspect
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from slimgrad.dropit import ancestry, watch
from slimgrad.dropit.apply import DropIT
from slimgrad.dropit.checkpointing import checkpoint_blocks
from slimgrad.dropit.logits import Logits
from slimgrad.dropit.options import Options, parse_options
from slimgrad.dropit.peak import Meter
from slimgrad.errors import ConfigError

Forward = Callable[[], Any]


@dataclass(frozen=True, repr=False)
class MemoryReport:
    """Print it for a table. ``saved[column][layer type]`` and ``peak[column]`` are in bytes."""

    drop: float
    saved: dict[str, dict[str, int]]
    peak: dict[str, int] = field(default_factory=dict)

    def __repr__(self) -> str:
        def figures(title: str, ratio: str, sizes: list[int]) -> list[list[str]]:
            ratios = (f"{sizes[0] / size:.2f}x" if size and sizes[0] else "" for size in sizes)
            return [[title, *(f"{size / 1e6:,.3f}" for size in sizes)], [ratio, *ratios]]

        columns = self.saved.values()
        kinds = dict.fromkeys(kind for column in columns for kind in column)
        rows = [[f"MB, drop={self.drop:g}", *self.saved]]
        for kind in sorted(kinds, key=lambda kind: -self.saved["stock"].get(kind, 0)):
            rows.append([kind, *(f"{c.get(kind, 0) / 1e6:,.3f}" for c in columns)])
        rows += figures("total saved", "smaller by", [sum(c.values()) for c in columns])
        if self.peak:
            rows += figures("peak of a step", "lower by", list(self.peak.values()))
        first, *widths = (max(map(len, cells)) for cells in zip(*rows, strict=True))
        return "\n".join(
            "   ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows
        )


def memory_report(model: nn.Module, /, *inputs: Any, **keywords: Any) -> MemoryReport:
    """Measure a training step on ``model(*inputs, **keywords)``, under several settings.

    A dict of the model's keywords may stand for them. If `labels` is given to a model that takes
    none, the step's loss is their cross-entropy. `keep`, `lossless` and `quantize` have the other
    settings that `apply_dropit` was given, or else its defaults. Large activations are not really
    saved, so this works on a batch that does not fit. The model is left as it was.
    """
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule):
        raise ConfigError(
            f"memory_report: expected a module that is not scripted, got {type(model)}"
        )
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ConfigError("memory_report: the model has lazy layers. Run it once first.")
    inputs, keywords = tree_map_only(torch.Tensor, _apart, (inputs, keywords))
    forward, saved, peak = _forward(model, inputs, keywords), {}, {}
    obstacle = "its weights are sharded" if any(map(_is_sharded, model.parameters())) else ""
    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if not watch.watchers(model):
            stack.callback(DropIT(model, Options()).remove)
        chosen = next(w.policy.options for w in watch.watchers(model)) or Options()
        for column in ("stock", "keep", "lossless", "quantize", "auto", "checkpointing"):
            with ExitStack() as variant:
                if column == "checkpointing":
                    if not (undo := checkpoint_blocks(model)):
                        continue
                    variant.callback(undo)
                variant.enter_context(watch.changed(model, partial(_settings, column)))
                with _undisturbed(model):
                    saved[column] = count_saved(model, forward)
                try:
                    with _undisturbed(model):
                        peak[column] = 0 if obstacle else _peak(model, forward)
                except RuntimeError as error:
                    obstacle = f"its backward pass failed: {error}"
    if obstacle:
        warnings.warn(f"memory_report gives no peak for this model, since {obstacle}", stacklevel=2)
    return MemoryReport(chosen.drop, saved, {} if obstacle else peak)


def _settings(column: str, applied: Options) -> Options | None:
    if column == "auto":
        return replace(parse_options("auto"), exclude=applied.exclude, bits=applied.bits)
    return None if column in ("stock", "checkpointing") else replace(applied, other_layers=column)


def _apart(x: torch.Tensor) -> torch.Tensor:
    """The backward pass must not reach the script's own graph."""
    if not x.requires_grad:
        return x
    twin = x.detach().requires_grad_()
    if not ancestry.shows_gradient(x):
        ancestry.note_activation(twin)
    return twin


def _is_sharded(weights: nn.Parameter) -> bool:
    return hasattr(weights, "ds_id") or hasattr(weights, "device_mesh")


def _forward(model: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Forward:
    inner, kinds = model, inspect.Parameter
    while True:  # A wrapper, such as DDP, passes everything on.
        parameters = inspect.signature(inner.forward).parameters
        names = {
            k
            for k, p in parameters.items()
            if p.kind not in (kinds.VAR_POSITIONAL, kinds.VAR_KEYWORD)
        }
        if names or len(children := list(inner.children())) != 1:
            break
        (inner,) = children
    takes_any = any(p.kind is kinds.VAR_KEYWORD for p in parameters.values())
    # A dict with other keys is a batch that the model takes whole.
    batch = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], Mapping) else {}
    if batch.keys() & names and (takes_any or batch.keys() <= names | {"labels"}):
        inputs, keywords = (), {**batch, **keywords}
    if "labels" not in keywords or "labels" in names:
        return partial(model, *inputs, **keywords)
    labels = keywords["labels"] if takes_any else keywords.pop("labels")

    def with_loss() -> Any:
        ends = _ends(output := model(*inputs, **keywords))
        if not ends or not (logits := ends[0]).dim():
            return output
        if logits.shape[:-1] == labels.shape:
            return nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
        return nn.functional.cross_entropy(logits, labels)

    return with_loss


def _ends(output: Any) -> list[torch.Tensor]:
    """Return the losses, or else all results that have a gradient."""
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    ends = tree_leaves(output if loss is None else loss)
    ends = [x for x in ends if isinstance(x, torch.Tensor) and x.requires_grad]
    return [x for x in ends if not x.dim()] or ends


def count_saved(model: nn.Module, forward: Forward) -> dict[str, int]:
    """Count each storage once, for the type of module that saves it first. Weights are free."""
    weights = (*model.parameters(), *model.buffers())
    seen = weakref.WeakSet(x.untyped_storage() for x in weights if x.layout is torch.strided)
    counts: Counter[str] = Counter()
    running = ["loss"]

    def count(x: torch.Tensor) -> None:
        if x.layout is not torch.strided or isinstance(x, nn.Parameter | Logits) or not x.numel():
            return
        if x.untyped_storage() not in seen:
            seen.add(x.untyped_storage())
            counts[running[-1]] += x.untyped_storage().nbytes()

    def refuse(_: None) -> torch.Tensor:
        raise ConfigError("memory_report cannot follow a forward pass that takes gradients itself")

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as stack:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):
                enter = module.register_forward_pre_hook
                stack.enter_context(enter(lambda m, _: running.append(type(m).__name__)))
                stack.enter_context(module.register_forward_hook(leave))
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, refuse):
            forward()
    return dict(+counts)


def _peak(model: nn.Module, forward: Forward) -> int:
    """It is above the weights, their gradients and the batch. The output lives to the end."""
    with _stand_ins(model), torch.enable_grad(), Meter() as meter:
        with meter.hollow():
            output = forward()
        torch.clear_autocast_cache()  # As on leaving autocast.
        ends = _ends(output)
        with torch.autocast(ends[0].device.type if ends else "cpu", enabled=False):
            torch.autograd.backward(ends, [*map(torch.ones_like, ends)])
    return meter.peak


@contextmanager
def _stand_ins(model: nn.Module) -> Iterator[None]:
    """Use twins of the parameters, which have no engine's hooks, and keep no gradient."""
    twins = {p: nn.Parameter(p.detach()) for p in model.parameters() if p.requires_grad}
    for twin in twins.values():
        twin.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    places = [
        (m, name, p) for m in model.modules() for name, p in m._parameters.items() if p in twins
    ]
    try:
        for module, name, weights in places:
            setattr(module, name, twins[weights])
        yield
    finally:
        for module, name, weights in places:
            setattr(module, name, weights)


@contextmanager
def _undisturbed(model: nn.Module) -> Iterator[None]:
    """Train, and put back the modes, the random streams, and buffers such as BatchNorm's."""
    buffers = [(m, n, b, b.clone()) for m in model.modules() for n, b in m.named_buffers("", False)]
    modes = {module: module.training for module in model.modules()}
    gpus = {p.device for p in model.parameters() if p.is_cuda}
    try:
        with torch.random.fork_rng(gpus):
            if not model.training:  # In a model that trains, a frozen part stays frozen.
                for module in modes:
                    module.training = True
            yield
    finally:
        torch.clear_autocast_cache()
        for module, mode in modes.items():
            module.training = mode
        for module, name, buffer, before in buffers:
            setattr(module, name, buffer)
            buffer.data.copy_(before)
