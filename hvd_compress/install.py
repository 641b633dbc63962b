"""Build Horovod for the installed torch: ``python -m hvd_compress.install``.

Horovod's last release is source only and asks for C++14, which torch's headers have outgrown.
This module must import without Horovod.
"""

import argparse
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from hvd_compress.toolkit import InstallError, cuda_settings, find_toolkit, loaded_nccl, uses_nccl

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
BUILD_PACKAGES = ("setuptools", "wheel", "cloudpickle", "psutil", "pyyaml", "cffi", "packaging")

# (file, old text, new text). Only build settings change; Horovod's code stays as released.
EDITS = (
    ("CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"),
    ("horovod/torch/CMakeLists.txt", "set(CMAKE_CXX_STANDARD 14)", "set(CMAKE_CXX_STANDARD 20)"),
    ("third_party/gloo/CMakeLists.txt", "-std=c++11", "-std=c++20"),
    # The folder's name is used as a pattern, so a "+" in it would misplace the library.
    (
        "cmake/Utilities.cmake",
        'string(REGEX REPLACE "${PROJECT_SOURCE_DIR}(/)?"',
        'string(REPLACE "${PROJECT_SOURCE_DIR}"',
    ),
    # Horovod counts on other headers to include these, which those of GCC 13 do not.
    ("CMakeLists.txt", "-pthread -fPIC", "-include string -include cstdint -pthread -fPIC"),
    # The same optimisation without debug symbols, which only slow the build.
    (
        "CMakeLists.txt",
        "project(horovod CXX)",
        'project(horovod CXX)\nset(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -DNDEBUG")',
    ),
)
CUDA_EDITS = (
    # The library of GCC 14 does not compile as C++11 under nvcc. CUDA 11 stops at C++17.
    (
        "horovod/common/ops/cuda/CMakeLists.txt",
        "set(CMAKE_CUDA_STANDARD 11)",
        "set(CMAKE_CUDA_STANDARD 17)",
    ),
    # The list of architectures would come from the nvcc on the PATH, which may be another one.
    ("cmake/build_utils.py", "in ['nvcc', cuda_nvcc]", "in [cuda_nvcc]"),
    # NCCL's wheel has no libnccl.so.
    ("cmake/Modules/FindNCCL.cmake", 'NCCL_LIBNAME "nccl"', 'NCCL_LIBNAME "libnccl.so.2"'),
)
# Horovod has no such switch: it builds for CUDA whenever torch has it and sees a toolkit.
WITHOUT_CUDA_EDITS = (
    (
        "cmake/Modules/FindPytorch.cmake",
        'string(TOUPPER "${Pytorch_CUDA}" Pytorch_CUDA)',
        "set(Pytorch_CUDA FALSE)",
    ),
    ("CMakeLists.txt", "if(CMAKE_CUDA_COMPILER)", "if(FALSE)"),
)

# Variables that change the wheel, unlike run-time ones such as HOROVOD_TIMELINE.
_BUILD_VARIABLE = re.compile(
    r"HOROVOD_(WITH_|WITHOUT_|GPU|CPU_OPERATIONS|NCCL_|CUDA_|ROCM_|RCCL_|MPICXX|BUILD_|DEBUG|ALLOW_)"
)
_PIP = (sys.executable, "-m", "pip")


@dataclass(frozen=True)
class Recipe:
    """All that makes one wheel differ from another, for one Python and torch."""

    settings: Mapping[str, str]
    edits: tuple[tuple[str, str, str], ...] = EDITS
    cuda: str | None = None  # The toolkit's version.

    def features(self) -> list[str]:
        """Return what Horovod must report as built in, beyond the CPU's collectives."""
        if self.cuda is None:
            return []
        return ["CUDA", "NCCL"] if uses_nccl(self.settings) else ["CUDA"]


def build_settings(environ: Mapping[str, str]) -> dict[str, str]:
    """Return Horovod's build variables: the user's, over defaults of torch and Gloo only."""
    chosen = {key: value for key, value in environ.items() if _BUILD_VARIABLE.match(key)}
    wanted = {"PYTORCH": True, "GLOO": True, "TENSORFLOW": False, "MXNET": False}
    wanted["MPI"] = "MPI" in chosen.values() or any(
        key in chosen for key in ("HOROVOD_MPICXX_SHOW", "HOROVOD_WITHOUT_GLOO")
    )
    for part, on in wanted.items():
        if not {f"HOROVOD_WITH_{part}", f"HOROVOD_WITHOUT_{part}"} & chosen.keys():
            chosen[f"HOROVOD_WITH_{part}" if on else f"HOROVOD_WITHOUT_{part}"] = "1"
    return chosen


