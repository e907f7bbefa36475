"""An installation whose native library could not be built is slower, and just as right."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.xdist_group("no_compiler")


def run_python(folder, *arguments, **variables):
    environment = os.environ | {"PYTHONPATH": str(folder), "TORCHSPARSEFIX_CUDA": "0"} | variables
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("source")
    for name in ("torchsparsefix", "csrc", "build_helpers"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def wheel(source):
    code = "from build_helpers import backend; backend.build_wheel('dist')"
    done = run_python(source, "-c", code, CXX="false")
    assert done.returncode == 0, done.stderr
    return next((source / "dist").glob("*.whl"))


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    folder = tmp_path_factory.mktemp("installed")
    zipfile.ZipFile(wheel).extractall(folder)
    return folder


def test_the_wheel_is_for_every_python_and_has_every_module(wheel):
    assert wheel.name.split("-")[2:4] == ["py3", "none"]
    modules = {path.relative_to(ROOT).as_posix() for path in ROOT.glob("torchsparsefix/**/*.py")}
    assert modules <= set(zipfile.ZipFile(wheel).namelist())


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("hook", "variables"), [("build_editable", {}), ("build_wheel", {"CIBUILDWHEEL": "1"})]
)
def test_a_build_for_development_or_release_fails_with_the_compiler(source, hook, variables):
    code = f"from build_helpers import backend; backend.{hook}('refused')"
    done = run_python(source, "-c", code, CXX="false", **variables)
    assert done.returncode != 0 and "false" in done.stderr
    assert not list((source / "refused").glob("*.whl"))


def test_stock_keeps_its_calls_and_the_first_slow_one_warns(installed):
    code = """
import sys, warnings, torch
sys.modules["resource"] = sys.modules["fcntl"] = None  # which Windows lacks
import torchsparsefix
a = torch.tensor([[0.0, 2.0], [3.0, 0.0]]).to_sparse_csr()
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert (a @ torch.ones(2, 1)).tolist() == [[2], [3]]
    assert not caught or not torch.backends.mkl.is_available(), caught[0].message
    for _ in range(2):
        assert (a.bool() @ torch.tensor([[True], [False]])).tolist() == [[False], [True]]
print(*(warning.message for warning in caught), sep="\\n")
a.col_indices()[1] = 9
try:
    a @ torch.ones(2, 1)
except RuntimeError as error:
    print(error)
"""
    done = run_python(installed, "-c", code)
    assert done.returncode == 0, done.stderr
    warning, error = done.stdout.splitlines()
    assert "without its native kernels, because its native library could not be compiled" in warning
    assert "col_indices[1] is 9" in error


@pytest.mark.parametrize("machine", ["as-it-is", pytest.param("no-mkl", marks=pytest.mark.sweep)])
def test_the_cpu_takes_none_of_a_gpus_liberties(installed, machine):
    done = run_python(installed, Path(__file__).with_name("without_library.py"), machine)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


@pytest.mark.sweep
def test_the_check_passes_and_says_why_the_library_is_missing(installed):
    report = json.loads(run_python(installed, "-m", "torchsparsefix", "check", "--json").stdout)
    assert [row for row in report["cases"] if row["patched"]["status"] != "ok"] == []
    assert report["backend"] == "reference"
    assert "could not be compiled" in report["libraries"]["cpu"]


@pytest.mark.skipif(sys.platform != "linux", reason="only GNU OpenMP's threads die in a fork")
def test_a_forked_child_repeats_a_product_whose_checks_used_threads(installed):
    code = """
import os, signal, torch, torchsparsefix
torch.set_num_threads(2)
a = torch.sparse_coo_tensor(torch.randint(2000, (2, 50000)), torch.ones(50000), (2000, 2000))
a @ torch.ones(2000, 8)
if (child := os.fork()) == 0:
    signal.alarm(20)
    os._exit(int((a @ torch.ones(2000, 8)).sum() != 400000))
print(os.waitpid(child, 0)[1])
"""
    done = run_python(installed, "-c", code)
    assert done.stdout.split() == ["0"], done.stderr
