"""`compat.install`, which needs a process that has imported none of the packages yet."""

import subprocess
import sys
import types
from pathlib import Path

import pytest

from torchsparsefix import compat


@pytest.mark.parametrize("name", ["torch_sparse", "torch_scatter", "torch_geometric"])
def test_it_refuses_to_come_late(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, types.ModuleType(name))
    with pytest.raises(RuntimeError, match=f"before the first import of .*{name}"):
        compat.install()


@pytest.mark.sweep
def test_neither_the_import_nor_the_call_loads_more_than_it_must():
    code = """
import sys, torchsparsefix
assert not [x for x in sys.modules if x.startswith("torch_") or "_stand_ins" in x]
torchsparsefix.compat.install()
assert "torch_sparse" in sys.modules and "torch_geometric" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("marks", ["not sweep", pytest.param("sweep", marks=pytest.mark.sweep)])
def test_graph_programs_run_on_the_stand_ins(marks):
    pytest.importorskip("torch_geometric")
    programs = Path(__file__).with_name("installed_programs.py")
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        "-m",
        marks,
        programs,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
