"""The tables, from each part's raw results."""

from statistics import mean, median, stdev
from typing import Any

from benchmarks.harness import markdown
from benchmarks.nodes.jobs import APART, LOCAL, OURS, STOCK, THRIFTY

# The targets: at least so many times fewer bytes, and at most so much slower than nodes apart.
FEWER_BYTES, SLOWER, SLOWER_WHEN_FAR = {"fp32": 100, "bf16": 50}, 1.25, 1.1

Found = dict[str, Any]  # By the kind of job.


def _traffic(found: Found) -> str:
    rows = []
    for kind, dtypes in found.items():
        for dtype, got in dtypes.items():
            sizes = f"{got[STOCK] / 1e6:.1f}", f"{got[OURS] / 1e6:.2f}"
            ratios = got[STOCK] / got[OURS], got["dense_bytes"] / got["bytes_sent"]
            rows.append(
                [kind, dtype, *sizes, *(f"{x:.0f}x" for x in (*ratios, FEWER_BYTES[dtype]))]
            )
    head = ["engine", "type", "stock, MB", "`auto`, MB", "fewer bytes", "by `stats()`", "target"]
    return markdown(head, rows)


def _memory(found: Found) -> str:
    keys = {"added": "added to the peak, MB", "allowed": "target"}
    rows = [[kind, *(f"{got[key] / 1e6:.0f}" for key in keys)] for kind, got in found.items()]
    return markdown(["engine", *keys.values()], rows)


def _steps(found: Found) -> str:
    rows = []
    for kind, dtypes in found.items():
        for dtype, got in dtypes.items():
            ways = STOCK, THRIFTY, APART, OURS
            times = (f"{median(got[way]):.2f}" if way in got else "" for way in ways)
            ratio = median(ours / apart for ours, apart in zip(got[OURS], got[APART], strict=True))
            rows.append([kind, dtype, *times, f"{ratio:.2f}", f"≤ {SLOWER}"])
    times = [f"{way}, s" for way in ("stock", "thrifty", "apart", "`auto`")]
    return markdown(["engine", "type", *times, "`auto` over apart", "target"], rows)


def _far(found: Found) -> str:
    rows = []
    for kind, got in found.items():
        ratios = [ours / apart for ours, apart in zip(got[LOCAL], got[APART], strict=True)]
        times = (f"{median(got[way]):.2f}" for way in (APART, LOCAL))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append([kind, *times, f"{median(ratios):.2f}", spread, f"≤ {SLOWER_WHEN_FAR}"])
    return markdown(["engine", "apart, s", "`local_steps`, s", "ratio", "by round", "target"], rows)


def _loss(found: Found) -> str:
    rows = [[kind, f"{mean(seeds):.3f} ± {stdev(seeds):.3f}"] for kind, seeds in found.items()]
    return markdown(["`auto` on real ranks", "test loss"], rows)


TABLES = {"bytes": _traffic, "memory": _memory, "steps": _steps, "far": _far, "loss": _loss}
