"""An engine with no optimizer, such as a reference model or a teacher. It cannot train."""

from typing import Any, NoReturn

import torch.distributed as dist

from ds_plugins.seams.edits import Edits
from ds_plugins.seams.splits import Layout
from ds_plugins.support import refuse
from slimgrad.comm.nodes import job_groups
from slimgrad.logs import on_first


def keep_inside(engine: Any, layout: Layout | None) -> Edits | None:
    """`layout` says that stage 3 has partitioned it inside each node. Hold the result."""
    if any(p.requires_grad for p in engine.module.parameters()):
        on_first(dist.get_rank()).warning(
            "an engine has no optimizer, so nothing of it is compressed. To train it, give one in "
            "the configuration or to initialize. Otherwise freeze its model to silence this."
        )
    if not layout:
        return None
    engine.save_checkpoint = engine.load_checkpoint = _refuse_checkpoints
    return Edits(engine, layout.inside[""], job_groups(layout.node_size)[1])


def _refuse_checkpoints(*_: Any, **__: Any) -> NoReturn:
    raise refuse(
        "an engine with no optimizer is partitioned inside each node, and has no checkpoints. "
        "Load its weights before initialize, and save them with save_16bit_model."
    )
