"""nvcc compiles every kernel file, setup.py builds them when it should, and torch loads them."""

import os
import runpy
import shutil
import subprocess

import pytest
import torch
from torch.utils import cpp_extension

from torchsparsefix._primitives import backends
from torchsparsefix._primitives.schemas import SCHEMAS

from .emulation import KERNEL_FILES, ROOT, TORCH


@pytest.fixture(scope="module")
def setup_py():
    return runpy.run_path(str(ROOT / "setup.py"))


@pytest.mark.skipif(shutil.which("nvcc") is None, reason="nvcc is not on PATH")
@pytest.mark.parametrize("source", KERNEL_FILES, ids=lambda path: path.name)
def test_nvcc_compiles_without_a_warning(source, setup_py, tmp_path):
    flags = [*cpp_extension.COMMON_NVCC_FLAGS, *setup_py["NVCC_FLAGS"], "-std=c++20", "-arch=sm_90"]
    strict = ["-Werror=all-warnings", "-isystem", TORCH / "include"]
    command = ["nvcc", *flags, *strict, "-c", source, "-o", tmp_path / "kernels.o"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


OWN, FETCHED = "/env/torch/__init__.py", "/tmp/pip-build-env-x/overlay/torch/__init__.py"


@pytest.mark.parametrize(
    ("switch", "torch_cuda", "nvcc", "torch_file", "outcome"),
    [
        ("", "13.0", "13.1", OWN, True),
        ("", None, "13.0", OWN, False),
        ("", "13.0", None, OWN, False),
        ("", "12.8", "13.0", OWN, False),
        ("", "13.0", "13.0", FETCHED, False),
        ("0", "13.0", "13.0", OWN, False),
        ("1", "13.0", "13.0", FETCHED, True),
        ("1", None, "13.0", OWN, "not a CUDA build"),
        ("1", "13.0", None, OWN, "nvcc was not found"),
        ("1", "12.8", "13.0", OWN, "nvcc is from CUDA 13"),
        ("yes", "13.0", "13.0", OWN, "must be 0 or 1"),
    ],
)
def test_when_the_library_is_built(
    switch, torch_cuda, nvcc, torch_file, outcome, setup_py, tmp_path, monkeypatch
):
    if nvcc:
        script = tmp_path / "bin" / "nvcc"
        script.parent.mkdir()
        script.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {nvcc}, V{nvcc}.1'\n")
        script.chmod(0o755)
    monkeypatch.setenv("TORCHSPARSEFIX_CUDA", switch)
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", os.fspath(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    monkeypatch.setattr(torch, "__file__", torch_file)
    if isinstance(outcome, str):
        with pytest.raises(SystemExit, match=outcome):
            setup_py["wants_cuda"]()
    else:
        assert setup_py["wants_cuda"]() is outcome


@pytest.mark.skipif(not backends.is_native("cuda"), reason="needs CUDA torch and the CUDA library")
@pytest.mark.parametrize("name", SCHEMAS)
def test_our_kernel_is_under_the_cuda_key(name):
    table = torch._C._dispatch_dump(f"sparsefix::{name}").splitlines()
    assert any(line.startswith("CUDA:") and ".cu:" in line for line in table), table
