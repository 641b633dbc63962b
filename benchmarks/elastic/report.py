"""The table."""

from typing import Any

from benchmarks.harness import markdown


def draw(found: dict[str, dict[str, Any]]) -> dict[str, str]:
    rows = [
        [
            engine,
            f"`{spec}`",
            ", ".join(f"{x:.3f}" for x in got["unbroken"]),
            f"{got['broken']:.3f}",
        ]
        for engine, specs in found.items()
        for spec, got in specs.items()
    ]
    return {"loss": markdown(["engine", "spec", "unbroken, by seed", "broken, first seed"], rows)}
