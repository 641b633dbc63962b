"""The folder in which --state keeps one model's states. docs/runners.md describes it."""

import contextlib
import re
import shutil
from pathlib import Path
from typing import Any

from slimgrad.checkpoint import files

FORMAT = 3

_ASIDE = "aside"
_ENTRY = re.compile(r"run-(\d+)-step-(\d+)")
_FILE = re.compile(r"rank-(\d+)-of-(\d+)\.pt")


class StateFolder:
    """An entry is a folder, for one step of one run. Ranks may share it, or each have their own.

    Those that saw the script save add a mark, whose name is the fingerprint of the weights.
    """

    def __init__(self, root: Path, rank: int, ranks: int, keep: int) -> None:
        self.root, self._keep = root, keep
        self._own = f"rank-{rank}-of-{ranks}.pt"

    def entries(self) -> dict[str, Path]:
        """Give them by name, with the other models': a restart may skip a script's first model."""
        roots = (root for root in self.root.parent.glob("model-*") if self._is_kin(root))
        return {
            f"{root.name}/{path.name}": path
            for root in roots
            for path in _entries(root / _ASIDE) + _entries(root)
        }

    def owns(self, name: str) -> bool:
        return name.split("/")[0] == self.root.name

    def _is_kin(self, root: Path) -> bool:
        """Say whether it is of the same ranks."""
        return root.name.split("-")[2:] == self.root.name.split("-")[2:]

    def marks(self, entry: Path) -> list[str]:
        return [path.name.removeprefix("weights-") for path in entry.glob("weights-*")]

    def own_file(self, entry: Path) -> Path | None:
        return entry / self._own if (entry / self._own).is_file() else None

    def all_files(self, entry: Path) -> list[Path]:
        """Return every rank's file in order, or none if any is missing."""
        found = [match for path in entry.iterdir() if (match := _FILE.fullmatch(path.name))]
        whole = found and all(int(match[2]) == len(found) for match in found)
        return [entry / match[0] for match in sorted(found, key=lambda m: int(m[1])) if whole]

    def mark(self, name: str, fingerprint: str) -> Path:
        (self.root / name).mkdir(parents=True, exist_ok=True)
        (path := self.root / name / f"weights-{fingerprint}").touch()
        return path

    def write(self, name: str, content: dict[str, Any]) -> None:
        files.write(self.root / name / self._own, {"format": FORMAT, **content})

    def prune(self, folder: str = "") -> None:
        for entry in _entries(self.root / folder)[: -self._keep]:
            self.discard(entry)

    def discard(self, entry: Path) -> None:
        shutil.rmtree(entry, ignore_errors=True)  # Another rank may be at it too.

    def set_aside(self) -> Path:
        """Move all entries to where later saves do not push them out."""
        for entry in _entries(self.root):
            (self.root / _ASIDE).mkdir(exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                entry.rename(self.root / _ASIDE / entry.name)
        self.prune(_ASIDE)
        return self.root / _ASIDE


def entry_name(run: int, step: int) -> str:
    return f"run-{run}-step-{step}"


def order_of(name: str) -> tuple[int, int]:
    """Return an entry's run and step."""
    run, step = re.findall(r"\d+", name)[-2:]
    return int(run), int(step)


def read(path: Path) -> dict[str, Any]:
    with files.reading(path, "state", FORMAT, " Delete its folder to start without it.") as content:
        return content


def _entries(folder: Path) -> list[Path]:
    found = (path for path in folder.glob("run-*") if _ENTRY.fullmatch(path.name))
    return sorted(found, key=lambda path: order_of(path.name))
