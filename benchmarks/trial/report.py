"""The table."""

from typing import Any

from benchmarks.harness import markdown

_ROWS = {
    "stock": "stock",
    "stock with hybrid sharding": "hybrid",
    "fp16": "`fp16`",
    "auto": "`auto`",
    "local_steps": "`local_steps`",
    "local_steps:period=10,delay=3": "the same, `delay=3`",
}


def draw(found: dict[str, Any]) -> dict[str, str]:
    """A cell has the real run's seconds, and how far the trial was from them."""
    lines = []
    for job, links in found.items():
        for link, rows in links.items():
            cells = {
                _bare(name): f"{real:.2f} s, {said / real - 1:+.0%}"
                for name, (said, real) in rows.items()
            }
            lines.append([job, link, *(cells.get(name, "") for name in _ROWS)])
    return {"errors": markdown(["engine", "link", *_ROWS.values()], lines)}


def _bare(name: str) -> str:
    return name.partition("node_size=")[0].rstrip(":,")
