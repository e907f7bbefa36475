"""Builds the native kernels against PyTorch's stable ABI. docs/install.md has the switches."""

import importlib.util
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.errors import CompileError

from build_helpers import environment

# An isolated build borrows the user's torch, in the place of downloading another.
_search_path = list(sys.path)
if not importlib.util.find_spec("torch") and (_torch := environment.users_torch()):
    sys.path.append(str(_torch.site))
from torch.utils.cpp_extension import BuildExtension, CppExtension  # noqa: E402

from build_helpers import cuda_library  # noqa: E402

sys.path[:] = _search_path

CUDA = "torchsparsefix._cuda"
HOST_FLAGS = ["-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-Wno-psabi"]


def files(folder: str, pattern: str) -> list[str]:
    return sorted(str(path) for path in Path(folder).glob(pattern))


def extensions() -> list[Extension]:
    cpu = CppExtension(
        "torchsparsefix._cpu",
        files("csrc", "**/*.cpp"),
        depends=files("csrc", "**/*.h"),
        libraries=["dl", "pthread"],
        extra_compile_args={"cxx": [*HOST_FLAGS, cuda_library.STABLE_ABI]},
        py_limited_api=True,
    )
    if not environment.newest_cuda():
        return [cpu]
    return [cpu, Extension(CUDA, [], optional=environment.switch() != "1", py_limited_api=True)]


class Build(BuildExtension):
    def build_extensions(self) -> None:
        # A library from an earlier build must not reach the wheel of one that leaves it out.
        for stale in Path(self.build_lib, "torchsparsefix").glob("_cuda.*so"):
            stale.unlink()
        super().build_extensions()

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


if __name__ == "__main__":
    setup(
        ext_modules=extensions(),
        cmdclass={"build_ext": Build},
        options={"bdist_wheel": {"py_limited_api": "cp310"}},
    )