def choose_recipe(environ: Mapping[str, str], torch_cuda: str | None) -> Recipe:
    """Build for CUDA and NCCL if torch is built for CUDA, unless the user says otherwise."""
    settings = build_settings(environ)
    without_cuda = settings.pop("HOROVOD_WITHOUT_CUDA", None) == "1"
    if torch_cuda is None:
        return Recipe(settings)
    if without_cuda:
        if asked := [key for key in settings if key.startswith("HOROVOD_GPU") and settings[key]]:
            raise InstallError(f"HOROVOD_WITHOUT_CUDA=1 contradicts {asked[0]}. Unset one of them.")
        return Recipe(settings, EDITS + WITHOUT_CUDA_EDITS)
    toolkit = find_toolkit(environ, torch_cuda)
    settings = cuda_settings(settings, toolkit, loaded_nccl())
    return Recipe(settings, EDITS + CUDA_EDITS, toolkit.version)


def cache_directory(recipe: Recipe, torch_version: str) -> Path:
    """Return the folder for the wheel of this Python, torch and recipe."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    steps = json.dumps([recipe.edits, sorted(recipe.settings.items())])
    digest = hashlib.sha256(steps.encode()).hexdigest()[:10]
    python = f"{sys.implementation.cache_tag}-{platform.machine()}"
    cuda = f"-cuda{recipe.cuda}" if recipe.cuda else ""
    return root / "slimgrad" / f"horovod-{VERSION}-{python}-torch{torch_version}{cuda}-{digest}"


def check_tools(environ: Mapping[str, str]) -> None:
    """Name every missing build tool at once."""
    compiler = shlex.split(environ.get("CXX") or "c++")[0]
    cmake = environ.get("HOROVOD_CMAKE") or "cmake"
    tools = {
        compiler: "a C++20 compiler (apt install g++, or set CXX)",
        cmake: "CMake 3.18 or newer (apt install cmake, or set HOROVOD_CMAKE)",
        "make": "make (apt install make)",
    }
    missing = [
        f"'{tool}' was not found: Horovod needs {advice}"
        for tool, advice in tools.items()
        if not shutil.which(tool, path=environ.get("PATH"))
    ]
    if missing:
        raise InstallError("\n".join(missing))


def unpack(archive: Path, folder: Path, recipe: Recipe) -> Path:
    """Check the release's hash, unpack it and apply the edits."""
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    if digest != SHA256:
        raise InstallError(
            f"{archive} is not Horovod {VERSION}'s source release: its SHA-256 is {digest}, "
            f"not {SHA256}. Download it again."
        )
    with tarfile.open(archive) as tar:
        tar.extraction_filter = getattr(tarfile, "data_filter", None)
        tar.extractall(folder)
    source = folder / f"horovod-{VERSION}"
    for name, old, new in recipe.edits:
        path = source / name
        path.write_text(path.read_text().replace(old, new))
    return source


def _say(text: str) -> None:
    print(f"hvd_compress.install: {text}", file=sys.stderr, flush=True)


def _pip(log: Path, *arguments: str | Path, env: Mapping[str, str] | None = None) -> None:
    """Run pip with its output in the log, and relay CMake's percentages."""
    started, shown = time.monotonic(), -5
    with (
        log.open("a") as file,
        subprocess.Popen(
            [*_PIP, *arguments],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            env=env,
        ) as process,
    ):
        for line in process.stdout or ():
            file.write(line)
            progress = re.match(r"\s*\[\s*(\d+)%\]", line)
            if progress and int(progress[1]) >= shown + 5:
                shown = int(progress[1])
                _say(f"compiling, {shown}% after {time.monotonic() - started:.0f} s")
    if process.returncode:
        lines = log.read_text().splitlines()
        causes = [line for line in lines if re.search(r"error:|CMake Error|Could NOT find", line)]
        excerpt = "\n".join([*causes[:8], "...", *lines[-8:]])
        raise InstallError(f"pip {arguments[0]} failed. From the log, {log}:\n{excerpt}")


def _download(folder: Path, log: Path) -> Path:
    # pip knows the user's mirror and proxy, and checks the hash before it runs setup.py.
    pinned = folder / "requirements.txt"
    pinned.write_text(f"horovod=={VERSION} --hash=sha256:{SHA256}\n")
    options = ("--no-deps", "--no-build-isolation", "--no-binary", "horovod")
    _pip(log, "download", *options, "--requirement", pinned, "--dest", folder)
    return folder / f"horovod-{VERSION}.tar.gz"


