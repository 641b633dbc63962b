"""What rank 0 logs at the start."""

from typing import Any

from slimgrad.drivers.driver import Context
from slimgrad.logs import log
from slimgrad.methods.method import Method, UpdateMethod


def announce(method: Method[Any, Any], context: Context, state_bytes: int) -> None:
    spec, buckets = method.spec, context.buckets
    total, dense = sum(b.size for b in buckets), sum(b.size for b in buckets if b.dense)
    whose = " of rank 0's shard" if context.inside else ""
    log.info(
        f"{spec} on {context.everyone.size} ranks: {total:,} entries{whose} in {len(buckets)} "
        f"bucket(s), {dense:,} excluded"
    )
    if context.unoptimized:
        log.warning(
            f"{sum(b.size for b in context.unoptimized):,} trained entries, such as "
            f"'{context.unoptimized[0].pieces[0].parameter.name}', are not in the optimizer. Their "
            "gradients travel dense until another one steps them. If none does, freeze them."
        )
    if context.inside or context.engine.nodes:
        what = "update" if isinstance(method, UpdateMethod) else "gradient"
        log.info(
            f"{context.meter.size} nodes of {spec.node_size} rank(s): only each shard's {what}, "
            f"as {spec.method} sends it, crosses between them. That costs "
            f"{state_bytes / 1e6:,.1f} MB on each rank"
        )


def announce_alone(context: Context) -> None:
    what = "node, so nothing is" if context.inside else "rank, so nothing is sent or"
    context.everyone.log.info(f"there is one {what} compressed")
