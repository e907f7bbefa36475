"""Finds the user's torch and an nvcc, and decides whether the CUDA library is wanted.

Nothing here imports torch, because an isolated build asks before it has one.
"""

import ctypes
import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

OLDEST_TORCH = (2, 10)
OLDEST_NVCC = 12
PYPI_NVCC = 13  # the first CUDA whose packages on PyPI hold a whole compiler
PYPI_TOOLKIT = "cuda-toolkit[nvcc,cccl,cudart,crt,nvvm]"

# The folders into which pip, build and uv put what they fetch for a build.
_FETCHED = re.compile(r"/(pip-build-env-|build-env-|builds-v\d+/)")


class Torch(NamedTuple):
    site: Path
    cuda: tuple[int, int] | None


def switch() -> str:
    value = os.environ.get("TORCHSPARSEFIX_CUDA", "")
    if value not in ("", "0", "1"):
        raise SystemExit(f"TORCHSPARSEFIX_CUDA must be 0 or 1, not {value!r}")
    return value


def is_for_others() -> bool:
    """Return True for the build of a wheel to hand out, which must never lack its kernels."""
    return switch() == "1" or "CIBUILDWHEEL" in os.environ


def _version(text: str, name: str) -> tuple[int, int] | None:
    found = re.search(rf"^{name}\b[^=\n]*= *['\"](\d+)\.(\d+)", text, re.MULTILINE)
    return (int(found[1]), int(found[2])) if found else None


def users_torch() -> Torch | None:
    """The torch that the package will run on. pip's isolation hides it from `import` only."""
    own = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    for folder in (*sys.path, *own, *site.getsitepackages()):
        file = Path(folder, "torch", "version.py")
        if file.is_file() and not _FETCHED.search(str(file)):
            text = file.read_text()
            if (_version(text, "__version__") or (0, 0)) < OLDEST_TORCH:
                return None  # the installer will replace it
            return Torch(Path(folder), _version(text, "cuda"))
    return None


def driver_cuda() -> int:
    """The newest major version of CUDA that the NVIDIA driver runs, or 0 without one."""
    version = ctypes.c_int(0)
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return 0
    return version.value // 1000


def newest_cuda() -> int:
    """The newest major version of CUDA that the library may be built with, or 0 if none is wanted.

    The library brings its own runtime, so it must suit the driver and need not match torch.
    """
    if switch():
        return sys.maxsize if switch() == "1" else 0
    torch = users_torch()
    if torch is None:
        return driver_cuda()
    return max(torch.cuda[0], driver_cuda()) if torch.cuda else 0


def _suits(nvcc: Path) -> bool:
    if not os.access(nvcc, os.X_OK):
        return False
    answer = subprocess.run([nvcc, "--version"], capture_output=True, text=True, check=False)
    release = re.search(r"release (\d+)\.", answer.stdout)
    return release is not None and OLDEST_NVCC <= int(release[1]) <= newest_cuda()


def pypi_nvcc(folder: str | Path) -> Path:
    return Path(folder, "nvidia", f"cu{PYPI_NVCC}", "bin", "nvcc")


def find_nvcc() -> Path | None:
    """The machine's toolkit, or else PyPI's if it is installed."""
    if home := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        places = [Path(home, "bin", "nvcc")]
    else:
        places = [
            Path(place) for place in (shutil.which("nvcc"), "/usr/local/cuda/bin/nvcc") if place
        ]
    torch = users_torch()
    places += map(pypi_nvcc, [*sys.path, str(torch.site)] if torch else sys.path)
    return next(filter(_suits, places), None)


def toolkit_requirement() -> str | None:
    """What to fetch from PyPI, if the library is wanted and only PyPI's nvcc can build it."""
    if newest_cuda() < PYPI_NVCC or find_nvcc():
        return None
    torch = users_torch()
    if torch is None:  # the torch that is fetched beside it pins the minor version
        return f"{PYPI_TOOLKIT}=={PYPI_NVCC}.*"
    minor = torch.cuda[1] if torch.cuda and torch.cuda[0] == PYPI_NVCC else 0
    return f"{PYPI_TOOLKIT}=={PYPI_NVCC}.{minor}.*"
