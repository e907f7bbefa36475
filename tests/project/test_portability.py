"""Stand-ins for the platforms that the tests do not run on: macOS, Windows and Apple's GPU."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from build_helpers.cuda_library import STABLE_ABI
from torchsparsefix import _runner
from torchsparsefix._dispatch import overrides
from torchsparsefix._layouts.dense import require_room_for_gradient

ROOT = Path(__file__).parents[2]


@pytest.mark.sweep
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++ and libc++")
def test_clang_and_libcxx_compile_the_sources_without_linux_and_without_a_warning(tmp_path):
    shutil.copytree(ROOT / "csrc", tmp_path / "csrc")
    for path in (*tmp_path.rglob("*.cpp"), *tmp_path.rglob("*.h")):
        path.write_text(path.read_text().replace("__linux__", "SPARSEFIX_NEVER_DEFINED"))
    flags = ["-c", "-stdlib=libc++", "-std=c++20", "-Wall", "-Wextra", "-Werror", "-Wno-psabi"]
    flags += [STABLE_ABI, "-isystem", Path(torch.__file__).parent / "include"]

    def complaints(source):
        command = ["clang++", *flags, source, "-o", source.with_suffix(".o")]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.stderr if done.returncode else None

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = [*pool.map(complaints, tmp_path.rglob("*.cpp"))]
    assert found and [text for text in found if text is not None] == []


def test_only_the_cpu_and_cuda_have_overrides():
    keys = {entry.key for entry in overrides.table()}
    assert keys and all(key.endswith(("CPU", "CUDA")) for key in keys)


def test_a_huge_gradient_is_refused_without_unix(monkeypatch):
    monkeypatch.delattr(os, "sysconf")
    with pytest.raises(NotImplementedError, match="sparse_mode"):
        require_room_for_gradient((2**30, 2**30), torch.float32, torch.device("cpu"))


def test_run_passes_on_the_exit_status_on_windows(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    monkeypatch.setattr(_runner, "_interpreter_flags", list)
    monkeypatch.delattr(os, "execve")
    with pytest.raises(SystemExit, match="^7$"):
        _runner.run(["-c", "raise SystemExit(7)"])
