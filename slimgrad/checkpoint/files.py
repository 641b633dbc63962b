"""Writing and reading files of state."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import CDLL, c_size_t, c_void_p
from mmap import MADV_DONTNEED, PAGESIZE
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.serialization import config as serialization

from slimgrad.config.nesting import check_nesting
from slimgrad.errors import ConfigError

_PIECE = 1 << 20  # Bytes.
_FOLDER = 0x10  # A bit of a zip record's attributes.


def write(path: Path, content: dict[str, Any]) -> None:
    """Replace the file at once, so that a crash leaves the old one or the new one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        # A script may have turned the checksums off for its own files.
        checksummed = serialization.patch({"save.compute_crc32": True})  # type: ignore[attr-defined]
        with partial.open("wb") as file, checksummed:
            torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except (OSError, RuntimeError) as error:  # torch reports a full disk as the second.
        raise OSError(f"cannot write {path}: {error}") from error
    finally:
        partial.unlink(missing_ok=True)


def plain(value: Any) -> Any:
    """Return an optimizer's state in types that load safely. Schedules often leave NumPy's."""
    if isinstance(value, dict):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(plain, value))
    if isinstance(value, np.generic):
        return value.item()
    if (
        value is None
        or type(value) in (bool, int, float, str, torch.dtype)
        or torch.is_tensor(value)
    ):
        return value
    raise ConfigError(
        f"the optimizer's state holds a value of type {type(value).__name__}, which would not load "
        "safely. Keep only tensors, numbers and text in it."
    )


@contextmanager
def reading(
    path: Path, key: str, newest: int, advice: str = "", mmap: bool = False
) -> Iterator[dict[str, Any]]:
    """Give a file's content, which has `key`. Whatever fails inside is told with its name."""
    with naming(path, advice):
        with _opening(path):
            content = torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
        yield checked(content, key, newest)


class Mapped:
    """A file of `torch.save`, whose tensors stay on the disk until they are used."""

    def __init__(self, path: Path, weights_only: bool | None = True) -> None:
        self._storages = storages = list[Any]()  # They keep the mapping alive.

        def note(storage: Any, _: str) -> Any:
            storages.append(storage)
            return storage

        self.content = torch.load(path, note, weights_only=weights_only, mmap=True)
        spans = [(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages if s.nbytes()]
        start, stop = (min(spans)[0], max(spans)[1]) if spans else (0, 0)
        self._span = c_void_p(start - start % PAGESIZE), c_size_t(stop - start + start % PAGESIZE)

    def release(self) -> None:
        """Give back the memory of all that was read. It can be read again."""
        CDLL(None).madvise(*self._span, MADV_DONTNEED)


def mapped(path: Path) -> Mapped:
    with _opening(path):
        return Mapped(path)


@contextmanager
def _opening(path: Path) -> Iterator[None]:
    try:
        verify(path)
        yield
    except ConfigError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise ConfigError(f"{error.strerror}.") from error
    except Exception as error:  # A damaged file fails in many ways.
        raise ConfigError("it is cut short, or is not a file that slimgrad saved.") from error


@contextmanager
def naming(path: Path, advice: str = "") -> Iterator[None]:
    """Turn whatever fails inside into a ConfigError with the file's name."""
    try:
        yield
    except Exception as error:
        cause = error if isinstance(error, ConfigError) else f"it is damaged ({error!r})."
        raise ConfigError(f"cannot load {path}: {cause}{advice}") from error


def verify(path: Path) -> None:
    """Hold a file of `torch.save` to its checksums, which `torch.load` does not look at."""
    with zipfile.ZipFile(path) as archive:
        records = archive.infolist()
        if not any(record.CRC for record in records):  # Saved under set_crc32_options(False).
            return
        for record in records:
            if not _is_intact(archive, record):
                raise ConfigError(
                    f"it is damaged: {record.filename!r} fails its checksum. Load another copy."
                )


def _is_intact(archive: zipfile.ZipFile, record: zipfile.ZipInfo) -> bool:
    # torch would give unset memory for a folder, and map a packed record as it lies.
    if record.external_attr & _FOLDER or record.compress_type != zipfile.ZIP_STORED:
        return False
    try:
        with archive.open(record) as data:
            while data.read(_PIECE):
                pass
    except zipfile.BadZipFile:
        return False
    return True


def checked(content: Any, key: str, newest: int) -> dict[str, Any]:
    version = content.get("format") if isinstance(content, dict) else None
    if isinstance(version, int) and version > newest:
        raise ConfigError(f"it has format {version}, which is newer. Upgrade slimgrad.")
    if not isinstance(version, int) or key not in content:
        raise ConfigError("it is not a file that slimgrad saved for this call.")
    check_nesting(content, "it is damaged: it", " Load another copy.")
    return content
