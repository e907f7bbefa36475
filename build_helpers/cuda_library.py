"""Compiles cuda/ into one library with a static CUDA runtime, against any torch's headers.

It links to libtorch and not to libtorch_cuda. A CUDA torch's libtorch brings that in, and with it
the three functions for streams and device guards that stay undefined here.
"""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from setuptools.errors import CompileError
from torch.utils import cpp_extension

from . import environment

STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # torch 2.10
TORCH = Path(torch.__file__).parent
NVCC_FLAGS = [
    *cpp_extension.COMMON_NVCC_FLAGS,
    *("-O3", "-std=c++20", "--extended-lambda", "-DNDEBUG", "-DUSE_CUDA", STABLE_ABI),
    *("-Xcompiler=-fPIC,-fvisibility=hidden,-Wno-psabi", "-Xfatbin=-compress-all"),
    *("-isystem", str(TORCH / "include")),
]
LINK_FLAGS = [
    *("-shared", "-cudart=static", "-cudadevrt=none", f"-L{TORCH / 'lib'}"),
    "-Xlinker=--exclude-libs=ALL,--no-as-needed,-ltorch,-ltorch_cpu",
]

# With no GPU in sight and no TORCH_CUDA_ARCH_LIST: every card from Turing on.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"


def run(*command: str | Path) -> None:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        raise CompileError(f"{' '.join(map(str, command))}\n{result.stdout}{result.stderr}")


def architecture_flags() -> list[str]:
    """torch reads TORCH_CUDA_ARCH_LIST, so that it means what it does for any extension."""
    chosen = os.environ.get("TORCH_CUDA_ARCH_LIST")
    if not chosen and torch.cuda.is_available():
        return cpp_extension._get_cuda_arch_flags()
    with mock.patch.dict(os.environ, TORCH_CUDA_ARCH_LIST=chosen or DEFAULT_ARCHITECTURES):
        return cpp_extension._get_cuda_arch_flags()


def obtain_nvcc(folder: Path) -> Path:
    """A build without isolation gets no requirements from pip, so it fetches nvcc into `folder`."""
    if nvcc := environment.find_nvcc():
        return nvcc
    requirement = environment.toolkit_requirement()
    if requirement is None:
        raise CompileError(
            f"no nvcc suits CUDA {environment.newest_cuda()}, and PyPI has none before CUDA "
            f"{environment.PYPI_NVCC}; install a toolkit, and put nvcc on PATH or set CUDA_HOME"
        )
    nvcc = environment.pypi_nvcc(folder)
    if not nvcc.is_file():
        print(f"torchsparsefix: fetching {requirement} for this build")
        run(sys.executable, "-m", "pip", "install", "--upgrade", "--target", folder, requirement)
    return nvcc


def build(target: Path, folder: Path) -> None:
    """Keeps the objects in `folder`, and compiles only those that are out of date."""
    folder.mkdir(parents=True, exist_ok=True)
    nvcc = obtain_nvcc(folder.resolve() / "toolkit")
    flags = [*NVCC_FLAGS, *architecture_flags()]
    if compiler := os.environ.get("CC"):
        flags += ["-ccbin", compiler.split()[-1]]
    stamp, settings = folder / "settings", repr((str(nvcc), flags, torch.__version__))
    if not stamp.is_file() or stamp.read_text() != settings:
        stamp.write_text(settings)
    shared = [stamp, *Path("cuda").glob("*.cuh"), *Path("csrc/common").glob("*.h")]

    def compiled(source: Path) -> Path:
        output = folder / f"{source.stem}.o"
        changed = max(path.stat().st_mtime for path in (source, *shared))
        if not output.is_file() or output.stat().st_mtime < changed:
            run(nvcc, *flags, "-c", source, "-o", output)
        return output

    jobs = int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)
    with ThreadPoolExecutor(jobs) as pool:
        objects = list(pool.map(compiled, sorted(Path("cuda").glob("*.cu"))))
    target.parent.mkdir(parents=True, exist_ok=True)
    run(nvcc, *flags, *objects, *LINK_FLAGS, f"-L{nvcc.parent.parent / 'lib'}", "-o", target)
