"""The installer. Its real build runs in scripts/setup, before these tests."""

import subprocess
import sys

import pytest

from hvd_compress import install, toolkit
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
    recipe = install.choose_recipe(variables, None)
    builds = [(recipe, "2.13.0"), (recipe, "2.14.0"), (install.choose_recipe({}, None), "2.13.0")]
    assert len({install.cache_directory(*build) for build in builds}) == 3


def make_toolkit(home, version="13.0.88"):
    """Write an nvcc that answers the installer's three questions as CUDA 13's does."""
    (nvcc := home / "bin/nvcc").parent.mkdir(parents=True, exist_ok=True)
    nvcc.write_text(f"""#!/bin/sh
case $1 in
--version) echo 'Cuda compilation tools, release {version[:4]}, V{version}' ;;
--dryrun) echo '#$ _HERE_={nvcc.parent}' >&2 ;;
--list-gpu-code) printf 'sm_75\\nsm_90\\nsm_100\\n' ;;
esac
""")
    nvcc.chmod(0o755)
    return nvcc


@pytest.fixture
def cuda(tmp_path, monkeypatch):
    """The variables of a user with a toolkit on the PATH, whose torch loads NCCL from a wheel."""
    for name in "lib/libnccl.so.2", "include/nccl.h":
        (path := tmp_path / "nccl" / name).parent.mkdir(parents=True)
        path.touch()
    monkeypatch.setattr(install, "loaded_nccl", lambda: tmp_path / "nccl/lib/libnccl.so.2")
    monkeypatch.setattr(toolkit, "_DEFAULT_HOME", str(tmp_path / "usual"))
    (wrapper := tmp_path / "nvcc").write_text(
        f'#!/bin/sh\nexec {make_toolkit(tmp_path / "cuda")} "$@"'
    )
    wrapper.chmod(0o755)
    return {"PATH": str(tmp_path)}


def test_a_cuda_torch_gets_cuda_and_the_nccl_that_it_loads(cuda, tmp_path):
    recipe = install.choose_recipe(cuda, "13.0")
    assert recipe.features() == ["CUDA", "NCCL"]
    assert recipe.settings == install.build_settings({}) | {
        "HOROVOD_CUDA_HOME": str(tmp_path / "cuda"),
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_NCCL_HOME": str(tmp_path / "nccl"),
        "HOROVOD_NCCL_LIB": str(tmp_path / "nccl/lib"),
        "HOROVOD_NCCL_LINK": "SHARED",
    }
    assert set(install.CUDA_EDITS) < set(recipe.edits)
    assert install.choose_recipe(cuda, None) == install.Recipe(install.build_settings({}))


def test_the_named_toolkit_comes_first_and_the_usual_place_last(cuda, tmp_path):
    make_toolkit(tmp_path / "usual")
    make_toolkit(tmp_path / "named")
    environments = cuda | {"CUDA_HOME": str(tmp_path / "named")}, cuda, {}
    homes = [toolkit.find_toolkit(each, "13.0").home.name for each in environments]
    assert homes == ["named", "cuda", "usual"]


@pytest.mark.parametrize(
    ("variables", "features"),
    [
        ({"HOROVOD_GPU_OPERATIONS": ""}, ["CUDA"]),
        ({"HOROVOD_GPU_OPERATIONS": "MPI"}, ["CUDA"]),
        ({"HOROVOD_GPU_ALLREDUCE": "NCCL", "HOROVOD_NCCL_HOME": "/opt/nccl"}, ["CUDA", "NCCL"]),
    ],
)
def test_the_users_choice_of_collectives_wins(cuda, tmp_path, variables, features):
    recipe = install.choose_recipe(cuda | variables, "13.0")
    home = {"HOROVOD_CUDA_HOME": str(tmp_path / "cuda")}
    assert recipe.settings == install.build_settings(variables) | home
    assert recipe.features() == features


def test_a_build_without_cuda_must_be_asked_for_and_needs_no_toolkit(cuda):
    recipe = install.choose_recipe({"HOROVOD_WITHOUT_CUDA": "1"}, "13.0")
    assert recipe.features() == []
    assert set(install.WITHOUT_CUDA_EDITS) < set(recipe.edits)
    with pytest.raises(install.InstallError, match=r"'nvcc' was not found.*WITHOUT_CUDA=1"):
        install.choose_recipe({}, "13.0")


def test_no_other_build_passes_for_that_of_this_toolkit(cuda, tmp_path):
    recipes = [
        install.choose_recipe(cuda, None),  # What earlier releases built beside a CUDA torch.
        install.choose_recipe(cuda | {"HOROVOD_WITHOUT_CUDA": "1"}, "13.0"),
        install.choose_recipe(cuda, "13.0"),
    ]
    make_toolkit(tmp_path / "cuda", "13.1.80")
    recipes.append(install.choose_recipe(cuda, "13.0"))
    assert len({install.cache_directory(recipe, "2.13.0+cu130") for recipe in recipes}) == 4


@pytest.mark.parametrize(
    ("variables", "torch_cuda", "message"),
    [
        ({"CUDA_HOME": "/nowhere"}, "13.0", "not found in CUDA_HOME=/nowhere"),
        ({}, "12.8", r"is from CUDA 13\.0\.88\. Install the CUDA 12 toolkit"),
        ({"HOROVOD_BUILD_CUDA_CC_LIST": "70,90"}, "13.0", "builds only for 75,90,100"),
        ({"HOROVOD_WITHOUT_CUDA": "1", "HOROVOD_GPU_OPERATIONS": "NCCL"}, "13.0", "contradicts"),
    ],
)
def test_what_cannot_be_built_is_refused(cuda, variables, torch_cuda, message):
    with pytest.raises(install.InstallError, match=message):
        install.choose_recipe(cuda | variables, torch_cuda)


def test_missing_parts_of_cuda_and_nccl_are_named(cuda, tmp_path, monkeypatch):
    (tmp_path / "nccl/include/nccl.h").unlink()
    with pytest.raises(install.InstallError, match=r"nccl\.h was not found.*HOROVOD_NCCL_HOME"):
        install.choose_recipe(cuda, "13.0")
    monkeypatch.setattr(install, "loaded_nccl", lambda: None)
    with pytest.raises(install.InstallError, match=r"loads no NCCL.*HOROVOD_NCCL_HOME"):
        install.choose_recipe(cuda, "13.0")
    (tmp_path / "cuda/bin/nvcc").unlink()
    with pytest.raises(install.InstallError, match="--version` failed"):
        install.choose_recipe(cuda, "13.0")


def test_the_installed_horovod_is_asked_what_it_was_built_with():
    with pytest.raises(install.InstallError, match="built without DDL"):
        install.check_installed(["Gloo", "DDL"])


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
        install.unpack(archive, tmp_path, install.Recipe({}))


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
