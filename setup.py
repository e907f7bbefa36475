"""Builds the native kernels against PyTorch's stable ABI. docs/cuda.md has the CUDA switches."""

import os
import re
import subprocess
from pathlib import Path

import torch
from setuptools import Extension, setup
from torch.utils import cpp_extension
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # torch 2.10
HOST_FLAGS = ["-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-Wno-psabi", STABLE_ABI]
NVCC_FLAGS = [
    "-O3",
    "--extended-lambda",
    "-Xcompiler=-fvisibility=hidden",
    "-DUSE_CUDA",
    STABLE_ABI,
]

# With no GPU in sight and no TORCH_CUDA_ARCH_LIST: every card from Turing on.
DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"


def files(folder: str, pattern: str) -> list[str]:
    return sorted(str(path) for path in Path(folder).glob(pattern))


def cpu_extension() -> Extension:
    return CppExtension(
        "torchsparsefix._cpu",
        files("csrc", "*/*.cpp"),
        depends=files("csrc", "*/*.h"),
        extra_compile_args={"cxx": HOST_FLAGS},
        py_limited_api=True,
    )


def ask_nvcc(*arguments: str) -> str:
    """What the nvcc that torch would use prints, or nothing if there is none."""
    if cpp_extension.CUDA_HOME is None:
        return ""
    nvcc = Path(cpp_extension.CUDA_HOME, "bin", "nvcc")
    if not nvcc.is_file():
        return ""
    result = subprocess.run([nvcc, *arguments], capture_output=True, text=True, check=False)
    return result.stdout + result.stderr


def cuda_obstacle() -> str | None:
    """Why the CUDA library cannot be built."""
    if torch.version.cuda is None:
        return "this torch is not a CUDA build"
    release = re.search(r"release (\d+)\.", ask_nvcc("--version"))
    if release is None:
        return "nvcc was not found; put it on PATH or set CUDA_HOME"
    if release[1] != torch.version.cuda.split(".")[0]:
        return f"nvcc is from CUDA {release[1]}, but torch is built for CUDA {torch.version.cuda}"
    return None


def is_isolated() -> bool:
    """Whether pip, build or uv fetched this torch for the build, so that it is not the user's."""
    return re.search(r"/(pip-build-env-|build-env-|builds-v\d+/)", torch.__file__) is not None


def wants_cuda() -> bool:
    switch = os.environ.get("TORCHSPARSEFIX_CUDA", "")
    if switch not in ("", "0", "1"):
        raise SystemExit(f"TORCHSPARSEFIX_CUDA must be 0 or 1, not {switch!r}")
    if switch == "0":
        return False
    obstacle = cuda_obstacle()
    if switch == "1" and obstacle:
        raise SystemExit(f"TORCHSPARSEFIX_CUDA is 1, but {obstacle}")
    if switch == "" and not obstacle and is_isolated():
        obstacle = "the build is isolated from the installed torch; pass --no-build-isolation"
    if obstacle:
        print(f"torchsparsefix: leaving out the CUDA library, because {obstacle}")
    else:
        print("torchsparsefix: building the CUDA library; TORCHSPARSEFIX_CUDA=0 leaves it out")
    return obstacle is None


def cuda_extension() -> Extension:
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
        os.environ["TORCH_CUDA_ARCH_LIST"] = DEFAULT_ARCHITECTURES
    sources = files("cuda", "*.cu")
    return CUDAExtension(
        "torchsparsefix._cuda",
        sources,
        depends=files("cuda", "*.cuh") + files("csrc/common", "*.h"),
        # torch guesses the toolkit's folder from nvcc's, which may be a link or a script.
        library_dirs=re.findall(r'"-L([^"]+)"', ask_nvcc("--dryrun", "-c", sources[0])),
        extra_compile_args={"nvcc": NVCC_FLAGS},
        py_limited_api=True,
    )


if __name__ == "__main__":
    setup(
        ext_modules=[cpu_extension(), *([cuda_extension()] if wants_cuda() else [])],
        cmdclass={"build_ext": BuildExtension},
        options={"bdist_wheel": {"py_limited_api": "cp310"}},
    )
