"""Builds the native kernels against PyTorch's stable ABI."""

from pathlib import Path

from setuptools import Extension, setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

STABLE_ABI = "-DTORCH_TARGET_VERSION=0x020a000000000000"  # torch 2.10
HOST_FLAGS = ["-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-Wno-psabi", STABLE_ABI]


def files(folder: str, pattern: str) -> list[str]:
    return sorted(str(path) for path in Path(folder).glob(pattern))


def cpu_extension() -> Extension:
    return CppExtension(
        "torchsparsefix._cpu",
        files("csrc", "*.cpp"),
        depends=files("csrc", "*.h"),
        extra_compile_args={"cxx": HOST_FLAGS},
        py_limited_api=True,
    )


setup(
    ext_modules=[cpu_extension()],
    cmdclass={"build_ext": BuildExtension},
    options={"bdist_wheel": {"py_limited_api": "cp310"}},
)