def _build(cache: Path, recipe: Recipe, archive: Path | None, log: Path) -> Path:
    settings = recipe.settings
    check_tools(os.environ)
    _pip(log, "install", *BUILD_PACKAGES)
    with tempfile.TemporaryDirectory(prefix="horovod-") as scratch:
        folder = Path(scratch)
        if archive is None:
            _say(f"fetching Horovod {VERSION}")
            archive = _download(folder, log)
        source = unpack(archive, folder, recipe)
        _say("building, for some minutes, with " + " ".join(map("=".join, settings.items())))
        env = {
            "MAKEFLAGS": f"-j{min(os.cpu_count() or 1, 8)}",
            "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the bundled Gloo without it.
            **os.environ,
            **settings,
        }
        if recipe.cuda:  # Horovod asks torch for the CUDA runtime, and torch reads only this.
            env["CUDA_HOME"] = settings["HOROVOD_CUDA_HOME"]
        options = ("--verbose", "--no-deps", "--no-build-isolation", "--no-cache-dir")
        _pip(log, "wheel", *options, "--wheel-dir", folder, source, env=env)
        wheel = next(folder.glob("horovod-*.whl"))
        # In two moves, so that an interrupted copy is never taken for a wheel.
        return shutil.copyfile(wheel, cache / "partial").replace(cache / wheel.name)


def _is_installed(wheel: Path) -> bool:
    try:
        origin = importlib.metadata.distribution("horovod").read_text("direct_url.json")
    except importlib.metadata.PackageNotFoundError:
        return False
    return bool(json.loads(origin or "{}").get("url") == wheel.resolve().as_uri())


def check_installed(features: list[str]) -> None:
    """Import Horovod in a new process, and ask it for the features that it was built for."""
    code = "import sys, horovod.torch as hvd; hvd.DistributedOptimizer; " + "".join(
        f"hvd.{name.lower()}_built() or sys.exit('It was built without {name}.'); "
        for name in features
    )
    probe = [sys.executable, "-c", code]
    result = subprocess.run(probe, capture_output=True, text=True, check=False)
    if result.returncode:
        raise InstallError(
            "the installed Horovod does not work. Run this again to rebuild it.\n"
            f"{result.stdout}{result.stderr}"
        )


def install(archive: Path | None = None, force: bool = False) -> None:
    """Install Horovod from the cached wheel, building that first if need be."""
    if importlib.util.find_spec("pip") is None:
        raise InstallError("this Python has no pip. Run `python -m ensurepip` first.")
    try:
        import torch
        from filelock import FileLock
    except ImportError as error:
        raise InstallError(f"{error}. Install torch and slimgrad first.") from error

    recipe = choose_recipe(os.environ, torch.version.cuda)
    target = f"torch {torch.__version__}, with {' and '.join(recipe.features()) or 'no CUDA'}"
    cache = cache_directory(recipe, torch.__version__)
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        wheel = None if force else next(cache.glob("horovod-*.whl"), None)
        if wheel and _is_installed(wheel):
            _say(f"Horovod {VERSION} is already installed for {target}")
            return
        log = cache / "build.log"
        log.write_text("")
        wheel = wheel or _build(cache, recipe, archive, log)
        _say(f"installing {wheel}")
        # Builds for different torch versions share a version number, so pip must be forced.
        _pip(log, "install", "--force-reinstall", "--no-deps", wheel)
        _pip(log, "install", wheel)
        try:
            check_installed(recipe.features())
        except InstallError:
            wheel.unlink()  # The next run would take it for done.
            raise
    _say(f"Horovod {VERSION} is ready for {target}")


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m hvd_compress.install",
        description=f"Build Horovod {VERSION} for the installed torch, and install it.",
        epilog="Beside a CUDA build of torch, it builds for CUDA and NCCL, unless "
        "HOROVOD_WITHOUT_CUDA=1 is set. Horovod's own build variables are honoured, such as "
        "HOROVOD_BUILD_CUDA_CC_LIST=80,90 and HOROVOD_WITH_MPI=1.",
    )
    parser.add_argument("--source", type=Path, help=f"a local horovod-{VERSION}.tar.gz")
    parser.add_argument("--force", action="store_true", help="rebuild even if a wheel is cached")
    args = parser.parse_args()
    try:
        install(args.source, args.force)
    except (InstallError, OSError) as error:
        sys.exit(f"hvd_compress.install: error: {error}")


if __name__ == "__main__":
    main()
