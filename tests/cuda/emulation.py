"""Builds cuda/ with the host compiler against shim/, and runs tests on the result.

The kernels then serve CPU tensors, under AddressSanitizer and UndefinedBehaviorSanitizer. This
checks their logic; it is not a run on a GPU. Any tests can be given:

    python -m tests.cuda.emulation tests/kernels -x

`--build FOLDER` only builds, and a first argument `--library FILE` runs what was built.
"""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[2]
SHIM = Path(__file__).resolve().parent / "shim"
TORCH = Path(torch.__file__).resolve().parent
KERNEL_FILES = sorted((ROOT / "cuda").glob("*.cu"))
LIBRARY_VARIABLE = "TORCHSPARSEFIX_TEST_EMULATION"

FLAGS = [
    *("-x", "c++", "-std=c++20", "-fPIC", "-fvisibility=hidden", "-g1"),
    *("-Wall", "-Werror", "-Wno-unknown-pragmas", "-Wno-psabi"),
    *("-DUSE_CUDA", "-DTORCH_TARGET_VERSION=0x020a000000000000"),
    *(f"-I{SHIM}", "-isystem", str(TORCH / "include")),
    # A shadow stack would not follow the fibers.
    *(["-fcf-protection=none"] if platform.machine() == "x86_64" else []),
]
SANITIZERS = [
    "-fsanitize=address,alignment,bool,bounds,integer-divide-by-zero,shift,signed-integer-overflow",
    "-fno-sanitize-recover=all",
]


def _run(*command):
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def compile_file(source, folder):
    target = folder / f"{source.stem}.o"
    extra = ["-O2"] if source.name == "threads.cpp" else SANITIZERS
    cache = ["ccache"] if shutil.which("ccache") else []
    _run(*cache, "g++", *FLAGS, *extra, "-c", source, "-o", target)
    return target


def compile_all(folder):
    return [compile_file(source, folder) for source in (*KERNEL_FILES, *SHIM.glob("*.cpp"))]


def link(objects, folder):
    library = folder / "emulation.so"
    # -Bsymbolic keeps the shim's stream and guard when torch is a CUDA build, which has its own.
    torch_cpu = (f"-L{TORCH / 'lib'}", "-ltorch_cpu")
    _run("g++", "-shared", *SANITIZERS, "-Wl,-Bsymbolic", *objects, *torch_cpu, "-o", library)
    return library


def run_tests(library, *arguments, **options):
    """Runs pytest in a new process, in which `library` serves the primitives."""
    runtimes = (_run("g++", f"-print-file-name={name}") for name in ("libasan.so", "libstdc++.so"))
    asan = (
        "detect_leaks=0",
        "detect_stack_use_after_return=0",
        "allocator_may_return_null=1",
        "malloc_context_size=0",
        "max_malloc_fill_size=16777216",  # an element that no kernel writes is then visibly wrong
    )
    environment = {
        **{name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")},
        LIBRARY_VARIABLE: str(library),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": ":".join(asan),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
    }
    # With --capture=sys a sanitizer's report outlives the process that it ends.
    pytest = ("-m", "pytest", "-q", "--capture=sys", "-p", "no:cacheprovider")
    command = [sys.executable, *pytest, "-p", "tests.cuda.emulation_plugin", *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, text=True, check=False, **options)


def main(arguments):
    match arguments:
        case ["--build", name]:
            folder = Path(name).resolve()
            folder.mkdir(parents=True, exist_ok=True)
            print(link(compile_all(folder), folder))
            return 0
        case ["--library", name, *tests]:
            return run_tests(Path(name).resolve(), *tests).returncode
    with tempfile.TemporaryDirectory() as name:
        return run_tests(link(compile_all(Path(name)), Path(name)), *arguments).returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
