"""Builds the native kernels against PyTorch's stable ABI. docs/install.md has the switches."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.errors import BaseError, CCompilerError, CompileError

from build_helpers import environment

# An isolated build borrows the user's torch, in the place of downloading another.
_search_path = list(sys.path)
if not importlib.util.find_spec("torch") and (_torch := environment.users_torch()):
    sys.path.append(str(_torch.site))
from torch.utils.cpp_extension import BuildExtension, CppExtension  # noqa: E402

from build_helpers import cuda_library  # noqa: E402

sys.path[:] = _search_path

CPU, CUDA = "torchsparsefix._cpu", "torchsparsefix._cuda"
# Stands in the package in place of a CPU library that could not be built, and says why.
EXCUSE = "_cpu_missing.txt"
HOST_FLAGS = ["-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-Wno-psabi"]


def files(folder: str, pattern: str) -> list[str]:
    return sorted(str(path) for path in Path(folder).glob(pattern))


def extensions() -> list[Extension]:
    cpu = CppExtension(
        CPU,
        files("csrc", "**/*.cpp"),
        depends=files("csrc", "**/*.h"),
        libraries=["dl", "pthread"],
        extra_compile_args={"cxx": [*HOST_FLAGS, cuda_library.STABLE_ABI]},
        py_limited_api=True,  # so that it is not linked to torch's Python library
    )
    if not environment.newest_cuda():
        return [cpu]
    return [cpu, Extension(CUDA, [], optional=environment.switch() != "1")]


class Build(BuildExtension):
    """Builds the libraries. A user's install goes on without them if the compiler fails."""

    def get_ext_filename(self, ext_name: str) -> str:
        return os.path.join(*ext_name.split(".")) + ".abi3.so"  # for every Python, as the wheel is

    def run(self) -> None:
        package = Path(self.build_lib, "torchsparsefix")
        # What an earlier build left must not reach the wheel of one that leaves it out.
        for stale in (*package.glob("_cuda.*so"), *package.glob(EXCUSE)):
            stale.unlink()
        is_required = self.inplace or self.editable_mode or environment.is_for_others()
        try:
            if sys.platform == "win32":
                raise CompileError("its sources need GCC or Clang, on Linux or macOS")
            super().run()
        except (BaseError, CCompilerError, OSError, RuntimeError, subprocess.SubprocessError) as e:
            if is_required:
                raise
            cause = f"its native library could not be compiled ({str(e).splitlines()[0]})"
            self.warn(f"torchsparsefix is installed without its kernels, because {cause}")
            for library in package.glob("_*.so"):
                library.unlink()
            package.mkdir(parents=True, exist_ok=True)
            (package / EXCUSE).write_text(cause, encoding="utf-8")

    def build_extension(self, ext: Extension) -> None:
        if ext.name != CUDA:
            super().build_extension(ext)
            return
        print("torchsparsefix: building the CUDA library; TORCHSPARSEFIX_CUDA=0 leaves it out")
        try:
            cuda_library.build(Path(self.get_ext_fullpath(CUDA)), Path(self.build_temp, "cuda"))
        except (OSError, ValueError) as error:
            # setuptools only warns of this error, where the extension is optional.
            raise CompileError(str(error)) from error


class Wheel(bdist_wheel):
    """Tags the wheel for every Python, free-threaded too: the libraries use no Python symbol."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if __name__ == "__main__":
    setup(ext_modules=extensions(), cmdclass={"build_ext": Build, "bdist_wheel": Wheel})
