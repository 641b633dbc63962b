"""Finding the CUDA toolkit and the NCCL that Horovod is built with, beside a CUDA build of torch.

This module must import without Horovod.
"""

import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

_HOMES = "HOROVOD_CUDA_HOME", "CUDA_HOME", "CUDA_PATH"
_DEFAULT_HOME = "/usr/local/cuda"
_OPERATIONS = re.compile(
    r"HOROVOD_GPU_(OPERATIONS|ALLREDUCE|ALLGATHER|BROADCAST|ALLTOALL|REDUCESCATTER)"
)
_NCCL_PLACES = {"HOROVOD_NCCL_HOME", "HOROVOD_NCCL_INCLUDE", "HOROVOD_NCCL_LIB"}


class InstallError(Exception):
    """A failure whose message is all that the user needs."""


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str
    architectures: tuple[str, ...]


def find_toolkit(environ: Mapping[str, str], torch_cuda: str) -> Toolkit:
    """Return the toolkit that the user names, or else the one on the PATH or in its usual place."""
    major = torch_cuda.split(".")[0]
    advice = (
        f"Install the CUDA {major} toolkit and set CUDA_HOME to its folder, or set "
        "HOROVOD_WITHOUT_CUDA=1 for a Horovod that takes CPU tensors only."
    )
    if named := next((key for key in _HOMES if environ.get(key)), None):
        folders, place = f"{environ[named]}/bin", f"in {named}={environ[named]}"
    else:
        folders = f"{environ.get('PATH', '')}:{_DEFAULT_HOME}/bin"
        place = f"on the PATH or in {_DEFAULT_HOME}"
    nvcc = shutil.which("nvcc", path=folders)
    if nvcc is None:
        raise InstallError(
            f"torch is built for CUDA {torch_cuda}, but 'nvcc' was not found {place}. {advice}"
        )
    version = _ask(nvcc, r", V(\d[\d.]*)", "--version")[0]
    if version.split(".")[0] != major:
        raise InstallError(
            f"torch is built for CUDA {torch_cuda}, but {nvcc} is from CUDA {version}. {advice}"
        )
    # What is on the PATH is often a script outside the toolkit, which misleads torch's own guess.
    binaries = _ask(nvcc, r"_HERE_=(.+)", "--dryrun", "-E", "-x", "cu", "/dev/null")[0]
    architectures = _ask(nvcc, r"sm_(\d+)", "--list-gpu-code")
    return Toolkit(Path(binaries).resolve().parent, version, tuple(architectures))


def loaded_nccl() -> Path | None:
    """Return the NCCL library that importing torch has loaded, unless it is linked in or absent."""
    found = re.search(r"/.*/libnccl\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return Path(found[0]) if found else None


def cuda_settings(chosen: Mapping[str, str], toolkit: Toolkit, nccl: Path | None) -> dict[str, str]:
    """Return the `chosen` build variables, with those for CUDA and NCCL that they leave open."""
    listed = chosen.get("HOROVOD_BUILD_CUDA_CC_LIST", toolkit.architectures[0])
    if any(each.strip() not in toolkit.architectures for each in listed.split(",")):
        raise InstallError(
            f"HOROVOD_BUILD_CUDA_CC_LIST={listed}, but CUDA {toolkit.version} builds only for "
            f"{','.join(toolkit.architectures)}. Choose among those, or unset it for all of them."
        )
    settings = {**chosen, "HOROVOD_CUDA_HOME": str(toolkit.home)}
    if not any(map(_OPERATIONS.fullmatch, chosen)):
        settings["HOROVOD_GPU_OPERATIONS"] = "NCCL"
    if uses_nccl(settings) and not _NCCL_PLACES & chosen.keys():
        return _nccl_settings(nccl) | settings
    return settings


def uses_nccl(settings: Mapping[str, str]) -> bool:
    return any(value == "NCCL" for key, value in settings.items() if _OPERATIONS.fullmatch(key))


def _nccl_settings(library: Path | None) -> dict[str, str]:
    # A process loads one libnccl.so.2, so Horovod must be compiled against torch's.
    advice = (
        "Install NCCL with its headers and set HOROVOD_NCCL_HOME to its folder, or set "
        "HOROVOD_GPU_OPERATIONS to nothing, to send GPU tensors through the host."
    )
    if library is None:
        raise InstallError(f"this torch loads no NCCL library that Horovod could share. {advice}")
    # A wheel has lib/ beside include/, and Debian has lib/<architecture>/.
    homes = [home for home in library.parents[1:3] if (home / "include/nccl.h").is_file()]
    if not homes:
        raise InstallError(f"torch loads {library}, but its nccl.h was not found. {advice}")
    return {
        "HOROVOD_NCCL_HOME": str(homes[0]),
        "HOROVOD_NCCL_LIB": str(library.parent),
        "HOROVOD_NCCL_LINK": "SHARED",
    }


def _ask(nvcc: str, pattern: str, *options: str) -> list[str]:
    result = subprocess.run([nvcc, *options], capture_output=True, text=True, check=False)
    output = result.stdout + result.stderr
    if result.returncode or not (found := re.findall(pattern, output)):
        raise InstallError(
            f"`{nvcc} {' '.join(options)}` failed. Set CUDA_HOME to a working toolkit.\n{output}"
        )
    return found
