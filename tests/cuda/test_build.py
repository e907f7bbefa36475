"""nvcc compiles every kernel file, the build includes them when it should, and torch loads them."""

import runpy
import shutil
import site
import sys

import pytest
import setuptools
import torch
from setuptools.errors import CompileError

from build_helpers import backend, cuda_library, environment
from torchsparsefix._primitives.schemas import SCHEMAS

from .devices import CUDA_LIBRARY
from .emulation import KERNEL_FILES, ROOT


@pytest.mark.sampled(2)
@pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is not on PATH")
@pytest.mark.parametrize("source", KERNEL_FILES, ids=lambda path: path.name)
def test_nvcc_compiles_without_a_warning(source, tmp_path):
    # The host's half is what the emulation compiles.
    flags = [*cuda_library.NVCC_FLAGS, "-arch=sm_90", "-Werror=all-warnings", "-cubin"]
    cuda_library.run("nvcc", *flags, source, "-o", tmp_path / "kernels.cubin")


def write_nvcc(path, release):
    """An nvcc that tells its version, and fails at anything else."""
    path.parent.mkdir(parents=True)
    path.write_text(
        f"#!/bin/sh\necho 'tools, release {release}, V{release}.1'\ntest $1 = --version\n"
    )
    path.chmod(0o755)


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up what an isolated build sees. `torch_for` is "cpu", a version of CUDA, or None."""

    def set_up(switch, torch_for, driver, nvcc, version="2.13.0"):
        if torch_for:
            cuda = None if torch_for == "cpu" else torch_for
            (tmp_path / "site/torch").mkdir(parents=True)
            text = f"__version__ = {version!r}\ncuda: Optional[str] = {cuda!r}\n"
            (tmp_path / "site/torch/version.py").write_text(text)
        if nvcc:
            write_nvcc(tmp_path / "bin/nvcc", nvcc)
        monkeypatch.setenv("TORCHSPARSEFIX_CUDA", switch)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setattr(environment, "driver_cuda", lambda: driver)
        monkeypatch.setattr(environment, "sys", type(sys)("sys"))
        vars(environment.sys).update(path=[tmp_path / "pip-build-env-x"], maxsize=sys.maxsize)
        monkeypatch.setattr(site, "ENABLE_USER_SITE", False)
        monkeypatch.setattr(site, "getsitepackages", lambda: [tmp_path / "site"])

    return set_up


TORCH, TOOLKIT = "torch>=2.10", environment.PYPI_TOOLKIT


@pytest.mark.parametrize(
    ("switch", "torch_for", "driver", "nvcc", "wanted", "fetched"),
    [
        ("", "cpu", 13, "13.0", False, []),
        ("", "cpu", 13, None, False, []),
        ("", "13.0", 0, "13.1", True, []),
        ("", "13.0", 13, "12.4", True, []),
        ("", "13.2", 0, None, True, [f"{TOOLKIT}==13.2.*"]),
        ("", "13.0", 13, "11.8", True, [f"{TOOLKIT}==13.0.*"]),
        ("", "12.8", 13, None, True, [f"{TOOLKIT}==13.0.*"]),
        ("", "12.8", 12, None, True, []),
        ("", None, 0, "13.0", False, [TORCH]),
        ("", None, 13, None, True, [TORCH, f"{TOOLKIT}==13.*"]),
        ("0", "13.0", 13, None, False, []),
        ("1", "cpu", 0, None, True, [f"{TOOLKIT}==13.0.*"]),
    ],
)
def test_what_a_build_makes_and_fetches(switch, torch_for, driver, nvcc, wanted, fetched, machine):
    machine(switch, torch_for, driver, nvcc)
    assert bool(environment.newest_cuda()) is wanted
    assert backend.get_requires_for_build_wheel() == fetched


def test_a_torch_that_is_too_old_is_not_built_against(machine):
    machine("", "12.6", 0, None, version="2.9.1")
    assert backend.get_requires_for_build_wheel() == [TORCH]


def test_the_switch_is_0_or_1(machine):
    machine("yes", "13.0", 13, "13.0")
    with pytest.raises(SystemExit, match="must be 0 or 1"):
        environment.newest_cuda()


def test_an_nvcc_too_new_for_the_driver_is_not_used(machine, tmp_path):
    machine("", "12.8", 12, "13.0")
    with pytest.raises(CompileError, match="no nvcc suits CUDA 12"):
        cuda_library.obtain_nvcc(tmp_path)


def test_the_nvcc_that_pip_fetched_is_used(machine, tmp_path):
    machine("", "13.0", 13, None)
    fetched = environment.pypi_nvcc(tmp_path / "pip-build-env-x")
    write_nvcc(fetched, "13.0")
    assert cuda_library.obtain_nvcc(tmp_path) == fetched


def test_a_build_without_isolation_fetches_nvcc_into_its_own_folder(machine, tmp_path, monkeypatch):
    machine("", "13.0", 13, None)
    commands = []
    monkeypatch.setattr(cuda_library, "run", lambda *command: commands.append(command[-3:]))
    assert cuda_library.obtain_nvcc(tmp_path) == environment.pypi_nvcc(tmp_path)
    assert commands == [("--target", tmp_path, f"{TOOLKIT}==13.0.*")]


def build_cuda_extension(folder):
    setup_py = runpy.run_path("setup.py")
    distribution = setuptools.Distribution({"ext_modules": setup_py["extensions"]()[1:]})
    command = setup_py["Build"](distribution)
    command.build_lib, command.build_temp = str(folder / "lib"), str(folder / "temp")
    command.ensure_finalized()
    command.run()


def test_a_failed_compile_stops_only_a_build_that_asked_for_cuda(machine, tmp_path, monkeypatch):
    machine("", "13.0", 13, "13.0")
    monkeypatch.chdir(ROOT)
    stale = tmp_path / "lib/torchsparsefix/_cuda.abi3.so"
    stale.parent.mkdir(parents=True)
    stale.touch()
    build_cuda_extension(tmp_path)
    assert not stale.exists()
    monkeypatch.setenv("TORCHSPARSEFIX_CUDA", "1")
    with pytest.raises(CompileError, match="-c cuda/"):
        build_cuda_extension(tmp_path)


def test_the_list_of_architectures_is_obeyed(monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.0;9.0+PTX")
    codes = {flag.split("code=")[-1] for flag in cuda_library.architecture_flags()}
    assert codes == {"sm_80", "sm_90", "compute_90"}


@pytest.mark.skipif(
    not (torch.version.cuda and CUDA_LIBRARY), reason="needs a CUDA torch and the CUDA library"
)
@pytest.mark.parametrize("name", SCHEMAS)
def test_our_kernel_is_under_the_cuda_key(name):
    table = torch._C._dispatch_dump(f"sparsefix::{name}").splitlines()
    assert any(line.startswith("CUDA") and ".cu:" in line for line in table), table
