"""Installed outside the checkout, the package runs the example's job."""

import re
import shutil
import sys
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement

from tests.launch import ROOT, launcher, run

pytestmark = pytest.mark.slow

PIP = [sys.executable, "-m", "pip"]
OFFLINE = ["--no-deps", "--no-build-isolation", "--no-index"]


def succeed(command, **options):
    status, log = run(command, **options)
    assert status == 0, log
    return log


def test_the_installed_package_trains(tmp_path):
    """It is read-only, and three ranks meet its cold cache of kernels at once."""
    source, site, from_git = tmp_path / "source", tmp_path / "site", tmp_path / "from_git"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info")
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        succeed([*git, *command], cwd=source)
    succeed([*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, source])
    packages = {site: next(tmp_path.glob("slimgrad-*.whl")), from_git: f"git+{source.as_uri()}"}
    for target, package in packages.items():
        succeed([*PIP, "install", *OFFLINE, "--no-compile", "--target", target, package])
    files = contents(site)
    assert files == contents(from_git)
    assert {name.split("/")[0] for name in files} == {"slimgrad", "hvd_compress", "ds_plugins"}
    assert sum(name.endswith(("py.typed", "schema.json")) for name in files) == 4

    # Permissions do not stop root, but a file in the place of the folder does.
    (site / "slimgrad/kernels/cpu/__pycache__").touch()
    shutil.copy(ROOT / "examples/horovod/train.py", tmp_path)
    job = ["-m", "hvd_compress", "--compression", "topk", "train.py", "--epochs", "3"]
    env = {"PYTHONPATH": str(site), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    log = succeed([*launcher("horovod", 3), *job], cwd=tmp_path, **env)
    assert float(re.findall(r"test accuracy ([\d.]+)%", log)[-1]) > 85
    assert float(re.search(r"([\d.]+)x fewer bytes", log)[1]) > 80
    # The kernels were cached afresh, so it was this copy that ran.
    assert list((tmp_path / "cache").rglob("*.nbc"))


def contents(site):
    paths = (path for path in site.rglob("*") if path.is_file() and "-info" not in str(path))
    return {str(path.relative_to(site)): path.read_bytes() for path in paths}


@pytest.mark.parametrize(
    ("adapter", "other"), [("hvd_compress", "deepspeed"), ("ds_plugins", "horovod")]
)
def test_an_adapter_imports_only_its_own_engine(adapter, other):
    succeed([sys.executable, "-c", f"import sys, {adapter}; assert '{other}' not in sys.modules"])


def test_the_tested_triton_is_the_one_that_torch_pins():
    log = succeed([ROOT / "scripts/triton-pin", sys.executable, version("torch").split("+")[0]])
    assert version("triton") in Requirement(log.splitlines()[-1]).specifier


def test_the_core_imports_no_engine():
    code = "import sys, slimgrad; print({'horovod', 'deepspeed', 'numba'} & set(sys.modules))"
    assert succeed([sys.executable, "-c", code]) == "set()\n"
