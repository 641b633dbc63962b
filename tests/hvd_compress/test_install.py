"""The installer. Its real build runs in scripts/setup, before these tests."""

import subprocess
import sys

import pytest

from hvd_compress import install
from tests.launch import BIN, run

INSTALL = [sys.executable, "-m", "hvd_compress.install"]


def test_the_default_build_is_torch_and_gloo():
    assert install.build_settings({"HOROVOD_TIMELINE": "x", "PATH": "y"}) == {
        "HOROVOD_WITH_PYTORCH": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_TENSORFLOW": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
    }


@pytest.mark.parametrize(
    ("variables", "mpi"),
    [
        ({"HOROVOD_GPU_OPERATIONS": "NCCL", "HOROVOD_NCCL_HOME": "/opt/nccl"}, False),
        ({"HOROVOD_WITH_MPI": "1"}, True),
        ({"HOROVOD_GPU_OPERATIONS": "MPI"}, True),
        ({"HOROVOD_WITHOUT_GLOO": "1"}, True),
    ],
)
def test_the_users_variables_win_and_get_a_wheel_of_their_own(variables, mpi):
    settings = install.build_settings(variables)
    assert variables.items() <= settings.items()
    assert ("HOROVOD_WITH_MPI" in settings, "HOROVOD_WITHOUT_MPI" in settings) == (mpi, not mpi)
    assert ("HOROVOD_WITH_GLOO" in settings) != ("HOROVOD_WITHOUT_GLOO" in settings)
    builds = [(settings, "2.13.0"), (settings, "2.14.0"), (install.build_settings({}), "2.13.0")]
    assert len({install.cache_directory(*build) for build in builds}) == 3


def test_missing_tools_are_named_before_anything_is_fetched(tmp_path):
    status, log = run(INSTALL, PATH=str(BIN), XDG_CACHE_HOME=str(tmp_path), CXX="")
    assert status == 1
    assert "'c++' was not found" in log
    assert "'cmake' was not found" in log
    assert "fetching" not in log
    assert "Traceback" not in log


def test_another_archive_is_refused(tmp_path):
    (archive := tmp_path / "horovod.tar.gz").write_bytes(b"something else")
    with pytest.raises(install.InstallError, match="SHA-256"):
        install.unpack(archive, tmp_path)


def test_a_second_run_builds_nothing():
    status, log = run(INSTALL)
    assert status == 0
    assert "already installed" in log


def test_without_horovod_the_import_names_the_installer_and_the_installer_starts(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    status, log = run([tmp_path / "bin/python", "-c", "import hvd_compress"])
    assert status == 1
    assert "Run: python -m hvd_compress.install" in log
    status, log = run([tmp_path / "bin/python", "-m", "hvd_compress.install"])
    assert status == 1
    assert (
        log
        == "hvd_compress.install: error: this Python has no pip. Run `python -m ensurepip` first.\n"
    )
