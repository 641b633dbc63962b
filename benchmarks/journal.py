"""Running many measurements side by side, with every result kept on disk as it arrives."""

import json
import multiprocessing
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any

from tqdm import tqdm

Result = dict[str, Any]


class Journal:
    """A run is a tuple of plain values. An interrupted benchmark resumes from the file.

    Without `measure`, it is only read.
    """

    def __init__(
        self, path: Path, measure: Callable[..., Result] | None = None, workers: int = 1
    ) -> None:
        self._path, self._measure, self._workers = path, measure, workers
        self._cut_at: int | None = None  # The last whole record's end, if the file's is ragged.
        try:
            self.results = self._read() if path.exists() else {}
        except (OSError, TypeError, ValueError) as error:
            sys.exit(f"{path} is no journal of runs ({error}). Name one, or a new file.")

    def _read(self) -> dict[tuple, Result]:
        lines = self._path.read_bytes().splitlines(keepends=True)
        if lines and lines[-1].startswith(b"[") and not lines[-1].endswith(b"\n"):
            if not lines[-1].endswith(b"}]"):  # If it does, an editor took only the line's end.
                lines.pop()
            self._cut_at = len(b"".join(lines).rstrip())
        return {
            tuple(run): dict(result) for run, result in map(json.loads, filter(bytes.strip, lines))
        }

    def complete(self, runs: list[tuple], bar: tqdm) -> None:
        missing = [run for run in dict.fromkeys(runs) if run not in self.results]
        bar.update(len(runs) - len(missing))
        if not missing:
            return
        if self._measure is None:
            sys.exit(f"{self._path} lacks {missing[0]}. The benchmark of that name adds it.")
        pool = ProcessPoolExecutor(self._workers, multiprocessing.get_context("spawn"))
        try:
            futures = {pool.submit(self._measure, run): run for run in missing}
            for future in as_completed(futures):
                run = futures[future]
                self.results[run] = future.result()
                self._record(run)
                bar.update()
        finally:
            pool.shutdown(cancel_futures=True)

    def _record(self, run: tuple) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a") as file:
            if self._cut_at is not None:
                file.truncate(self._cut_at)
                file.write("\n" if self._cut_at else "")
                self._cut_at = None
            print(json.dumps([run, self.results[run]]), file=file)
