"""Raw results as files. Those behind the docs' figures are in `published/`."""

import argparse
import json
import re
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

PUBLISHED, _UNPUBLISHED = (Path(__file__).with_name(name) for name in ("published", "results"))


def parser(module: str, description: str | None) -> argparse.ArgumentParser:
    """Its `records` is the folder for `save`."""
    made = argparse.ArgumentParser(f"python -m {module}", description=description)
    made.add_argument(
        "--publish",
        dest="records",
        action="store_const",
        const=PUBLISHED,
        default=_UNPUBLISHED,
        help="keep the raw results in benchmarks/published/, and not in benchmarks/results/",
    )
    return made


def machine() -> str:
    import torch  # Late, since some benchmarks start their process again.

    processor = re.search(r"model name\s*: (.*)|$", Path("/proc/cpuinfo").read_text())[1]
    return f"{processor}, {torch.backends.cpu.get_cpu_capability()}, torch {torch.__version__}"


def save(folder: Path, name: str, results: T) -> T:
    folder.mkdir(parents=True, exist_ok=True)
    record = {"machine": machine(), "results": results}
    (folder / f"{name}.json").write_text(json.dumps(record, indent=1) + "\n")
    return results


def load(name: str) -> Any:
    return json.loads((PUBLISHED / f"{name}.json").read_bytes())["results"]
