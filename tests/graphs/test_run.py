"""``python -m torchsparsefix run`` behaves as Python does, and reaches every worker process."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import torchsparsefix
from torchsparsefix._runner import _interpreter_flags
from torchsparsefix._selftest.command import main

ROOT = Path(__file__).parents[2]
RUN = "-m", "torchsparsefix", "run"
sweep = pytest.mark.sweep


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder that has `source` as ``program.py``."""

    def python(source, *arguments):
        (tmp_path / "program.py").write_text(source)
        path = os.pathsep.join(
            map(str, (tmp_path / "site", Path(torchsparsefix.__file__).parents[1]))
        )
        done = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=tmp_path,
            env=os.environ | {"PYTHONPATH": path, "PYTHONWARNINGS": "ignore"},
            input="typed",
            capture_output=True,
            text=True,
            timeout=300,
        )
        return done.returncode, done.stdout, done.stderr

    return python


SURROUNDINGS = """
import sys, sitecustomize
print(__name__, __file__, sys.argv, sys.path, sys.flags.optimize, input(), sitecustomize.MINE)
print(sorted({"torch", "torchsparsefix"} & set(sys.modules)))
"""


@pytest.mark.parametrize(
    ("program", "ending", "status"),
    [
        (["program.py"], "def fail(): raise KeyError(7)\nfail()", 1),
        pytest.param(["-m", "program"], "sys.exit(3)", 3, marks=sweep),
        pytest.param(
            ["program.py"], "__import__('signal').raise_signal(15)", -signal.SIGTERM, marks=sweep
        ),
        pytest.param(["absent.py"], "", 2, marks=sweep),
    ],
)
def test_arguments_output_and_status_are_those_of_python(python, tmp_path, program, ending, status):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("MINE = 'kept'")
    arguments = *program, "--help", "two words", "-m"
    expected = python(SURROUNDINGS + ending, "-O", *arguments)
    assert expected[0] == status
    assert python(SURROUNDINGS + ending, "-O", *RUN, *arguments) == expected


WORKERS = """
import multiprocessing, sys
import {first}
import torch, torch_geometric, torch_scatter, torch_sparse

def state():
    gather = torch_geometric.nn.MessagePassing._index_select_safe
    is_patched = sys.modules["torchsparsefix"].is_patched()
    return is_patched, torch_geometric.typing.WITH_TORCH_SPARSE, gather.__module__.split(".")[0]

if __name__ == "__main__":
    print(*state())
    for method in {methods}:
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(*pool.apply(state))
"""


@sweep
@pytest.mark.parametrize(
    ("first", "methods"),
    [
        ("torch.nn", ["spawn", "fork", "forkserver"]),
        ("torch_geometric.nn", []),
        ("torch_sparse.tensor", []),
        ("torchsparsefix.optim", []),
    ],
)
def test_the_switches_are_on_whatever_is_imported_first_and_in_workers(python, first, methods):
    pytest.importorskip("torch_geometric")
    status, output, errors = python(
        WORKERS.format(first=first, methods=methods), *RUN, "program.py"
    )
    assert status == 0, errors
    assert output.splitlines() == ["True True torchsparsefix"] * (1 + len(methods))


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("-m torchsparsefix", ""),
        ("-mtorchsparsefix", ""),
        ("-X dev -W error -m torchsparsefix", "-X dev -W error"),
        ("-O -um torchsparsefix", "-O -u"),
    ],
)
def test_the_flags_of_the_interpreter_are_passed_on(given, kept, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["__main__.py", "run", "-m", "x"])
    monkeypatch.setattr(sys, "orig_argv", ["python", *given.split(), *sys.argv[1:]])
    assert _interpreter_flags() == kept.split()


def test_run_without_a_program_shows_its_usage(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["run"])
    assert "run (script.py | -m module) [arguments]" in capsys.readouterr().err


@sweep
def test_the_start_up_file_is_packaged(tmp_path):
    command = [
        sys.executable,
        "setup.py",
        "-q",
        "egg_info",
        "-e",
        tmp_path,
        "build_py",
        "-d",
        tmp_path,
    ]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    assert (tmp_path / "torchsparsefix/_runner/startup/sitecustomize.py").is_file()


@sweep
def test_the_example_learns_with_neither_package_installed(python):
    pytest.importorskip("torch_geometric")
    example = ROOT / "examples/geometric_cora.py"
    assert not re.search("(import|from) torchsparsefix", example.read_text())
    status, output, errors = python("", *RUN, example, "--epochs", 60)
    accuracies = [float(x) for x in re.findall(r"test accuracy ([\d.]+)%", output)]
    assert status == 0 and len(accuracies) == 3 and min(accuracies) > 80, errors or output
