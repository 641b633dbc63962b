"""The folder in which --state keeps one model's states. docs/guides/resuming.md describes it."""

import contextlib
import glob
import re
import shutil
import socket
import zlib
from pathlib import Path
from typing import Any

from slimgrad.checkpoint import files

FORMAT = 3

_ASIDE = "aside"
_ENTRY = re.compile(r"run-(\d+)-step-(\d+)")
_FILE = re.compile(r"rank-(\d+)-of-(\d+)\.pt")


class StateFolder:
    """An entry is a folder, for one step of one run. Ranks may share it, or each have their own.

    Those that know that the script has saved add a mark, named by the fingerprint of the weights.
    """

    def __init__(self, root: Path, rank: int, ranks: int, keep: int) -> None:
        self.root, self._keep = root, keep
        self._rank, self._ranks = rank, ranks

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
        """Another rank may be discarding the entry, at which `Path.glob` would raise."""
        return [name.removeprefix("weights-") for name in glob.glob("weights-*", root_dir=entry)]

    def file(self, entry: Path, rank: int, ranks: int) -> Path:
        return entry / f"rank-{rank}-of-{ranks}.pt"

    def files(self, entry: Path) -> tuple[int, list[int], list[int]]:
        """Return how many ranks there were, whose files are here, and which this host wrote."""
        found = [match for path in entry.iterdir() if (match := _FILE.fullmatch(path.name))]
        ranks = max((int(match[2]) for match in found), default=0)
        here = sorted(int(match[1]) for match in found if int(match[1]) < int(match[2]) == ranks)
        return ranks, here, [rank for rank in here if (entry / _host_mark(rank)).exists()]

    def mark(self, name: str, fingerprint: str) -> Path:
        (self.root / name).mkdir(parents=True, exist_ok=True)
        (path := self.root / name / f"weights-{fingerprint}").touch()
        return path

    def write(self, name: str, content: dict[str, Any]) -> None:
        entry = self.root / name
        files.write(self.file(entry, self._rank, self._ranks), {"format": FORMAT, **content})
        (entry / _host_mark(self._rank)).touch()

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


def _host_mark(rank: int) -> str:
    return f"host-{zlib.crc32(socket.gethostname().encode()):08x}-was-{rank}"


def _entries(folder: Path) -> list[Path]:
    found = (path for path in folder.glob("run-*") if _ENTRY.fullmatch(path.name))
    return sorted(found, key=lambda path: order_of(path.name))
