"""Raw results as files. Those behind the docs' figures are in `published/`."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

DRIFT = "drift:lead=0,outer_rate=measured"  # A contender in several benchmarks.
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


def save(folder: Path, name: str, results: T, partial: bool = False) -> T:
    """`partial` results replace their own part of the file, and leave the rest."""
    path, record = folder / f"{name}.json", {"machine": machine(), "results": results}
    if partial and path.exists():
        old = json.loads(path.read_bytes())
        machines = dict.fromkeys([*old["machine"].split("; "), record["machine"]])
        record = {"machine": "; ".join(machines), "results": _merged(old["results"], results)}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")
    return results


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def load(name: str) -> Any:
    try:
        return json.loads((PUBLISHED / f"{name}.json").read_bytes())["results"]
    except (OSError, LookupError, ValueError) as error:
        module = name.replace(".", " --part ").replace("/", ".")
        command = f"python -m benchmarks.{module} --publish"
        sys.exit(f"{name}.json in {PUBLISHED} has no results ({error}). Run {command}")
